PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
KIT_PYTHON ?= 3.12
IMAGE_PYTHON ?= $(BIN)/python

.PHONY: install bytecode demo lint test test-local test-slurm test-kubernetes test-gpu test-torchtitan docs
.PHONY: gpu-kit test-gpu-kit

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

gpu-kit: install
	$(BIN)/python -m gpu_kit.build $(KIT_PYTHON) dist

# Rehearses a kit on the CPU, where loopback is the only network.
test-gpu-kit: install
	rm -rf build/gpu-kit
	$(BIN)/python -m gpu_kit.build \
		$$($(IMAGE_PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())') build/gpu-kit
	tar -xzf build/gpu-kit/*.tar.gz -C build/gpu-kit --strip-components=1
	PYTHON=$(IMAGE_PYTHON) unshare --net --map-root-user \
		sh -c 'ip link set lo up && exec build/gpu-kit/run --cpu'

# Rewrites the reference pages from the code.
docs: install
	$(BIN)/python -m tests.reference_pages
