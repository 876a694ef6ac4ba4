PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
COMPAT ?= build/compat
COMPAT_TESTS := -m pytest -q -n 2 --dist worksteal
TRAINERS := tests/trainers tests/ranks/test_trainers.py
# Nearly all of these start processes, or import a trainer, which takes as long.
NOT_QUICK := tests/trainers tests/ranks tests/backends/s3 tests/test_torture.py tests/test_examples.py
PYTHONS := 3.10 3.11 3.12 3.13 3.14

.PHONY: demo test quick pythons gpu lint torture cluster bench compat

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

quick: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --quick $(NOT_QUICK:%=--ignore=%)

# The part that reads frames and bytecode, on each Python. micromamba fetches them from conda-forge.
pythons: $(PYTHONS:%=build/python%/bin/pytest)
	set -e; for version in $(PYTHONS); do build/python$$version/bin/python tests/frames/run_alone.py; done

build/python%/bin/pytest:
	micromamba create -y -q -p $(CURDIR)/build/python$* -c conda-forge python=$* pytest

# It fails without a GPU, where these tests would only skip.
gpu: $(VENV)/.test
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(BIN)/python -m pytest -q -k "cuda or gpu"
	$(BIN)/python -m benchmarks gpu

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

torture: $(VENV)/.test
	$(BIN)/python -m tests.torture
	TRIALSTORE_TEST_ON_BUCKET=1 $(BIN)/python -m pytest -q -n 2 -k bucket

# Real file servers, buckets and SLURM. It needs root; .ci/cluster installs the servers.
cluster: $(VENV)/.cluster
	$(BIN)/python -m pytest -q tests/cluster

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks

# The whole suite at the lower bounds, then the trainers on a middle and on the newest release.
compat: $(COMPAT)/oldest/.installed $(COMPAT)/middle/.installed $(VENV)/.test
	$(COMPAT)/oldest/bin/python $(COMPAT_TESTS)
	$(COMPAT)/middle/bin/python $(COMPAT_TESTS) $(TRAINERS)
	$(BIN)/python $(COMPAT_TESTS) $(TRAINERS)

# The folders oldest and middle are named for their groups in pyproject.toml.
$(COMPAT)/middle/.installed: PINS := --constraint constraints.txt
$(COMPAT)/%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet $(PINS) --editable . --group $*
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamps .demo and .test are named for their groups in pyproject.toml.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) "pip>=25.1"
	$(PIP) --editable . --group $*
	touch $@
