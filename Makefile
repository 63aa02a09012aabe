PYTHON ?= python3
VENV ?= .venv

.PHONY: run test test-slow lint docs models

run: $(VENV)/.run
	$(VENV)/bin/python -m experiments.glyphs

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -q -n 2

test-slow: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -q -n 2 -m slow

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.dev
	$(VENV)/bin/sphinx-build -q --fail-on-warning -c docs . build/manual

DRAWINGS = $(VENV)/bin/python -m experiments.omniglot --pixels=drawing --eval_on=val --validations=0
DEMO = $(DRAWINGS) --ways=3 --join_support --notransductive

models: $(VENV)/.run
	$(DRAWINGS) --run_dir=runs/omniglot --algo=protonet --network=conv4 --ways=20 --steps=2000
	$(DEMO) --run_dir=runs/reptile --algo=reptile --steps=8000
	$(DEMO) --run_dir=runs/pretrained --algo=pretrain --head=finetune --steps=2500 --outer_lr=0.005 \
		--train_ways=60 --train_queries=0 --bn_momentum=0 --inner_lr=0.1 --eval_inner_steps=5
	for name in omniglot reptile pretrained; do \
		$(VENV)/bin/python -c "import metajax; metajax.export('runs/$$name', 'metajax/shipped/$$name.npz')"; \
	done

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.run
