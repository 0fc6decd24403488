PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The cases for `make arm` and `make windows`, by name. By default, all.
CASES ?=
# Where `make newest`, `make oldest` and `make unbounded` keep their environments, of several gigabytes each.
VERSIONS ?= .versions
UV := $(VERSIONS)/uv/bin/uv

.PHONY: cases test slow-tests lint runtimes arm windows newest oldest unbounded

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

# Each end of the ranges in pyproject.toml, and the newest releases whatever the upper bounds of `dependencies` say.
# The cases' float16 entries are left out, as they need an ARM device.
newest: RESOLUTION := --resolution highest
oldest: RESOLUTION := --resolution lowest-direct
unbounded: RESOLUTION := --resolution highest --overrides $(VERSIONS)/unbounded.txt
unbounded: $(VERSIONS)/unbounded.txt
newest oldest unbounded: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VERSIONS)/$@
	$(UV) pip install --quiet --python $(VERSIONS)/$@ --upgrade $(RESOLUTION) \
		--requirements pyproject.toml --extra all $(shell grep ^silero-vad constraints.txt)
	$(UV) pip install --quiet --python $(VERSIONS)/$@ --no-deps --editable .
	$(UV) pip list --python $(VERSIONS)/$@ | grep -E '^(torch|numpy|onnx|ncnn|pnnx|coremltools|pytest )'
	$(VERSIONS)/$@/bin/pytest --equiv-require onnxruntime --equiv-require ncnn --equiv-require coreml-mil \
		--equiv-report $(VERSIONS)/$@/reports -k "not float16" cases/
	$(VERSIONS)/$@/bin/pytest tests/reference/test_torch_internals.py tests/backends/test_routes.py \
		tests/diagnose/test_diagnose_scripts.py tests/docs/test_docs_tutorial.py \
		tests/backends/test_known_faults.py
	$(VERSIONS)/$@/bin/pytest tests/explore/test_explore_toolchains.py -k ncnn

$(VERSIONS)/unbounded.txt: pyproject.toml $(UV)
	sed -n 's/^    "\([a-z-]*\)>=[0-9.]*,<.*/\1/p' $< > $@

$(UV):
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/pip install --quiet --constraint constraints.txt uv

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
