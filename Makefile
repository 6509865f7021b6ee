PYTHON ?= python3
BIN := .venv/bin
# Files start in the order of collection, which puts the long ones first: see tests/conftest.py.
PARALLEL := --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: setup eval test test-all lint compat-env test-compat
setup: .venv/.installed

# TORCH=2.9 chooses that release of torch. Where no CUDA toolkit is installed, NVIDIA's own nvcc wheels stand in, if they
# suit this torch.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(if $(TORCH),'torch==$(TORCH).*') --editable '.[dev]'
	$(BIN)/python -c 'from harness.build.toolchain import wants_nvcc_wheels; raise SystemExit(wants_nvcc_wheels())' \
		|| $(BIN)/pip install --quiet --editable '.[nvcc]'
	touch $@

eval: setup
	$(BIN)/python run_eval.py $(ARGS)

test: setup
	$(BIN)/pytest $(PARALLEL) -m 'not slow' $(ARGS)

test-all: setup
	$(BIN)/pytest $(PARALLEL) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests in a conda-forge environment with the oldest versions that are supported, or others: see docs/environments.md.
CONDA ?= micromamba
PY ?= 3.10
COMPAT_TORCH = $(or $(TORCH),2.8)
NVCC ?= 12.8
COMPAT ?= .compat/python$(PY)-torch$(COMPAT_TORCH)
IN_COMPAT = $(CONDA) run --prefix '$(abspath $(COMPAT))'

compat-env: $(COMPAT)/.installed

$(COMPAT)/.installed: pyproject.toml
	test -d '$(COMPAT)/conda-meta' || $(CONDA) create --yes --quiet --prefix '$(abspath $(COMPAT))' \
		--override-channels --channel conda-forge python=$(PY) pip cuda-nvcc=$(NVCC)
	$(IN_COMPAT) python -m pip install --quiet 'torch==$(COMPAT_TORCH).*' --editable '.[dev]'
	touch $@

test-compat: compat-env
	$(IN_COMPAT) python -m pytest $(PARALLEL) $(ARGS)
