PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup eval test lint
setup: .venv/.installed

# Where no CUDA toolkit is installed, NVIDIA's own nvcc wheels stand in.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -c 'from harness.build.toolchain import cuda_home; raise SystemExit(cuda_home() is None)' \
		|| $(BIN)/pip install --quiet --editable '.[nvcc]'
	touch $@

eval: setup
	$(BIN)/python run_eval.py $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
