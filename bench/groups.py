"""NCCL's ranks under vramp: their resume beside processes that share nothing, and many cycles.

python bench/groups.py [--vllm MODEL] [--ranks N] [--gib N] [--cycles N]

It needs PyTorch, and `vramp` on PATH. With --vllm it also runs `vllm serve -tp 2`, for a Llama of 7
or 8 billion parameters. Ranks that share one GPU need NCCL 2.30 and NCCL_MULTI_RANK_GPU_ENABLE=1.
Every suspension then keeps the context and the shared memory, so also run `--ranks 1` without that
variable. The exit status is 1 if a result differed.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine_servers import KV_BYTES, Server, Vllm, processes_in
from engines import (
    Subject,
    in_words,
    measure_under_load,
    seconds_for,
    stop_cleanly_on_sigterm,
    vramp,
)

Row = dict[str, Any]

# The first of these is NCCL's default.
WAYS_OF_SHARING = {"virtual memory": "1", "legacy IPC": "0"}
WARM_UP_CYCLES = 3
KEEP_CONTEXT = ["--keep-context"] * (os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0")


def show(name: str, row: Row) -> Row:
    shown = (f"{key} {in_words(key, value)}" for key, value in row.items())
    print(f"{name:44}{', '.join(shown)}", flush=True)
    return row


def ask_nvidia_smi(field: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).splitlines()


class Ranks:
    """group_program.py under `vramp run`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process, self.pid = process, str(process.pid)

    def ask(self, verb: str) -> Any:
        print(verb, file=self.process.stdin, flush=True)
        for line in self.process.stdout or ():
            if line.startswith("answers "):  # NCCL prints lines of its own.
                return json.loads(line.removeprefix("answers "))
        raise RuntimeError("the ranks have ended")

    def usage(self) -> Row:
        pids = processes_in(self.process.pid)
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
        return {
            "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
            "host MiB": pages * os.sysconf("SC_PAGE_SIZE") // 2**20,
            "GPU MiB": sum(map(int, ask_nvidia_smi("memory.used"))),
        }


@contextlib.contextmanager
def started_ranks(backend: str, count: int, size: int) -> Iterator[Ranks]:
    script = Path(__file__).with_name("group_program.py")
    process = subprocess.Popen(
        ["vramp", "run", "--", sys.executable, script, backend, str(count), str(size)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        ranks = Ranks(process)
        ranks.ask("check")
        yield ranks
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def measure_resume(backend: str, count: int, size: int) -> Row:
    """The median of three, after a first cycle."""
    seconds, checks = [], []
    with started_ranks(backend, count, size) as ranks:
        for _ in range(4):
            vramp("suspend", ranks.pid, *KEEP_CONTEXT)
            seconds.append(seconds_for(lambda: vramp("resume", ranks.pid)))
            checks += ranks.ask("check")
    return {"resume": statistics.median(seconds[1:]), "identical": all(checks)}


def measure_cycles(count: int, cycles: int) -> Row:
    """Suspends ranks that all-reduce without a pause, and says how much their usage has grown."""
    with started_ranks("nccl", count, 2**27) as ranks:
        usages, rounds = [], []
        for length in WARM_UP_CYCLES, cycles:
            ranks.ask("work")
            for _ in range(length):
                time.sleep(0.05)
                vramp("suspend", ranks.pid, *KEEP_CONTEXT)
                vramp("resume", ranks.pid)
            rounds.append(min(ranks.ask("rest")))
            time.sleep(1)  # A resume gives its host memory back in the background.
            usages.append(ranks.usage())
        row = {f"more {key}": usages[1][key] - usages[0][key] for key in usages[0]}
        is_right = rounds[1] > rounds[0] > 0 and all(ranks.ask("check"))
    return {"cycles": cycles, "all-reduces": rounds[1], **row, "identical": is_right}


def start_vllm(model: str, folder: Path, servers: contextlib.ExitStack) -> Server:
    """vLLM puts two ranks on one GPU only if it takes them for two nodes, with a command each."""
    # The size is each rank's. The long prompt has to leave the cache when that is filled.
    options = [["-tp", "2", "--kv-cache-memory-bytes", str(KV_BYTES // 2)]]
    if len(ask_nvidia_smi("name")) == 1:
        common = [*options[0], "--nnodes", "2", "--master-addr", "127.0.0.1", "--enforce-eager"]
        common += ["--disable-custom-all-reduce", "--node-rank"]
        options = [[*common, "0"], [*common, "1", "--headless"]]
    prefix = ["vramp", "run", "--idle", "20s", *KEEP_CONTEXT, "--"]
    started = [Vllm(model, folder / f"vllm-{i}.log", prefix, one) for i, one in enumerate(options)]
    for server in started:
        servers.callback(server.stop)
    started[0].wait_until_ready()
    return started[0]


def measure_sleep(subject: Subject) -> Row:
    subject.cache_prompt()
    deadline, asleep = time.monotonic() + 90, "parked" if KEEP_CONTEXT else "checkpointed"
    while vramp("state", subject.server.pid)["state"] != asleep:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the server does not fall asleep: {vramp('top')}")
        time.sleep(0.5)
    return dict(zip(("turn", "identical"), subject.timed_answer(), strict=True))


def measure_vllm(model: str, folder: Path, cycles: int) -> Iterator[Row]:
    with contextlib.ExitStack() as servers:
        subject = Subject(start_vllm(model, folder, servers))
        yield show("vLLM -tp 2, no suspension", subject.cycle_without_suspending())
        yield show("vLLM -tp 2, vramp suspend", subject.cycle_by_command(*KEEP_CONTEXT))
        yield show("vLLM -tp 2, vramp run --idle", measure_sleep(subject))
        yield show("vLLM -tp 2, under load", measure_under_load(subject, cycles, *KEEP_CONTEXT))


def measure_ranks(count: int, size: int, cycles: int) -> Iterator[Row]:
    apart = show("without NCCL", measure_resume("none", count, size))
    yield apart
    for way, setting in WAYS_OF_SHARING.items():
        os.environ["NCCL_CUMEM_ENABLE"] = setting
        row = measure_resume("nccl", count, size)
        yield show(f"NCCL by {way}", row | {"times as long": row["resume"] / apart["resume"]})
        yield show(f"NCCL by {way}, under load", measure_cycles(count, cycles))
    del os.environ["NCCL_CUMEM_ENABLE"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vllm", metavar="MODEL")
    parser.add_argument("--ranks", type=int, default=2, help="of PyTorch; 0 leaves them out")
    parser.add_argument("--gib", type=int, default=8, help="for each of those ranks")
    parser.add_argument("--cycles", type=int, default=100, help="under load")
    parser.add_argument("--logs", type=Path, help="keep vLLM's output in this folder")
    options = parser.parse_args()
    if options.ranks < 1 and not options.vllm:
        parser.error("give --vllm, or at least one rank")
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    stop_cleanly_on_sigterm()
    print(*ask_nvidia_smi("name,driver_version"), sep="\n", flush=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VRAMP_DIR=f"{folder}/keeper", NCCL_NVLS_ENABLE="0", NCCL_IB_DISABLE="1")
        if options.ranks > 0:
            rows += measure_ranks(options.ranks, options.gib * 2**30, options.cycles)
        if options.vllm:
            rows += measure_vllm(options.vllm, options.logs or Path(folder), options.cycles)
    return any(row.get("failed") or not row["identical"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
