PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: run tutorial test test-all lint

run: .venv
	$(BIN)/python train.py $(ARGS)

tutorial: .venv
	$(BIN)/pip install --quiet ".[tutorial]"
	$(BIN)/pip uninstall --quiet --yes icap
	$(BIN)/jupyter notebook docs/tutorial.ipynb $(ARGS)

test: .venv
	$(PYTEST) $(ARGS)

# Also the tests that download pretrained models (3 GB), compile, install the package, train
# the default run and execute the tutorial.
test-all: .venv
	$(PYTEST) -m "" $(ARGS)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The stamp is written last, so an interrupted set-up starts again.
.venv: .venv/ready ;
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet ".[dev]"
	$(BIN)/pip uninstall --quiet --yes icap
	touch $@
