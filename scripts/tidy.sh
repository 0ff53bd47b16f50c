#!/bin/sh
# tidy.sh CLANG_TIDY JOBS
# Checks all C++ through the release build's unity files, so that headers are parsed once a folder.
set -eu
find build/release -name 'unity_*.cxx' -not -path '*nanobind*' -print0 |
  xargs -0 -n 1 -P "$2" "$1" --quiet -p build/release --config-file .clang-tidy \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-unknown-pragmas

# These are in no unity file of that build.
"$1" --quiet examples/*/*.cpp tests/fuzz/*.cpp -- -std=c++20 -Iinclude -Isrc -Itests \
  -isystem build/downloads/usr/include
