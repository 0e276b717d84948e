# make        build/bin/moiety and build/lib/libmoiety.so
# make demo   a small checkpoint with mixed adapters, against the output of PEFT
# make test   every test
# make test-gpu, make sanitize-gpu   the tests that need a GPU, which fail without one
# make lint   formatters and linters
# Each installs what it lacks, Python's things into .venv. docs/building.md has the options.
CMAKE_ARGS ?=
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PYTHON_IN_VENV := .venv/bin/python
INSTALL := $(PYTHON_IN_VENV) -m pip install --quiet --no-compile
PYTEST := $(PYTHON_IN_VENV) -m pytest
TEST_SGLANG := $(PYTEST) tests/sglang
TEST_VLLM := PYTHONPATH=$(CURDIR)/.venv/vllm $(PYTEST) tests/vllm
PACKAGE_SOURCES := pyproject.toml python/CMakeLists.txt $(shell find python/native python/moiety -type f ! -name '*.pyc')

# The CUDA kernels are most of the build, so the demo leaves them out where they could not run, unless they are built.
ifeq ($(MAKECMDGOALS)$(CMAKE_ARGS),demo)
ifeq ($(shell { nvidia-smi -L; grep ^MOIETY_CUDA:BOOL=ON build/CMakeCache.txt; } 2>/dev/null | grep -E '^(GPU|MOIETY)'),)
CMAKE_ARGS := -DMOIETY_CUDA=OFF
$(info No NVIDIA GPU is visible, so the demo builds moiety for the CPU alone.)
endif
endif

.PHONY: all dependencies package demo test test-python-and-plug-ins test-sglang test-vllm
.PHONY: test-gpu sanitize-gpu lint clean always
.NOTPARALLEL: # Ninja runs the jobs
.PRECIOUS: .venv/.group-%

all: build/bin/moiety

dependencies: .venv/.group-build .venv/.group-lint .venv/.sglang .venv/.vllm

package: .venv/.package

demo: package .venv/.group-demo
	$(PYTHON_IN_VENV) examples/demo.py

# Tests run side by side, so an OpenMP thread that spun while it waited would take the core from another test.
test: export OMP_WAIT_POLICY := passive
test: package .venv/.group-test
	cmake --build build
	ctest --test-dir build --output-on-failure --parallel 2
	@if $(PYTHON_IN_VENV) -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then $(MAKE) test-python-and-plug-ins; \
	else echo "SGLang needs Python 3.11 or later, so the plug-ins are not tested."; $(PYTEST); fi

# pytest mostly uses one core, so the plug-ins take another.
test-python-and-plug-ins: package .venv/.vllm
	{ $(TEST_SGLANG); sglang=$$?; $(TEST_VLLM) && exit $$sglang; } >build/plug-ins.log 2>&1 & \
	$(PYTEST); package=$$?; wait $$!; plug_ins=$$?; cat build/plug-ins.log; exit $$((package || plug_ins))

test-sglang: package .venv/.sglang
	$(TEST_SGLANG)

test-vllm: package .venv/.vllm
	$(TEST_VLLM)

test-gpu: package .venv/.sglang .venv/.vllm
	cmake --build build
	scripts/gpu-tests

sanitize-gpu: build/.configured
	cmake --build build
	scripts/gpu-tests sanitize $(TOOL)

lint: package .venv/.group-lint
	scripts/lint

clean:
	rm -rf build .venv

# Configures again when the arguments change. It forgets MOIETY_CUDA, which the demo may have turned off.
build/.configured: always
	@scripts/prerequisites compiler
	@if [ "$$(cat $@ 2>/dev/null)" != "cmake $(CMAKE_ARGS)" ]; then \
	  cmake -S . -B build -G Ninja -UMOIETY_CUDA -DMOIETY_TESTS=ON $(CMAKE_ARGS) && echo "cmake $(CMAKE_ARGS)" >$@; fi

build/bin/moiety: build/.configured always
	cmake --build build --target moiety_cli

.venv/.created:
	scripts/prerequisites python

.venv/.group-%: pyproject.toml | .venv/.created
	$(INSTALL) --group $*
	@touch $@

.venv/.sglang: .venv/.group-test .venv/.group-sglang-imports
	$(INSTALL) --no-deps --group sglang
	@touch $@

.venv/.vllm: .venv/.sglang
	$(INSTALL) --no-deps --upgrade --target .venv/vllm --group vllm
	@touch $@

# The wheel takes the library and the command from build/, so only the extension is compiled here.
.venv/.package: build/bin/moiety $(PACKAGE_SOURCES) .venv/.group-build
	CMAKE_ARGS= $(INSTALL) --no-build-isolation . -C cmake.source-dir=python -C build-dir=build/extension \
	  -C "cmake.define.moiety_DIR=$(CURDIR)/build"
	@touch $@
