PYTHON ?= python3
BIN := .venv/bin
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
LOWEST ?= .venv-lowest
BENCHMARKS := $(or $(ONLY),$(patsubst benchmarks/bench_%.py,%,$(wildcard benchmarks/bench_*.py)))

# Many containers set this. Every process that a test starts would then compile posteval and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all test-lowest lint docs bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	@# Compile the packages on all cores, since pip would use only one. Errors are ignored, because some packages
	@# ship files that aren't meant to compile.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

demo: setup
	$(BIN)/posteval demo

test: setup
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow" $(ARGS)

# Also the real trainers, models, servers and the browser.
test-all: setup
	$(BIN)/pytest $(IN_PARALLEL) $(ARGS)

# The quick tests, with the lowest allowed version of each dependency and extra. What those need, and the test tools,
# are the newest that fit.
test-lowest: EXTRAS = $(shell $(PYTHON) -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"])')
test-lowest:
	test -x $(LOWEST)/bin/uv || { $(PYTHON) -m venv $(LOWEST) && $(LOWEST)/bin/python -m pip install --quiet uv; }
	$(LOWEST)/bin/uv pip compile pyproject.toml --quiet --python $(LOWEST) --resolution lowest-direct \
		$(addprefix --extra ,$(filter-out dev,$(EXTRAS))) > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --requirements $(LOWEST)/lowest.txt --editable . \
		asyncssh build hypothesis 'moto[server]' pyftpdlib pytest pytest-timeout pytest-xdist scikit-learn
	$(LOWEST)/bin/pytest $(IN_PARALLEL) -m "not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/reference.py

bench: setup
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m benchmarks.bench_$$name; done
