# Each target creates .venv if it is missing.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-deploy test-wheel lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fl-app compare

# In file order, so that the few slow tests on Ray do not come last.
test: install
	$(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

test-slow: install
	$(BIN)/pytest --numprocesses auto -m slow

test-deploy: install
	$(BIN)/pytest -m deploy

test-wheel: install
	.ci/wheel

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks
