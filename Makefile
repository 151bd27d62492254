# Each target installs its own dependencies, and requires only Python 3.15.
PYTHON ?= $(shell python3.15 -c "" 2>/dev/null && echo python3.15 || echo python3)
BIN := .venv/bin
ENVIRONMENT := .venv/.python-3.15
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check \
	--only-binary :all: --no-compile --constraint constraints.txt
FIGURES := .tools/figures.json
# Adds Node to a recipe's PATH, installing it first if it is missing or too old.
WITH_NODE := node=$$($(BIN)/python -c 'from benchmarks.harness.tools import ensure_node; print(ensure_node())') \
	&& export PATH="$(CURDIR)/$(BIN):$$node:$$PATH" &&
DASHBOARD := examples/dashboard/node_modules/.package-lock.json
CLIENTS := tests/clients/node_modules/.package-lock.json

.PHONY: run dashboard test lint test-slow test-clients bench chart schema graphiql

run: .venv/.run
	$(BIN)/salesgraph serve --demo

dashboard: .venv/.run $(DASHBOARD)
	@$(WITH_NODE) cd examples/dashboard && npm run --silent demo

# The tests start many processes, each of which would otherwise compile the source again
# where PYTHONDONTWRITEBYTECODE is set.
test: lint
	$(BIN)/python -m compileall -q salesgraph schema resolvers storage
	$(BIN)/pytest -n 3

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p salesgraph -p benchmarks
	$(BIN)/mypy examples/offline_sync.py
	@# Strawberry's `field(description=...)` decorator is untyped.
	$(BIN)/mypy --allow-untyped-decorators examples/extend
	$(BIN)/lint-imports

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

test-clients: .venv/.dev $(DASHBOARD) $(CLIENTS)
	@$(WITH_NODE) cd tests/clients && npm test

# Pass options in BENCH, as in: make bench BENCH="--workloads Tree --rounds 1"
bench: .venv/.dev
	mkdir -p $(dir $(FIGURES))
	$(BIN)/python -m benchmarks compare --json $(FIGURES) $(BENCH)

chart: .venv/.run
	$(BIN)/python -m benchmarks chart $(FIGURES) docs/performance.svg

# Write to a temporary file first, so that a failure leaves the committed file intact.
schema: .venv/.run
	$(BIN)/salesgraph schema > .venv/schema.graphql
	mv .venv/schema.graphql schema.graphql

# GraphiQL 4 and React 18 are the last releases with UMD builds, which need no bundler.
VENDOR := salesgraph/web/assets/vendor
graphiql: .venv/.run
	$(WITH_NODE) mkdir -p .tools/graphiql && cd .tools/graphiql && rm -f *.tgz \
		&& npm pack --silent graphiql@4.1.2 @graphiql/plugin-explorer@4.0.6 react@18.3.1 react-dom@18.3.1
	$(call unpack,graphiql-4,dist/index.umd.js,graphiql.js)
	$(call unpack,graphiql-4,dist/style.css,graphiql.css)
	$(call unpack,graphiql-4,LICENSE,LICENSE.graphiql)
	$(call unpack,graphiql-plugin-explorer,dist/index.umd.js,explorer.js)
	$(call unpack,graphiql-plugin-explorer,dist/style.css,explorer.css)
	$(call unpack,react-18,umd/react.production.min.js,react.js)
	$(call unpack,react-18,LICENSE,LICENSE.react)
	$(call unpack,react-dom,umd/react-dom.production.min.js,react-dom.js)
unpack = tar -xzOf .tools/graphiql/$(1)*.tgz package/$(2) > $(VENDOR)/$(3)

# The file name includes the Python version, so that an older virtual environment is replaced.
$(ENVIRONMENT):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "salesgraph requires Python 3.15 or later, which $(PYTHON) is not." \
			"Install it from https://www.python.org/downloads/ and run: make PYTHON=python3.15" >&2; \
		exit 1; }
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.run: pyproject.toml constraints.txt | $(ENVIRONMENT)
	$(INSTALL) --editable '.[mcp]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(ENVIRONMENT)
	$(INSTALL) --editable '.[dev]'
	@# Compile in parallel, which pip does not. Some packages ship intentionally invalid files.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch .venv/.run $@

%/node_modules/.package-lock.json: %/package-lock.json | .venv/.run
	$(WITH_NODE) cd $* && npm ci --no-audit --no-fund
