PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard gpu_workers/backends/cpu/native/*)

.PHONY: install serve test lint redis

install: .venv/installed redis

serve: install
	$(BIN)/tokenline serve $(ARGS)

test: install lint
	$(BIN)/pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[test]' \
		--config-settings cmake.define.TOKENLINE_EMULATED_AVX512=ON
	touch $@

redis:
	@sh scripts/install-redis
