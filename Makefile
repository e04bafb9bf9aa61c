# Each target makes .venv if it has to, and installs what it needs at the versions in constraints.txt.
# Those have no wheels for a Python after 3.14, so a newer python3 is passed over.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
PIP := -m pip install --disable-pip-version-check --quiet
INSTALL := $(BIN)/python $(PIP) --constraint constraints.txt
RESOLVE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command 'make pins'
SYSTEM := $(shell uname -s)

ENGINE ?= auto
# Give the path of a vllm of your own, and none is installed.
VLLM ?= .venv/vllm/bin/vllm
SERVE := $(BIN)/burstgate serve $(MODEL) $(ARGS)
SERVE_VLLM := $(BIN)/python -m deploy.serve_vllm $(VLLM) $(or $(MODEL),'') $(ARGS)
# A recipe that spells out the MAKE variable is run even under --dry-run.
BUILD := $(MAKE) --silent --no-print-directory

.PHONY: serve install demo test lint test-clients test-engines test-models test-tools docs pins
# Without its venv package, Debian's Python fails after it has made .venv/bin/python, with no pip.
.DELETE_ON_ERROR:

ifeq ($(ENGINE),auto)
serve: .venv/gateway.stamp  # make serve MODEL=Qwen/Qwen3-8B ARGS="--recover 1"
	@engine=$$($(BIN)/python -m deploy.choose_engine $(MODEL) $(ARGS)) || exit; \
	if [ "$$engine" = vllm ]; then $(BUILD) $(VLLM) && exec $(SERVE_VLLM); \
	elif [ "$$engine" = llamacpp ]; then exec $(SERVE); \
	else $(BUILD) .venv/engine.stamp && exec $(SERVE); fi
else ifeq ($(ENGINE),hosted)
serve: .venv/engine.stamp
	@exec env BURSTGATE_ENGINE=hosted $(SERVE)
else ifeq ($(ENGINE),vllm)
serve: .venv/gateway.stamp $(VLLM)  # make serve ENGINE=vllm MODEL=openai/gpt-oss-20b
	@exec $(SERVE_VLLM)
else
serve: .venv/gateway.stamp  # make serve ENGINE=sglang=http://127.0.0.1:8001
	@exec $(BIN)/burstgate serve $(MODEL) --engine '$(ENGINE)' $(ARGS)
endif

install: .venv/gateway.stamp  # the gateway alone, with no torch

demo: .venv/gateway.stamp
	@$(BIN)/python -m demo

test: .venv/dev.stamp  # make test ARGS="tests/parsers -k harmony"
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-clients: .venv/dev.stamp
	cd tests/gateway/apis/node && npm ci --no-audit --no-fund
	$(BIN)/pytest tests/gateway/apis -m "node or not node" $(ARGS)

test-engines: .venv/dev.stamp
	PYTHON="$(CURDIR)/$(BIN)/python" bash tests/engine_adapter/install_engines.sh
	$(BIN)/pytest -m engines $(ARGS)

test-models: .venv/dev.stamp
	PYTHON="$(CURDIR)/$(BIN)/python" bash tests/engine_adapter/install_engines.sh vllm
	$(BIN)/pytest -m models $(ARGS)

test-tools: .venv/dev.stamp
	PYTHON="$(CURDIR)/$(BIN)/python" bash tests/engine_adapter/install_engines.sh vllm
	PYTHON="$(CURDIR)/$(BIN)/python" sh tests/gateway/apis/install_operator_tools.sh
	$(BIN)/pytest tests/gateway/apis/test_operator_tools.py -m node $(ARGS)

docs: .venv/dev.stamp  # rewrites docs/reference/settings.md from gateway/settings.py
	$(BIN)/python -m tests.support.settings_page > docs/reference/settings.md

# The pins are resolved for every platform, since what is installed here may not suit another.
# Those that still fit are kept. To move one:  make pins ARGS="--upgrade-package torch"
pins: | $(BIN)/python
	$(INSTALL) uv
	$(RESOLVE) pyproject.toml requirements-dev.txt --all-extras --output-file constraints.txt $(ARGS)
	echo 'vllm; sys_platform == "linux"' | $(RESOLVE) - --output-file constraints-vllm.txt $(ARGS)

$(BIN)/python:
	$(if $(PYTHON),,$(error burstgate needs Python 3.11 to 3.14. Name one with PYTHON=))
	$(PYTHON) -m venv .venv

.venv/gateway.stamp: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the gateway into .venv"
	@$(INSTALL) --editable . openai python-dotenv
	@touch $@

.venv/engine.stamp: .venv/gateway.stamp
	@echo "Installing torch and the hosted engine's other libraries, which takes a few minutes"
ifneq ($(TORCH_INDEX),)
	@$(INSTALL) --no-deps --index-url '$(TORCH_INDEX)' torch
else ifeq ($(SYSTEM),Linux)
	@echo "PyPI's torch brings about 3 GB of CUDA libraries. With no NVIDIA card you can skip them:"
	@echo "press Ctrl-C, and add TORCH_INDEX=URL, the index URL that pytorch.org gives for the CPU."
endif
	@$(INSTALL) --editable '.[engine]'
	@touch $@

.venv/dev.stamp: .venv/engine.stamp requirements-dev.txt
	@echo "Installing the test tools"
	@$(INSTALL) --editable '.[otel,redis]' --requirement requirements-dev.txt
	@touch $@

# vLLM pins its own torch and much else, so it cannot share the gateway's environment.
.venv/vllm/bin/vllm: constraints-vllm.txt | $(BIN)/python
	$(if $(filter Linux,$(SYSTEM)),,$(error PyPI's vLLM needs Linux. Name a build of your own with VLLM=PATH))
	@echo "Installing vLLM into .venv/vllm. It is several gigabytes, and needs an NVIDIA GPU"
	@$(BIN)/python -m venv .venv/vllm
	@.venv/vllm/bin/python $(PIP) --constraint constraints-vllm.txt vllm
	@touch $@
