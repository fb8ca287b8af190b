PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.installed
# Kernels and commands that the tests start must come from this environment too.
export PATH := $(BIN):$(PATH)

.PHONY: help demo test test-slow lint lab test-real test-install bench screenshot pins

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	"$(BIN)/python" -m compileall -q capkit
	touch $@

demo: $(READY) ## Go from a day's log to a decision on the sandbox, and write the reports
	rm -rf runs/demo
	mkdir -p runs/demo
	"$(BIN)/python" data/demo_day.py runs/demo/log.jsonl
	"$(BIN)/capkit" sample runs/demo/log.jsonl -o runs/demo/s.jsonl --size 120 > /dev/null
	"$(BIN)/papermill" notebooks/replay.ipynb runs/demo/replay.ipynb --no-progress-bar --log-level WARNING \
		-p sample runs/demo/s.jsonl -p config data/demo.toml -p run_dir runs/demo/replay
	"$(BIN)/papermill" notebooks/eval.ipynb runs/demo/eval.ipynb --no-progress-bar --log-level WARNING \
		-p tasks data/tasks.jsonl -p config data/demo.toml -p run_dir runs/demo/eval \
		-p replay_run runs/demo/replay
	@"$(BIN)/capkit" report runs/demo/replay.ipynb > /dev/null
	@"$(BIN)/capkit" report runs/demo/eval.ipynb > /dev/null
	@echo "Open runs/demo/eval.html first. The evidence behind it is in runs/demo/replay.html."

# Many tests wait on a server or a kernel, so four workers keep two cores busy.
test: $(READY) ## Run the tests, offline
	"$(BIN)/pytest" -q -n 4 --dist worksteal -m "not slow"

test-slow: $(READY) ## Run the sweeps over every recording, fault and seed, offline
	"$(BIN)/pytest" -q -n 3 --dist worksteal -m slow

lint: $(READY) ## Check style and types
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

lab: $(READY) ## Open the notebooks in JupyterLab
	"$(BIN)/jupyter" lab notebooks

test-real: $(READY) ## Test against LiteLLM, Portkey, TensorZero and llama.cpp (needs npm and micromamba)
	"$(BIN)/python" tests/real/install.py
	"$(BIN)/pytest" -q tests/real

test-install: $(READY) ## Test clean installs, the manual's commands and a browser (needs micromamba and Chromium)
	"$(BIN)/pytest" -q tests/install

bench: $(READY) ## Measure speed side by side with the alternatives; ONLY=replay picks one part
	"$(BIN)/python" tests/bench/run.py $(ONLY)

screenshot: demo ## Remake the README's picture (needs Chromium)
	"$(BIN)/python" tests/install/browser.py runs/demo/eval.html docs/report.png

pins: ## Pin the newest versions that pyproject.toml allows
	rm -rf .venv
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --editable '.[dev]'
	"$(BIN)/python" -m pip freeze --exclude-editable > constraints.txt
