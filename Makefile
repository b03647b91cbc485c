PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 2

.PHONY: demo test lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/tunefleet tune tilelang_gemm M=256 N=256 K=256 --trials 8
	$(BIN)/tunefleet best tilelang_gemm M=256 N=256 K=256

test: .venv/installed
	$(BIN)/pytest -q -n $(JOBS) -m "not gpu and not npu"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
