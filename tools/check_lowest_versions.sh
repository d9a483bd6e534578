#!/bin/sh
# Tests the wheel on the lowest versions that pyproject.toml allows, first without PyTorch.
# The environment is kept between runs; the wheel is installed into it anew each time.
# Arguments go to pytest, in the place of the usual tests.
set -eu
cd "$(dirname "$0")/.."
unset PYTHONPATH

bin=build/lowest-versions/bin
test -x $bin/pip || "${PYTHON:-python3}" -m venv "$(dirname $bin)"
floors=$($bin/python -c '
import re, sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for wanted in project["dependencies"] + project["optional-dependencies"]["examples"]:
    floor = re.match(r"([\w-]+)>=([\d.]+)", wanted) or sys.exit(f"{wanted} has no lowest version.")
    print("==".join(floor.groups()))')
$bin/pip uninstall --quiet --yes tilegrad 2>/dev/null
$bin/pip install --quiet --disable-pip-version-check $floors build/wheel/*.whl

$bin/python -c '
import importlib.util, sys
sys.exit("PyTorch is importable here." if importlib.util.find_spec("torch") else 0)'
$bin/python -m models.eager_digits

# The tests that rest most on what other packages do.
test $# -gt 0 || set -- \
    tests/compiler/test_operators.py::test_onnxruntime_matches_pytorch \
    tests/device_sim/test_report.py \
    tests/runtime/interchange/test_checkpoints.py \
    tests/runtime/interchange/test_fault_flags.py \
    tests/runtime/test_dependencies.py \
    tests/tools/test_onnx_commands.py::test_only_a_terminal_gets_a_progress_bar
# PyTorch and pytest are borrowed from .venv, which comes last on the path.
borrowed=$(.venv/bin/python -c 'import pathlib, pytest; print(pathlib.Path(pytest.__file__).parents[1])')
$bin/python -c '
import sys
sys.path.append(sys.argv.pop(1))
import pytest
sys.exit(pytest.main())' "$borrowed" -q -p no:cacheprovider "$@"
