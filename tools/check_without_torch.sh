#!/bin/sh
# Trains the eager digits model in a real environment that has no PyTorch.
# The environment is kept between runs; the wheel is installed into it anew each time.
set -eu
cd "$(dirname "$0")/.."
unset PYTHONPATH

environment=build/without-torch
test -x "$environment/bin/pip" || "${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/pip" uninstall --quiet --yes tilegrad 2>/dev/null
"$environment/bin/pip" install --quiet --disable-pip-version-check "$(ls build/wheel/*.whl)[examples]"

"$environment/bin/python" -c '
import importlib.util, sys
sys.exit("PyTorch is importable here." if importlib.util.find_spec("torch") else 0)'
"$environment/bin/python" -m models.eager_digits
