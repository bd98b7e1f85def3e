PYTHON ?= python3
BIN := .venv/bin
# A file's tests share their servers, so each file stays in one process.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard gpu_workers/backends/cpu/native/*)
PACKAGES := tokenline gateway broker tokenizer_workers gpu_workers detokenizer
# An editable install lists the modules, so it must be redone when one comes or goes.
INSTALLED := .venv/installed-$(firstword $(shell find $(PACKAGES) -name '*.py' | sort | cksum))

.PHONY: install serve test test-all benchmarks-build check-cuda check-cuda-oldest check-cuda-newest
.PHONY: test-clients test-llama-cpp test-models lint redis

install: $(INSTALLED) redis

serve: install
	$(BIN)/tokenline serve $(ARGS)

test: install lint
	$(PYTEST) -m 'not slow'

# The rest: real checkpoints, groups, the CUDA kernels, a browser, installs and deployments.
test-all: install
	sh scripts/install-test-tools $(CURDIR)/.venv/tools
	$(PYTEST) -m 'slow and not exhaustive'

# Each instruction set has lines of its own.
benchmarks-build:
	mkdir -p build
	for target in haswell skylake-avx512 cooperlake native; do \
		$(CXX) -O2 -Wall -march=$$target -pthread benchmarks/ceilings.cpp -o build/ceilings || exit 1; \
	done

# Needs no GPU: runs the kernels in Triton's interpreter, and compiles them for sm_80 and sm_90.
check-cuda: check-cuda-oldest check-cuda-newest

# The interpreter of Triton 3.6 fails with a later NumPy.
check-cuda-oldest: TRITON := 'triton==3.6.*' 'numpy<2.4'
check-cuda-newest: TRITON := triton
check-cuda-oldest check-cuda-newest: check-cuda-%: install
	rm -rf .venv/triton-$*
	$(BIN)/pip install --no-deps --target .venv/triton-$* $(TRITON)
	PYTHONPATH=$(CURDIR)/.venv/triton-$* $(BIN)/pytest --numprocesses 2 --dist worksteal tests/cuda $(ARGS)

# These clients need environments of their own. Those that might call their makers get no network but loopback.
test-clients: install
	sh scripts/install-clients .venv/clients
	CLIENTS=$(CURDIR)/.venv/clients $(BIN)/pytest tests/clients/external.py
	CLIENTS=$(CURDIR)/.venv/clients sh scripts/loopback-only $(BIN)/pytest tests/clients/external_*.py

# GGUF files that llama.cpp itself converts, quantizes and tokenizes.
test-llama-cpp: install
	sh scripts/install-llama-cpp .venv/llama-cpp
	LLAMA_CPP_SOURCE=$(CURDIR)/.venv/llama-cpp/source LLAMA_CPP_BIN=$(CURDIR)/.venv/llama-cpp/programs/bin \
		LLAMA_CPP_VOCABULARIES=$(CURDIR)/.venv/llama-cpp/source/models $(PYTEST) tests/llama_cpp/external_*.py

# Downloads 9 GB, and needs 20 GB of memory. CONFIGS may name a folder of more config.json files to check.
test-models: install
	$(BIN)/pytest tests/gpu_workers/large_models.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(INSTALLED): $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[grpc,tracing,test]' \
		--config-settings cmake.define.TOKENLINE_EMULATED_AVX512=ON
	rm -f .venv/installed-* && touch $@

redis:
	@sh scripts/install-redis
