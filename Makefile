PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, every process that a test starts would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint docs gpu-check

demo: .venv/core
	$(BIN)/everlearn demo

# One thread each: the tests' tensors are tiny, and the workers already fill the cores.
test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

# The tests that drive a model's cache and the hub's, on the oldest supported Transformers. That hub has no pytest plug-in.
test-oldest: .venv/oldest
	PYTHONPATH=.venv/oldest OMP_NUM_THREADS=1 $(BIN)/pytest -q -p no:huggingface_hub \
		tests/models/test_engine.py tests/models/test_generator.py tests/models/test_partial_cache.py

gpu-check: .venv/dev
	$(BIN)/python benchmarks/gpu_check.py

docs: .venv/dev
	$(BIN)/zensical build --strict --clean

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@ .venv/core

.venv/oldest: constraints-oldest.txt .venv/dev
	rm -rf $@
	$(BIN)/python -m pip install -q --no-compile --no-deps --target $@ -r constraints-oldest.txt
