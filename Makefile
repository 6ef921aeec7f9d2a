PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/installed
SELECTED := not slow

.PHONY: test test-slow lint test-node demo down image manifests pictures bench lock

test: lint  ## linters, unit tests, and cluster tests against a real API server on loopback
	@scripts/need openssl cc libseccomp.so.2
	@$(BIN)/python scripts/tools.py cluster checks helm3 >/dev/null
	@$(BIN)/python -m compileall -q core sidecar operator cli  # the tests start these programs hundreds of times
	$(BIN)/pytest -q --numprocesses 4 --dist worksteal -m "$(SELECTED)"

test-slow:  ## the longest cluster tests, such as those of outages, crashes at each step, and Helm
	@$(MAKE) --no-print-directory test SELECTED=slow

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-node: $(VENV)  ## tests/node against the cluster that KUBECONFIG names, or else a throwaway one
	@scripts/need cc
	@$(BIN)/python scripts/tools.py python go java nodejs >/dev/null  # the lab has no route out
	$(if $(KUBECONFIG),,scripts/cluster) $(BIN)/pytest -v tests/node $(ARGS)

demo: $(VENV)  ## a throwaway cluster in which why finds a missing Secret, throttling, a hung mount and an OOM kill
	@scripts/cluster scripts/demo

down: $(VENV)  ## removes the throwaway cluster
	@scripts/cluster down

image:  ## IMAGE=name chooses the repository; prints the name of this very build
	@scripts/image

manifests: $(VENV)  ## the CRDs, install.yaml and the chart, from the records and manifests/base
	$(BIN)/python -m scripts.generate

pictures: $(VENV)  ## docs/pictures, from the recording and the inspection in docs/examples
	$(BIN)/python -m scripts.pictures

bench: $(VENV)  ## what podthaw costs; see docs/performance.md
	@scripts/need cc openssl libseccomp.so.2 prometheus-process-exporter atop /usr/bin/time
	$(BIN)/python -m bench $(ARGS)

lock:  ## needs uv; pins the image, then the command line alone (krew, the action), then development
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --generate-hashes --extra cluster pyproject.toml -o requirements.lock
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --generate-hashes -c requirements.lock pyproject.toml -o requirements-cli.lock
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --all-extras -c requirements.lock pyproject.toml -o requirements-dev.lock

$(VENV): pyproject.toml requirements-dev.lock
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
	  { echo "Missing: Python 3.11 or later with venv (on Debian: python3-venv). PYTHON=... names another."; exit 1; }
	@echo "Installing Python packages into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --requirement requirements-dev.lock
	@$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@
