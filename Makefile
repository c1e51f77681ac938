# Each target makes its virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(TESTS)
unexport PYTHONDONTWRITEBYTECODE  # Tests and benchmarks start many processes, which would each compile JAX's source.

.PHONY: demo test test-slow test-newest test-all lint docs pictures benchmark benchmark-first benchmark-release gpu-check
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

test-newest: $(VENV)/.has-test
	$(PYTEST) -m "slow or internals"

test-all: $(VENV)/.has-test
	$(PYTEST)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build -q -W -E docs build/docs

pictures: $(VENV)/.has-test
	$(BIN)/python docs/pictures.py

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python examples/benchmarks/run.py $(ROWS)

benchmark-first: $(VENV)/.has-benchmark
	$(BIN)/python examples/benchmarks/first_call.py $(ROWS)

benchmark-release: $(VENV)/.has-benchmark
	$(BIN)/python examples/benchmarks/release.py $(ROWS)

# It installs nothing, so that it runs on a machine without a network.
gpu-check:
	PYTHONPATH=. $(PYTHON) examples/benchmarks/gpu_check.py $(CASES)

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --no-compile -e ".[$*]" $(ALSO)
	touch $@
