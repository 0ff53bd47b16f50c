"""How fast a PyTorch process comes back: resumed with --keep-copy, and after a partial eviction.

python bench/waking.py [--gib 32] [--large-gb 60]

`vramp` must be on PATH. The bytes are normal bfloat16 values, or random. After every wake their
sums are compared. vramp's times and the driver's are both of whole commands.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from copies import MIB, measure_in_child

PROGRAM = [sys.executable, str(Path(__file__).with_name("waking_program.py"))]
ROUNDS = 3


def vramp(*arguments: object) -> Any:
    return json.loads(subprocess.check_output(["vramp", *map(str, arguments), "--json"]))


def seconds_of(*arguments: object) -> float:
    start = time.perf_counter()
    vramp(*arguments)
    return time.perf_counter() - start


def holders(device: str) -> dict[str, Any]:
    [place] = [one for one in vramp("top") if one["device"] == device]
    return {one["name"]: one for one in place["holders"]}


class Subject:
    """A running waking_program.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.pid = int(self.read())

    def read(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline().strip()

    def ask(self, line: str) -> float:
        """Returns how long the answer took."""
        start = time.perf_counter()
        print(line, file=self.process.stdin, flush=True)
        if not ((answer := self.read()) == "ok" or answer.isdigit()):
            raise RuntimeError(f"`{line}` was answered with `{answer}`")
        return time.perf_counter() - start

    def cycle(self, *options: str, pinned: bool = False) -> tuple[float, float]:
        """With `pinned`, the resume waits up to 5 s for the worker to pin the copy."""
        suspend, end = seconds_of("suspend", self.pid, *options), time.monotonic() + 5
        while pinned and time.monotonic() < end and "worker" not in holders("host"):
            time.sleep(0.05)
        resume = seconds_of("resume", self.pid)
        self.ask("check")
        return suspend, resume

    def median_cycle(self, *options: str) -> tuple[float, float]:
        suspends, resumes = zip(*(self.cycle(*options) for _ in range(ROUNDS)), strict=True)
        return statistics.median(suspends), statistics.median(resumes)


@contextlib.contextmanager
def started(command: list[str], line: str) -> Iterator[Subject]:
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            subject = Subject(process)
            subject.ask(line)
            yield subject
        finally:
            process.kill()


def confine_to_four_cores(pid: int) -> None:
    cores = sorted(os.sched_getaffinity(0))[:4]
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def measure_resumes(program: list[str], verb: str, size: int) -> dict[str, tuple[float, float]]:
    rows = {}
    with started(["vramp", "run", "--", *program], f"{verb} {size}") as ours:
        rows["first, resumed at once"] = ours.cycle("--keep-copy")
        rows["second"] = ours.cycle("--keep-copy", pinned=True)
        rows["later"] = ours.median_cycle("--keep-copy")
        rows["later, --keep-context"] = ours.median_cycle("--keep-copy", "--keep-context")
        [listed] = [one for one in vramp("ls") if one.get("pid") == ours.pid]
        print(f"  the copy is {size / listed['host_bytes']:.2f} times smaller")
        for pid in [ours.pid, *[one["pid"] for one in [holders("host").get("worker")] if one]]:
            confine_to_four_cores(pid)
        rows["later, on four cores"] = ours.median_cycle("--keep-copy")
    return rows


def seconds_to_answer(server: Subject, newcomer: Subject) -> float:
    time.sleep(1.2)  # The server that is awake has to be idle before it can be evicted.
    if holders("cuda:0")["large"]["state"] != "asleep":
        raise RuntimeError("the large server was to be asleep")
    seconds = server.ask("reserve 256")
    server.ask("check")
    time.sleep(1.2)
    newcomer.ask("check")
    return seconds


def measure_partial_eviction(program: list[str], large: int) -> None:
    """The large server's memory is all in use, so none of it leaves for nothing.

    The first budget has room for the small one's context beside it, and the second has not."""
    run = ["vramp", "run", "--idle", "1h", "--keep-copy", "--name"]
    with started([*run, "large", "--", *program], f"weights {large}") as server:
        time.sleep(1)
        [listed] = [one for one in vramp("ls") if one["name"] == "large"]
        vramp("budget", listed["gpu_bytes"] + large // 60)
        print(f"A server of {large / 1e9:.1f} GB that made room for one of {large / 30e9:.1f} GB:")
        try:
            with started([*run, "small", "--", *program], f"weights {large // 30}") as newcomer:
                for spare in large // 60, large // 240:
                    vramp("budget", listed["gpu_bytes"] + spare)
                    first, *later = [seconds_to_answer(server, newcomer) for _ in range(1 + ROUNDS)]
                    print(
                        f"  with {spare / 1e9:.2f} GB to spare, it answers in {first:.3f} s the "
                        f"first time, and {statistics.median(later):.3f} s later"
                    )
        finally:
            vramp("budget", "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=32)
    parser.add_argument("--large-gb", type=float, default=60)
    parser.add_argument("--program", nargs="+", default=PROGRAM, help="answers the same lines")
    options = parser.parse_args()
    size = int(options.gib * 1024) * MIB
    link = measure_in_child("pinned", [min(size, 256 * MIB)])[0]["up"]
    with started(options.program, f"allocate {size}") as plain:
        driver = plain.cycle()
    print(f"The link: {link / 1e9:.1f} GB/s. The driver: {driver[0]:.2f} s and {driver[1]:.2f} s.")
    for kind, verb in [("bfloat16", "weights"), ("random bytes", "allocate")]:
        print(f"{kind:<26}  suspend s  resume s  x the driver  of the link")
        for name, (suspend, resume) in measure_resumes(options.program, verb, size).items():
            print(
                f"  {name:<24}  {suspend:9.3f}  {resume:8.3f}  {driver[1] / resume:12.1f}"
                f"  {size / resume / link:11.2f}"
            )
    measure_partial_eviction(options.program, int(options.large_gb * 1e9))


if __name__ == "__main__":
    main()
