# Each target first makes a virtual environment in $(VENV), from $(PYTHON), if there is none.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --quiet --no-compile -c constraints.txt
PYTEST := "$(BIN)/python" -m pytest -n $(WORKERS) --dist loadfile
# The legaliser's operations and the real networks again, on the stand-in for NVIDIA's driver.
STAND_IN := $(PYTEST) --device cuda --stand-in tests/export/kernels/test_cpu_networks.py -k "not vulkan" \
	$(filter-out %_gpu.py,$(wildcard tests/export/legalise/test_*.py))
PACKAGES := cli export runtime train
DEMO := artifacts/poisson

export PATH := $(BIN):$(PATH)
# Python compiles the modules that are used, once. That is far quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs gpu-bundle test test-slow test-exhaustive test-all lint format install install-dev clean

## Export the Poisson PINN for CPU, CUDA and HIP, train it without JAX, print its error and plot it.
demo: install
	"$(BIN)/pinnion" export examples/poisson.py:program -o $(DEMO) --target cpu:host,cuda,hip:gfx90a --overwrite
	"$(BIN)/pinnion" train $(DEMO) --seconds 10
	"$(BIN)/python" examples/poisson_error.py $(DEMO)
	"$(BIN)/pinnion" plot $(DEMO) -o $(DEMO).png

## Write build/gpu-bundle, which checks and times pinnion on a GPU machine: make gpu-bundle ARGS="--target hip:gfx942".
gpu-bundle: install
	"$(BIN)/python" benchmarks/gpu/gpu_bundle.py $(ARGS)

## Write docs/api.md from the docstrings.
docs: install
	"$(BIN)/python" docs/make_api.py

## The quick tests. ARGS goes to pytest: make test ARGS="-k tables".
test: install-dev
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

## The rest of what CI runs. These are long, so a worker takes the next that is free.
## The solves get new workers, since they can take three times as long in ones that have run all the rest.
test-slow: install-dev
	$(PYTEST) --dist worksteal -m "slow and not exhaustive" --ignore tests/train $(ARGS)
	$(PYTEST) --dist worksteal -m "slow and not exhaustive" tests/train $(ARGS)
	$(STAND_IN) -m "not slow and not exhaustive" $(ARGS)

## What does not fit into CI: the longest solves, and every case on the stand-in GPUs, and compiled for every GPU.
test-exhaustive: install-dev
	$(PYTEST) --dist worksteal -m exhaustive $(ARGS)
	$(STAND_IN) -m "slow or exhaustive" $(ARGS)

test-all: test test-slow test-exhaustive

## Style, layers and types. Their tools do not know setuptools' package-dir, so they read the source through links.
lint: install-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p .mypy_cache/source/pinnion
	ln -sf $(PACKAGES:%=../../../%) .mypy_cache/source/pinnion
	cd .mypy_cache/source && "$(BIN)/lint-imports" ../../pyproject.toml --no-cache
	cd .mypy_cache/source && "$(BIN)/mypy" --config-file ../../pyproject.toml --cache-dir .. $(PACKAGES:%=-p pinnion.%)

format: install-dev
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else \
		"pinnion needs Python 3.11 to 3.13. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv "$(VENV)" || { rm -f "$@"; exit 1; }

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	@echo "Installing pinnion, JAX and IREE into $(VENV) (about a minute)"
	$(INSTALL) -e .
	@touch "$@"

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	@echo "Installing pinnion and its test tools into $(VENV) (about a minute)"
	$(INSTALL) -e ".[dev,mesh,mpi,netcdf,numba,onnx,torch]"
	@touch "$@" "$(VENV)/.installed"

## Remove what the tools made. Artifacts and the virtual environment stay.
clean:
	rm -rf build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
