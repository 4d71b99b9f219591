PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help install run test test-wide lint format

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-18s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(VENV)/.installed ## Install the project and its tools into .venv

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

run: install ## Start the service with one worker (flags: ARGS="--port 9000")
	$(BIN)/onnxkiln serve $(ARGS)

test: install ## Run the quick tests
	$(BIN)/pytest -n 2 --dist loadfile -m 'not wide' $(ARGS)

test-wide: install ## Run the slow tests
	$(BIN)/pytest -n 2 --dist loadfile -m wide $(ARGS)

lint: install ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
