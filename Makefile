PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The cases for `make arm` and `make windows`, by name. By default, all.
CASES ?=

.PHONY: cases test slow-tests lint runtimes arm windows

cases: .venv/installed
	$(BIN)/pytest cases/

test: lint
	$(BIN)/pytest tests/ cases/ -m "not slow" -n auto --maxprocesses 4 --dist loadfile

slow-tests: .venv/installed
	$(BIN)/pytest tests/ -m slow -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The case fails an environment whose runtime is missing, where the tests alone would be skipped.
# Compiling every module of three large environments would take longer than the tests do.
runtimes: .venv/installed
	PIP_COMPILE=0 $(BIN)/tox run-parallel -p all --parallel-no-spinner -e litert,executorch,openvino \
		-- tests/runtimes cases/silero_vad.case.yaml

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
