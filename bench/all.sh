#!/bin/sh
# Usage: all.sh RESULTS WORK [BENCHMARK...]
# Runs the benchmarks, by default all that need no engine, and writes each one's report into RESULTS. WORK has the
# libraries of peers, and gets a model of 16 GB. `vramp` and a python3 that has it are on PATH.
set -u
results=$1 work=$2 here=$(dirname "$0")
shift 2
[ $# -gt 0 ] || set -- load peers models libraries copies io io_peers alloc suspend waking ipc rotation
model=$work/bench-model
mkdir -p "$results"

measure() {
  case $1 in
    load) vramp bench load --device cuda --json $([ -d "$model" ] || echo --save) "$model" >"$2" ;;
    peers | models)
      [ -d "$model" ] || measure load /dev/null || return
      python3 "$here/$1.py" "$model" --json "$2" ;;
    io | suspend) vramp bench "$1" --device cuda --json >"$2" ;;
    alloc) vramp bench alloc --device cuda --json --peers "$work/rmm_peers.so" >"$2" ;;
    ipc)
      iox-roudi -l off >/dev/null 2>&1 &
      roudi=$!
      vramp bench ipc --device cuda --json --peers "$work/iceoryx.so" >"$2"
      status=$?
      kill $roudi
      return $status ;;
    engines) python3 "$here/engines.py" ${ENGINES:?set it to the arguments of engines.py} --json "$2" ;;
    saving) python3 "$here/$1.py" ${ENGINE:?set it to --vllm MODEL or --llama GGUF} >"$2" ;;
    weight_moves) python3 "$here/$1.py" ${ENGINES:?set it to the arguments of engines.py} >"$2" ;;
    fairness) python3 "$here/$1.py" ${GGUF:?set it to a GGUF file} >"$2" ;;
    groups) python3 "$here/$1.py" ${ENGINE:-} >"$2" ;;
    many_servers) python3 "$here/$1.py" ${GGUFS:?set it to three GGUF files} >"$2" ;;
    libraries) python3 "$here/$1.py" "$work/library-models" >"$2" ;;
    s3) python3 "$here/$1.py" ${S3_FILE:?set it to an s3:// address and a local copy} >"$2" ;;
    copies | io_peers | rotation | waking) python3 "$here/$1.py" >"$2" ;;
    *) echo "there is no benchmark $1" >&2; return 1 ;;
  esac
}

failed=
for name; do
  case $name in copies | fairness | groups | io_peers | libraries | many_servers | rotation | s3 | saving | waking | weight_moves) report=$name.txt ;; *) report=$name.json ;; esac
  echo "== $name, $(date +%T)"
  # A failure leaves the earlier report as it was.
  if measure "$name" "$work/new-$report"; then mv "$work/new-$report" "$results/$report"; else failed="$failed $name"; fi
done
[ -z "$failed" ] || { echo "These failed:$failed" >&2; exit 1; }
