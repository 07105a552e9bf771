PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-quick lint tools

demo: .venv/installed
	$(BIN)/distsess demo

# Tests with servers and signals go one at a time, since some of them watch the clock.
test: test-quick
	$(BIN)/pytest -m cluster

test-quick: .venv/installed-dev
	$(BIN)/pytest -m "not cluster" --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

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
