# Each target sets up what it needs in .venv. Pass flags with ARGS: make run ARGS="gpt2-medium --port 9000"
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do $$name $(NEW_ENOUGH) && echo $$name && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# The server forks with a thread running. On macOS, the Objective-C runtime would otherwise end such a child.
export OBJC_DISABLE_INITIALIZE_FORK_SAFETY := YES

.PHONY: run test lint bench card

run: .venv/installed
	$(BIN)/gpt2-server serve $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

card: .venv/installed-dev
	$(BIN)/python -m benchmarks.card $(ARGS)

# A .venv whose Python is too old, or gone, is made again.
.venv/installed: pyproject.toml constraints.txt
	@$(BIN)/python $(NEW_ENOUGH) || $(or $(PYTHON),false) $(NEW_ENOUGH) \
		|| { echo "gpt2-server needs Python 3.11 or later: install one, or name it as in make PYTHON=python3.12" >&2; exit 1; }
	@$(BIN)/python $(NEW_ENOUGH) || $(PYTHON) -m venv --clear .venv
	@test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@
