PYTHON ?= python3
DATASET ?= captaincook4d
DATA ?= data/$(DATASET)
BIN := .venv/bin

.PHONY: demo test lint export lab figures

demo: .venv/ready
	$(BIN)/lap-nb run --dataset demo --out runs/demo

# One thread for each of two workers is faster than two threads for one. Many tests start
# another Python, which without bytecode would compile torch again.
test: lint
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lap_nb

export: .venv/ready
	$(BIN)/ruff format nbs tests
	$(BIN)/nbdev-export
	rm lap_nb/_modidx.py  # An index for nbdev's documentation site, which we do not build.

lab: .venv/ready
	$(BIN)/jupyter lab --config=.jupyter/server.py --ServerApp.root_dir=. --LabApp.app_settings_dir=.jupyter nbs/tour.ipynb

figures: .venv/ready
	$(BIN)/lap-nb figures --dataset "$(DATASET)" $(if $(filter demo,$(DATASET)),,--data "$(DATA)") --out figures

.venv/ready: settings.ini setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --prefer-binary --constraint constraints.txt --editable ".[dev,vlm]"
	touch $@
