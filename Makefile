PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint

demo: .venv/installed
	$(BIN)/jaxdelay demo

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup -m "not slow"

test-all: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
