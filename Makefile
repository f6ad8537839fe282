PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup run test test-avx2 lint

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# convert never overwrites, so each run gets a folder of its own.
run: setup
	$(BIN)/twinyoke convert $(MODEL) --out build/$(notdir $(MODEL))-$$(date +%Y%m%d-%H%M%S)

test: setup
	$(BIN)/python -m pytest

test-avx2: setup
	TWINYOKE_CPU=avx2 $(BIN)/python -m pytest tests/kernels tests/attention tests/devices

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
