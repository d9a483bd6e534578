#!/bin/sh
# Asks onnxruntime's CUDA provider where it would run the nodes of our steps. That needs no GPU.
set -eu
cd "$(dirname "$0")/.."

folder=$PWD/build/cuda-provider
test -d "$folder/onnxruntime" ||
    .venv/bin/python -m pip install --quiet --no-deps --target "$folder" 'onnxruntime-gpu==1.32.*'
export PYTHONPATH="$folder:tools" LD_LIBRARY_PATH="$folder/idle"
.venv/bin/python tests/cuda/idle_libraries.py "$folder/idle"
.venv/bin/python -m pytest -q tests/cuda/placement.py "$@"
