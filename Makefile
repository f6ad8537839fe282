PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M
GPU_PYTHON ?= 3.12
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LLAMA := $(CURDIR)/build/llama
# Two processes, each taking whole files, since a file's tests share kernels and workers. Idle threads
# must sleep: spinning for work, those of one process would take the other's core.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --durations 15

.PHONY: setup run test test-avx2 test-triton test-old-triton test-old-transformers test-wheel test-git-install llama test-llama test-tenstorrent lint gpu-check gpu-deps

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# convert never overwrites, so each run gets a folder of its own. OPTIONS are convert's.
run: setup
	$(BIN)/twinyoke convert $(MODEL) --out build/$(notdir $(MODEL))-$$(date +%Y%m%d-%H%M%S) $(OPTIONS)

test: setup
	$(PYTEST) --ignore tests/kernels/test_ahead_of_time.py --ignore tests/tenstorrent

# These choose their own targets, or check what does not depend on the instruction set.
ANY_TARGET := $(addprefix tests/kernels/test_,ahead_of_time jit simd streams) \
	$(addprefix tests/attention/test_,api kinds module processes)

test-avx2: setup
	TWINYOKE_CPU=avx2 $(PYTEST) -m "not gpu" $(ANY_TARGET:%=--ignore %.py) \
		--deselect tests/attention/test_distributed.py::test_the_example \
		tests/kernels tests/attention tests/devices tests/ggml/test_host_device.py \
		tests/fused/test_results.py tests/linalg/test_svd_results.py tests/models/test_captured.py

# Every Triton kernel is compiled for two GPUs, which takes minutes unless the user's cache has it.
test-triton: setup
	$(BIN)/python -m pytest tests/kernels/test_ahead_of_time.py

# The oldest Triton supported, which comes with torch 2.11, accepts less than later ones.
test-old-triton: setup
	old=$$($(BIN)/python tests/prepare_oldest.py triton) && \
		PYTHONPATH=$$old $(BIN)/python -m pytest tests/kernels/test_ahead_of_time.py

# Without the data, it leaves out converting a pretrained model, which takes minutes.
test-old-transformers: setup
	old=$$($(BIN)/python tests/prepare_oldest.py transformers) && \
		TWINYOKE_DATA= PYTHONPATH=$$old $(PYTEST) -p no:huggingface_hub -m "not gpu" \
		tests/models tests/cli/test_commands.py tests/cli/test_generate.py

# Each installs into a new environment outside the checkout, and runs the commands there.
test-wheel: setup
	$(BIN)/python tests/installed.py wheel

test-git-install: setup
	$(BIN)/python tests/installed.py git

# It needs cmake and a C++ compiler.
llama: setup
	$(BIN)/python tests/prepare_llama.py

# A few files have most of the work here, so the processes share their tests.
PYTEST_LLAMA := TWINYOKE_LLAMA=$(LLAMA) PYTHONPATH=$(LLAMA)/python $(PYTEST) --dist worksteal

test-llama: llama
	$(PYTEST_LLAMA) -m llama --ignore tests/ggml/test_tenstorrent.py tests/ggml

# On the vendor's simulator: the kernels, and the ggml device in llama.cpp. Tiles are too small for torch's threads.
test-tenstorrent: llama
	OMP_NUM_THREADS=1 $(PYTEST_LLAMA) tests/ggml/test_tenstorrent.py tests/tenstorrent

# It installs nothing: PYTHON must already have a CUDA build of torch. See docs/operators/gpu.md.
gpu-check:
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu-deps$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu_check.py

# What GPU images often lack, fetched here for a machine with no network.
gpu-deps:
	$(PYTHON) -m pip install --quiet --upgrade --no-compile --target build/gpu-deps --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 pydantic platformdirs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
