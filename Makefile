# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
PEERS ?= .venv-peers
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: test quick calibrate lint docs demo bench bench-against gpu

test: .venv/.installed
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2 $(ARGS)

# The folders and files whose tests are short. They take under a minute together.
QUICK := transitions target warmup univariate export particles compiler/test_decisions.py \
	compiler/test_pointwise.py kernels/test_known_answers.py kernels/test_edges.py \
	driver/test_checkpoint.py diagnostics/test_estimator.py

quick: .venv/.installed
	$(MAKE) test ARGS="$(addprefix tests/,$(QUICK)) $(ARGS)"

calibrate: .venv/.installed
	CALIBRATE=1 $(ONE_THREAD) $(BIN)/python -m pytest -n auto tests/proof $(ARGS)
	PYTHONMALLOC=debug $(ONE_THREAD) $(BIN)/python -m pytest -n auto tests/compiler
	STACK_KB=512 $(ONE_THREAD) $(BIN)/python -m pytest -n auto tests/compiler

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/.installed
	$(BIN)/python docs/build_api.py

demo: .venv/.installed
	$(BIN)/python -m models.demo $(ARGS)

bench: .venv/.installed $(PEERS)/.installed
	$(BIN)/python -m benchmarks --peers $(PEERS) $(ARGS)

bench-against: .venv/.installed
	$(BIN)/python -m benchmarks.revisions $(REV) $(ARGS)

gpu: .venv/.installed $(PEERS)/.installed
	$(BIN)/python -c 'import torch; torch.zeros(1, device="cuda")'
	DEVICE=cuda $(BIN)/python -m pytest tests/device
	$(PEERS)/bin/python -m pip install --quiet --constraint benchmarks/peers.txt 'jax[cuda12]'
	$(BIN)/python -m benchmarks.gpu --peers $(PEERS) $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

# The peers live apart, pinned to the releases that were measured, with their own llvmlite.
$(PEERS)/.installed: benchmarks/peers.txt
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@
