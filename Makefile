PYTHON ?= python3
# An index to take torch from. README.md names the one with the CPU-only build.
TORCH_INDEX ?=
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --constraint constraints.txt

# An interpreter's version, such as 3.11; nothing if it is too old or does not run.
version = $(shell $(1) -c 'import sys; v = sys.version_info[:2]; v < (3, 11) or print("%d.%d" % v)' 2>/dev/null)
# .venv is kept if it works, unless the command line asks for another version of Python.
KEPT := $(if $(wildcard $(BIN)/pip),$(call version,$(BIN)/python))
ifeq ($(origin PYTHON),command line)
KEPT := $(filter $(call version,$(PYTHON)),$(KEPT))
endif

.PHONY: install demo test test-slow test-wheels lint docs benchmark $(if $(KEPT),,.venv/installed)

install: .venv/tools-installed

# rg and the libraries that it runs on, which is all that the demo needs.
.venv/installed: pyproject.toml setup.py constraints.txt
ifeq ($(KEPT),)
	@test -n "$(call version,$(PYTHON))" || { \
	  echo "rg needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) --version 2>&1)."; \
	  echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.11"; exit 1; } >&2
	$(PYTHON) -m venv --clear .venv
endif
ifeq ($(TORCH_INDEX),)
	@echo "On Linux, torch comes with about 3 GB of CUDA libraries. README.md has a CPU-only way."
else
	$(PIP_INSTALL) --index-url "$(TORCH_INDEX)" torch
endif
	$(PIP_INSTALL) --editable .
	touch $@

# The test tools, and every library that rg is tested with.
.venv/tools-installed: .venv/installed
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/rg run specs/mnist_muon.toml --resume

test: install
	$(BIN)/pytest --quiet --numprocesses 2 -m "not slow"

test-slow: install
	$(BIN)/pytest --quiet --numprocesses 2 -m slow

test-wheels: install
	$(BIN)/python tools/wheels.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PYTHONPATH=$$(printf '%s:' plugins/*/ examples/*/). $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: install
	$(BIN)/python tools/write_reference.py

benchmark: install
	$(PIP_INSTALL) weightwatcher==0.7.7
	$(PIP_INSTALL) --no-deps --requirement benchmarks/curvature-peers.txt
	$(BIN)/python benchmarks/run.py
