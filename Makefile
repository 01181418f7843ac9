# demo, test, lint and sanitize set themselves up in .venv, and need only Python 3.10 or later and a C++ compiler.
# gpu-test and bench use the packages that $(PYTHON) already has, and no network.

PYTHON ?= python3
VENV ?= .venv
WERROR ?= OFF
ARGS ?=

VENV_PYTHON := $(VENV)/bin/python
PIP_INSTALL := $(VENV_PYTHON) -m pip install --quiet --disable-pip-version-check
SITE := $(CURDIR)/build/site
WITH_SITE := PYTHONPATH="$(SITE)$${PYTHONPATH:+:$$PYTHONPATH}"
IN_PARALLEL = $(shell $(PYTHON) -c 'import xdist; print("-n8")' 2> /dev/null)
BUILD_REQUIRES := $(shell sed -n 's/^requires = \[\(.*\)\]$$/\1/p' pyproject.toml | sed 's/", "/" "/g')
PRINT_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
PRINT_SCRIPTS := import sysconfig; print(sysconfig.get_path("scripts"))
# As a .pth file, this shows $(PYTHON)'s packages to .venv. --system-site-packages can't: it skips a venv's.
PRINT_PTH := import site; \
  folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages(); \
  print(*(f"import site; site.addsitedir({folder!r})" for folder in folders), sep="\n")
PRINT_MISSING_TOOLS := from scikit_build_core.build import get_requires_for_build_wheel as missing; \
  print(*missing(), sep="\n")

export SKBUILD_CMAKE_DEFINE := $(if $(SKBUILD_CMAKE_DEFINE),$(SKBUILD_CMAKE_DEFINE);)VRAMPOOL_WERROR=$(WERROR)

.PHONY: demo test lint sanitize site gpu-test bench always
.DELETE_ON_ERROR:

# $(PYTHON) itself runs the demo, since CuPy looks for CUDA's libraries in the interpreter's own site-packages.
demo: $(VENV)/vrampool.stamp
	@PYTHONPATH="$$($(VENV_PYTHON) -c '$(PRINT_PACKAGES)')$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) examples/demo.py

test: $(VENV)/extra-test.stamp
	$(VENV_PYTHON) -m pytest $(ARGS)

# Not an exported PATH: the prerequisites would inherit it, and take .venv's Python for $(PYTHON).
lint: WITH_TOOLS = env PATH="$(abspath $(VENV))/bin:$(shell $(PYTHON) -c '$(PRINT_SCRIPTS)'):$$PATH"
lint: $(VENV)/extra-lint.stamp
	$(WITH_TOOLS) ruff check .
	$(WITH_TOOLS) ruff format --check .
	git ls-files -z '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | $(WITH_TOOLS) xargs -0 clang-format --dry-run -Werror
	$(VENV_PYTHON) -m mypy

# ThreadSanitizer needs its addresses free, which a randomised layout can't promise.
sanitize: $(VENV)/build-tools.stamp
	@set -e; \
	headers="$$($(VENV_PYTHON) -c 'import nvidia.cu13 as cuda; print(list(cuda.__path__)[0])')/include"; \
	fixed_layout=$$(setarch -R true 2> /dev/null && echo setarch -R || true); \
	for checks in thread address,undefined; do \
	  rm -rf build/sanitize; mkdir build/sanitize; cd build/sanitize; \
	  compile="$(CXX) -std=c++20 -O1 -g1 -fsanitize=$$checks -fno-sanitize-recover=all -I../../core"; \
	  compile="$$compile -I../../src/vrampool/include -isystem $$headers"; \
	  find ../../core -name '*.cpp' | xargs -n1 -P"$$(nproc)" $$compile -c; \
	  $$compile ../../tests/cpp/races.cpp *.o -ldl -pthread -o races; \
	  $$fixed_layout ./races; \
	  if [ $$checks != thread ]; then \
	    $$compile ../../tests/cpp/model/main.cpp *.o -ldl -pthread -o model; \
	    for case in sound driver_error driver_shortage host_shortage; do $$fixed_layout ./model $$case 4; done; \
	  fi; \
	  cd ../..; \
	done

site: build/site.stamp

gpu-test: site
	$(WITH_SITE) $(PYTHON) -m pytest tests/gpu -m 'not alone' $(IN_PARALLEL) $(ARGS)
	$(WITH_SITE) $(PYTHON) -m pytest tests/gpu -m alone $(ARGS)

bench: site
	$(WITH_SITE) $(PYTHON) -m benchmarks $(ARGS)

# The next two files change only when their text does. Unlike times, that catches deleted and copied sources.
replace_if_changed = cmp -s $@.new $@ && rm $@.new || mv $@.new $@

build/python.id: always
	@mkdir -p build
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "vrampool needs Python 3.10 or later")'
	@$(PYTHON) -c 'import sys; print(sys.prefix, sys.version)' > $@.new
	@$(replace_if_changed)

build/sources.id: always
	@mkdir -p build
	@{ echo "$$SKBUILD_CMAKE_DEFINE"; find pyproject.toml CMakeLists.txt core bindings src -type f ! -name '*.pyc' \
	  -exec cksum {} + | sort; } > $@.new
	@$(replace_if_changed)

build/site.stamp: build/python.id build/sources.id
	rm -rf "$(SITE)"
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps --target "$(SITE)" .
	@touch $@

# An active $(VENV) is used as it is, and one that make did not create is never cleared.
# Debian's Python may lack ensurepip; its own pip then shows through the .pth file.
$(VENV)/venv.stamp: build/python.id
	@set -e; \
	if [ "$$($(PYTHON) -c 'import sys; print(sys.prefix)')" -ef $(VENV) ]; then exit; fi; \
	if [ -e $(VENV) ] && [ ! -e $(VENV)/made-by-make ]; then \
	  echo "$(VENV) exists already: activate it, or name another folder with VENV=" >&2; exit 1; \
	fi; \
	echo "Creating $(VENV)"; \
	$(PYTHON) -m venv --clear --without-pip $(VENV); \
	touch $(VENV)/made-by-make; \
	rm -rf build/venv; \
	if $(PYTHON) -c 'import ensurepip' 2> /dev/null; then $(VENV_PYTHON) -m ensurepip > /dev/null; fi; \
	packages="$$($(VENV_PYTHON) -c '$(PRINT_PACKAGES)')"; \
	$(PYTHON) -c '$(PRINT_PTH)' > "$$packages/invoking-python.pth"
	@touch $@

# The build tools stay installed, so a rebuild is incremental, and pip fetches only what is missing.
$(VENV)/build-tools.stamp: $(VENV)/venv.stamp pyproject.toml
	$(PIP_INSTALL) $(BUILD_REQUIRES)
	@$(VENV_PYTHON) -c '$(PRINT_MISSING_TOOLS)' > build/missing-tools.txt
	@if grep -q . build/missing-tools.txt; then $(PIP_INSTALL) -r build/missing-tools.txt; fi
	@touch $@

$(VENV)/vrampool.stamp: $(VENV)/build-tools.stamp build/sources.id
	SKBUILD_BUILD_DIR=build/venv $(PIP_INSTALL) --no-build-isolation .
	@touch $@

# pip reads the extra from the copy just installed, which saves building it again.
$(VENV)/extra-%.stamp: $(VENV)/build-tools.stamp | $(VENV)/vrampool.stamp
	$(PIP_INSTALL) 'vrampool[$*]'
	@touch $@
