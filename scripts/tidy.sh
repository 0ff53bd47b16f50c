#!/bin/sh
# tidy.sh CLANG_TIDY JOBS
# Checks all C++ through the release build's unity files, so that headers are parsed once a folder.
set -eu
tidy="$1 --quiet --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-deprecated-declarations"
tidy="$tidy --extra-arg=-Wthread-safety --extra-arg=-DVRAMP_THREAD_SAFETY_ANALYSIS"

# clang-tidy looks for its settings above the file that it is given, so they go where those are.
cp tests/.clang-tidy build/release/tests/
find build/release/tests build/release/src src/device/cuda/kernel_module.cpp \
  \( -name 'unity_*.cxx' -o -name kernel_module.cpp \) -not -path '*nanobind*' -print0 |
  xargs -0 -n 1 -P "$2" $tidy -p build/release

# These are in no unity file of that build.
$tidy examples/*/*.cpp tests/fuzz/*.cpp -- -std=c++20 -Iinclude -Isrc -Itests \
  -isystem build/downloads/usr/include
$tidy examples/*/*.c -- -std=c99 -Iinclude
set -- build/venv/lib/python3*/site-packages
$tidy bench/*.cpp tests/project/*.cpp -- -std=c++20 -Iinclude -Isrc -isystem "$1/nvidia/cu13/include" \
  -isystem "$1/librmm/include" -isystem "$1/librmm/include/rapids" -isystem "$1/rapids_logger/include" \
  -isystem /usr/include/iceoryx/v2*
