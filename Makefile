# Empty: the first of 3.11 to 3.13 on PATH.
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin

# Older releases of two libraries, each in a folder that goes ahead of the environment's own.
OLD_TRANSFORMERS := $(VENV)/transformers-4.49
OLD_RUNTIME := $(VENV)/onnxruntime-1.30.0
# Those that load an artifact: a few for every run, and then the rest.
SOME_RELEASES := $(addprefix $(VENV)/onnxruntime-,1.20.1 1.21.0 1.23.0 1.23.2 1.26.0)
ALL_RELEASES := $(SOME_RELEASES) $(OLD_RUNTIME) $(addprefix $(VENV)/onnxruntime-,1.20.0 1.21.1 \
	1.22.0 1.22.1 1.23.1 1.24.1 1.24.2 1.24.3 1.24.4 1.25.0 1.25.1 1.27.0 1.28.0 1.29.0 1.31.0 1.31.1)
# Three at a time on two cores, as many tests wait for a server or a time-out.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
# They fill the cores, and further threads would only spin. The fixture `every_core` lifts this.
ONE_THREAD := OMP_THREAD_LIMIT=1 OMP_NUM_THREADS=1
TEST_TOOLS := $(VENV)/.installed-test
LINT_TOOLS := $(VENV)/.installed-lint
FOR_WIDE := $(TEST_TOOLS) $(LINT_TOOLS) $(SOME_RELEASES) bytecode
FOR_CUDA := $(wildcard $(VENV)/.cuda)

define pip_install
$(BIN)/pip install -c constraints.txt -e '$1'
@test ! -e $(VENV)/.cuda || scripts/install-cuda $(BIN)/python
endef

# Two installs into one environment must not overlap.
.NOTPARALLEL:
.PHONY: help install install-cuda run bytecode test test-wide test-all test-oldest test-releases test-cuda lint format docs coverage bench bench-job bench-load

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-18s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(VENV)/.installed ## Install the project into .venv, with PyTorch for the CPU

$(VENV)/.installed: pyproject.toml constraints.txt
	@test -x $(BIN)/pip || { python=$$(scripts/find-python $(PYTHON)) && \
		echo "$$python -m venv $(VENV)" && "$$python" -m venv $(VENV); }
	@$(if $(FOR_CUDA),true,scripts/install-torch $(BIN)/python)
	$(call pip_install,.)
	$(BIN)/onnxkiln prepare
	@touch $@

# An extra of pyproject.toml.
$(VENV)/.installed-%: $(VENV)/.installed
	$(call pip_install,.[$*])
	@touch $@

# The mark makes every later install do the same: pip would put the CPU's package back.
install-cuda: FOR_CUDA := yes
install-cuda: install ## Install for an NVIDIA GPU, in place of the CPU's onnxruntime and PyTorch
	scripts/install-cuda $(BIN)/python
	@touch $(VENV)/.cuda

run: install ## Start the service with one worker (flags: ARGS="--port 9000")
	$(BIN)/onnxkiln serve $(ARGS)

# The tests start hundreds of processes. Where Python may write no bytecode, each would compile anew.
bytecode: install
	@$(BIN)/python -m compileall -q service workers benchmarks

test: $(TEST_TOOLS) bytecode ## Run the quick tests
	$(ONE_THREAD) $(PYTEST) -m 'not wide' $(ARGS)

test-wide: $(FOR_WIDE) ## Run the slow tests, beside PostgreSQL and SeaweedFS; .ci/run lists what they need
	$(ONE_THREAD) $(BIN)/python -m tests.servers $(PYTEST) -m wide $(ARGS)

test-all: $(FOR_WIDE) ## Run both sets at once, which is faster than in turn
	$(ONE_THREAD) $(BIN)/python -m tests.servers $(PYTEST) $(ARGS)

# The passes run on every core here, as onnxruntime then takes other paths.
test-oldest: $(TEST_TOOLS) $(OLD_TRANSFORMERS) $(OLD_RUNTIME) bytecode ## Test under the oldest transformers and onnxruntime
	$(ONE_THREAD) PYTHONPATH=$(abspath $(OLD_TRANSFORMERS)) $(BIN)/pytest -n 2 \
		tests/workers/passes/test_architectures.py tests/workers/pipeline/test_bart.py
	PYTHONPATH=$(abspath $(OLD_RUNTIME)) $(PYTEST) -m 'not wide' tests/workers/passes

test-releases: $(TEST_TOOLS) $(ALL_RELEASES) ## Load tiny artifacts in every onnxruntime from 1.20 on
	$(BIN)/pytest tests/runtimes

test-cuda: $(TEST_TOOLS) ## Run the tests that need a GPU; they fail without one
	$(BIN)/pytest -m cuda --cuda $(ARGS)

$(OLD_TRANSFORMERS): | install
	$(BIN)/pip install --quiet --no-deps --target $@ transformers==4.49.0 'tokenizers==0.21.*'

$(VENV)/onnxruntime-%: | install
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==$*

docs: $(TEST_TOOLS) ## Write the generated files: the JSON schemas and the tables in docs/
	$(BIN)/python -m onnxkiln_workers.contract.schemas schemas
	$(BIN)/python -m tests.workers.passes.matrix docs/fusion.csv
	$(BIN)/python -m tests.workers.exporters.checkpoint.optimum_table
	$(BIN)/python -m tests.transformers_js.table

coverage: $(TEST_TOOLS) ## Try every model type of transformers 5; rewrites docs/architectures.md
	$(BIN)/python -m benchmarks.coverage docs/architectures.md $(ARGS)

bench: $(TEST_TOOLS) ## Time real models beside the peers; rewrites docs/speed.md
	$(BIN)/python -m benchmarks $(ARGS)

bench-job: $(TEST_TOOLS) ## Measure whole jobs' time and memory (a model of 1.4B: ARGS=--large)
	$(BIN)/python -m benchmarks.job $(ARGS)

bench-load: $(TEST_TOOLS) ## Measure the API under load (on PostgreSQL and S3: ARGS=--postgresql)
	$(BIN)/python -m benchmarks.load $(ARGS)

lint: $(LINT_TOOLS) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(LINT_TOOLS) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
