# Each target sets up its own environment in .venv. Choose the interpreter with PYTHON=.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint zoo lock

demo: .venv/installed
	$(BIN)/mcn train --data digits

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# RESULTS may name folders of `mcn reproduce`, to record them first.
zoo: .venv/installed
	$(BIN)/python tools/zoo.py $(RESULTS)

LOCK = uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate
lock:
	$(LOCK) -o requirements.txt
	$(LOCK) --extra dev -c requirements.txt -o requirements-dev.txt

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oldest-keras keras==3.13.2
	touch $@
