# Every target does its own set-up, in .venv or a sibling of it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
VLLM_VENV ?= .venv-vllm
VLLM_NEWEST_VENV ?= .venv-vllm-newest
PEERS_VENV ?= .venv-peers
VERL_VENV ?= .venv-verl
VERIFIERS_VENV ?= .venv-verifiers
FLASH_VENV ?= .venv-flash
CONFIG ?= quickstart
ARGS ?=
ONE_THREAD := OMP_NUM_THREADS=1
# A worker that runs out of tests takes half of the other's.
TWO_WORKERS := -n 2 --dist worksteal
# With EXHAUSTIVE=1, a target also runs its tests that are marked `exhaustive`.
CHOSEN = $(if $(EXHAUSTIVE),,and not exhaustive)
# Without bytecode, every process that a test starts would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE

# gpu-check takes the GPU machine's own Python, and leaves it as it is.
GPU_PYTHON ?= $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))

.PHONY: train environments test test-slow test-vllm test-vllm-newest test-peers test-verl test-triton test-flash \
	test-verifiers test-all lint test-transformers-newest bench study gpu-check gpu-wheels

$(READY): pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Make an environment that sees the main one's packages behind its own, so that torch is installed only once.
# The further environments get no bytecode in advance, since only a small part of them is ever imported.
define layered_venv
	$(PYTHON) -m venv --clear $(1)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
endef

# The official wheel without its CUDA dependencies: tests/support/vllm_on_cpu.py makes it run on a CPU. Of TRL and
# verl, only files of reward functions are run here. torchvision is kept apart, since transformers would import it in
# every process, and beside PyTorch's CPU build that works only under vllm_on_cpu.py.
$(VLLM_VENV)/.ready: $(READY) tests/vllm_requirements.txt
	$(call layered_venv,$(VLLM_VENV))
	$(VLLM_VENV)/bin/pip install --quiet --no-compile -c constraints.txt -r tests/vllm_requirements.txt
	$(VLLM_VENV)/bin/pip install --quiet --no-compile -c constraints.txt --no-deps vllm trl verl
	$(VLLM_VENV)/bin/pip install --quiet --no-compile --no-deps --target $(VLLM_VENV)/vision torchvision==0.28.0
	touch $@

# The same for the newest vLLM. To save time it gets only what the suite imports.
$(VLLM_NEWEST_VENV)/.ready: pyproject.toml setup.py tests/vllm_newest_constraints.txt tests/vllm_newest_requirements.txt
	$(PYTHON) -m venv $(VLLM_NEWEST_VENV)
	$(VLLM_NEWEST_VENV)/bin/pip install --quiet --no-compile -c tests/vllm_newest_constraints.txt \
		-r tests/vllm_newest_requirements.txt -e '.[math,lora,agent]'
	$(VLLM_NEWEST_VENV)/bin/pip install --quiet --no-compile -c tests/vllm_newest_constraints.txt --no-deps vllm trl verl
	touch $@

# verl's own requirements would pin an older transformers, so it gets only what its kernels import. OpenEnv goes
# without its web interface.
$(PEERS_VENV)/.ready: $(READY) bench/requirements.txt
	$(call layered_venv,$(PEERS_VENV))
	$(PEERS_VENV)/bin/pip install --quiet --no-compile -c constraints.txt -r bench/requirements.txt
	$(PEERS_VENV)/bin/pip install --quiet --no-compile -c constraints.txt --no-deps verl openenv
	touch $@

# A verl user's environment, which has nothing of the trainer's.
$(VERL_VENV)/.ready: constraints.txt
	$(PYTHON) -m venv --clear $(VERL_VENV)
	$(VERL_VENV)/bin/pip install --quiet --no-compile $$(grep -E '^(torch|verl)==' constraints.txt) pytest
	touch $@

# The newest TRL is seen only through PYTHONPATH.
$(PEERS_VENV)/trl-newest/.ready: $(PEERS_VENV)/.ready
	$(PEERS_VENV)/bin/pip install --quiet --no-compile --upgrade --no-deps --target $(@D) trl==1.21.0
	touch $@

$(FLASH_VENV)/.ready: $(READY)
	$(call layered_venv,$(FLASH_VENV))
	$(FLASH_VENV)/bin/pip install --quiet --no-compile -c constraints.txt $$(grep -o 'flash-attn-4==[^"]*' pyproject.toml)
	touch $@

# verifiers needs an older openai and mcp than the main environment has.
$(VERIFIERS_VENV)/.ready: $(READY)
	$(call layered_venv,$(VERIFIERS_VENV))
	$(VERIFIERS_VENV)/bin/pip install --quiet --no-compile -c constraints.txt verifiers
	touch $@

# The oldest Triton, and fla-core, which transformers would call on a CPU too, are seen only through PYTHONPATH.
$(VENV)/triton-oldest/.ready: $(READY)
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(@D) triton==3.6.0
	touch $@

$(VENV)/fla/.ready: $(READY)
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps -c constraints.txt --target $(@D) fla-core einops
	touch $@

# All that .ci/run needs, so that `make -j` can install it side by side.
environments: $(addsuffix /.ready,$(VLLM_VENV) $(PEERS_VENV)/trl-newest $(VERL_VENV) $(FLASH_VENV) \
	$(VERIFIERS_VENV) $(VENV)/triton-oldest $(VENV)/fla)

train: $(READY)
	$(BIN)/fastragen train $(CONFIG) output_dir=runs/$(basename $(notdir $(CONFIG)))-$$(date +%Y%m%d-%H%M%S) $(ARGS)

test: $(READY)
	$(ONE_THREAD) $(BIN)/pytest $(TWO_WORKERS) $(ARGS)

test-slow: $(READY)
	$(ONE_THREAD) $(BIN)/pytest $(TWO_WORKERS) -m '(slow or exhaustive) and not (vllm or peers or verifiers or fla or flash) $(CHOSEN)' $(ARGS)

test-vllm: $(VLLM_VENV)/.ready
	$(ONE_THREAD) $(VLLM_VENV)/bin/python -m pytest $(TWO_WORKERS) -m 'vllm $(CHOSEN)' tests/engines/test_vllm.py $(ARGS)

test-vllm-newest: $(VLLM_NEWEST_VENV)/.ready
	$(ONE_THREAD) $(VLLM_NEWEST_VENV)/bin/pytest $(TWO_WORKERS) -m vllm tests/engines/test_vllm.py $(ARGS)

test-peers: $(PEERS_VENV)/trl-newest/.ready
	$(ONE_THREAD) $(PEERS_VENV)/bin/python -m pytest $(TWO_WORKERS) -m 'peers $(CHOSEN)' $(ARGS)
	$(ONE_THREAD) PYTHONPATH=$(PEERS_VENV)/trl-newest $(PEERS_VENV)/bin/python -m pytest $(TWO_WORKERS) \
		-m 'peers $(CHOSEN)' tests/integrations/test_trl*.py $(ARGS)

test-verl: $(VERL_VENV)/.ready
	$(VERL_VENV)/bin/pip install --quiet --no-compile ./kernels
	rm -rf kernels/build kernels/*.egg-info
	$(ONE_THREAD) PYTHONPATH= $(VERL_VENV)/bin/pytest --noconftest -m verl tests/kernels/test_verl_actor.py $(ARGS)

test-verifiers: $(VERIFIERS_VENV)/.ready
	$(ONE_THREAD) $(VERIFIERS_VENV)/bin/python -m pytest $(TWO_WORKERS) -m 'verifiers $(CHOSEN)' \
		tests/envs/test_verifiers.py $(ARGS)

test-triton: $(VENV)/triton-oldest/.ready $(VENV)/fla/.ready
	$(ONE_THREAD) PYTHONPATH=$(VENV)/triton-oldest $(BIN)/pytest $(TWO_WORKERS) tests/kernels tests/engines/test_graphs.py \
		-m 'not (peers or verl or verifiers) $(CHOSEN)' -k 'not inductor' $(ARGS)
	$(ONE_THREAD) PYTHONPATH=$(VENV)/fla $(BIN)/pytest $(TWO_WORKERS) -m 'fla $(CHOSEN)' tests/model/test_fla.py $(ARGS)

test-flash: $(FLASH_VENV)/.ready
	$(ONE_THREAD) FASTRAGEN_TEST_FLASH=$$(echo $(FLASH_VENV)/lib/python*/site-packages) $(BIN)/pytest $(TWO_WORKERS) \
		-m 'flash $(CHOSEN)' tests/model/test_flash_package.py $(ARGS)

# The pinned vLLM needs an older transformers than a plain install gets.
test-transformers-newest: $(READY)
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps -c tests/vllm_newest_constraints.txt \
		--target $(VENV)/transformers-newest transformers kernels tomlkit
	$(ONE_THREAD) HF_HUB_OFFLINE=1 PYTHONPATH=$(VENV)/transformers-newest $(BIN)/pytest $(TWO_WORKERS) \
		-m 'not (vllm or peers or verifiers or fla or flash) $(if $(EXHAUSTIVE),,and not slow and not exhaustive)' tests/model \
		tests/test_families.py tests/test_images.py tests/engines/test_native_engine.py tests/engines/test_graphs.py $(ARGS)

# Every target in full, and then every launch compiled for every chip on the newest Triton.
test-all: $(READY)
	$(MAKE) EXHAUSTIVE=1 test test-slow test-triton test-flash test-peers test-verl test-vllm test-vllm-newest \
		test-verifiers test-transformers-newest
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(VENV)/triton-newest triton
	PYTHONPATH=$(VENV)/triton-newest $(BIN)/pytest $(TWO_WORKERS) tests/kernels/test_compile.py -m '' $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(PEERS_VENV)/.ready
	$(PEERS_VENV)/bin/python -m pytest bench/ $(ARGS)

study: $(READY)
	$(BIN)/python -m bench.study $(ARGS)

gpu-check:
	HF_HUB_OFFLINE=1 PYTHONPATH=.:kernels $(GPU_PYTHON) -m bench.gpu_check $(ARGS)

# What gpu-check does by itself on a machine without a GPU.
gpu-wheels:
	$(PYTHON) -c 'from bench.gpu_check.packages import download; download()'
