# Each target creates .venv if it is missing.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-deploy test-wheel lint bench

# With the extras and the tools of the checks, which the demo does without.
install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) ".[dev]"
	touch $@ .venv/.app

.venv/.app: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

$(BIN)/pip:
	@echo "The first installation takes a few minutes."
	$(PYTHON) -m venv .venv

demo: .venv/.app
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
