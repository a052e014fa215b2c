# Each target sets up all that it needs, in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
HOSTS := $(VENV)/hosts
export PATH := $(CURDIR)/$(BIN):$(PATH)

CPP_SOURCES = $(shell find cpp tests/native benchmarks examples -name '*.cc' -o -name '*.h')
BUILD_INPUTS = CMakeLists.txt pyproject.toml $(shell find cpp -type f)
COMMON_ISA = $(if $(filter x86_64,$(shell uname -m)),$(if $(shell grep -m1 -o avx2 /proc/cpuinfo),avx2,baseline))

.PHONY: demo test test-large test-hosts test-native test-install test-windows test-arm sanitize sanitize-quick emulate example-cpp lint format bench install clean
.PRECIOUS: $(VENV)/.group-%

demo: install $(VENV)/.group-demo
	$(BIN)/python examples/demo.py

test: install $(VENV)/.group-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-large: install $(VENV)/.group-test $(VENV)/.group-bench
	$(BIN)/python -m pytest -m large $(ARGS)

test-hosts: install $(HOSTS)/.ready
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(HOSTS)/bin/python -m pytest -m hosts tests/hosts $(ARGS)

test-native: $(VENV)/.group-build
	tools/native_tests.sh release full

# PYTHONS names the interpreters to try, oldest first.
test-install: $(VENV)/.group-dist
	tools/check_install.sh $(PYTHONS)

test-windows test-arm: test-%: install $(VENV)/.group-platforms
	tools/test_platform.sh $* $(ARGS)

sanitize: $(VENV)/.group-build
	tools/native_tests.sh address full
	tools/native_tests.sh thread quick $(COMMON_ISA)

sanitize-quick: $(VENV)/.group-build
	tools/native_tests.sh address quick $(COMMON_ISA)

emulate: $(VENV)/.group-build
	tools/native_tests.sh emulate-x86_64 quick
	tools/native_tests.sh emulate-aarch64 quick

example-cpp: install
	examples/cpp/run.sh build/example-cpp

bench: install $(VENV)/.group-bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: install $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/typecheck.py
	$(BIN)/clang-format --dry-run -Werror $(CPP_SOURCES)
	$(BIN)/python tools/tidy.py

format: $(VENV)/.group-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_SOURCES)

# An editable install that keeps its build folder, so only what changed is compiled again.
install: $(VENV)/.installed

$(VENV)/.installed: $(BUILD_INPUTS) $(VENV)/.group-build
	$(BIN)/python -m pip install --no-build-isolation --editable . -Ccmake.define.ORTOPS_WERROR=$(if $(CI),ON,OFF) -Cinstall.strip=false
	touch $@

$(VENV)/.group-%: pyproject.toml | $(VENV)/.created
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

# It falls back on the main environment, so that ortops is built and PyTorch is installed only once.
$(HOSTS)/.ready: pyproject.toml $(VENV)/.group-test
	$(BIN)/python -m venv --without-pip $(HOSTS)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/$(VENV)/lib/*/site-packages)')" > $$(echo $(HOSTS)/lib/*/site-packages)/main.pth
	$(HOSTS)/bin/python -m pip install --quiet --no-compile --group hosts
	touch $@

$(VENV)/.created:
	@command -v $(CXX) >/dev/null || { echo "No C++ compiler: '$(CXX)' was not found. Install g++ 12 or later (Debian: apt install g++), or set CXX." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "Python 3.11 or later is needed. Name it with: make PYTHON=..." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sys, sysconfig; sys.exit(not os.path.isfile(sysconfig.get_path("include") + "/Python.h"))' 2>/dev/null || { echo "Python's headers or its venv module are missing (Debian: apt install python3-dev python3-venv)." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

clean:
	rm -rf $(VENV) build dist wheelhouse
