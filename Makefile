PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs benchmark

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/rg run specs/mnist_muon.toml --resume

test: install
	$(BIN)/pytest --quiet --numprocesses 2

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: install
	$(BIN)/python tools/write_reference.py

benchmark: install
	$(BIN)/pip install --quiet --constraint constraints.txt weightwatcher==0.7.7
	$(BIN)/python benchmarks/run.py
