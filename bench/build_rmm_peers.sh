#!/bin/sh
# build_rmm_peers.sh SITE OUTPUT
# Builds rmm_peers.cpp against the wheels of requirements/test.txt, installed in the folder SITE.
set -eu
site=$(realpath "$1")
here=$(dirname "$0")
cuda=$site/nvidia/cu13
c++ -std=c++20 -O3 -DNDEBUG -shared -fPIC "$here/rmm_peers.cpp" -o "$2" -I "$here/../src" \
  -isystem "$site/librmm/include" -isystem "$site/librmm/include/rapids" \
  -isystem "$site/rapids_logger/include" -isystem "$cuda/include" \
  -Wl,--no-as-needed "$site/librmm/lib64/librmm.so" "$cuda/lib/libcudart.so.13" \
  "$site/rapids_logger/lib64/librapids_logger.so" \
  -Wl,-rpath,"$site/librmm/lib64:$site/rapids_logger/lib64:$cuda/lib"
