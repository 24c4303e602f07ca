# make run        quantise and multiply in FP8: on the GPU if there is one, else on the CPU
# make test       the C++ and Python tests
# make test-full  those, and every check below but `lint` and `plant-bugs`
# make test-asan  the C++ tests under sanitizers; also test-tsan, test-asan-gcc and test-tsan-gcc
# make test-neon  the C++ tests and the fuzzer, built for Arm and run under qemu
# make test-install  the packages, with two releases of torch; the examples compiled by TileLang
# make test-sweeps   the Python tests that are too long for `make test`
# make test-peers    all tests of TileKernels, and the count of TileOPs' kernels that compile
# make test-mutants  how many deleted barriers, waits and fences the simulator notices
# make cppcheck
# make fuzz       a campaign of the fuzzer, of PROGRAMS programs from SEED on
# make plant-bugs how soon the fuzzer finds each of 20 bugs planted in the compiler
# make lint       formatters, linters, types and the folder check
# make carry      everything that tools/gpu needs on another machine, in carry/

PRESET ?= dev
JOBS ?= $(shell nproc)
SEED ?= 0
PROGRAMS ?= 4000
PYTHON := .venv/bin/python
CXX_FILES = $(shell find include src python/bindings tests examples benchmarks \
	-name '*.h' -o -name '*.cpp' -o -name '*.cu')
SANITIZED = test-asan test-tsan test-asan-gcc test-tsan-gcc
peers = for target in sim cpu; do \
	TILEWRIGHT_TARGET=$$target $(PYTHON) -m pytest -q -n $(JOBS) tests/peers $(1) || exit; done
cppcheck = mkdir -p build/cppcheck/$(1) && cppcheck --quiet --std=c++20 --inline-suppr \
	--enable=warning,performance,portability --error-exitcode=1 -j $(JOBS) \
	--cppcheck-build-dir=build/cppcheck/$(1) -I include -I src $(1)

.PHONY: run test test-full test-install test-sweeps test-peers test-mutants $(SANITIZED) test-neon \
	fuzz plant-bugs cppcheck lint format carry setup build module fuzzer

run: module
	PYTHONPATH=python $(PYTHON) -m tilewright examples/fp8_linear.py

test: build
	ctest --preset $(PRESET) -j $(JOBS)
	$(PYTHON) -m pytest -q -n $(JOBS)
	tools/get-peers
	$(call peers,-m 'not full')

test-full: test test-peers test-sweeps test-mutants fuzz $(SANITIZED) test-neon test-install cppcheck

test-sweeps: build
	$(PYTHON) -m pytest -q -n $(JOBS) --full -m full

test-peers: module
	tools/get-peers
	$(call peers)
	PYTHONPATH=python $(PYTHON) tests/peers/tileops_census.py --survey

test-mutants: module
	PYTHONPATH=python $(PYTHON) tests/python/mutants.py

fuzz: fuzzer
	build/$(PRESET)/tilewright_fuzz --seed $(SEED) --programs $(PROGRAMS) --jobs $(JOBS) \
		--expressions 500000 --layouts 2000 --each-form $$(($(PROGRAMS) / 200))
	build/$(PRESET)/tilewright_fuzz --seed $(SEED) --programs $$(($(PROGRAMS) / 10)) --jobs $(JOBS) \
		--expressions 0 --layouts 0 --target cpu

plant-bugs: fuzzer
	$(PYTHON) tools/plant_bugs.py build/$(PRESET)

$(SANITIZED) test-neon: test-%: build/%/build.ninja
	cmake --build --preset $* -j $(JOBS)
	ctest --preset $* -j $(JOBS)

test-install: module
	tools/check-install 'torch==2.7.*' torch
	tools/check-dialect

# In two runs, because cppcheck garbles the configurations of `--force` if a macro has a semicolon.
cppcheck: setup
	$(call cppcheck,src) --force
	$(call cppcheck,python/bindings) '-DNB_TYPE_CASTER(type,name)=type value;'

lint: build/dev/build.ninja
	clang-format --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy
	$(PYTHON) tools/check_folders.py
	$(PYTHON) tools/tidy.py build/dev

format: setup
	clang-format -i $(CXX_FILES)
	$(PYTHON) -m ruff format .

carry: build
	rm -rf carry && mkdir carry
	cp python/tilewright/_core*.so $$(find build/$(PRESET) -maxdepth 1 -type f -executable) carry
	cp $$(ldd carry/_core*.so | awk '/libfmt/ {print $$3}') carry
	strip carry/*

setup:
	@tools/setup

build/neon/build.ninja:
	@tools/setup arm
	cmake --preset neon

build/%/build.ninja: | setup
	cmake --preset $*

fuzzer: build/$(PRESET)/build.ninja
	cmake --build --preset $(PRESET) -j $(JOBS) --target tilewright_fuzz

# Every preset writes the Python module to one place, so it is linked afresh for the one in use.
build module: build/$(PRESET)/build.ninja
	@rm -f python/tilewright/_core*.so
	cmake --build --preset $(PRESET) -j $(JOBS) $(if $(filter module,$@),--target _core)
