PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-integration test-gpu peers lint bench docs tutorial refresh manifest losses reproduce scorecard

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,cluster]"
	touch $@

run: install
	$(BIN)/rnnbench run memory-scaling

test: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not integration"

test-integration: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m integration

test-gpu: install
	RNNBENCH_TEST_GPU=1 $(BIN)/pytest -q -n auto --maxprocesses 12 tests/gpu

.peers/installed: benchmarks/peers.txt benchmarks/layer_peers.txt | install
	rm -rf .peers
	$(BIN)/pip install --quiet --no-deps --target .peers $(addprefix --requirement ,$^)
	touch $@

peers: .peers/installed
	PYTHONPATH=.peers $(BIN)/pytest -q -k test_matches_outside_code

.release/installed: | install
	rm -rf .release && mkdir -p .release/source
	git archive 1190df2 | tar -x -C .release/source
	$(BIN)/pip install --quiet --no-deps --target .release .release/source
	touch $@

bench: install
ifneq ($(ONLY),gpu)
	$(MAKE) .peers/installed .release/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/pip install --quiet --no-deps dnc==1.1.0
endif
	PYTHONPATH=.peers $(BIN)/python -m benchmarks $(ONLY)

reproduce: install
	$(BIN)/python -m scripts.reproduce $(ONLY) $(if $(SAVE),--save)

scorecard: install
	$(BIN)/python -m scripts.scorecard $(ONLY) $(if $(FORCE),--force) $(if $(STABILITY),--stability)

docs: install
	$(BIN)/python -m scripts.docs

tutorial: install
	$(BIN)/python -m scripts.tutorial $(ONLY)

refresh: install
	$(BIN)/python -m scripts.refresh $(if $(FORCE),--force)

manifest: install
	$(BIN)/python -m scripts.manifest

losses: install
	$(BIN)/python -m scripts.losses $(if $(FORCE),--force)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
