PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	mkdir -p demo
	cd demo && $(BIN)/explog run ../sample_runs/train.py --name exp1 --sink tensorboard

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ONLY names rows of the table. explog is installed afresh, and byte-compiled as its peers are.
bench: .bench-venv/installed
	.bench-venv/bin/pip install --quiet --force-reinstall --no-deps .
	.bench-venv/bin/python benchmarks/bench.py $(ONLY)

.bench-venv/installed: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .bench-venv
	.bench-venv/bin/pip install --quiet --constraint constraints.txt -r benchmarks/requirements.txt .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
