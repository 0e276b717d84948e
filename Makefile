# make        build/bin/moiety and build/lib/libmoiety.so
# make test   every test
# make lint   formatters and linters
# Each installs what it lacks. docs/building.md has the options.
CMAKE_ARGS ?=
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PIP := .venv/bin/python -m pip

.PHONY: all test lint clean

all: build/build.ninja
	cmake --build build

test: all
	ctest --test-dir build --output-on-failure

lint: .venv/.group-lint
	scripts/lint

clean:
	rm -rf build .venv

build/build.ninja:
	scripts/prerequisites compiler
	cmake -S . -B build -G Ninja -DMOIETY_TESTS=ON $(CMAKE_ARGS)

.venv/.created:
	scripts/prerequisites python

.venv/.group-%: pyproject.toml | .venv/.created
	$(PIP) install --quiet --no-compile --group $*
	touch $@
