# Each target sets up all that it needs in .venv. A C++17 compiler and Python 3.11 or later must be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc tests/cuda_emulator -type f -not -name '*.py*')
SOURCES := $(filter %.h %.cpp %.cu %.cuh,$(NATIVE))

# Each core gets a worker of one thread. A worker takes neighbouring tests, which share fixtures, until it has none left.
WORKERS ?= auto
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal
# Many tests start a Python, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint
demo: $(VENV)/.installed
	$(BIN)/srdw-fast demo

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow'

# The long journeys, every GPU test on the pretend GPU, and the search for races in the CUDA kernels.
test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow
	CUDA_VISIBLE_DEVICES= $(PYTEST) -p pretend_gpu -m gpu
	PYTHON=$(BIN)/python bench/race_check.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --editable .
	rm -f $@-dev
	touch $@

# Tests also run the CUDA sources on an emulator, which a user's build leaves out.
# Each GPU architecture takes long to compile, so this builds one: this machine's, or else the oldest.
$(VENV)/.installed-dev: export CUDAARCHS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo native || echo 75)
$(VENV)/.installed-dev: $(NATIVE) | $(BIN)/pip
	SRDW_FAST_CUDA_EMULATOR=ON $(BIN)/pip install --editable '.[dev]'
	touch $(VENV)/.installed $@
