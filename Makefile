PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install bytecode demo lint test test-local test-slurm test-kubernetes test-gpu test-torchtitan docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_ARGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/ftjobs demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests start a thousand interpreters, and PYTHONDONTWRITEBYTECODE may be set.
bytecode: install
	$(BIN)/python -m compileall -q ftjobs examples

# Tests whose cluster or GPU is missing skip, and say why.
test: bytecode
	$(BIN)/pytest $(PYTEST_ARGS)

test-local: bytecode
	$(BIN)/pytest -m 'not slurm and not kubernetes' $(PYTEST_ARGS)

test-slurm test-kubernetes: bytecode
	FTJOBS_TEST_CLUSTERS=required $(BIN)/pytest -m $(@:test-%=%) $(PYTEST_ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(PYTEST_ARGS)

test-torchtitan: install
	tests/torchtitan/check.sh

# Rewrites the reference pages from the code.
docs: install
	$(BIN)/python -m tests.reference_pages
