PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find runtime device_sim -name '*.cpp' -o -name '*.h')
# All builds share one folder, so only what has changed is compiled again.
BUILD := --quiet --no-build-isolation --config-settings=build-dir=build/cmake \
	--config-settings=cmake.define.TILEGRAD_WERROR=ON
# Few of the dependencies' modules are ever imported, so Python compiles those once, as it goes.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo bench lint format wheel
.PHONY: test test-lowest-versions test-models test-portable test-browser test-sanitized test-neon
.PHONY: test-amx test-cuda test-cuda-placement

demo: .venv/installed
	$(BIN)/python -m models.digits

test: .venv/installed
	$(MAKE) --no-print-directory --jobs=2 --output-sync lint test-lowest-versions test-cuda-placement
	$(BIN)/pytest -q -n auto

test-lowest-versions: wheel
	tools/check_lowest_versions.sh

test-models: .venv/installed
	$(BIN)/pytest -q tests/models/pretrained.py
	$(BIN)/pytest -q tests/models/pretrained_onnx.py tests/models/over_2_gb.py

test-cuda-placement: .venv/installed
	tools/check_cuda_placement.sh

# Needs a GPU, so it takes the Python that has PyTorch for CUDA, tilegrad and pytest.
test-cuda:
	$(PYTHON) -m pytest -q tests/cuda/on_a_gpu.py

test-portable: wheel
	tests/portable/run.sh

test-browser: .venv/installed
	$(BIN)/pytest -q tests/browser/report_page.py

# Runs the kernels' tests on a build with the address and undefined-behaviour sanitizers.
test-sanitized: .venv/installed
	tools/check_sanitized.sh

test-amx: .venv/installed
	tools/check_amx.sh

test-neon: .venv/installed
	tools/check_neon.sh

bench: .venv/installed
	$(BIN)/pip install --quiet jax optax
	$(BIN)/python tools/benchmark.py $(ARGS)
	test -n "$(ARGS)" || $(BIN)/python tools/benchmark.py tiny mlp distilbert resnet18 --types float32 --clipping

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/operator_table.py | diff docs/operators.md -
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/python tools/operator_table.py > docs/operators.md
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

.venv/installed: pyproject.toml CMakeLists.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core pybind11 cmake ninja
	$(BIN)/pip install $(BUILD) --editable '.[dev]'
	touch $@

# For the checks that need an environment of their own.
wheel: .venv/installed
	rm -rf build/wheel
	$(BIN)/pip wheel $(BUILD) --no-deps --wheel-dir build/wheel .
