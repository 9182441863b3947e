# Each target creates .venv if it is missing.
PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-deploy test-wheel lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fl-app compare

test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-slow: install
	$(BIN)/pytest --numprocesses auto --dist worksteal -m slow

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
