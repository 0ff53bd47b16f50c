#!/bin/sh
# build-wheels.sh WORK_FOLDER OUTPUT_FOLDER PYTHON_VERSION...
# Builds a manylinux_2_28 wheel with each Python, using conda-forge's compilers. It needs micromamba
# and auditwheel on PATH.
set -eu
mkdir -p "$1" "$2"
work=$(realpath "$1")
output=$(realpath "$2")
shift 2
command -v micromamba >/dev/null || {
  echo "Building wheels needs micromamba: https://mamba.readthedocs.io" >&2
  exit 1
}

# environment NAME PACKAGE...: makes it unless an earlier run has.
environment() {
  folder=$work/$1
  shift
  [ -e "$folder/complete" ] || micromamba create -q -y -p "$folder" -c conda-forge "$@"
  touch "$folder/complete"
}

environment compiler gxx_linux-64=12 sysroot_linux-64=2.28
environment oldest-libstdcxx --no-deps libstdcxx-ng=7.5.0

# vramp and a program that uses it must share one libstdc++, or they would disagree about error
# categories and exceptions in flight. So the linker takes all that it can from the oldest shared
# libstdc++ that manylinux_2_28 allows, and only the newer rest from the static one.
export CXX="$work/compiler/bin/x86_64-conda-linux-gnu-g++"
mkdir -p "$work/link"
echo "INPUT(\"$work/oldest-libstdcxx/lib/libstdc++.so.6\" \"$("$CXX" -print-file-name=libstdc++.a)\")" \
  >"$work/link/libstdc++.so"
# The compiler's own specs would add its folder to every program's search path.
"$CXX" -dumpspecs | sed 's/-rpath [^ }]*//g' >"$work/link/specs"
export LDFLAGS="-specs=$work/link/specs -L$work/link -Wl,--exclude-libs,libstdc++.a"

for version in "$@"; do
  environment "python$version" "python=$version" pip
  rm -rf "$work/unaudited"
  # This machine's own headers are for a newer libc, so the dependencies are unpacked apart.
  "$work/python$version/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work/unaudited" \
    --config-settings "build-dir=$work/objects" \
    --config-settings "cmake.define.VRAMP_DOWNLOADS=$work/downloads" \
    --config-settings "cmake.define.CMAKE_IGNORE_PATH=/usr/include;/usr/include/x86_64-linux-gnu;/usr/lib/x86_64-linux-gnu" .
  auditwheel repair --only-plat --plat manylinux_2_28_x86_64 --wheel-dir "$output" "$work"/unaudited/*.whl
done
