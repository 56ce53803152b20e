# Relative, because make splits a path at its spaces.
BIN := .conda/bin
# One process per core with one torch thread each. A test file stays in one process, which builds its fixtures once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 16 --dist loadfile

.PHONY: demo test test-quick lint env

demo: env
	$(BIN)/dgod demo

test: env
	$(PYTEST)

test-quick: env
	$(PYTEST) -m "not slow"

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env:
	@bash scripts/build_environment.sh
