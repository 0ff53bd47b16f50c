# Each target does its own set-up. All that they make is under build/.

LLVM ?= 22
JOBS ?= $(shell nproc)
# The Python tests spend half of their time waiting.
WORKERS ?= $(shell expr 2 \* $(JOBS))
FUZZ_SECONDS ?= 30
BENCHES ?=
PYTHONS ?= 3.10 3.11 3.12

# Python compiles each module once, when it is first imported. Most of those that are installed never are.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX := $(CURDIR)/build/pycache

FIRST_RELEASE := efb4ece
VENV := build/venv
CONFIGURE := cmake --no-warn-unused-cli $(if $(CI),-DVRAMP_WERROR=ON) --preset
CTEST := ctest --output-on-failure --no-tests=error --test-dir
WITH_PACKAGE := PYTHONPATH="$(CURDIR)/build/release"
CXX_FILES = $(shell find include src tests examples bench -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build configure demo test test-gpu test-upgrade lint format sanitize sanitized-builds fuzz bench wheel clean
.NOTPARALLEL:

build: configure
	cmake --build build/release --target vramp-command _core

configure: $(VENV)/build.installed
	$(CONFIGURE) release >/dev/null

demo: build
	@$(WITH_PACKAGE) $(VENV)/bin/python examples/demo.py $${MODEL:+"$$MODEL"}

# The tests' packages take minutes of one core, so they are installed during the build.
test: configure build/headers/installed
	$(MAKE) $(VENV)/test.installed build/criu/criu build/minio/bin/minio & installing=$$!; \
	  cmake --build build/release; built=$$?; wait $$installing && exit $$built
	$(CTEST) build/release -j $(JOBS)
	$(WITH_PACKAGE) $(VENV)/bin/pytest -n $(WORKERS)

# One test at a time, since some of them watch the GPU's free memory.
test-gpu: build
	@build/release/vramp/bin/vramp doctor | grep '^ok  *cuda:0' || { echo "make test-gpu needs a working GPU; see vramp doctor." >&2; exit 1; }
	VRAMP_REQUIRE_GPU=1 $(MAKE) test JOBS=1 WORKERS=1

# It needs the repository's history.
test-upgrade: configure $(VENV)/test.installed build/first-release/built
	cmake --build build/release --target vramp-command vramp-test-program fake_nvml
	$(VENV)/bin/pytest tests/upgrade/from_first_release.py

build/first-release/built: | $(VENV)/build.installed
	mkdir -p $(@D)/source
	git archive $(FIRST_RELEASE) | tar -x -C $(@D)/source
	cmake -S $(@D)/source -B $(@D) -G Ninja -DCMAKE_BUILD_TYPE=None -DVRAMP_TESTS=ON \
	  -DVRAMP_DOWNLOADS="$(CURDIR)/build/downloads" -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/bin/python" >/dev/null
	cmake --build $(@D) --target vramp-command vramp-test-program
	touch $@

lint: $(VENV)/lint.installed $(VENV)/test.installed configure
	sh scripts/install-missing.sh lint $(LLVM)
	@clang-format-$(LLVM) --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	sh scripts/tidy.sh clang-tidy-$(LLVM) $(JOBS)

format: $(VENV)/lint.installed
	sh scripts/install-missing.sh lint $(LLVM)
	@clang-format-$(LLVM) -i $(CXX_FILES)
	$(VENV)/bin/ruff format

sanitize: $(VENV)/test.installed sanitized-builds
	for preset in asan tsan; do sh scripts/sanitized-tests.sh build/$$preset $(WORKERS) || exit 1; done

# Clang builds these in half of GCC's time.
sanitized-builds: $(VENV)/build.installed
	sh scripts/install-missing.sh clang $(LLVM)
	for preset in asan tsan; do \
	  CXX=clang++-$(LLVM) $(CONFIGURE) $$preset >/dev/null && cmake --build build/$$preset || exit 1; \
	done

fuzz: $(VENV)/build.installed
	sh scripts/install-missing.sh clang $(LLVM)
	CXX=clang++-$(LLVM) $(CONFIGURE) fuzz >/dev/null
	cmake --build build/fuzz --target vramp-fuzzer
	mkdir -p build/fuzz/corpus
	build/fuzz/tests/fuzz/vramp-fuzzer -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ \
	  build/fuzz/corpus tests/fuzz/seeds 2>build/fuzz/log || { tail -n 100 build/fuzz/log; exit 1; }
	tail -n 1 build/fuzz/log

bench: $(VENV)/test.installed $(VENV)/bench.installed build
	sh scripts/install-missing.sh bench
	sh bench/build_rmm_peers.sh $(VENV)/lib/python3*/site-packages build/rmm_peers.so
	c++ -O3 -shared -fPIC -I /usr/include/iceoryx/v2* bench/iceoryx_peer.cpp -liceoryx_posh -liceoryx_hoofs -o build/iceoryx.so
	PATH="$(CURDIR)/build/release/vramp/bin:$(CURDIR)/$(VENV)/bin:$$PATH" $(WITH_PACKAGE) \
	  sh bench/all.sh bench/results build $(BENCHES)
	$(VENV)/bin/python bench/chart.py bench/results docs/headlines.svg

# The wheel for Python 3.12 uses the stable ABI, so it serves every later version too.
wheel: $(VENV)/wheel.installed
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" sh scripts/build-wheels.sh build/wheel dist $(PYTHONS)

clean:
	rm -rf build

$(VENV)/pyvenv.cfg:
	sh scripts/install-missing.sh build
	python3 -m venv $(VENV)

$(VENV)/%.installed: requirements/%.txt | $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@

build/criu/criu: scripts/build-criu.sh
	sh $< $(@D)

# Without micromamba, the test that needs this S3 server is skipped.
build/minio/bin/minio:
	! command -v micromamba >/dev/null || micromamba create -q -y -p "$(CURDIR)/build/minio" -c conda-forge minio-server

build/headers/installed: requirements/headers.txt | $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(@D) -r $<
	touch $@
