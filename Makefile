# Each target makes .venv if it has to, and installs what it needs at the versions in constraints.txt.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet --constraint constraints.txt

.PHONY: serve demo test lint test-clients test-engines docs pins

serve: .venv/engine.stamp  # make serve MODEL=Qwen/Qwen3-8B ARGS="--recover 1"
	@exec $(BIN)/burstgate serve $(MODEL) $(ARGS)

demo: .venv/gateway.stamp
	@$(BIN)/python -m demo

test: .venv/dev.stamp  # make test ARGS="tests/parsers -k harmony"
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-clients: .venv/dev.stamp
	cd tests/gateway/dialects/node && npm ci --no-audit --no-fund
	$(BIN)/pytest tests/gateway/dialects -m "node or not node" $(ARGS)

test-engines: .venv/dev.stamp
	bash tests/engine_adapter/install_engines.sh
	$(BIN)/pytest -m engines $(ARGS)

docs: .venv/dev.stamp  # rewrites docs/settings.md from gateway/settings.py
	$(BIN)/python -m tests.support.settings_page > docs/settings.md

pins:  # rewrites constraints.txt from what is installed
	{ echo '# The tested versions. `make pins` rewrites this file.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

$(BIN)/python:
	$(if $(PYTHON),,$(error burstgate needs Python 3.11 or later. Name one with PYTHON=))
	$(PYTHON) -m venv .venv

.venv/gateway.stamp: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the gateway into .venv"
	@$(INSTALL) --editable . openai
	@touch $@

.venv/engine.stamp: .venv/gateway.stamp
	@echo "Installing torch and the hosted engine's other libraries, which takes a few minutes"
	@$(INSTALL) --editable '.[engine]'
	@touch $@

.venv/dev.stamp: .venv/engine.stamp requirements-dev.txt
	@echo "Installing the test tools"
	@$(INSTALL) --requirement requirements-dev.txt
	@touch $@
