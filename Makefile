PYTHON ?= python3
VENV ?= .venv
SCRIPT ?= speed
COMPOSE_TESTS := tests/system/test_compose.py
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint wheel-check bench gpu tools lock .env

demo: $(VENV)/.installed
	$(BIN)/rungway run examples/digits/spec.yaml

# Three processes suit two cores, as the tests of faults mostly wait. They start hundreds more,
# each of which would compile the source anew under PYTHONDONTWRITEBYTECODE, or in a container.
# The compose stack runs alone: it and the other tests would starve each other past Ray's deadlines.
test: $(VENV)/.installed
	$(BIN)/python -m compileall -q src migrations search service trainers
	$(BIN)/pytest -q -rs $(COMPOSE_TESTS)
	$(BIN)/pytest -q -rs --numprocesses 3 --dist loadfile --no-loadscope-reorder --ignore $(COMPOSE_TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check:
	bash .ci/wheel-check $(PYTHON)

bench: $(VENV)/.installed
	$(PIP) --editable '.[bench]'
	$(BIN)/python benchmarks/$(SCRIPT).py $(ONLY)

# All that needs a GPU: its tests, and then the benchmark of packs.
gpu: $(VENV)/.installed
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
	$(BIN)/pytest -q -k gpu tests/trainers
	$(MAKE) bench SCRIPT=packs ONLY="gpu_mlp gpu_lenet gpu_resnet"

# What the tests of the compose files run in place of Docker and of the storage's image, and CI's Python.
tools:
	micromamba create --quiet --yes --prefix ./.tools --channel conda-forge \
		docker-compose seaweedfs=4.18 python=3.11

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
	$(PIP) --no-compile --editable '.[torch,rl,s3,lightning,huggingface,pandas,tensorboard,dev]'
	$(BIN)/python -m compileall -qq -j 0 -x 'site-packages/$(UNUSED)/' $(VENV)/lib || true
	@touch $@
