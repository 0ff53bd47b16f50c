#!/bin/sh
# build-criu.sh FOLDER
# Puts CRIU 4 in FOLDER for the tests. Debian 12 has only CRIU 3, which fails on new kernels, so this
# builds the source that Debian's next release has.
set -eu
mirror=http://deb.debian.org/debian
sh "$(dirname "$0")/install-missing.sh" criu
rm -rf "$1"
mkdir -p "$1/source"
cd "$1"
curl -fsS "$mirror/dists/testing/main/source/Sources.xz" | xz -d |
  awk '/^Package: criu$/, /^$/ { if (length($1) == 64 && $3 ~ /\.orig\.tar\.xz$/) print $1 "  " $3 }' |
  tail -n 1 >checksum
archive=$(cut -d ' ' -f 3 checksum)
curl -fsSO "$mirror/pool/main/c/criu/$archive"
sha256sum --check --quiet checksum
tar -xf "$archive" -C source --strip-components 1
# Without optimization it builds in half the time.
make -C source criu DEBUG=1 USERCFLAGS=-g0 NO_GNUTLS=1 WERROR=0 >log 2>&1 || { tail -n 30 log; exit 1; }
cp source/criu/criu .
