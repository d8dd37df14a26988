# Each target sets up what it needs: a virtual environment in .venv, and Redis.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: setup demo test lint bench-setup redis

setup: .venv/train.stamp redis

demo: setup
	$(BIN)/bidsight demo

test: .venv/dev.stamp redis
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

bench-setup: .venv/bench.stamp redis

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/%.stamp: pyproject.toml constraints.txt .venv/pyvenv.cfg
	@echo "Installing Bidsight into .venv. The first time, this takes a minute or two."
	$(INSTALL) ".[train,$*]"
	@touch $@

redis:
	@command -v redis-server >/dev/null || command -v valkey-server >/dev/null \
	|| { command -v apt-get >/dev/null && $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y redis-server; } \
	|| { command -v dnf >/dev/null && $(SUDO) dnf install -y redis; } \
	|| { command -v brew >/dev/null && brew install redis; } \
	|| echo "Redis could not be installed. Scoring works without it; learning needs redis-server on PATH."
