PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 2

.PHONY: demo test test-oldest lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/python -m compileall -q tunefleet
	touch $@

demo: .venv/installed
	$(BIN)/tunefleet tune tilelang_gemm M=256 N=256 K=256 --trials 8
	$(BIN)/tunefleet best tilelang_gemm M=256 N=256 K=256

test: .venv/installed
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not gpu and not npu"

# The tests that touch the compilers' internals, on the oldest versions that tunefleet supports.
test-oldest: .venv/installed
	test -d .venv/oldest || $(BIN)/pip install -q --no-deps --target .venv/oldest -r tests/oldest.txt
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "backend and not gpu and not npu"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
