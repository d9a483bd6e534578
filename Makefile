PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find runtime/csrc -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint format

demo: .venv/installed
	$(BIN)/python -m models.digits

test: lint
	$(BIN)/pytest -q -n auto

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

.venv/installed: pyproject.toml CMakeLists.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]' \
		--config-settings=cmake.define.TILEGRAD_WERROR=ON
	touch $@
