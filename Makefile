# .venv is made from this interpreter, and pip installs this torch in it. With TORCH empty, it keeps
# the torch that PYTHON already has. Once .venv is there, you need not give either of them again.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: run tutorial test test-all lint gpu-check

run: .venv/run
	$(BIN)/python train.py $(ARGS)

tutorial: .venv/tutorial
	$(BIN)/jupyter notebook docs/tutorial.ipynb $(ARGS)

test: .venv
	$(PYTEST) $(ARGS)

# Also the tests that download pretrained models (3 GB), compile, install the package with its
# oldest and newest dependencies, train the default run and execute the whole tutorial.
test-all: .venv
	$(PYTEST) -m "" $(ARGS)

# Installs nothing: it uses .venv if that has been set up for the tests, and otherwise PYTHON.
gpu-check:
	$(if $(wildcard .venv/dev),$(BIN)/python,$(PYTHON)) -m pytest -v tests/gpu_check.py $(ARGS)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Each stamp is written last, so a set-up that was cut short starts again.
.venv: .venv/dev ;
.venv/run .venv/dev .venv/tutorial: .venv/ready pyproject.toml
	$(PIP) install --quiet ".$(filter-out [run],[$(@F)])"
	$(PIP) uninstall --quiet --yes icap
	touch $@

# This stamp holds the two choices. If you give others, .venv is made afresh.
GIVEN := $(if $(filter-out file,$(origin PYTHON) $(origin TORCH)),PYTHON=$(PYTHON) TORCH=$(TORCH))
ifneq ($(GIVEN),$(if $(GIVEN),$(shell cat .venv/ready 2>/dev/null)))
.PHONY: .venv/ready
endif
QUOTED := $(foreach part,$(subst ',,$(TORCH)),"$(part)")
TOO_OLD := icap needs Python 3.10 or later. Name one, as in: make run PYTHON=python3.12. This is
NO_BUILD := pip cannot get $(TORCH) for this Python and system, so it takes the newest that it can.
ifeq ($(origin TORCH),file)
OR_ANOTHER := || { echo "$(NO_BUILD)"; $(PIP) install --quiet "torch>=2.6"; }
endif
# PYTHON may be that of another virtual environment, so .venv is told where its torch really is.
# It may also be that of .venv itself, which must then stay.
TORCH_HOME := $(PYTHON) -c "import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])"
PACKAGES := $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))"
KEEP_TORCH := home=$$($(TORCH_HOME)) && echo "$$home" > "$$($(PACKAGES))/torch.pth"
IS_OURS := [ -z "$(TORCH)" ] && [ "$$($(PYTHON) -c "import sys; print(sys.prefix)")" -ef .venv ]

.venv/ready:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 10) or sys.exit('$(TOO_OLD) ' + sys.version)"
	@[ -z "$(GIVEN)" ] && [ "$$($(PYTHON) -VV)" = "$$($(BIN)/python -VV 2>&1)" ] || clear=--clear; \
	$(IS_OURS) || $(PYTHON) -m venv $$clear .venv
	$(if $(TORCH),$(PIP) install --quiet $(QUOTED) $(OR_ANOTHER),$(KEEP_TORCH))
	@echo "PYTHON=$(PYTHON) TORCH=$(TORCH)" > $@
