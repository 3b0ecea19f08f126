# Needs make and a C linker. Each target sets up its own environment, on the Python version in
# .python-version: the newest for which ONNX Runtime has a build.
PYTHON ?= $(or $(shell scripts/find-python $$(cat .python-version)),$(error No Python found))
BIN := .venv/bin
DEMO := .venv-demo
TVM := .venv-tvm
JOBS ?= auto
PYTEST := $(BIN)/pytest -q -n $(JOBS) --dist worksteal
# Many tests start a process, which would compile Tilery's own source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint format bench clean

demo: $(DEMO)/installed
	$(DEMO)/bin/python benchmarks/demo.py

test: .venv/installed
	$(PYTEST)

# The long suites, which `make test` leaves out.
test-all: .venv/installed $(TVM)/installed
	TVM_PYTHON=$(CURDIR)/$(TVM)/bin/python $(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/installed
	$(BIN)/python benchmarks/suite.py $(ARGS)

clean:
	rm -rf .venv $(DEMO) $(TVM) build dist

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip uninstall -q -y openvino-telemetry
	touch $@

$(DEMO)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(DEMO)
	$(DEMO)/bin/pip install -q -e ".[llm]"
	touch $@

# Apache TVM is an oracle for the script language. It needs an older tvm-ffi than Tilery's, and
# takes the scalars of NumPy 2.6 for tensors.
$(TVM)/installed:
	$(PYTHON) -m venv --clear $(TVM)
	$(TVM)/bin/pip install -q apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post1 "numpy<2.6" pytest
	touch $@
