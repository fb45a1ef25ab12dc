PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= build/peers
OLDEST ?= build/oldest

.PHONY: calibration benchmark-sweep benchmark-large benchmark-denoise benchmark-theory demo test test-slow test-oldest lint docs accuracy-more benchmark accuracy

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/priorfit shrink examples/experiments.csv --estimate lift --se se -o build/experiments.csv
	head -n 6 build/experiments.csv

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-slow: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 -m slow

# The oldest Matplotlib calls names that pyparsing 3.3 deprecates, and a warning fails a test.
test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST)/bin/python --resolution lowest-direct \
		--editable '.[test]' 'pyparsing==3.2.*'
	$(OLDEST)/bin/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build -q -W --keep-going docs build/docs
	@echo Open build/docs/index.html

benchmark: $(VENV)/.installed $(PEERS)/bin/Rscript
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/speed.py --rscript $(PEERS)/bin/Rscript

accuracy: $(VENV)/.installed $(PEERS)/bin/Rscript
	$(BIN)/python benchmarks/accuracy.py --rscript $(PEERS)/bin/Rscript

accuracy-more: $(VENV)/.installed-sklearn
	$(BIN)/python benchmarks/calibration.py
	$(BIN)/python benchmarks/dependence.py

calibration: $(VENV)/.installed
	cd tests && $(abspath $(BIN))/python -m calibration

benchmark-denoise: $(VENV)/.installed-benchmark
	$(BIN)/python benchmarks/denoise.py

benchmark-theory: $(VENV)/.installed
	$(BIN)/python benchmarks/theory.py

benchmark-sweep: $(VENV)/.installed
	$(BIN)/python benchmarks/sweep.py $(OPTIONS)

benchmark-large: $(VENV)/.installed-dask
	$(BIN)/python benchmarks/large.py $(JOBS)

$(PEERS)/bin/Rscript:
	micromamba create -y -q -p $(abspath $(PEERS)) -c conda-forge r-base=4.5 r-mixsqp r-ashr r-deconvolver

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# The stem names an extra in pyproject.toml.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[$*]'
	touch $@
