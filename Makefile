PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TORCHTITAN := .venv-torchtitan
# Tests mostly wait, so this can be more than the cores.
WORKERS ?= 4
KIT_PYTHON ?= 3.12
IMAGE_PYTHON ?= $(BIN)/python

.PHONY: install bytecode demo lint test test-unit test-local test-slurm test-kubernetes test-gpu test-torchtitan docs
.PHONY: gpu-kit test-gpu-kit torchtitan test-long test-torch-versions

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_ARGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

torchtitan: $(TORCHTITAN)/.installed

$(TORCHTITAN)/.installed: $(INSTALLED) tests/torchtitan/install.sh tests/torchtitan/make_checkout.py
	tests/torchtitan/install.sh $(BIN)/python $(TORCHTITAN)

demo: install
	$(BIN)/ftjobs demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/private_names.py

# Tests start a thousand interpreters, and those in pods cannot write their bytecode.
unexport PYTHONDONTWRITEBYTECODE
bytecode: install
	$(BIN)/python -m compileall -q ftjobs examples
	$(BIN)/python -c 'import torch._dynamo, torchft, ftjobs.agent.serving, ftjobs.runner.detached'

# Tests whose cluster or GPU is missing skip, and say why.
side_by_side = $(BIN)/pytest -n $(WORKERS) --dist loadgroup -m '($(1)) and not (alone or long)' $(PYTEST_ARGS)

test: bytecode
	$(BIN)/pytest -m gpu tests/e2e/test_nccl.py $(PYTEST_ARGS)
	$(call side_by_side,not gpu)
	$(BIN)/pytest -m alone tests/e2e $(PYTEST_ARGS)

test-unit: install
	$(BIN)/pytest -n 2 tests/unit $(PYTEST_ARGS)

test-local: bytecode
	$(call side_by_side,not (slurm or kubernetes or gpu))

test-slurm test-kubernetes: export FTJOBS_TEST_CLUSTERS = required
test-slurm: bytecode
	$(call side_by_side,slurm)
	$(BIN)/pytest -m 'slurm and alone' tests/e2e $(PYTEST_ARGS)

test-kubernetes: bytecode
	$(call side_by_side,kubernetes)

test-gpu: install
	$(BIN)/pytest -m gpu $(PYTEST_ARGS)

test-torchtitan: bytecode torchtitan
	$(BIN)/pytest -m 'torchtitan and not gpu' tests/e2e/test_torchtitan.py $(PYTEST_ARGS)

test-long: bytecode
	$(BIN)/pytest -m 'long and not torchtitan' tests/e2e $(PYTEST_ARGS)

test-torch-versions:
	PYTHON=$(PYTHON) tests/torch_versions.sh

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
