# Each target installs its dependencies into .venv, from uv.lock and with the Python version in .python-version.
# Pass overrides as ARGS="scale=smoke".
PYTHON ?= python3
VENV ?= .venv
STUDY ?= outputs/study
PUBLISHED ?= docs/results
LOCAL_UV := .tools/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
BIN := $(VENV)/bin
MAIN := $(BIN)/python -m src.main

.PHONY: run test lint tables study publish docs bench lock
.NOTPARALLEL:

run: $(VENV)/.synced-base
	$(MAIN) +experiment=fmnist_buzz $(ARGS)

test: $(VENV)/.synced-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.synced-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tables: $(VENV)/.synced-base
	$(MAIN) +experiment=paper_tables $(ARGS)

# Run the jobs that are not in $(PUBLISHED).
study: $(VENV)/.synced-base
	$(BIN)/python -m scripts.study run $(STUDY) $(PUBLISHED) $(ARGS)

# Add the finished runs in $(STUDY) to $(PUBLISHED), and redraw the figures that the docs link to.
publish: $(VENV)/.synced-base
	$(BIN)/python -m scripts.study publish $(STUDY) $(PUBLISHED)

docs: $(VENV)/.synced-base
	$(BIN)/python -m scripts.generate_api_reference

bench: $(VENV)/.synced-bench
	$(BIN)/python -m benchmarks.run $(ARGS)

# Update uv.lock after an edit to the dependencies in pyproject.toml. ARGS=--upgrade selects the latest releases.
lock: | $(UV)
	$(UV) lock $(ARGS)

$(LOCAL_UV):
	$(PYTHON) -m pip install --quiet --upgrade --target .tools uv

SYNC_OPTIONS_dev := --extra dev
SYNC_OPTIONS_bench := --extra bench --group torchattacks

# --inexact keeps the packages that another target or the user installed.
$(VENV)/.synced-%: pyproject.toml uv.lock .python-version | $(UV)
	UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) sync --quiet --frozen --inexact $(SYNC_OPTIONS_$*)
	touch $@
