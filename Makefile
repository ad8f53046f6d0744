PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Packages are compiled as they are first imported, which must then be kept: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench bench-quality bench-retrieval chaos demo docs fuzz kernels lint wheel
.PHONY: test test-keras test-main test-newest test-oldest test-quick

demo: .venv/installed
	$(BIN)/sparseloom demo --out runs/demo

# The tests run more processes than there are cores, so the libraries' idle threads mustn't spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest

# TensorFlow can't share a process with PyTorch, so its tests are a run of their own, beside the other.
test: kernels
	$(MAKE) --jobs 2 --no-print-directory test-main test-keras

test-main:
	$(PYTEST) --numprocesses 3 --dist loadgroup --durations 10

test-keras:
	@output=$$($(PYTEST) -p no:cacheprovider tests/tensornet 2>&1); status=$$?; echo "$$output"; exit $$status

test-quick: kernels
	$(PYTEST) --numprocesses 2 @tests/quick.txt
	$(PYTEST) tests/tensornet/on_keras/test_layers.py

# The quick tests at each end of what pyproject.toml allows. Either Python may be given as a path.
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.14
QUICK_EXTRAS := delta etcd export hdfs serve sklearn tensorboard

test-oldest: INTERPRETER := $(OLDEST_PYTHON)
test-oldest: RESOLUTION := lowest-direct
test-newest: INTERPRETER := $(NEWEST_PYTHON)
test-newest: RESOLUTION := highest
test-oldest test-newest: .venv/installed-dev
	$(BIN)/uv venv --clear --python $(INTERPRETER) .venv-$@
	$(BIN)/uv pip compile --quiet --python .venv-$@ --resolution $(RESOLUTION) --only-binary :all: \
		$(addprefix --extra ,$(QUICK_EXTRAS)) pyproject.toml --output-file .venv-$@/versions.txt
	$(BIN)/uv pip install --quiet --python .venv-$@ --requirement .venv-$@/versions.txt --editable . \
		httpx pandas polars pytest pytest-xdist tensorboard
	NUMBA_CACHE_DIR=$(CURDIR)/build/$@/kernels $(subst $(BIN),.venv-$@/bin,$(PYTEST)) --numprocesses 2 @tests/quick.txt tests/estimators

kernels: .venv/installed-dev
	$(BIN)/sparseloom compile

# The checks change the machine code, so it has a cache of its own. For more: make fuzz FUZZ='--seed 1 --cases 50000'
fuzz: .venv/installed-dev
	PYTHONPATH=tests NUMBA_BOUNDSCHECK=1 NUMBA_OPT=0 NUMBA_CACHE_DIR=build/fuzz/kernels \
		$(BIN)/python tests/scripts/fuzz_parsers.py build/fuzz $(FUZZ)

# Kills, pauses, broken links and failing storage against real jobs. For others: make chaos CHAOS='--seed 1 --faults 500'
chaos: kernels
	PATH=$(CURDIR)/.servers/bin:$$PATH PYTHONPATH=tests OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 \
		$(BIN)/python tests/scripts/chaos.py $(CHAOS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

wheel:
	$(PYTHON) scripts/check_wheel.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# TorchRec asks for the CUDA build of FBGEMM, so the extra has what it needs in place of its own list.
.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps torchrec
	touch $@ .venv/installed

PEERS := .venv-peers/bin/python

bench: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/targets.py --peers $(PEERS) $(BENCH)

# For some of it: make bench-quality QUALITY='adult criteo --sides sparseloom catboost'
bench-quality: kernels .venv-peers/installed
	$(if $(SPARSELOOM_DATA),,$(error Set SPARSELOOM_DATA to the folder of public data, as CONTRIBUTING.md lays it out))
	$(BIN)/python benchmarks/quality.py "$(SPARSELOOM_DATA)" $(QUALITY) --peers $(PEERS)

# For some of it: make bench-retrieval RETRIEVAL=beauty
bench-retrieval: kernels .venv-peers/installed
	$(BIN)/python benchmarks/retrieval.py $(RETRIEVAL) --peers $(PEERS)

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS) -m pip install --quiet --requirement benchmarks/peers.txt
	$(PEERS) -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@
