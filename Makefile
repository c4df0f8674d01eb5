PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
# Each of the two workers gets a core; more threads would only wait on each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
FOLDERS := core objectives data training privacy federation strategies client server app
SOURCES := $(sort $(shell find $(FOLDERS) -type f -not -path '*/__pycache__/*'))
# A strict editable install links each file, so it is redone whenever the list of files changes.
INSTALLED := $(VENV)/installed-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: install demo test test-slow test-lowest lint benchmark

.DELETE_ON_ERROR:

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[test]' --config-settings editable_mode=strict
	rm -f $(VENV)/installed-*
	touch $@

.venv/extras: pyproject.toml constraints.txt | $(INSTALLED)
	$(PIP) --editable '.[lint,ray,datasets,adapters]' --config-settings editable_mode=strict
	touch $@

demo: install
	$(BIN)/fedpareto demo

test: install
	$(PYTEST) -m 'not slow'

test-slow: install .venv/extras
	$(PYTEST) -m slow --durations=10

# The quick tests again, on the lowest versions that pyproject.toml allows.
test-lowest: build/lowest.txt
	$(MAKE) test VENV=build/lowest CONSTRAINTS=$<

build/lowest.txt: scripts/lowest-versions pyproject.toml constraints.txt
	mkdir -p build
	$(PYTHON) $< >$@

lint: install .venv/extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# pfl asks for an older dp-accounting than ours, which its FedAvg does not use.
benchmark: install .venv/extras
	$(PIP) --editable '.[benchmark]' --config-settings editable_mode=strict
	$(PIP) --no-deps pfl==0.6.0
	$(BIN)/python -m benchmarks
