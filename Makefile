# Each target sets up what it needs, in .venv or .venv-vllm. None needs root or a GPU.
PYTHON ?= python3
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: help install demo test test-vllm test-gpu lint format generate check-generated constraints

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) pip
	$(BIN)/python $(INSTALL) --editable '.[train,operator]' --group dev
	touch $@

# vLLM's wheel asks for a CUDA torch and GPU libraries, which the CPU suite does without.
.venv-vllm/installed: pyproject.toml constraints.txt tests/vllm/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/python $(INSTALL) pip
	$(VLLM_BIN)/python $(INSTALL) --editable '.[train]' --group test --requirement tests/vllm/requirements.txt
	$(VLLM_BIN)/python $(INSTALL) --no-deps vllm
	touch $@

install: .venv/installed ## Set up .venv

demo: install ## Train SmolLM2-135M on the quickstart, into runs/quickstart
	$(BIN)/kuberl run examples/quickstart/job.yaml

test: install ## Unit and end-to-end tests
	$(BIN)/pytest --ignore tests/vllm --ignore tests/gpu

test-vllm: .venv-vllm/installed ## The engine contract and the whole loop, on the real vLLM on CPU
	$(VLLM_BIN)/pytest tests/vllm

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

generate: install ## Write the gRPC stubs and the RLJob reference
	$(BIN)/python tools/generate.py

check-generated: install
	$(BIN)/python tools/generate.py --check

constraints: ## Pin what is installed now in both environments
	{ echo '# Written by `make constraints`.'; for bin in $(BIN) $(VLLM_BIN); do \
	  $$bin/python -m pip list --format freeze --exclude-editable; done | sed 's/+.*//' | LC_ALL=C sort -fu; } > constraints.txt
