PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The cases for `make arm` and `make windows`, by name. By default, all.
CASES ?=

.PHONY: cases test lint arm windows

cases: .venv/installed
	$(BIN)/pytest cases/

test: lint
	$(BIN)/pytest tests/ cases/ -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

arm: .emulators/arm/python
	$(BIN)/python emulators/check_on_arm.py $< $(CASES)

windows: .emulators/windows/python
	$(BIN)/python emulators/check_on_windows.py $< $(CASES)

.emulators/%/python: emulators/%.sh emulators/common.sh .venv/installed
	PYTHON=$(BIN)/python $< $(@D)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
