# Each target sets up .venv on the Python of .python-version. Any `python3` can start that: it only
# installs uv, which finds the right interpreter or downloads it.
PYTHON ?= python3
VERSION := $(shell cat .python-version)
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python
INSTALLED := .venv/installed-$(VERSION)
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-slow lint zoo lock platform

demo: $(INSTALLED)
	$(BIN)/mcn train --data digits

test: $(INSTALLED)-dev
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)-dev
	$(PYTEST) -m slow

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# RESULTS may name folders of `mcn reproduce`, to record them first.
zoo: $(INSTALLED)
	$(BIN)/python tools/zoo.py $(RESULTS)

# The lock is for one Python: TensorFlow's wheels ask for a different h5py on each.
LOCK := $(UV) pip compile pyproject.toml --quiet --upgrade --universal --python-version $(VERSION) --no-header --no-annotate
lock: $(UV)
	$(LOCK) -o requirements.txt
	$(LOCK) --extra dev -c requirements.txt -o requirements-dev.txt

platform:
	@case "$$(uname -sm)" in "Linux x86_64" | "Linux aarch64" | "Darwin arm64") ;; \
	MINGW* | MSYS* | CYGWIN*) echo "On Windows, use make in WSL, or install with pip as the README says." >&2; exit 1 ;; \
	*) echo "TensorFlow has no build for $$(uname -sm). Use Linux, a Mac with Apple silicon, or Colab." >&2; exit 1 ;; esac

# From another folder, since here pyenv would insist on the version that may be missing.
$(UV): | platform
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --disable-pip-version-check uv

$(INSTALLED): requirements.txt pyproject.toml | $(UV)
	$(BIN)/python -V 2>&1 | grep -qF " $(VERSION)." || $(UV) venv --quiet --clear --seed --python $(VERSION) .venv
	$(INSTALL) -r requirements.txt -e .
	touch $@

$(INSTALLED)-dev: $(INSTALLED) requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps --target .venv/oldest-keras keras==3.13.2
	touch $@
