PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find runtime device_sim -name '*.cpp' -o -name '*.h')

.PHONY: demo bench test-sanitized test test-models test-portable test-browser lint format

demo: .venv/installed
	$(BIN)/python -m models.digits

test: lint
	$(BIN)/pytest -q -n auto
	tools/check_without_torch.sh

test-models: .venv/installed
	$(BIN)/pytest -q tests/models/pretrained.py
	$(BIN)/pytest -q tests/models/pretrained_onnx.py tests/models/over_2_gb.py

test-portable: .venv/installed
	tests/portable/run.sh

test-browser: .venv/installed
	$(BIN)/pytest -q tests/browser/report_page.py

# Runs the kernels' tests on a build with the address and undefined-behaviour sanitizers.
test-sanitized: .venv/installed
	tools/check_sanitized.sh

bench: .venv/installed
	$(BIN)/pip install --quiet jax optax
	$(BIN)/python tools/benchmark.py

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
	$(BIN)/pip install --quiet --editable '.[dev]' \
		--config-settings=cmake.define.TILEGRAD_WERROR=ON
	touch $@
