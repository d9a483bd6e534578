#!/bin/sh
# Runs the kernels' tests with AMX's products in software, in the place of AVX512-BF16's.
set -eu
cd "$(dirname "$0")/.."

grep -qw avx512_bf16 /proc/cpuinfo || { echo "The emulation needs AVX512-BF16." >&2; exit 1; }
export TILEGRAD_KERNELS="$PWD/build/amx"
mkdir -p "$TILEGRAD_KERNELS"
cp build/cmake/kernels_*.so "$TILEGRAD_KERNELS"
g++ -std=c++17 -O2 -fPIC -fvisibility=hidden -shared -Iruntime/csrc \
    -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mavx512bf16 -mamx-tile -mamx-bf16 \
    -include tests/runtime/amx_in_software.h runtime/csrc/multipliers/multipliers.cpp \
    $(find build/cmake/CMakeFiles/avx512.dir -name '*.cpp.o') \
    -o "$TILEGRAD_KERNELS/kernels_avx512_bf16.so"
.venv/bin/pytest -q -n auto tests/runtime/test_kernels.py tests/runtime/test_bfloat16.py \
    tests/runtime/test_products.py tests/runtime/test_output_layer.py tests/runtime/test_any_size.py
