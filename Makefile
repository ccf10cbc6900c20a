PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# A file's tests stay in one process, since they share models and servers.
PARALLEL ?= -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo install test quick lint format test-extras test-torch bench

demo: install
	$(BIN)/warmfront demo $(MODEL)

install: .venv/.installed
	@$(BIN)/python -m compileall -q src

test: lint
	$(BIN)/pytest $(PARALLEL)

# The rules, the file readers and the commands that use them, which need no model and no browser.
quick: .venv/.installed-dev install
	$(BIN)/ruff check .
	$(BIN)/pytest $(PARALLEL) $(addprefix tests/,prompt cache apis diagnosis policy simulation ledger logs cli)

lint: .venv/.installed-dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# llama.cpp, Ray, Valkey and AVX2. The first run compiles llama.cpp, which takes some minutes.
test-extras: .venv/.installed-dev .venv/.installed-llama-cpp .venv/.installed-ray .venv/.installed-valkey install
	$(BIN)/pytest -m extras

# The torch engine, on the CPU or with TEST_GPU=1 on the GPU. PyTorch's CUDA build takes some GB.
test-torch: .venv/.installed-dev .venv/.installed-torch install
	$(PIP) triton
	$(BIN)/pytest -m torch

bench: .venv/.installed-dev .venv/.installed-bench install
	$(BIN)/python -m benchmarks.serve
	$(BIN)/python -m benchmarks.race

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing warmfront into .venv"
	$(PIP) -e .
	@touch $@

.venv/.installed-%: .venv/.installed
	$(PIP) -e '.[$*]'
	@touch $@
