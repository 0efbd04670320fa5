PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-slow lint lock

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

quickstart: install
	$(BIN)/spnet train quickstart
	$(BIN)/spnet eval runs/quickstart

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: install
	$(BIN)/pytest --numprocesses 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--no-emit-package typing --extra gcs --group dev --output-file requirements.lock pyproject.toml
