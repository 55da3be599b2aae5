PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

# Packages are compiled to bytecode as they are imported, which is quicker than compiling them whole.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint pytest test test-all test-arm benchmark

# make demo ARGS="my.txt --steps 1000"
demo: $(VENV)/ready-$(TORCH)
	$(BIN)/python -m examples.demo $(ARGS)

benchmark: $(VENV)/ready-$(TORCH)
	$(BIN)/python -m benchmarks $(ARGS)

test: $(VENV)/ready-$(TORCH)-tests
	$(MAKE) -j 2 lint pytest

lint: $(VENV)/ready-$(TORCH)-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: $(VENV)/ready-$(TORCH)-tests
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

# The whole table of algorithms, back ends and formats.
test-all: $(VENV)/ready-$(TORCH)-tests
	$(BIN)/pytest -q -n auto --maxprocesses 8 --all $(ARGS)

# The CPU kernels under qemu-aarch64-static, beside this machine's.
test-arm: $(VENV)/ready-$(TORCH)-tests
	tests/arm/run.sh $(BIN)/python

$(VENV)/ready-$(TORCH): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile -q torch==$(TORCH) -e .
	rm -f $(VENV)/ready-* && touch $@

$(VENV)/ready-$(TORCH)-tests: $(VENV)/ready-$(TORCH)
	$(BIN)/pip install -q uv  # it installs the many test packages in a tenth of pip's time
	$(BIN)/uv pip install -q -p $(VENV) torch==$(TORCH) -e '.[test]'
	$(BIN)/uv pip install -q -p $(VENV) --no-deps timm  # its optimizers need no torchvision, which would replace torch
	touch $@
