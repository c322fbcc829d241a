# Each target sets up what it needs, in a .venv of its own. None needs a GPU.
PYTHON ?= python3
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
VLLM_INSTALL := -m pip install --quiet --constraint constraints-vllm.txt

BUILDER ?= docker
REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' charts/kuberl/Chart.yaml)
IMAGES ?= operator cpu cuda sglang
# Whole jobs that `make test` leaves to `make test-recipes`, to stay quick.
RECIPE_TESTS := $(foreach name,recipes agents distillation images going_on installed,tests/e2e/test_$(name).py)

.PHONY: help install demo test test-recipes test-faults test-monitoring test-models test-architectures test-oldest test-cluster test-slurm test-ray test-images bench bench-trl bench-operations bench-operator bench-episodes bench-learning bench-learning-vllm bench-layouts bench-leaks bench-loading bench-sync bench-scale bench-training bench-rows bench-starting bench-asynchrony chaos images push test-vllm test-sglang test-gpu oracles lint format generate check-generated constraints check-constraints

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) pip
	$(BIN)/python $(INSTALL) --editable '.[train,s3,gcs,tracking,operator]' --group dev
	touch $@

# vLLM needs another torch and an older transformers, so it has pins of its own.
.venv-vllm/installed: pyproject.toml constraints-vllm.txt
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/python $(VLLM_INSTALL) pip
	$(VLLM_BIN)/python $(VLLM_INSTALL) --editable '.[vllm]' --group test
	touch $@

# SGLang's own pins need a GPU. On a CPU it runs over vLLM's packages, with those that it needs in their place.
.venv-sglang/installed: tests/support/sglang.txt .venv-vllm/installed
	$(PYTHON) -m venv --without-pip .venv-sglang
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv-vllm/lib/*/site-packages)')" >$$(echo .venv-sglang/lib/*/site-packages)/vllm.pth
	.venv-sglang/bin/python -m pip install --quiet --no-deps --no-compile --ignore-installed --requirement $<
	touch $@

# The lower bounds are read from pyproject.toml. What depends on them is left unpinned.
OLDEST := $(shell sed -En 's/^ *"(torch|transformers)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
.venv-oldest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest
	grep -Ev '^(torch|triton|nvidia|cuda|setuptools|transformers|tokenizers|huggingface|kernels)' constraints.txt >.venv-oldest/pins.txt
	.venv-oldest/bin/python $(INSTALL) pip
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/pins.txt --editable '.[train]' --group test $(OLDEST)
	touch $@

.venv-openenv/installed .venv-verifiers/installed: .venv-%/installed: tests/support/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@

# The last release of verl with its example tools and interactions, and one with function tools.
VERL := .cache/verl-0.7.0 .cache/verl-0.9.1
$(VERL): | .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ verl==$(@:.cache/verl-%=%)

.venv-trl/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python $(INSTALL) pip
	.venv-trl/bin/python $(INSTALL) --group trl
	touch $@

STORE := .cache/seaweedfs/bin/weed
$(STORE):
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/seaweedfs --channel conda-forge seaweedfs=4.18

# Debian's Prometheus cannot discover pods, and conda-forge's has no promtool.
PROMETHEUS := .cache/prometheus/bin/prometheus
$(PROMETHEUS):
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/prometheus --channel conda-forge prometheus=2.34.0

PROMTOOL := .cache/promtool/usr/bin/promtool
$(PROMTOOL):
	mkdir -p .cache/promtool && cd .cache/promtool && apt-get download --quiet prometheus && dpkg --extract *.deb . && rm *.deb

# Unpacked and not installed, which would start daemons on this machine.
SLURM := .cache/slurm/usr/bin/sbatch
$(SLURM):
	mkdir -p .cache/slurm && cd .cache/slurm \
	  && apt-get download --quiet slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 libmunge2 \
	  && for package in *.deb; do dpkg --extract $$package . && rm $$package; done

install: .venv/installed ## Set up .venv

demo: install ## Train SmolLM2-135M on the quickstart, into runs/quickstart
	$(BIN)/kuberl run examples/quickstart/job.yaml

test: install .venv-openenv/installed $(VERL) ## Unit and end-to-end tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(RECIPE_TESTS:%=--ignore=%) \
	  $(addprefix --ignore=tests/,faults monitoring models architectures vllm sglang gpu cluster launchers)

test-recipes: install .venv-verifiers/installed ## Whole jobs with each algorithm, agents and images, runs that go on, and an installed copy
	$(BIN)/pytest --numprocesses 2 $(RECIPE_TESTS)

test-faults: install $(STORE) ## Whole jobs that are killed, frozen, scaled, stopped and taken up again
	$(BIN)/pytest --numprocesses 2 tests/faults

test-monitoring: install $(PROMTOOL) ## The alerts in promtool, and the report in Chromium, which must be installed
	$(BIN)/pytest tests/monitoring

test-models: install ## The main families of models, the compiled trainer, and a published model, which it downloads
	$(BIN)/pytest --numprocesses 2 tests/models

test-architectures: install ## Every type of causal language model that transformers knows, made tiny (slow)
	HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 2 tests/architectures

test-oldest: .venv-oldest/installed ## What touches models, on the oldest torch and transformers that pyproject.toml allows
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile $(OLDEST_TESTS)
OLDEST_TESTS := tests/e2e/test_architectures.py \
  $(foreach name,attention classifier collective conversation embedded_engine memory norms stored trainer trial vision,tests/test_$(name).py)

test-vllm: .venv-vllm/installed ## The engine contract and the whole loop, on the real vLLM on CPU
	$(VLLM_BIN)/pytest --numprocesses 2 --dist loadscope tests/vllm

test-sglang: .venv-sglang/installed ## The engine contract and the whole loop, on the real SGLang on CPU
	.venv-sglang/bin/python -m pytest --numprocesses 2 --dist loadscope tests/sglang

test-cluster: install $(STORE) $(PROMETHEUS) ## The operator, in a real cluster that this starts (as root), or in $KUBERL_TEST_KUBECONFIG
	tests/cluster/node/run.sh $(BIN)/pytest tests/cluster

test-slurm: install $(SLURM) ## Jobs under a real slurmctld and two slurmd, which this starts (as root)
	tests/launchers/network.sh $(BIN)/pytest tests/launchers/test_slurm.py

test-ray: install ## Jobs on a real Ray cluster, which this starts (as root)
	tests/launchers/network.sh $(BIN)/pytest tests/launchers/test_ray.py

test-images: install $(STORE) $(PROMETHEUS) ## Build the operator's and the CPU image with buildah, and run jobs on them (as root; slow)
	tests/cluster/node/images.sh

bench: bench-trl bench-training bench-sync bench-scale ## The benchmarks of speed (slow)

bench-trl: install .venv-trl/installed ## Side by side with TRL, on a GPU if there is one; needs $KUBERL_TEST_DATA/gsm8k
	$(BIN)/python -m benchmarks.versus_trl --trl .venv-trl/bin/python --gsm8k "$$KUBERL_TEST_DATA/gsm8k/train.jsonl"

bench-training: install ## The trainer alone, and its model FLOP utilisation, on a GPU if there is one
	$(BIN)/python -m benchmarks.training

bench-operations: install ## The operations and collectives that the trainer launches for a token; needs no GPU
	$(BIN)/python -m benchmarks.operations

bench-operator: install ## The operator's latency, memory and writes with many jobs (as root)
	tests/cluster/node/run.sh $(BIN)/python -m benchmarks.operator_scale

bench-episodes: install ## The sandbox's overhead, and 1,000 episodes open at once
	$(BIN)/python -m benchmarks.episodes

bench-learning: install ## The quickstart's accuracy when asynchronous, and with dapo, ppo and LoRA (slow)
	$(BIN)/python -m benchmarks.learning

bench-learning-vllm: .venv-vllm/installed ## The quickstart's accuracy through the real vLLM on CPU (slow)
	$(VLLM_BIN)/python -m benchmarks.learning vllm

bench-leaks: install ## Each process's memory and open files over 2,000 steps
	$(BIN)/python -m benchmarks.leaks

bench-loading: install ## Each trainer rank's peak memory while it loads a model
	$(BIN)/python -m benchmarks.loading

bench-layouts: install ## What a trainer rank keeps for the backward pass under each layout
	$(BIN)/python -m benchmarks.layouts

bench-rows: install ## The time and memory to check a million rows
	$(BIN)/python -m benchmarks.rows

bench-starting: install ## The seconds until a run's first step, and until a manifest's error
	$(BIN)/python -m benchmarks.starting

bench-asynchrony: install ## What maxStaleness gains on a real model whose environment takes time
	$(BIN)/python -m benchmarks.asynchrony

bench-sync: install ## Bytes, stalls, pauses and rates of the weight sync
	$(BIN)/python -m benchmarks.sync

bench-scale: install ## The real coordinator with simulated replicas and trainer
	$(BIN)/python -m benchmarks.scale

chaos: install ## One run through 300 seeded faults (slow)
	$(BIN)/python -m benchmarks.chaos

images: $(IMAGES:%=image-%) ## Build the images, as $REGISTRY/kuberl-*:$TAG

image-operator image-cpu image-cuda image-sglang: image-%:
	$(BUILDER) build $(BUILD_OPTIONS) --tag $(REGISTRY)/kuberl-$*:$(TAG) $(RECIPE_$*) .
RECIPE_operator := --file images/services.Dockerfile --build-arg EXTRA=operator
RECIPE_cpu := --file images/services.Dockerfile --build-arg EXTRA=train,s3,gcs,tracking
RECIPE_cuda := --file images/cuda.Dockerfile
RECIPE_sglang := --file images/sglang.Dockerfile

push: ## Push the images
	for image in $(IMAGES); do $(BUILDER) push $(REGISTRY)/kuberl-$$image:$(TAG) || exit; done

# With no GPU every test skips, so vLLM need not be installed.
GPU_VENV := $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),.venv-vllm,.venv)
test-gpu: $(GPU_VENV)/installed ## CUDA, NCCL and vLLM tests, which skip where there are too few GPUs
	$(GPU_VENV)/bin/pytest tests/gpu

lint: install check-generated ## ruff, mypy, import-linter, and that generated files are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install ## Apply ruff's fixes and format
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: install ## Write the gRPC stubs, the CRD, the JSON Schema, the dashboards and the two reference pages
	$(BIN)/python tools/generate.py

# verl needs an older transformers than KubeRL does.
oracles: ## Compute tests/data/oracles.json again, with verl in a .venv of its own
	$(PYTHON) -m venv .venv-verl
	.venv-verl/bin/python -m pip install --quiet verl==0.9.1 $(shell grep ^torch= constraints.txt)
	.venv-verl/bin/python tools/oracles.py tests/data/oracles.json

check-generated: install
	$(BIN)/python tools/generate.py --check

# uv asks the package index alone, so a wheel that lies on this machine cannot hide a conflict.
RESOLVE := $(BIN)/uv pip compile pyproject.toml --quiet --no-config --no-annotate --python-platform x86_64-manylinux_2_36 \
  --custom-compile-command 'make constraints'
# Each is pinned for the Python of its image.
NEEDS_constraints.txt := --extra train --extra s3 --extra gcs --extra tracking --extra operator --group dev --group trl
NEEDS_constraints-vllm.txt := --extra vllm --extra s3 --extra gcs --extra tracking --group test
PYTHON_constraints.txt := 3.11
PYTHON_constraints-vllm.txt := 3.12
PINS := constraints.txt constraints-vllm.txt

constraints: ## Pin what pyproject.toml needs, with .venv's uv. A pin that still fits stays, unless it is in $UPGRADE
	$(foreach pins,$(PINS),$(RESOLVE) $(NEEDS_$(pins)) --python-version $(PYTHON_$(pins)) $(UPGRADE:%=--upgrade-package %) --output-file $(pins) &&) true

check-constraints: $(PINS:%=check-%) ## That the pins are complete, and resolve for every extra and both images

$(PINS:%=check-%): check-%: install
	$(RESOLVE) $(NEEDS_$*) --constraint $* --python-version $(PYTHON_$*) | diff $* -
	$(RESOLVE) $(NEEDS_$*) --constraint $* --python-version $(filter-out $(PYTHON_$*),3.11 3.12) >/dev/null
