# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
# Each worker has one core. Tests of threads start their own, and `test-full` uses them throughout.
ONE_THREAD := OMP_NUM_THREADS=1
ECOSYSTEM ?= $(VENV)/ecosystem
LOADER_PEER ?= .venv-loader
FUZZ_CALLS ?= 200
PYTORCH_SUITE ?= ../shared/suites/pytorch_suite.py
# TOSA's validator and reference model pin an older NumPy, so they live apart.
export TOSA_TOOLS ?= $(abspath $(VENV)-tosa)
# The tests start hundreds of processes, which should not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-quick test-full test-cuda test-cuda-headers check-cuda bench-cuda test-ecosystem test-ecosystem-quick test-pytorch-samples test-tools fuzz lint stubs api docs bench bench-calls bench-graphs bench-onnx bench-compile bench-transforms bench-embedding bench-int8 bench-chart bench-checkpoints bench-loader bench-operators

train: $(VENV)/digits.installed
	$(BIN)/rillflow train $(ARGS)

test: $(VENV)/dev.installed $(TOSA_TOOLS)/bin/tosa-opt
	$(ONE_THREAD) $(PYTEST) $(ARGS)

test-quick: $(VENV)/dev.installed $(TOSA_TOOLS)/bin/tosa-opt
	$(PYTEST) -m "not slow and not hub" $(ARGS)

test-full: $(VENV)/dev.installed $(TOSA_TOOLS)/bin/tosa-opt
	$(PYTEST) --full --fuzz-calls=singles $(ARGS)

# On a real GPU. `make test` runs these tests too, on fakes.
test-cuda: $(VENV)/dev.installed
	$(BIN)/python -m pytest tests/cuda/test_cupy.py --cuda --collect-only >/dev/null
	$(MAKE) $(VENV)/cuda.installed
	$(BIN)/python -m pytest -q tests/cuda --cuda --full $(ARGS)

# The wheels are large, so CI does not install them.
test-cuda-headers: $(VENV)/dev.installed $(VENV)/cuda.installed
	$(BIN)/python -m pytest -q tests/cuda -k "headers or h100" $(ARGS)

# Tests and benchmarks for five minutes on a real GPU, with one report in build/cuda-report.txt.
check-cuda: $(VENV)/dev.installed $(VENV)/cuda.installed
	$(BIN)/python scripts/check_cuda.py $(ARGS)

test-ecosystem: $(VENV)/dev.installed $(ECOSYSTEM)-full/ready
	$(BIN)/python -m pytest -q tests/ecosystem --ecosystem=$(ECOSYSTEM)-full/bin/python $(ARGS)

test-ecosystem-quick: $(VENV)/dev.installed $(ECOSYSTEM)/ready
	$(BIN)/python -m pytest -q tests/ecosystem --ecosystem=$(ECOSYSTEM)/bin/python -m "not slow" $(ARGS)

# The driver is no part of this repository, so CI does not run it.
test-pytorch-samples: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet expecttest
	$(BIN)/python scripts/pytorch_samples.py $(PYTORCH_SUITE) $(ARGS)

test-tools: $(TOSA_TOOLS)/bin/tosa-opt $(ECOSYSTEM)/ready

fuzz: $(VENV)/dev.installed
	$(PYTEST) tests/ops/test_fuzz.py --full --fuzz-calls=$(FUZZ_CALLS) $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python scripts/stubs.py --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/dev.installed
	$(BIN)/python scripts/stubs.py

api: $(VENV)/dev.installed
	$(BIN)/python -m scripts.public_api

docs: $(VENV)/docs.installed
	$(BIN)/python -m scripts.manual build/docs
	$(BIN)/zensical build --strict --clean --config-file build/docs/mkdocs.yml

bench: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_training.py $(ARGS)

bench-calls: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_small_calls.py $(ARGS)

bench-graphs: $(VENV)/dev.installed $(VENV)/peers.installed
	$(BIN)/python benchmarks/compare_graphs.py $(ARGS)

bench-onnx: $(VENV)/dev.installed $(VENV)/peers.installed $(ECOSYSTEM)/ready
	$(BIN)/python benchmarks/compare_onnx.py $(ECOSYSTEM)/bin/python $(ARGS)

bench-compile: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_compile.py $(ARGS)

bench-cuda: $(VENV)/dev.installed $(VENV)/cuda.installed
	$(BIN)/python benchmarks/compare_cuda.py $(ARGS)

bench-transforms: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_transforms.py $(ARGS)

bench-embedding: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_embedding.py $(ARGS)

bench-int8: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_int8.py $(ARGS)

bench-chart: $(VENV)/peers.installed
	$(BIN)/python benchmarks/chart.py build/training.json build/graphs.json --to docs/speed.svg

bench-checkpoints: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_checkpoints.py $(ARGS)

bench-operators: $(VENV)/dev.installed
	$(BIN)/python benchmarks/compare_operators.py $(ARGS)

bench-loader: $(VENV)/dev.installed $(LOADER_PEER)/installed
	$(BIN)/python benchmarks/compare_loading.py $(LOADER_PEER)/bin/python $(ARGS)

# torchvision needs another PyTorch than the tests do.
$(LOADER_PEER)/installed:
	$(PYTHON) -m venv $(LOADER_PEER)
	$(LOADER_PEER)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 timm==1.0.32
	touch $@

$(TOSA_TOOLS)/bin/tosa-opt:
	$(PYTHON) -m venv $(TOSA_TOOLS)
	$(TOSA_TOOLS)/bin/python -m pip install --quiet --no-compile 'tosa-tools==2026.11.0'

$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	touch $@

# Other people's libraries, with no PyTorch beside them. CI installs only the quick ones.
$(ECOSYSTEM)/ready: $(wildcard tests/ecosystem/requirements/quick*.txt)
$(ECOSYSTEM)-full/ready: $(wildcard tests/ecosystem/requirements/*.txt)
$(ECOSYSTEM)/ready $(ECOSYSTEM)-full/ready: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile --editable . $(addprefix -r ,$(filter-out %-no-deps.txt %.toml,$^))
	$(@D)/bin/pip install -q --no-compile --no-deps $(addprefix -r ,$(filter %-no-deps.txt,$^))
	touch $@
