PYTHON ?= python$(file <.python-version)
# Set it to pin a version, as in `make test TORCH=torch==2.16.0`.
TORCH ?= torch
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
GL_PACKAGES := libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri

.PHONY: demo test test-slow test-robosuite test-gpu gpu-report lint format docs setup gl

demo: setup
	@echo "To watch it, run this in another terminal and open http://localhost:6006"
	@echo "    $(BIN)/tensorboard --logdir runs"
	$(BIN)/python -m lit_wm fit --config configs/ad3_cheetah_as.yaml --config cpu --run_dir runs/demo \
		--trainer.max_time 00:00:18:00
	$(BIN)/python -m lit_wm test --run_dir runs/demo
	@echo "Watch the cheetah, beside what each branch sees: runs/demo/test.mp4"

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

test-slow: setup test-robosuite
	@kpsewhich booktabs.sty >/dev/null 2>&1 || $(call apt,--no-install-recommends texlive-latex-recommended)
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

test-robosuite: .venv-robosuite/installed gl
	.venv-robosuite/bin/pytest -n 2 -m robosuite tests/test_robosuite.py

test-gpu: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(BIN)/pytest -m gpu

gpu-report: setup
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: .venv/installed
	$(BIN)/python docs/generate_reference.py

setup: .venv/installed gl

.venv/installed: pyproject.toml
	@command -v "$(PYTHON)" >/dev/null \
		|| { echo "lit_wm needs Python $(file <.python-version). Install it, or pass PYTHON=its path."; exit 1; }
	@{ command -v swig && command -v g++; } >/dev/null || $(call apt,swig g++)
	@$(PYTHON) -c "import ensurepip" 2>/dev/null || $(call apt,$(notdir $(PYTHON))-venv)
	$(BIN)/python -V 2>/dev/null | grep -qxF "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps dm_control
	touch $@

.venv-robosuite/installed: .venv/installed
	$(PYTHON) -m venv .venv-robosuite
	.venv-robosuite/bin/pip install --quiet "$(TORCH)" --editable ".[robosuite]" hypothesis pytest pytest-xdist
	.venv-robosuite/bin/pip install --quiet --no-deps robosuite==1.5.2 dm_control==1.0.41
	touch $@

gl: .venv/installed
	@$(BIN)/python -c "from lit_wm.envs.dmc import DMC; DMC('cartpole_swingup').close()" 2>/dev/null \
		|| $(call apt,$(GL_PACKAGES))

apt = { command -v apt-get >/dev/null && $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(1); } \
	|| { echo "Install your system's equivalent of: $(1)"; exit 1; }
