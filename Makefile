# Every target does its own set-up. Use another interpreter with: make test PYTHON=python3.13
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PEERS = .cache/peers
OLDEST = .cache/oldest
MCP_SERVERS = .cache/mcp
MCP_VERSION = 2026.8.31
WITH_OLLAMA = $(BIN)/python scripts/private_ollama.py

.PHONY: demo live test test-oldest lint test-system test-live fixtures bench

demo: $(VENV)/.base
	@$(BIN)/ollama-agent demo

live: $(VENV)/.base
	@$(BIN)/python scripts/live.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

# A quick set of tests, on the oldest versions that pyproject.toml allows.
test-oldest: $(OLDEST)/.done
	$(OLDEST)/bin/pytest -q -n 2 tests/testing tests/evals/test_verdicts.py tests/loop/test_run.py \
		tests/tools/test_schemas.py tests/formats/test_vcr.py tests/cli/test_show.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ollama_agent

# Needs chromium, nginx, curl and npm on PATH.
test-system: $(VENV)/.dev $(PEERS)/ollama/.done $(PEERS)/langchain/.done $(PEERS)/openai/.done $(MCP_SERVERS)/.$(MCP_VERSION)
	$(BIN)/pytest -q -n 2 -m system

# Needs chromium and nginx too.
test-live: $(VENV)/.dev
	$(WITH_OLLAMA) $(BIN)/pytest -q -m live

fixtures: $(VENV)/.dev
	$(WITH_OLLAMA) $(BIN)/pytest -q tests/test_examples.py tests/test_docs.py --ollama-record=all

# Each client is measured in an environment that holds only what it needs.
bench: $(VENV)/.dev $(PEERS)/ollama/.done $(PEERS)/langchain/.done
	$(PYTHON) -m venv $(PEERS)/ours
	$(PEERS)/ours/bin/pip install -q .
	$(BIN)/python benchmarks/speed.py $(PEERS)
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/proxy.py
	$(BIN)/python benchmarks/review.py

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install -q -e '.[all,dev]'
	@touch $@

$(OLDEST)/.done: pyproject.toml scripts/oldest.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . hypothesis pytest-httpx pytest-xdist requests $$($(PYTHON) scripts/oldest.py)
	@touch $@

$(PEERS)/%/.done: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	@touch $@

$(MCP_SERVERS)/.$(MCP_VERSION):
	mkdir -p $(@D)
	npm install --silent --prefix $(@D) --no-save --no-package-lock --no-audit --ignore-scripts \
		@modelcontextprotocol/server-everything@$(MCP_VERSION) \
		@modelcontextprotocol/server-filesystem@$(MCP_VERSION)
	@touch $@
