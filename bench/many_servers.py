"""Eight llama.cpp servers take turns on one GPU, in a cgroup that also holds their page cache.

python bench/many_servers.py GGUF... [--servers 8] [--memory-gib 72]

The servers share out the files. It needs root, and `vramp` and `llama-server` on PATH.
The exit status is 1 if an answer differed, or if the turns spilled or read from a disk.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from disk import bytes_read_from_disks, drop_from_page_cache
from engine_servers import LlamaCpp
from engines import Subject, vramp

GIB = 2**30
ROUNDS = 2


@contextlib.contextmanager
def cgroup_of(limit: int) -> Iterator[Path]:
    """This process, and so all that it starts, is in the cgroup meanwhile.

    It gives the file that says how much memory is in use."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    controller, limit_file, usage_file = "", "memory.max", "memory.current"
    if "memory" in paths:  # Version 1.
        controller, limit_file = "memory", "memory.limit_in_bytes"
        usage_file = "memory.usage_in_bytes"
    root = Path("/sys/fs/cgroup", controller)
    earlier = root / paths[controller].lstrip("/")
    folder = root / f"vramp-bench-{os.getpid()}"
    folder.mkdir()
    try:
        (folder / limit_file).write_text(str(limit))
        (folder / "cgroup.procs").write_text("0")
        yield folder / usage_file
    finally:
        # A process that is ending is no longer listed, but keeps the cgroup busy for a moment.
        deadline = time.monotonic() + 10
        while folder.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(OSError):
                for pid in (folder / "cgroup.procs").read_text().split():
                    (earlier / "cgroup.procs").write_text(pid)
                folder.rmdir()
        if folder.exists():
            print(f"{folder} is still in use, and stays.", file=sys.stderr)


def start_server(name: str, model: str, folder: str, servers: contextlib.ExitStack) -> Subject:
    prefix = ["vramp", "run", "--name", name, "--idle", "1h", "--"]
    server = LlamaCpp(model, Path(folder, f"{name}.log"), prefix, ["-c", "20000", "-np", "1"])
    servers.callback(server.stop)
    server.wait_until_ready()
    subject = Subject(server)
    subject.cache_prompt()
    return subject


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="GGUF")
    parser.add_argument("--servers", type=int, default=8)
    parser.add_argument("--memory-gib", type=int, default=72)
    options = parser.parse_args()
    drop_from_page_cache(map(Path, options.models))  # A page counts for the cgroup that reads it.
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        usage = stack.enter_context(cgroup_of(options.memory_gib * GIB))
        os.environ["VRAMP_DIR"] = f"{folder}/keeper"
        vramp("budget", str(int(1.9 * max(map(os.path.getsize, options.models)))))
        subjects = [
            start_server(f"server{i}", options.models[i % len(options.models)], folder, stack)
            for i in range(options.servers)
        ]
        subjects[0].timed_answer()  # After this, each server has slept once.
        before, turns, spilled = bytes_read_from_disks(), [], 0
        for subject in (subjects[1:] + subjects[:1]) * ROUNDS:
            time.sleep(1.1)  # The server that is awake has to be idle before it can be evicted.
            turns.append(subject.timed_answer())
            listed = vramp("ls")
            spilled = max(spilled, sum(one["disk_bytes"] for one in listed))
        read = bytes_read_from_disks() - before
        seconds, identical = zip(*turns, strict=True)
        print(
            f"a turn: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s\n"
            f"a sleeper's copy: {max(one['host_bytes'] for one in listed) / GIB:.2f} GiB at most\n"
            f"the cgroup: {int(usage.read_text()) / GIB:.1f} of {options.memory_gib} GiB\n"
            f"spilled: {spilled} bytes; read from disks: {read} bytes; identical: {all(identical)}",
            flush=True,
        )
    # The rest of the machine reads a little.
    return spilled > 0 or read > 2**24 or not all(identical)


if __name__ == "__main__":
    sys.exit(main())
