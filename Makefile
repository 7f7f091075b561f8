PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-all docs pictures lint bench constraints

demo: .venv/.runtime
	$(BIN)/otel-agent demo

PYTEST := $(BIN)/python -m compileall -q src exporters && $(BIN)/pytest --numprocesses auto --maxprocesses 4

# The quick tier needs only Python.
test: .venv/.dev
	$(PYTEST) -m "not slow"

# It needs PostgreSQL, Jaeger, Chromium, npm, actionlint and the frameworks' environments, which .ci/run installs.
test-slow: .venv/.dev
	$(PYTEST) -m slow

test-all: test test-slow

# Rewrite the pages that are generated from the code.
docs: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m support.manual

# Take the manual's pictures of the pages again. It needs Chromium.
pictures: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m support.pictures

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m compileall -q src exporters
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/footprint.py

# Pin whatever is installed now.
constraints: .venv/.dev
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml otel_agent.pth | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml otel_agent.pth constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.runtime
