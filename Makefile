PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
CLUSTER_TESTS := $(BIN)/pytest --quiet -m cluster --durations=15
# These have networks of their own, so they can run beside the tests on loopback.
IN_NAMESPACES := tests/deploy/test_submit.py tests/launch/test_nodes.py
# These hold the product to a number of seconds, so they get a core to themselves.
TIMED := tests/launch/test_signals.py tests/tracking/test_outages.py \
	tests/tracking/test_tracked_runs.py
# These keep at most the other core busy.
ON_ONE_CORE := tests/store tests/test_limits.py

.PHONY: demo test test-quick test-slow test-namespaces test-loopback test-timed test-store lint tools \
	gpu-check

demo: .venv/installed
	$(BIN)/distsess demo
	@printf '\nTo have the distsess command in this shell, first run: . $(BIN)/activate\n'

test: test-quick test-slow
	@$(MAKE) --no-print-directory --jobs=2 test-namespaces test-loopback
	@$(MAKE) --no-print-directory --jobs=2 test-timed test-store

test-quick: .venv/installed-dev
	$(BIN)/pytest --quiet -m "not cluster and not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest --quiet -m "slow and not cluster" --numprocesses auto --maxprocesses 4

test-namespaces: .venv/installed-dev
	$(CLUSTER_TESTS) $(IN_NAMESPACES)

test-loopback: .venv/installed-dev
	$(CLUSTER_TESTS) $(addprefix --ignore=,$(IN_NAMESPACES) $(TIMED) $(ON_ONE_CORE))

test-timed: .venv/installed-dev
	$(CLUSTER_TESTS) $(TIMED)

test-store: .venv/installed-dev
	$(CLUSTER_TESTS) $(ON_ONE_CORE)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# In the caller's own Python, since that is where a torch that suits the GPUs is.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(OPTIONS)

# The S3 and Kubernetes servers. Without them, the tests that use them skip.
tools: .tools/bin/weed

.tools/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge \
		seaweedfs etcd kubernetes-server kubernetes-client kustomize docker-compose

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes"
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes"
	$(PIP) --editable ".[dev]"
	@touch $@ .venv/installed
