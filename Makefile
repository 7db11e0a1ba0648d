PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PACKAGES := common cache extract train infer

.PHONY: demo test lint benchmark

demo: .venv/installed
	$(BIN)/python cli.py demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

# mypy cannot follow setup.cfg's mapping of this folder to `reelqa`, so it reads it through a link of that name.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/source && ln -sfn "$(CURDIR)" .venv/source/reelqa
	cd .venv/source && ../bin/mypy --config-file reelqa/setup.cfg $(PACKAGES:%=-p reelqa.%) -m reelqa.cli

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/run.py

.venv/installed: setup.cfg
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: setup.cfg
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/installed
