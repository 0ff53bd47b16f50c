#!/bin/sh
# unpack-package.sh FOLDER PACKAGE
# Unpacks one Debian or Ubuntu package into FOLDER. It needs no root and installs nothing.
set -eu
folder=$1
package=$2
command -v apt-get >/dev/null || exit 1
mkdir -p "$folder/lists/partial" "$folder/cache"
cd "$folder"

# A fresh machine's own lists are often empty or stale, and only root may update those.
own_apt() {
  apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" \
    -o "APT::Sandbox::User=$(id -un)" "$@"
}
if ! own_apt download "$package" 2>/dev/null; then
  own_apt update || true  # One broken source fails the update, and need not fail the download.
  own_apt download "$package"
fi
dpkg-deb --extract "$package"_*.deb .
rm "$package"_*.deb
