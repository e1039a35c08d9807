# Each target does its own set-up. Nothing is installed outside $(VENV) and build/.
PYTHON ?= python3
VENV ?= .venv
WERROR ?= OFF
JOBS ?= $(shell nproc)
CHIPS ?= v6e tpu7x
SWITCHES ?= $(shell $(BIN)/python -c "from torch_tpu import _core; print(*_core.optimizations())")
SWITCH_TESTS ?= $(addprefix tests/,compile engine failures kernels models numerics ops pytorch)
# The newest JAX needs a newer Python than we do.
NEWEST_PYTHON ?= $(firstword $(shell for python in python3.14 python3.13 python3.12 \
	$(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin/python); do \
	$$python -c 'import ensurepip' 2>/dev/null && echo $$python; done) $(PYTHON))

BIN := $(VENV)/bin
CALLERS_PATH := $(PATH)
export PATH := $(abspath $(BIN)):$(PATH)

PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Installs the entry points and a path to python/. The libraries come from `make build`.
LINK_CHECKOUT := $(PIP_INSTALL) --no-build-isolation --config-settings wheel.cmake=false \
	--config-settings editable.mode=inplace --editable
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DTORCHTPU_TESTS=ON \
	-DTORCHTPU_WERROR=$(WERROR) -DPython_EXECUTABLE="$(abspath $(BIN))/python"
PYTEST := $(BIN)/python -m pytest
TPU_PROGRAMS := build/tpu-programs

C_SOURCES = $(shell find bench bridge core examples tests -name '*.c' -o -name '*.cpp')
C_HEADERS = $(shell find bridge core include tests -name '*.h')
CPU_PLUGIN = $(wildcard $(VENV)/lib/*/site-packages/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so)

.PHONY: build demo test test-slow test-switches test-strict test-posed verify-programs test-long test-install sanitize sanitize-threads fuzz lint format bench \
	bench-serve soak-serve vllm-environment sglang-environment ecosystem architectures \
	conformance random-programs rounding-programs replay accelerator accelerator-kit clean
.NOTPARALLEL:

build: $(VENV)/.base
	$(CONFIGURE) -B build/release -DCMAKE_BUILD_TYPE=Release -DTORCHTPU_IN_PLACE=ON
	$(BIN)/cmake --build build/release --parallel $(JOBS)

demo: build $(VENV)/.extra-demo
	$(BIN)/python examples/finetune.py $(if $(TEXT),--text "$(TEXT)") $(ARGS)

# The build comes second, since it looks for libtpu.
test: $(VENV)/.extra-dev build
	$(BIN)/ctest --test-dir build/release --parallel $(JOBS) --output-on-failure
	$(PYTEST) --numprocesses $(JOBS) -m "not (slow or install or long)" $(ARGS)

test-slow: build $(VENV)/.extra-dev
	$(PYTEST) --numprocesses $(JOBS) -m "slow and not (install or long)" $(ARGS)

# The strict plugin wraps the CPU one, and behaves as a device with its own memory does.
test-strict: build $(VENV)/.extra-dev
	TORCH_TPU_PLUGIN="$(CURDIR)/python/torch_tpu/libstrict_plugin.so" \
		STRICT_PLUGIN_INNER="$(abspath $(CPU_PLUGIN))" \
		$(PYTEST) --numprocesses $(JOBS) -m "not (not_strict or slow or install or long)" $(ARGS)

# The same, with the plugin posing as each of these chips.
test-posed: build $(VENV)/.extra-dev
	rm -rf $(TPU_PROGRAMS) && mkdir -p $(TPU_PROGRAMS)
	set -e; for chip in $(CHIPS); do \
		STRICT_PLUGIN_PROGRAMS="$(CURDIR)/$(TPU_PROGRAMS)" $(BIN)/python -m tests.posing $$chip \
			$(PYTEST) --numprocesses $(JOBS) \
			-m "not (not_posed or not_strict or slow or install or long)" $(ARGS); \
	done

# It reads what test-posed has left. JAX is not pinned here, so that a change in StableHLO shows.
verify-programs: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.tpu_programs.write $(TPU_PROGRAMS)
	$(NEWEST_PYTHON) -m venv build/newest-jax
	build/newest-jax/bin/python -m pip install --quiet --disable-pip-version-check --upgrade jax
	build/newest-jax/bin/python tests/tpu_programs/verify.py $(TPU_PROGRAMS)

# A test that needs an optimisation says so with the mark `needs`.
test-switches: build $(VENV)/.extra-dev
	set -e; for name in $(SWITCHES); do \
		TORCH_TPU_DISABLE=$$name $(PYTEST) --numprocesses $(JOBS) \
			-m "not (not_strict or slow or install or long)" $(SWITCH_TESTS) $(ARGS); \
	done

test-long: build $(VENV)/.extra-dev
	$(PYTEST) -m long --ignore tests/ecosystem $(ARGS)

test-install: build $(VENV)/.extra-dev
	$(PYTEST) -m install tests/startup/test_install.py $(ARGS)

# The tests that lean most on PyTorch and JAX, under other releases of them.
TORCH ?= 2.16.0
OTHER = build/versions/$(notdir $(PYTHON))-torch-$(TORCH)
.PHONY: test-version
test-version: build
	test -x $(OTHER)/bin/pip || $(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet torch==$(TORCH) "jax$(if $(JAX),==$(JAX))" scikit-build-core \
		expecttest pytest transformers
	$(subst $(BIN)/python,$(OTHER)/bin/python,$(LINK_CHECKOUT)) ".[pallas]"
	$(OTHER)/bin/python -m pytest $(or $(ARGS),@tests/versions.txt)

sanitize: $(VENV)/.base
	$(CONFIGURE) -B build/sanitize -DCMAKE_BUILD_TYPE=Debug -DTORCHTPU_BRIDGE=OFF \
		-DTORCHTPU_SANITIZE=address,undefined
	$(BIN)/cmake --build build/sanitize --parallel $(JOBS)
	LSAN_OPTIONS="suppressions='$(CURDIR)/tests/core/leaks.supp'" \
		$(BIN)/ctest --test-dir build/sanitize --parallel $(JOBS) --output-on-failure

# The plugin is not instrumented, so only the core's own accesses are judged.
sanitize-threads: $(VENV)/.base
	$(CONFIGURE) -B build/threads -DCMAKE_BUILD_TYPE=Debug -DTORCHTPU_BRIDGE=OFF \
		-DTORCHTPU_SANITIZE=thread
	$(BIN)/cmake --build build/threads --parallel $(JOBS) --target threads_test
	TSAN_OPTIONS="ignore_noninstrumented_modules=1 suppressions='$(CURDIR)/tests/core/races.supp'" \
		$(BIN)/ctest --test-dir build/threads --output-on-failure -R threads_test

fuzz: build $(VENV)/.extra-dev
	@command -v clang >/dev/null || { echo "libFuzzer needs clang: apt install clang libclang-rt-dev"; exit 1; }
	CC=clang $(CONFIGURE) -B build/fuzz -DCMAKE_C_FLAGS="-O1 -g" -DTORCHTPU_BRIDGE=OFF \
		-DTORCHTPU_WERROR=OFF -DTORCHTPU_SANITIZE=address,undefined,fuzzer-no-link
	$(BIN)/cmake --build build/fuzz --parallel $(JOBS) --target tests/fuzz/all
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: build $(VENV)/.extra-dev
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES) $(C_HEADERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tools.bindings --check
	$(BIN)/python -m tools.layers build/release
	@printf '%s\n' $(C_SOURCES) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/release

format: $(VENV)/.extra-dev
	@$(BIN)/clang-format -i $(C_SOURCES) $(C_HEADERS)
	$(BIN)/python -m tools.bindings
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

bench: build $(VENV)/.extra-dev
	$(BIN)/python -m bench $(ARGS)

# Each is a module of bench/: see docs/performance.md.
bench-%: build $(VENV)/.extra-dev
	$(BIN)/python -m bench.$* $(ARGS)

# These time the programs that a long run ends with.
bench-ddp bench-generate bench-start: export TORCH_TPU_DISABLE ?= blocks,quick_compiles

soak-serve: vllm-environment
	TORCH_TPU_PLATFORM=$${TORCH_TPU_PLATFORM:-auto} build/ecosystem/serving/bin/python -m tests.ecosystem.soak $(ARGS)

bench-serve: vllm-environment
	build/ecosystem/serving/bin/python -m bench.serve $(ARGS)

# It uses what $(PYTHON) has installed, and neither $(VENV) nor the network: see docs/accelerator.md.
accelerator:
	@PATH="$(CALLERS_PATH)" $(PYTHON) -m bench.accelerator $(STAGES) $(ARGS)

accelerator-kit: $(VENV)/.base
	$(BIN)/python -m bench.accelerator.kit $(ARGS)

vllm-environment: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.ecosystem --groups serving --install-only

sglang-environment: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.ecosystem --groups sglang --install-only

ecosystem: build $(VENV)/.extra-dev
	$(PYTEST) -m "" tests/ecosystem/test_hugging_face.py
	$(BIN)/python -m tests.ecosystem $(ARGS)

architectures: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.ecosystem --groups models --install-only
	build/ecosystem/models/bin/python -m tests.ecosystem.sweep \
		$(or $(ARGS),--write-page docs/architectures.md)

WHOLE_SWEEP = --whole --workers $(JOBS) --save build/conformance.jsonl --write-table docs/ops.md

conformance: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.conformance $(or $(ARGS),$(WHOLE_SWEEP))

random-programs: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.random_programs $(ARGS)

# Run it with ARGS=--save before a change, and without after it.
replay: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.replay $(ARGS)

rounding-programs: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.random_programs --rounding --count 2000 $(ARGS)

clean:
	rm -rf build dist python/torch_tpu/*.so python/torch_tpu/_C.torch-version

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) torch==2.13.0
	$(PIP_INSTALL) cmake==4.5.1 ninja==1.13.2 scikit-build-core==1.2.1
	$(LINK_CHECKOUT) .
	@touch $@

# libtpu is closed and built for x86-64 alone, so some machines and indexes lack it.
$(VENV)/.extra-dev: $(VENV)/.extra-tools
	@$(LINK_CHECKOUT) ".[dev]" && touch $@ \
		|| echo "Going on without libtpu: nothing will be compiled for a TPU."

$(VENV)/.extra-%: $(VENV)/.base
	$(LINK_CHECKOUT) ".[$*]"
	@touch $@
