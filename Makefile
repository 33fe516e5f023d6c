PYTHON ?= python3
# What pip installs torch from. Empty: keep the torch that PYTHON already has.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: run tutorial test test-all lint gpu-check

run: .venv
	$(BIN)/python train.py $(ARGS)

tutorial: .venv
	$(BIN)/pip install --quiet ".[tutorial]"
	$(BIN)/pip uninstall --quiet --yes icap
	$(BIN)/jupyter notebook docs/tutorial.ipynb $(ARGS)

test: .venv
	$(PYTEST) $(ARGS)

# Also the tests that download pretrained models (3 GB), compile, install the package with its
# oldest and newest dependencies, train the default run and execute the whole tutorial.
test-all: .venv
	$(PYTEST) -m "" $(ARGS)

# Installs nothing: it uses .venv if that has been set up, and otherwise PYTHON.
gpu-check:
	$(if $(wildcard .venv/ready),$(BIN)/python,$(PYTHON)) -m pytest -v tests/gpu_check.py $(ARGS)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The stamp is written last, so an interrupted set-up starts again.
.venv: .venv/ready ;
.venv/ready: pyproject.toml
	$(PYTHON) -m venv $(if $(TORCH),,--system-site-packages) .venv
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH),$(BIN)/python -c "import torch")
	$(BIN)/pip install --quiet ".[dev]"
	$(BIN)/pip uninstall --quiet --yes icap
	touch $@
