# Every target sets up what it needs under .venvs/. Only `make browser` installs anything outside the checkout.
#   plain  grpo-launch and the development tools, without torch
#   stack  the pinned training stack, for the demo, the tests and runs on the CPU
#   gpu    grpo-launch[gpu], for `make launch` on a machine with GPUs
PLAIN := .venvs/plain
STACK := .venvs/stack
GPU := .venvs/gpu
PINS := tests/requirements/stack.txt
PINS_2025 := tests/requirements/stack-2025.txt

PYTHON ?= $(shell scripts/find-python.sh)
HAS_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 ^GPU)

# Compiling only what gets imported, once, is much quicker than compiling all of torch and vLLM.
INSTALL := -m pip install --quiet --no-compile --disable-pip-version-check
unexport PYTHONDONTWRITEBYTECODE

# These reach the shell as variables, so that a path stays a path whatever it holds.
override RECIPE := $(value RECIPE)
override GPUS := $(value GPUS)
export RECIPE GPUS

.PHONY: confirm-bugs slurm-test equivalence bench gpu-check browser findings accuracy help demo plan launch test test-all test-quick chaos lint format clean has-recipe

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# Using it

demo: $(STACK)/.train ## Plan a run for two 24 GB GPUs, then train a small model here
	@scripts/demo.sh $(STACK)/bin

# A plan follows the installed releases, so it is made where `make launch` runs, once that is set up.
LAUNCH_READY := $(if $(HAS_GPU),$(GPU)/.gpu,$(STACK)/.train)
PLAN_READY := $(or $(wildcard $(LAUNCH_READY)),$(PLAIN)/.dev)

plan: has-recipe $(PLAN_READY) ## Show a recipe's plan: RECIPE=file.yaml [GPUS=8xH100] [ARGS='--fix none']
	@$(dir $(PLAN_READY))bin/grpo-launch "$$RECIPE" --dry-run $${GPUS:+--gpus "$$GPUS"} $(ARGS)

launch: has-recipe $(LAUNCH_READY) ## Plan, correct and train: RECIPE=file.yaml [ARGS='--max_steps 10']
	@PATH="$$PWD/$(dir $(LAUNCH_READY))bin:$$PATH" grpo-launch "$$RECIPE" $(ARGS)

# It runs from the checkout, in the first Python that has torch. Only if none has, and a GPU is there, is one set up.
ifneq ($(filter gpu-check,$(MAKECMDGOALS)),)
CANDIDATES := $(if $(filter file,$(origin PYTHON)),$(if $(wildcard $(GPU)/.gpu),$(GPU)/bin/python) python3) "$(PYTHON)"
HAS_TORCH := -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null
TORCH_PYTHON := $(shell for python in $(CANDIDATES); do "$$python" $(HAS_TORCH) && echo "$$python" && break; done)
endif
CHECK_READY := $(if $(TORCH_PYTHON),,$(if $(HAS_GPU),$(GPU)/.gpu))

gpu-check: $(CHECK_READY) ## Run trials on this machine's GPUs, beside the plan: [ARGS='--only colocate']
	@PYTHONPATH="$$PWD/launcher:$$PWD/scripts$${PYTHONPATH:+:$$PYTHONPATH}" \
		"$(or $(TORCH_PYTHON),$(if $(CHECK_READY),$(GPU)/bin/python),$(PYTHON))" -m gpu_check $(ARGS)

has-recipe:
	@test -n "$$RECIPE" || { echo "Name a recipe, as in: make plan RECIPE=recipes/demo-zero3.yaml" >&2; exit 2; }

# Working on it

# A file's tests stay together, as they share real runs. Many wait on timeouts, so three workers suit even two cores.
# Each may hold several GB.
IN_PARALLEL := --numprocesses 3 --dist loadfile

define lint
	$(1)/bin/ruff check
	$(1)/bin/ruff format --check
	$(1)/bin/mypy
	$(1)/bin/lint-imports --no-cache --no-logo
endef

test: $(STACK)/.test $(STACK)/.2025 ## Run ruff, mypy and the tests, real training included: [ARGS='-k server']
	$(call lint,$(STACK))
	$(STACK)/bin/pytest $(IN_PARALLEL) --require-stack -m 'not slow' $(ARGS)

test-all: $(STACK)/.test $(STACK)/.2025 ## Also repeat the real runs on more releases and settings
	$(call lint,$(STACK))
	$(STACK)/bin/pytest $(IN_PARALLEL) --require-stack $(ARGS)

browser: ## Install Chromium with apt-get, as root. Without a browser, the tests of the plan's page are skipped
	@scripts/get-browser.sh

test-quick: $(PLAIN)/.dev ## Run the tests that need neither torch nor the network
	$(PLAIN)/bin/pytest $(IN_PARALLEL) -m 'not stack and not network' $(ARGS)

slurm-test: $(STACK)/.test ## Run the example job script under a real Slurm; needs root and Debian's Slurm packages
	tests/slurm/with-slurm.sh $(STACK)/bin/pytest tests/slurm $(ARGS)

chaos: $(PLAIN)/.dev ## Inject 100 seeded faults into supervised runs: [ARGS='--faults 9 --seed 200']
	$(PLAIN)/bin/python -m scripts.chaos $(ARGS)

equivalence: $(STACK)/.test $(STACK)/.2025 ## Train with and without each safe correction: [ARGS='--only zero3']
	$(STACK)/bin/python -m tests.equivalence $(ARGS)

accuracy: $(STACK)/.test $(STACK)/.2025 ## Print the memory plan beside its oracles: [ARGS=--all]
	$(STACK)/bin/python -m scripts.accuracy $(ARGS)

bench: $(STACK)/.test ## Time the launcher against its targets: [ARGS='--only fit']
	$(STACK)/bin/python -m scripts.bench $(ARGS)

findings: $(PLAIN)/.dev ## Write docs/findings.md and docs/bugs.md from the code
	$(PLAIN)/bin/python scripts/generate_findings_page.py
	$(PLAIN)/bin/python -m scripts.generate_bugs_page

confirm-bugs: $(STACK)/.test $(STACK)/.2025 ## Train on both sides of some of TRL's fixes: [ARGS='--only luspo']
	$(STACK)/bin/python -m scripts.confirm_bugs $(ARGS)

lint: $(PLAIN)/.dev ## Run ruff, mypy and the import check
	$(call lint,$(PLAIN))

format: $(PLAIN)/.dev ## Format the code
	$(PLAIN)/bin/ruff check --fix-only
	$(PLAIN)/bin/ruff format

clean: ## Remove the environments and caches, but no run's output
	rm -rf .venvs .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

# Set-up. Each step leaves a file behind when it has finished, so an interrupted one is done again.

$(PLAIN)/.created $(STACK)/.created $(GPU)/.created:
	@scripts/find-python.sh --check $(if $(filter $(STACK),$(@D)),3.11,3.10) "$(PYTHON)"
	"$(PYTHON)" -m venv $(@D)
	@touch $@

$(PLAIN)/.dev: pyproject.toml | $(PLAIN)/.created
	$(@D)/bin/python $(INSTALL) --editable '.[dev]'
	@touch $@

$(GPU)/.gpu: pyproject.toml | $(GPU)/.created
	@echo "Installing torch, TRL, DeepSpeed and vLLM: several GB, the first time only."
	$(@D)/bin/python $(INSTALL) --editable '.[gpu]'
	@touch $@

$(STACK)/.train: pyproject.toml $(PINS) | $(STACK)/.created
	@echo "Installing torch and TRL: a minute or two, the first time only."
	$(@D)/bin/python $(INSTALL) --constraint $(PINS) --editable '.[train]'
	@touch $@

$(STACK)/.test: $(STACK)/.train
	@echo "Installing DeepSpeed, vLLM and the test tools: a few minutes, the first time only."
	DS_ACCELERATOR=cpu $(@D)/bin/python $(INSTALL) --no-deps --requirement $(PINS)
	@touch $@

$(STACK)/.2025: $(PINS_2025) | $(STACK)/.created
	rm -rf $(@D)/stack-2025
	$(@D)/bin/python $(INSTALL) --no-deps --target $(@D)/stack-2025 --requirement $(PINS_2025)
	@touch $@
