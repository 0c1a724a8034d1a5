MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# Passed on to `tokenwire serve`, pytest or the benchmark.
ARGS ?=
# The version of Python on the host of a GPU kit, and an interpreter for the kit's rehearsal.
KIT_PYTHON ?= 3.12
HOST_PYTHON ?= python3.12

PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
SETUP = $(or $(PYTHON),$(error this needs Python 3.11 or newer; install it or set PYTHON)) \
	-m tools.environment
BIN := .venv/bin
# For suites whose tests start an engine, a compiler or a container that takes minutes.
SLOW_PYTEST := pytest --timeout=400
ISA := tokenwire_backends.transformers.cpu.compiler.isa
KERNEL_TESTS = -m $(SLOW_PYTEST) --confcutdir tests/kernels tests/kernels $(ARGS)
# Every instruction set must give the bits that this CPU's best gives.
HOST_BITS := HOST_BITS=$$($(BIN)/python -m tests.kernels.cases) && export HOST_BITS

.PHONY: run check test test-vllm test-exllamav2 test-gpu test-polyglot test-deploy test-image
.PHONY: test-quick test-http test-models test-agent test-ecosystem test-gpu-path gpu-kit test-gpu-kit
.PHONY: test-embeddings test-vision test-deepspeed test-install test-release
.PHONY: test-kernels test-arm test-oldest-numba
.PHONY: bench-gpu lint bench soak stubs docs dev

run:
	@$(SETUP) transformers
	@exec $(BIN)/python -m tools.demo "$(MODEL)" $(ARGS)

# Lint runs beside the tests that need no model.
check: dev
	@$(MAKE) --no-print-directory --jobs=2 --output-sync lint test-quick

test-quick: dev
	$(BIN)/pytest -q tests/unit tests/faults $(ARGS)

test: dev
	@$(BIN)/python -m tools.artifacts
	@echo "==> Running the tests (about 12 minutes on 2 cores)"
	$(BIN)/pytest $(ARGS)

test-http: dev
	@$(BIN)/python -m tools.artifacts
	$(BIN)/pytest tests/http $(ARGS)

test-release: dev
	@$(BIN)/python -m tools.artifacts
	$(BIN)/pytest tests/release $(ARGS)

test-install: dev
	@$(BIN)/python -m tools.artifacts
	$(BIN)/$(SLOW_PYTEST) tests/install $(ARGS)

test-models: dev
	@$(BIN)/python -m tools.artifacts
	@echo "==> Running every family of templates and architectures (about 5 minutes on 2 cores)"
	$(BIN)/$(SLOW_PYTEST) tests/models $(ARGS)

test-embeddings: dev
	@$(BIN)/python -m tools.artifacts
	$(BIN)/$(SLOW_PYTEST) tests/pooling $(ARGS)

test-vision: dev
	@$(BIN)/python -m tools.artifacts
	@echo "==> Running the models that take images (about 5 minutes on 2 cores)"
	$(BIN)/$(SLOW_PYTEST) tests/vision $(ARGS)

# This downloads SmolLM3-3B, which takes 10 GB of disk with its GGUF.
test-agent: dev
	$(BIN)/pytest --timeout=1800 tests/agent $(ARGS)

test-ecosystem: dev
	@$(BIN)/python -m tools.engine_environments ecosystem
	@echo "==> Running other projects' clients against the HTTP API (about 4 minutes on 2 cores)"
	$(BIN)/$(SLOW_PYTEST) tests/ecosystem $(ARGS)

test-vllm: dev
	@$(BIN)/python -m tools.engine_environments vllm
	@echo "==> Running the contract suite on vLLM (about 20 minutes on 2 cores)"
	$(BIN)/$(SLOW_PYTEST) --backends vllm tests/contract tests/engines/test_vllm.py \
		tests/pooling/test_contract.py tests/vision/test_contract.py $(ARGS)

test-deepspeed: dev
	@$(BIN)/python -m tools.engine_environments deepspeed
	$(BIN)/$(SLOW_PYTEST) --deepspeed tests/loops/test_offloading_examples.py -k deepspeed $(ARGS)

# The real library without a GPU; its forward pass is a stand-in.
test-exllamav2: dev
	$(BIN)/python -m tools.engine_environments exllamav2 -m $(SLOW_PYTEST) --backends exllamav2 --tiny \
		tests/contract tests/engines/test_exllamav2.py $(ARGS)

# The CPU's kernels on an emulated Arm, and on the Numba that vLLM pins. The root conftest is left
# out, since the Arm environment holds only what the kernels need.
test-arm test-oldest-numba: test-%: dev
	$(HOST_BITS) && $(BIN)/python -m tools.kernel_environments $* $(KERNEL_TESTS)

# The CPU's kernels on each instruction set that this CPU has besides its best.
test-kernels: dev
	$(HOST_BITS) && for isa in $$($(BIN)/python -c 'from $(ISA) import supported; \
		print(*(each.name for each in supported()[1:]))'); \
		do TOKENWIRE_ISA=$$isa $(BIN)/python $(KERNEL_TESTS) || exit; done

# All of the GPU path that a CPU can run.
test-gpu-path: dev
	$(BIN)/$(SLOW_PYTEST) tests/gpu $(ARGS)
	$(BIN)/$(SLOW_PYTEST) --gpu-path --tiny --backends transformers tests/contract $(ARGS)

# These two install nothing: they use the engines that are installed beside this checkout in PYTHON.
test-gpu:
	$(PYTHON) -m tools.gpu.parts $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

gpu-kit:
	@$(PYTHON) -m tools.gpu.kit "$(or $(KIT),$(error set KIT to a folder))" --python $(KIT_PYTHON)

test-gpu-kit:
	$(PYTHON) -m tools.gpu.rehearsal --python $(HOST_PYTHON) $(or $(ARGS),float32 bfloat16 bench)

test-polyglot: dev
	@$(BIN)/python -m tools.polyglot
	@$(BIN)/python -m tools.artifacts
	$(BIN)/$(SLOW_PYTEST) tests/polyglot $(ARGS)

test-deploy: dev
	@$(BIN)/python -m tools.artifacts
	$(BIN)/$(SLOW_PYTEST) tests/deploy $(ARGS)

# NATIVE=1 takes the llama.cpp that `make dev` compiled, in place of compiling a portable one.
test-image: dev
	@$(BIN)/python -m tools.artifacts
	@$(BIN)/python -m tools.image $(if $(NATIVE),--native)
	$(BIN)/$(SLOW_PYTEST) tests/image $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: dev
	$(BIN)/python -m benchmarks $(ARGS)

soak: dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

stubs: dev
	$(BIN)/python -m tools.stubs

docs: dev
	$(BIN)/python -m tools.docs

dev:
	@$(SETUP) transformers llama-cpp dev
