PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS := $(or $(ONLY),$(patsubst benchmarks/bench_%.py,%,$(wildcard benchmarks/bench_*.py)))

.PHONY: setup demo test lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/posteval demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m benchmarks.bench_$$name; done
