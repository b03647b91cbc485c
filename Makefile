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

# Records a small model, tunes its kernels, and runs it again with the winners. All that it writes is in build/demo.
demo: export TUNEFLEET_STORE = build/demo/store.db
demo: .venv/installed
	rm -rf build/demo
	$(BIN)/tunefleet record -o build/demo/model.rec -- $(BIN)/python examples/model/train.py
	$(BIN)/tunefleet tune build/demo/model.rec
	$(BIN)/tunefleet export -o build/demo/tuned.json
	$(BIN)/tunefleet run --table build/demo/tuned.json -- $(BIN)/python examples/model/train.py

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
