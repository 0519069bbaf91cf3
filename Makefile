PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COCO ?= data/coco
OLDEST_LIGHTNING := 2.5.0

.PHONY: install demo test test-slow test-oldest-lightning lint bench bench-windows docs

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

$(VENV)/oldest-lightning: pyproject.toml | $(VENV)/.installed-dev
	$(BIN)/python -m pip install --upgrade --no-deps --target $@ \
		pytorch-lightning==$(OLDEST_LIGHTNING) lightning==$(OLDEST_LIGHTNING)
	touch $@

test-oldest-lightning: export PYTHONPATH := $(abspath $(VENV))/oldest-lightning
test-oldest-lightning: $(VENV)/.installed-dev $(VENV)/oldest-lightning
	$(BIN)/python -c 'import pytorch_lightning as pl; assert pl.__version__ == "$(OLDEST_LIGHTNING)"'
	$(BIN)/python -m pytest -q -n 2 --dist loadfile tests/datasets

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd scripts && $(abspath $(BIN))/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache *.py
	$(BIN)/lint-imports

$(VENV)/.installed-peers: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --editable '.[peers]'
	touch $@

bench: $(VENV)/.installed-peers
	$(BIN)/python -m benchmarks --coco $(COCO) $(ARGS)

# LeRobot pins other versions of torch and PyAV. Its decoder needs FFmpeg's shared libraries.
$(VENV)/lerobot/.installed: | $(VENV)/.installed-dev
	$(BIN)/uv venv --clear --python 3.11 $(@D)
	$(BIN)/uv pip install --python $(@D)/bin/python lerobot==0.4.4
	touch $@

bench-windows: $(VENV)/.installed-peers $(VENV)/lerobot/.installed
	$(BIN)/python -m benchmarks --coco $(COCO) --only Windows \
		--lerobot $(VENV)/lerobot/bin/python $(ARGS)

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict
