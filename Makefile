PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
PINS ?= requirements/pins.txt
MARKS ?= not slow
BIN := $(VENV)/bin
# Compiling every installed file takes minutes, so Python compiles and keeps those that are imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint $(PINS)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest lint benchmark gpu wheel

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "$(MARKS)" $(ARGS)

test-all:
	$(MAKE) test MARKS=

test-oldest:
	$(MAKE) test-all PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest PINS=requirements/oldest.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks gpu

wheel: $(VENV)/.dev
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(VENV)/.demo: pyproject.toml $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable ".[examples]"
	touch $@

$(VENV)/.dev: $(VENV)/.demo requirements/dev.txt
	$(INSTALL) --editable ".[cli,http,mlflow,s3,tensorboard,wandb]" --requirement requirements/dev.txt
	touch $@
