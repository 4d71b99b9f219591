PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin

# Older releases of two libraries, each in a folder that goes ahead of the environment's own.
OLD_TRANSFORMERS := $(VENV)/transformers-4.49
OLD_RUNTIME := $(VENV)/onnxruntime-1.30.0
# Those that load an artifact: a few for every run, and then the rest.
SOME_RELEASES := $(addprefix $(VENV)/onnxruntime-,1.20.1 1.23.0 1.23.2 1.26.0)
ALL_RELEASES := $(SOME_RELEASES) $(OLD_RUNTIME) $(addprefix $(VENV)/onnxruntime-,1.20.0 1.21.0 1.21.1 \
	1.22.0 1.22.1 1.23.1 1.24.1 1.24.2 1.24.3 1.24.4 1.25.0 1.25.1 1.27.0 1.28.0 1.29.0 1.31.0 1.31.1)
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: help install install-cuda run test test-wide test-oldest test-releases test-cuda lint format docs coverage bench bench-job bench-load

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-18s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(VENV)/.installed ## Install the project and its tools into .venv

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	test ! -e $(VENV)/.cuda || scripts/install-cuda $(BIN)/python
	$(BIN)/onnxkiln prepare
	touch $@

# The mark makes every later install do the same: pip would put the CPU's package back.
install-cuda: install ## Install for an NVIDIA GPU, in place of the CPU's onnxruntime
	scripts/install-cuda $(BIN)/python
	touch $(VENV)/.cuda

run: install ## Start the service with one worker (flags: ARGS="--port 9000")
	$(BIN)/onnxkiln serve $(ARGS)

test: install ## Run the quick tests
	$(PYTEST) -m 'not wide' $(ARGS)

test-wide: install $(SOME_RELEASES) ## Run the slow tests, beside PostgreSQL and SeaweedFS; .ci/run lists what they need
	$(BIN)/python -m tests.servers $(PYTEST) -m wide $(ARGS)

test-oldest: $(OLD_TRANSFORMERS) $(OLD_RUNTIME) ## Test under the oldest transformers and onnxruntime
	PYTHONPATH=$(abspath $(OLD_TRANSFORMERS)) $(BIN)/pytest -n 2 \
		tests/workers/passes/test_architectures.py tests/workers/pipeline/test_bart.py
	PYTHONPATH=$(abspath $(OLD_RUNTIME)) $(PYTEST) -m 'not wide' tests/workers/passes

test-releases: $(ALL_RELEASES) ## Load tiny artifacts in every onnxruntime from 1.20 on
	$(BIN)/pytest tests/runtimes

test-cuda: install ## Run the tests that need a GPU; they fail without one
	$(BIN)/pytest -m cuda --cuda $(ARGS)

$(OLD_TRANSFORMERS): | install
	$(BIN)/pip install --quiet --no-deps --target $@ transformers==4.49.0 'tokenizers==0.21.*'

$(VENV)/onnxruntime-%: | install
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==$*

docs: install ## Write the generated files: the JSON schemas and the tables of architectures
	$(BIN)/python -m onnxkiln_workers.contract.schemas schemas
	$(BIN)/python -m tests.workers.passes.matrix docs/fusion.md
	$(BIN)/python -m tests.workers.exporters.checkpoint.optimum_table

coverage: install ## Try every model type of transformers 5; rewrites docs/architectures.md
	$(BIN)/python -m benchmarks.coverage docs/architectures.md $(ARGS)

bench: install ## Time real models beside the peers; rewrites docs/speed.md
	$(BIN)/python -m benchmarks $(ARGS)

bench-job: install ## Measure whole jobs' time and memory (a model of 1.4B: ARGS=--large)
	$(BIN)/python -m benchmarks.job $(ARGS)

bench-load: install ## Measure the API under load (on PostgreSQL and S3: ARGS=--postgresql)
	$(BIN)/python -m benchmarks.load $(ARGS)

lint: install ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
