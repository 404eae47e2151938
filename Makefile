PYTHON ?= python3
TORCH = torch==2.13.0
BIN = .venv/bin
# ARGS may pick tests of one device only, and pytest exits with 5 when it finds none.
NONE_IS_FINE = $(if $(ARGS),|| [ $$? = 5 ])

.PHONY: demo test bench

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS) $(NONE_IS_FINE)
	$(BIN)/pytest -n 2 --dist loadgroup --device cuda $(ARGS) $(NONE_IS_FINE)

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/steps.py $(ARGS)

.venv/%.installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@

# The peers get an environment of their own, so that the tests never depend on them.
.venv-bench/installed: setup.cfg
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q $(TORCH) -e ".[bench]"
	.venv-bench/bin/pip uninstall -qy torchvision  # fastai brings it; nothing here needs it, and it fails on a CPU torch
	touch $@
