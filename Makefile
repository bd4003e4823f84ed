# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: study test lint wheel bench clean

study: $(VENV)/.user
	$(BIN)/fastopt study $(ARGS)

# Idle OpenMP and BLAS threads sleep at once, or they would spin on the other process's core.
test: $(VENV)/.developer
	OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.developer
	VENV=$(VENV) PYTHON=$(PYTHON) bash .ci/wheel

bench: $(VENV)/.developer
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.user: pyproject.toml Makefile | $(BIN)/python
	$(INSTALL) --editable ".[plot]"
	touch $@

$(VENV)/.developer: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-dev.txt --editable ".[plot,dask]"
	touch $@
