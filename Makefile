PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 2
# pip would compile on one core, and packages' own tests too. Some packages ship files that are not valid Python.
COMPILE := -$(BIN)/python -m compileall -qq -j0 -x '/(tests|3rdparty)/'
# `make test-oldest OLDEST=backend` runs the slow ones too.
OLDEST ?= backend and not slow_backend

.PHONY: demo test test-oldest lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	$(COMPILE) .venv/lib tunefleet
	touch $@

demo: .venv/installed
	$(BIN)/tunefleet tune tilelang_gemm M=256 N=256 K=256 --trials 8
	$(BIN)/tunefleet best tilelang_gemm M=256 N=256 K=256

test: .venv/installed
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not gpu and not npu"

.venv/oldest: | .venv/installed
	$(BIN)/pip install -q --no-compile --no-deps --target $@ -r tests/oldest.txt
	$(COMPILE) $@

# The tests that touch the compilers' internals, on the oldest versions that tunefleet supports.
test-oldest: .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "$(OLDEST) and not gpu and not npu"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
