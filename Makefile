# Each target sets up all that it needs in .venv. A C++17 compiler and Python 3.11 or later must be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc tests/cuda_emulator -type f)

.PHONY: demo test test-slow lint
demo: $(VENV)/.installed
	$(BIN)/srdw-fast demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m 'not slow'

# The long journeys, and then every GPU test on the pretend GPU.
test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -p pretend_gpu -m gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --editable .
	rm -f $@-dev
	touch $@

# Tests also run the CUDA sources on an emulator, which a user's build leaves out.
$(VENV)/.installed-dev: $(NATIVE) | $(BIN)/pip
	SRDW_FAST_CUDA_EMULATOR=ON $(BIN)/pip install --editable '.[dev]'
	touch $(VENV)/.installed $@
