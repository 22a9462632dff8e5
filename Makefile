PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# These tests compare runs bit for bit, which a GPU does not give by default.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2

.PHONY: demo test test-slow test-gpu lint bench bench-accuracy bench-scale clean

demo: $(INSTALLED)
	$(BIN)/coral-lightning train experiment=demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not gpu"

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not gpu"

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-accuracy: $(INSTALLED)
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

bench-scale: $(INSTALLED)
	$(BIN)/python -m benchmarks.scale $(ARGS)

clean:
	rm -rf .venv build dist

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
