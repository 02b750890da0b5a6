# `make test`, `make demo`, `make bench` and `make lint` set up .venv when they need to.
# If pyenv lacks the version in .python-version, python3 fails here or is the system's older one.
# Outside the checkout it is the user's default.
PYTHON ?= $(shell python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null || cd /; \
  python3 -c 'import sys; print(sys.executable)')
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(shell find csrc -type f) CMakeLists.txt pyproject.toml
NATIVE := $(shell find csrc tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# What pip installs for torch, such as TORCH=torch==2.11.0, and further arguments for torch's
# installation and for the build.
TORCH ?= torch
TORCH_FLAGS ?=
BUILD_FLAGS ?=
# Arguments for `python -m bench`, such as BENCH="--full --device cuda".
BENCH ?=

.PHONY: demo bench test lint sanitize install-check oldest-cuda-check gpu-check

demo: $(VENV)/.installed
	$(BIN)/otflow demo

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(BENCH)

# The workers share the cores, so OpenMP's idle threads must not spin.
test: $(VENV)/.development
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

sanitize: sanitize-address sanitize-thread

sanitize-%: $(VENV)/.development
	PATH="$(abspath $(BIN)):$$PATH" scripts/sanitize.sh $*

install-check:
	scripts/install_check.sh python3.15

# Compiles the kernels for sm_75 without optimization, which takes a tenth of a full build.
oldest-cuda-check:
	! command -v nvcc || nvcc -std=c++20 -arch=sm_75 --cubin --Ofast-compile=max --Werror=all-warnings \
	  -Icsrc -DOTFLOW_TARGET=cuda -DOTFLOW_THREAD_BLOCKS csrc/solver/target.cu -o /dev/null

# Uses the packages that $(PYTHON) already has, and no network.
gpu-check:
	PYTHON="$(PYTHON)" scripts/gpu_check.sh

$(BIN)/python:
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install "$(TORCH)" $(TORCH_FLAGS)
	$(BIN)/pip install --editable . $(BUILD_FLAGS)
	touch $@

$(VENV)/.bench: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install "$(TORCH)" $(TORCH_FLAGS)
	$(BIN)/pip install --editable ".[bench]" $(BUILD_FLAGS)
	touch $@ $(VENV)/.installed

$(VENV)/.development: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install "$(TORCH)" $(TORCH_FLAGS)
	$(BIN)/pip install --editable ".[dev]" $(BUILD_FLAGS)
	touch $@ $(VENV)/.bench $(VENV)/.installed
