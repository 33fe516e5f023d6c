PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all lint

run: .venv
	$(BIN)/python train.py $(ARGS)

test: .venv
	$(BIN)/python -m pytest $(ARGS)

# Also the tests that download pretrained models (3 GB), compile, and build a wheel.
test-all: .venv
	$(BIN)/python -m pytest -m "" $(ARGS)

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
