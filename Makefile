PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint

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

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
