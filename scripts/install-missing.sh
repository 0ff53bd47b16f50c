#!/bin/sh
# install-missing.sh build | bench | criu | lint LLVM_VERSION | clang LLVM_VERSION
# Installs the Debian or Ubuntu packages of those tools that this machine lacks.
set -eu
missing=""

# need PACKAGE COMMAND...: the package is missing unless the command succeeds.
need() {
  package=$1
  shift
  "$@" >/dev/null 2>&1 || missing="$missing $package"
}

case $1 in
  build)
    need g++ c++ --version
    need cmake cmake --version
    need git git --version
    need ninja-build ninja --version
    need python3-venv python3 -c 'import ensurepip'
    need python3-dev python3 -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
    ;;
  bench)
    need iceoryx dpkg -s iceoryx
    need libiceoryx-posh-dev dpkg -s libiceoryx-posh-dev
    ;;
  criu)
    for package in curl xz-utils pkg-config protobuf-compiler protobuf-c-compiler libprotobuf-dev \
      libprotobuf-c-dev libnl-3-dev libnet1-dev libcap-dev uuid-dev; do
      need $package dpkg -s $package
    done
    ;;
  lint)
    need libiceoryx-posh-dev dpkg -s libiceoryx-posh-dev
    need "clang-format-$2" "clang-format-$2" --version
    need "clang-tidy-$2" "clang-tidy-$2" --version
    ;;
  clang)
    need "clang-$2" "clang++-$2" --version
    need "libclang-rt-$2-dev" dpkg -s "libclang-rt-$2-dev"
    ;;
esac
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
  echo "Install your distribution's equivalents of:$missing" >&2
  exit 1
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing:$missing"
exec 9<"$0"
flock 9  # CI runs several targets at once, and apt does not wait for its locks.
$as_root apt-get update -qq || true  # One broken source fails the update, and need not fail the rest.
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends ca-certificates $missing >/dev/null
