PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
CLUSTER_TESTS := $(BIN)/pytest --quiet -m "cluster and not long" --durations=15
# These have networks of their own, so they can run beside the tests on loopback.
IN_NAMESPACES := tests/deploy/test_submit.py tests/launch/test_nodes.py tests/launch/environment
# These hold the product to a number of seconds, so they get a core to themselves.
TIMED := tests/launch/test_signals.py tests/tracking/test_outages.py \
	tests/tracking/test_tracked_runs.py
# These keep at most the other core busy.
ON_ONE_CORE := tests/store tests/test_limits.py

.PHONY: demo test test-quick test-slow test-namespaces test-loopback test-timed test-store test-long \
	lint tools docs gpu-check test-ray fuzz image image-check

demo: .venv/installed
	$(BIN)/distsess demo
	@printf '\nTo have the distsess command in this shell, first run: . $(BIN)/activate\n'

test: test-slow
	@$(MAKE) --no-print-directory --jobs=2 test-namespaces test-loopback
	@$(MAKE) --no-print-directory --jobs=2 test-timed test-store test-quick

test-quick: .venv/installed-dev
	$(BIN)/pytest --quiet -m "not cluster and not slow"

# With IN_MEMORY=/dev/shm, their many commits need not wait for a disk.
test-slow: .venv/installed-dev
	PYTEST_DEBUG_TEMPROOT=$(IN_MEMORY) $(BIN)/pytest --quiet -m "slow and not cluster" \
		--numprocesses auto --maxprocesses 4 --override-ini tmp_path_retention_policy=failed

test-namespaces: .venv/installed-dev
	$(CLUSTER_TESTS) $(IN_NAMESPACES)

test-loopback: .venv/installed-dev
	$(CLUSTER_TESTS) $(addprefix --ignore=,$(IN_NAMESPACES) $(TIMED) $(ON_ONE_CORE))

test-timed: .venv/installed-dev
	$(CLUSTER_TESTS) $(TIMED)

test-store: .venv/installed-dev
	$(CLUSTER_TESTS) $(ON_ONE_CORE)

test-long: .venv/installed-dev
	$(BIN)/pytest --quiet -m long

# As in `make test-ray RAY=2.59.0`.
test-ray: build/ray-$(RAY)/installed
	$(<D)/bin/ray --version
	$(<D)/bin/python -m pytest --quiet --durations=8 -m each_ray

# Ten minutes for each parser, or as in `make --jobs=2 fuzz OPTIONS="--seconds 60"`.
fuzz: $(addprefix fuzz-,cntk_text cntk_binary libsvm dssm durations run_folder pods)

fuzz-%: .venv/installed-fuzz
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz $* $(OPTIONS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build

# In the caller's own Python, since that is where a torch that suits the GPUs is.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(OPTIONS)

IMAGE ?= distsess:latest
BUILDAH ?= buildah

image:
	$(BUILDAH) build --layers --file deploy/Dockerfile --tag $(IMAGE) \
		$(if $(BASE),--build-arg BASE=$(BASE)) \
		$(if $(TORCH_INDEX),--build-arg TORCH_INDEX=$(TORCH_INDEX)) $(OPTIONS) .

image-check:
	container=$$($(BUILDAH) from --pull-never $(IMAGE)) && trap '$(BUILDAH) rm $$container' EXIT && \
		$(BUILDAH) run $(OPTIONS) $$container python -c "$$(cat deploy/check_image.py)"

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

.venv/installed-fuzz: .venv/installed-dev
	$(PIP) --editable ".[fuzz]"
	@touch $@

# Another Ray, in a thin environment that finds everything else in .venv.
build/ray-%/installed: .venv/installed-dev
	$(BIN)/python -m venv --without-pip $(@D)
	echo $(CURDIR)/.venv/lib/*/site-packages >"$$(echo $(@D)/lib/*/site-packages)/shared.pth"
	$(@D)/bin/python -m pip install --quiet --editable . "ray[train,default]==$*"
	ln -sf $(CURDIR)/$(BIN)/torchrun $(@D)/bin/
	@touch $@
