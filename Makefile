PYTHON ?= python3
VENV ?= .venv
SCRIPT ?= speed
COMPOSE_TESTS := tests/system/test_compose.py
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -q -rs
BY_FILE := --dist loadfile --no-loadscope-reorder
# The Node of `make tools` if it is there, and otherwise the machine's own.
NPM := PATH="$(CURDIR)/.tools/bin:$$PATH" npm

# The tests start hundreds of processes, each of which would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo bytecode engines test test-slow test-all test-minimums lint lint-python lint-js wheel-check bench gpu tools lock .env

demo: $(VENV)/.installed
	$(BIN)/rungway run examples/digits/spec.yaml

# A container of the compose tests cannot write bytecode itself.
bytecode: $(VENV)/.installed
	$(BIN)/python -m compileall -q src migrations search service trainers

test: bytecode
	$(PYTEST) -m "not slow" --numprocesses 2 $(BY_FILE)

# The compose stack runs alone: it and the other tests would starve each other past Ray's deadlines.
# Three processes suit two cores, as the tests of faults mostly wait.
test-slow: bytecode engines
	$(PYTEST) -m slow $(COMPOSE_TESTS)
	$(PYTEST) -m slow --numprocesses 3 $(BY_FILE) --ignore $(COMPOSE_TESTS)

# Modin and Spark, for the tests of preparation steps. Modin needs an older pandas, so they lie apart.
engines: $(VENV)/engines/.installed

$(VENV)/engines/.installed: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) \
		modin==0.37.1 pandas==2.3.3 pytz pyspark==4.3.0 py4j
	@touch $@

# As prerequisites, the two would run at once under `make -j`.
test-all:
	$(MAKE) test
	$(MAKE) test-slow

test-minimums: $(VENV)/.installed
	VENV=$(VENV) bash .ci/minimums

lint: lint-python lint-js

lint-python: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-js: node_modules/.installed
	$(NPM) run --silent lint

wheel-check:
	bash .ci/wheel-check $(PYTHON)

bench: $(VENV)/.installed
	$(PIP) --editable '.[bench]'
	$(BIN)/python benchmarks/$(SCRIPT).py $(ONLY)

# All that needs a GPU. `.ci/gpu` runs one part, also without this environment.
gpu: $(VENV)/.installed
	$(PIP) --editable '.[bench]'
	for part in tests mlp lenet resnet; do PYTHON=$(BIN)/python .ci/gpu $$part || exit; done
	$(BIN)/python benchmarks/finetune.py

# Installs what the compose tests run in place of Docker and of the storage's image, CI's Python,
# and Node for `make lint`. SQLite's builds from 100 up have no ICU. With ICU it needs a newer libstdc++
# than the system's, which torch loads, so `import sqlite3` would fail after `import torch`.
tools:
	micromamba create --quiet --yes --prefix ./.tools --channel conda-forge \
		docker-compose seaweedfs=4.18 python=3.11 nodejs=24 'libsqlite[build_number=">=100"]'

# The secrets of docker-compose.yml. Those that are there already stay.
.env:
	@umask 077; for name in RUNGWAY_TOKEN RAY_AUTH_TOKEN POSTGRES_PASSWORD STORAGE_SECRET; do \
		grep -qs "^$$name=" $@ || printf '\n%s\n' "$$name=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"; \
	done >> $@

# Pins what is installed now. torch loses its build tag, which differs between machines.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

# pip would compile every file, on one core. A few are for newer Pythons, and fail either way.
UNUSED := (.*/tests|transformers/models|plotly)
$(VENV)/.installed: pyproject.toml constraints.txt
	@echo "Setting up $(VENV); the first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) --no-compile torch==2.13.0
	$(PIP) --no-compile --editable '.[torch,rl,tables,s3,lightning,huggingface,finetune,pandas,tensorboard,mlflow,wandb,dev]'
	$(BIN)/python -m compileall -qq -j 0 -x 'site-packages/$(UNUSED)/' $(VENV)/lib || true
	@touch $@

node_modules/.installed: package.json package-lock.json
	@$(NPM) --version > /dev/null 2>&1 || { echo 'Node is missing: run `make tools`.' >&2; exit 1; }
	$(NPM) ci
	@touch $@
