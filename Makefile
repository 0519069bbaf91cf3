PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COCO ?= data/coco

.PHONY: install demo test test-slow lint bench docs

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: $(VENV)/.installed
	$(BIN)/ocl-data convert shapes --out outputs
	DATASET_PREFIX=outputs $(BIN)/python scripts/train.py dataset=shapes \
		recipe=slot_attention_shapes dataset.batch_size=16 dataset.num_workers=0

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -m slow -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd scripts && $(abspath $(BIN))/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache *.py
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks --coco $(COCO) $(ARGS)

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict
