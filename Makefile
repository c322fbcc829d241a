# Each target sets up what it needs, in a .venv of its own. None needs a GPU.
PYTHON ?= python3
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

BUILDER ?= docker
REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' charts/kuberl/Chart.yaml)
IMAGES ?= operator cpu cuda

.PHONY: help install demo test test-faults test-monitoring test-cluster test-images bench bench-trl bench-operator bench-episodes bench-learning bench-leaks bench-loading bench-sync bench-scale bench-training bench-rows chaos images push test-vllm test-gpu lint format generate check-generated constraints

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) pip
	$(BIN)/python $(INSTALL) --editable '.[train,s3,tracking,operator]' --group dev
	touch $@

# vLLM's wheel asks for a CUDA torch and GPU libraries, which the CPU suite does without.
.venv-vllm/installed: pyproject.toml constraints.txt tests/vllm/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/python $(INSTALL) pip
	$(VLLM_BIN)/python $(INSTALL) --editable '.[train]' --group test --requirement tests/vllm/requirements.txt
	$(VLLM_BIN)/python $(INSTALL) --no-deps vllm
	touch $@

.venv-openenv/installed: tests/support/openenv.txt
	$(PYTHON) -m venv .venv-openenv
	.venv-openenv/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@

.venv-trl/installed: constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python $(INSTALL) 'trl==1.16.*' torch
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

install: .venv/installed ## Set up .venv

demo: install ## Train SmolLM2-135M on the quickstart, into runs/quickstart
	$(BIN)/kuberl run examples/quickstart/job.yaml

test: install .venv-openenv/installed ## Unit and end-to-end tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore=tests/,faults monitoring vllm gpu cluster)

test-faults: install $(STORE) ## Whole jobs that are killed, frozen, scaled, stopped and taken up again
	$(BIN)/pytest --numprocesses 2 tests/faults

test-monitoring: install $(PROMTOOL) ## The alerts in promtool, and the report in Chromium, which must be installed
	$(BIN)/pytest tests/monitoring

test-vllm: .venv-vllm/installed ## The engine contract and the whole loop, on the real vLLM on CPU
	$(VLLM_BIN)/pytest tests/vllm

test-cluster: install $(STORE) $(PROMETHEUS) ## The operator, in a real cluster that this starts (as root), or in $KUBERL_TEST_KUBECONFIG
	tests/cluster/node/run.sh $(BIN)/pytest tests/cluster

test-images: install $(STORE) $(PROMETHEUS) ## Build the operator's and the CPU image with buildah, and run jobs on them (as root; slow)
	tests/cluster/node/images.sh

bench: bench-trl bench-training bench-sync bench-scale ## The benchmarks of speed (slow)

bench-trl: install .venv-trl/installed ## Side by side with TRL, on a GPU if there is one; needs $KUBERL_TEST_DATA/gsm8k
	$(BIN)/python -m benchmarks.versus_trl --trl .venv-trl/bin/python --gsm8k "$$KUBERL_TEST_DATA/gsm8k/train.jsonl"

bench-training: install ## The trainer alone, and its model FLOP utilisation, on a GPU if there is one
	$(BIN)/python -m benchmarks.training

bench-operator: install ## The operator's latency, memory and writes with many jobs (as root)
	tests/cluster/node/run.sh $(BIN)/python -m benchmarks.operator_scale

bench-episodes: install ## The sandbox's overhead, and 1,000 episodes open at once
	$(BIN)/python -m benchmarks.episodes

bench-learning: install ## The quickstart's accuracy when asynchronous, and with dapo, ppo and LoRA (slow)
	$(BIN)/python -m benchmarks.learning

bench-leaks: install ## Each process's memory and open files over 2,000 steps
	$(BIN)/python -m benchmarks.leaks

bench-loading: install ## Each trainer rank's peak memory while it loads a model
	$(BIN)/python -m benchmarks.loading

bench-rows: install ## The time and memory to check a million rows
	$(BIN)/python -m benchmarks.rows

bench-sync: install ## Bytes, stalls, pauses and rates of the weight sync
	$(BIN)/python -m benchmarks.sync

bench-scale: install ## The real coordinator with simulated replicas and trainer
	$(BIN)/python -m benchmarks.scale

chaos: install ## One run through 100 seeded faults (slow)
	$(BIN)/python -m benchmarks.chaos

images: $(IMAGES:%=image-%) ## Build the images, as $REGISTRY/kuberl-*:$TAG

image-operator image-cpu image-cuda: image-%:
	$(BUILDER) build $(BUILD_OPTIONS) --tag $(REGISTRY)/kuberl-$*:$(TAG) $(RECIPE_$*) .
RECIPE_operator := --file images/services.Dockerfile --build-arg EXTRA=operator
RECIPE_cpu := --file images/services.Dockerfile --build-arg EXTRA=train,s3,tracking
RECIPE_cuda := --file images/cuda.Dockerfile

push: ## Push the images
	for image in $(IMAGES); do $(BUILDER) push $(REGISTRY)/kuberl-$$image:$(TAG) || exit; done

test-gpu: install ## CUDA and NCCL tests, which skip where there are too few GPUs
	$(BIN)/pytest tests/gpu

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

check-generated: install
	$(BIN)/python tools/generate.py --check

constraints: ## Pin what is installed now in both environments
	{ echo '# Written by `make constraints`.'; for bin in $(BIN) $(VLLM_BIN); do \
	  $$bin/python -m pip list --format freeze --exclude-editable; done | sed 's/+.*//' | LC_ALL=C sort -fu; } > constraints.txt
