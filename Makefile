PYTHON ?= python3
BIN := .venv/bin
# One more than the cores that CI has, since many tests wait on sleeping kernels and on servers.
JOBS ?= 3
INSTALL ?= $(BIN)/pip install -q --no-compile
# Most installed modules are never imported, so each is compiled by the first process that does import it.
unexport PYTHONDONTWRITEBYTECODE
# `make test-oldest OLDEST=backend` runs the slow ones too.
OLDEST ?= backend and not slow_backend

.PHONY: demo test test-oldest lint

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/tunefleet tune tilelang_gemm M=256 N=256 K=256 --trials 8
	$(BIN)/tunefleet best tilelang_gemm M=256 N=256 K=256

test: .venv/installed
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not gpu and not npu"

.venv/oldest: | .venv/installed
	$(INSTALL) --no-deps --target $@ -r tests/oldest.txt

# The tests that touch the compilers' internals, on the oldest versions that tunefleet supports.
test-oldest: .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "$(OLDEST) and not gpu and not npu"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
