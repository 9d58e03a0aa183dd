PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
VERSION_CHECK := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null

.PHONY: demo test lint docs benchmark lock environment

demo: $(VENV)/installed
	$(BIN)/probekit demo

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks

# Existing pins stay where pyproject.toml allows. `make lock LOCK_OPTIONS=--upgrade` renews them.
lock: | environment
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version $(PYTHON_VERSION) \
		--quiet --no-annotate --custom-compile-command 'make lock' \
		--output-file requirements.lock $(LOCK_OPTIONS)

# The lock file is complete, and overrides some declared bounds, so pip must not resolve again.
$(VENV)/installed: pyproject.toml requirements.lock | environment
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.lock --editable .
	touch $@

environment:
	@if [ -e $(VENV)/bin/python ]; then \
		$(BIN)/python $(VERSION_CHECK) || { \
			echo "$(VENV) does not have Python $(PYTHON_VERSION). Delete it, and run make again." >&2; \
			exit 1; }; \
	elif $(PYTHON) $(VERSION_CHECK); then \
		$(PYTHON) -m venv $(VENV) || { rm -f $(BIN)/python; exit 1; }; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath $(VENV)) --channel conda-forge \
			python=$(PYTHON_VERSION) pip; \
	elif command -v uv >/dev/null; then \
		uv venv --seed --python $(PYTHON_VERSION) $(VENV); \
	else \
		echo "probekit needs Python $(PYTHON_VERSION), and '$(PYTHON)' is absent or another version." \
			"Install uv (pipx install uv), with which make downloads it," \
			"or install Python $(PYTHON_VERSION) and run: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
		exit 1; \
	fi
