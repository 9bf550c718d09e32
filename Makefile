PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint wheel-check bench lock

demo: $(VENV)/.installed
	$(BIN)/rungway run examples/digits/spec.yaml

test: $(VENV)/.installed
	$(BIN)/pytest -q -rs

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(VENV)/.installed
	bash .ci/wheel-check $(BIN)/python

bench: $(VENV)/.installed
	$(PIP) --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py $(ONLY)

# Pins what is installed now. torch loses its build tag, which differs between machines.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(VENV)/.installed: pyproject.toml constraints.txt
	@echo "Setting up $(VENV); the first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[torch,dev]'
	@touch $@
