# make setup    create .venv with the CPU stack, and download the demo's model
# make setup ENGINE=vllm   the same for .venv-vllm, with the GPU stack (11 GB); it needs no GPU
# make demo     plant a fault in a real GRPO run and find it   [OUT=dir] [TINY=1] [HOST=verl|trl|megatron] [ENGINE=vllm]
# make demo CASE=name   make a mistake in a run's set-up, and explain the run; CASE=list names them   [ARGS=overrides]
# make check    lint, and run the tests that are not marked slow  [PYTEST_ARGS=...]
# make test     run the tests, in both environments            [PYTEST_ARGS=...]
# make test-hosts   run only those on TRL and verl 0.9.1       [PYTEST_ARGS=...]
# make test-megatron   run only those on Megatron             [PYTEST_ARGS=...]
# make test-vllm   run those on the real vLLM, which `make test` leaves out   [PYTEST_ARGS=...]
# make bench    measure passes, time, memory and answers       [PART=name]
# make study    judge GradLoc on the saved logs of healthy and mistaken runs; PART=name trains them again
# make study PART=moe   train a small mixture of experts on low-precision rollouts
# make study PART=blame   train runs with planted bad data, and see whom `gradloc blame` names
# make lint     run ruff, mypy, import-linter and shellcheck

# The pins need Python 3.11 or 3.12.
PYTHON ?= $(shell for name in python3 python3.11 python3.12; do \
	$$name -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
# TRL and verl 0.9.1 get an environment of their own: they need transformers 5, and verl 0.7.0 needs 4.
HOSTS_VENV ?= $(VENV)-hosts
# So does vLLM, which needs an older torch. That environment has the versions that a GPU run gets.
VLLM_VENV ?= $(VENV)-vllm
# Only the command line sets these: shells and CI systems have variables of the same names.
HOST := verl
ENGINE := transformers
OUT := outputs/demo
PART :=
CASE :=
ARGS :=

BIN := $(VENV)/bin
PIP = $(@D)/bin/python -m pip install --disable-pip-version-check
TORCH := $(shell grep '^torch==' constraints/cpu.txt)
OLDEST_TRL := $(shell sed -n 's/.*"trl>=\([0-9.]*\)".*/\1/p' pyproject.toml)
SCRIPTS := .ci/run $(wildcard *.sh)

.PHONY: setup demo bench study lint check test test-main test-core test-launch test-rest install
.PHONY: test-hosts test-newest-hosts test-oldest-trl test-deepspeed
.PHONY: test-megatron test-megatron-patched test-megatron-plugin test-vllm

ENGINE_VENV := $(or $(if $(filter transformers,$(ENGINE)),$(VENV)),$(if $(filter vllm,$(ENGINE)),$(VLLM_VENV)),\
	$(error there is no engine '$(ENGINE)'; give ENGINE=vllm, or leave it out))
ready = $(1)/.installed $(1)/.downloaded

setup: $(call ready,$(ENGINE_VENV))

$(BIN)/python $(HOSTS_VENV)/bin/python $(VLLM_VENV)/bin/python:
	@test -n "$(PYTHON)" || { echo "error: found no Python 3.11 or 3.12; name one with make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.installed: EXTRAS := demo,dev
$(VENV)/.installed: constraints/cpu.txt | $(BIN)/python
$(HOSTS_VENV)/.installed: EXTRAS := dev-hosts
$(HOSTS_VENV)/.installed: constraints/hosts.txt | $(HOSTS_VENV)/bin/python

# torch's CPU build is several GB smaller, but only some indexes have it. TORCH_INDEX_URL names one that does.
$(VENV)/.installed $(HOSTS_VENV)/.installed: pyproject.toml
	@$(PIP) --quiet --no-deps $(if $(TORCH_INDEX_URL),--index-url "$(TORCH_INDEX_URL)") "$(TORCH)+cpu" 2>/dev/null \
		|| echo "pip finds no CPU-only build of torch, so it takes the default one. That runs on CPU too."
	$(PIP) --quiet --constraint $(filter constraints/%,$^) --editable ".[$(EXTRAS)]"
	@touch $@

$(VLLM_VENV)/.installed: pyproject.toml constraints/gpu.txt | $(VLLM_VENV)/bin/python
	$(PIP) --quiet --constraint constraints/gpu.txt --editable ".[gpu]" pytest
	@touch $@

# verl imports Megatron wherever it can, which takes seconds, so Megatron lies off each environment's path.
$(VENV)/megatron/.installed: constraints/cpu.txt | $(VENV)/.installed
$(HOSTS_VENV)/megatron/.installed: constraints/hosts.txt | $(HOSTS_VENV)/.installed
$(VENV)/megatron/.installed $(HOSTS_VENV)/megatron/.installed:
	rm -rf $(@D)
	$(dir $(@D))bin/python -m pip install --disable-pip-version-check --quiet --no-deps --target $(@D) \
		--constraint $(filter constraints/%,$^) megatron-core mbridge
	@touch $@

$(VENV)/.downloaded $(VLLM_VENV)/.downloaded: %/.downloaded: | %/.installed
	$(@D)/bin/python -m gradloc._tools.demo.task
	@touch $@

DEMO_VENV := $(if $(filter trl,$(HOST)),$(HOSTS_VENV),$(ENGINE_VENV))
DEMO_NEEDS_trl := $(HOSTS_VENV)/.installed
DEMO_NEEDS_megatron := $(VENV)/megatron/.installed
DEMO_PATH_megatron := PYTHONPATH="$(abspath $(VENV))/megatron$${PYTHONPATH:+:$$PYTHONPATH}"
demo: $(or $(DEMO_NEEDS_$(HOST)),setup)
	$(DEMO_PATH_$(HOST)) $(DEMO_VENV)/bin/python -m gradloc demo --host "$(HOST)" --engine "$(ENGINE)" --output "$(OUT)" \
		$(if $(filter-out 0,$(TINY)),--tiny) $(if $(CASE),--case "$(CASE)") $(ARGS)

# A selection of paths or names in PYTEST_ARGS runs in the first environment alone.
# Otherwise the tests come in parts, which `make --jobs` runs side by side.
test: $(if $(filter tests% -k%,$(PYTEST_ARGS)),test-main,test-hosts test-core test-rest test-megatron test-launch)

# All that `make test` and `make test-vllm` need.
install: $(VLLM_VENV)/.installed $(call ready,$(VENV)) $(addsuffix /megatron/.installed,$(VENV) $(HOSTS_VENV))
install: $(HOSTS_VENV)/deepspeed/.installed build/trl-$(OLDEST_TRL)/.installed

test-core: PATHS := tests/core
test-launch: PATHS := tests/launch
test-rest: PATHS := --ignore=tests/core --ignore=tests/launch
test-main: PATHS :=
test-main test-core test-launch test-rest: $(call ready,$(VENV))
	$(BIN)/python -m pytest $(PATHS) $(PYTEST_ARGS)

check: lint
	$(BIN)/python -m pytest -m "not slow" --numprocesses=auto --maxprocesses=8 --dist=worksteal $(PYTEST_ARGS)

test-hosts: test-newest-hosts $(if $(filter tests% -k%,$(PYTEST_ARGS)),,test-oldest-trl test-deepspeed)
test-newest-hosts: $(HOSTS_VENV)/.installed
	$(HOSTS_VENV)/bin/python -m pytest -o testpaths=tests/hosts $(PYTEST_ARGS)

test-megatron: test-megatron-patched test-megatron-plugin
test-megatron-patched: $(VENV)/megatron/.installed
test-megatron-plugin: $(HOSTS_VENV)/megatron/.installed
test-megatron-patched test-megatron-plugin:
	$(<:megatron/.installed=bin/python) -m pytest tests/megatron $(PYTEST_ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest tests/on_vllm $(PYTEST_ARGS)

# accelerate imports DeepSpeed wherever it can, so that too lies off the path. Nothing of it is compiled.
$(HOSTS_VENV)/deepspeed/.installed: constraints/hosts.txt | $(HOSTS_VENV)/.installed
	DS_BUILD_OPS=0 $(HOSTS_VENV)/bin/python -m pip install --disable-pip-version-check --quiet --no-deps --upgrade \
		--no-build-isolation --target $(@D) --constraint $< deepspeed hjson ninja py-cpuinfo
	@touch $@

test-deepspeed: $(HOSTS_VENV)/deepspeed/.installed
	PYTHONPATH="$(abspath $(<D))$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(HOSTS_VENV)/bin/python -m pytest tests/hosts/test_trl_deepspeed.py $(PYTEST_ARGS)

# The oldest TRL that GradLoc accepts is installed alone, and goes before the environment's own on the path.
build/trl-%/.installed: | $(HOSTS_VENV)/.installed
	$(HOSTS_VENV)/bin/python -m pip install --disable-pip-version-check --quiet --no-deps --upgrade --target $(@D) trl==$*
	@touch $@

test-oldest-trl: build/trl-$(OLDEST_TRL)/.installed $(HOSTS_VENV)/.installed
	PYTHONPATH="$(abspath $(<D))$${PYTHONPATH:+:$$PYTHONPATH}" EXPECTED_TRL=$(OLDEST_TRL) \
		$(HOSTS_VENV)/bin/python -m pytest tests/hosts/test_trl_range.py $(PYTEST_ARGS)

bench: $(call ready,$(VENV))
	$(BIN)/python -m benchmarks.bench $(PART)

ifeq ($(PART),moe)
study: $(call ready,$(VENV))
	$(BIN)/python -m benchmarks.moe
else ifeq ($(PART),blame)
study: $(call ready,$(VENV))
	$(BIN)/python -m benchmarks.blame
else ifeq ($(PART),)
study: $(call ready,$(VENV))
	$(BIN)/python -m benchmarks.study.replay
else
study: $(call ready,$(VENV)) $(HOSTS_VENV)/.installed
	$(BIN)/python -m benchmarks.study $(addprefix --part ,$(PART)) >/dev/null
	$(HOSTS_VENV)/bin/python -m benchmarks.study $(addprefix --part ,$(PART))
endif

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck $(SCRIPTS)
