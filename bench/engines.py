"""Real engines under vramp, beside a restart, the driver's checkpoint and vLLM's sleep mode.

python bench/engines.py [--vllm MODEL] [--llama GGUF] [--diffusers MODEL] [--json FILE]

It needs `vramp`, `vllm` and `llama-server` on PATH, and diffusers in this Python. Three servers of
a language model, with 8 GiB of KV cache each, have to fit on the GPU together, and again in host
memory. Start vLLM once beforehand, so that the servers take the same kernels from its cache.
The exit status is 1 if an answer differed or a request failed.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from disk import bytes_in, bytes_read_from_disks, drop_from_page_cache, files_in, seconds_to_read
from engine_servers import Diffusers, LlamaCpp, Server, Vllm

Row = dict[str, Any]
Step = Callable[[], object]

ENGINES: dict[str, type[Server]] = {"vllm": Vllm, "llama": LlamaCpp, "diffusers": Diffusers}
VRAMP_OPTIONS: list[list[str]] = [[], ["--keep-context"], ["--keep-copy"]]
CLIENTS = 16


def vramp(*arguments: str) -> Any:
    return json.loads(subprocess.check_output(["vramp", *arguments, "--json"]))


def stop_cleanly_on_sigterm() -> None:
    """That signal then raises KeyboardInterrupt, so that a benchmark stops what it has started."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def seconds_for(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


class Subject:
    """A server that is ready, and the answer that it has to give next."""

    def __init__(self, server: Server) -> None:
        self.server = server
        start = time.perf_counter()
        self.first_answer = self.expected = server.answer()
        self.first_seconds = time.perf_counter() - start

    def cache_prompt(self) -> None:
        """An engine splits the work otherwise for a cached prompt, which changes the last bits."""
        for _ in range(2 if self.server.has_cache else 0):
            self.expected = self.server.answer()
            self.server.prepare_next_answer()

    def timed_answer(self) -> tuple[float, bool]:
        """Also whether it is the expected one."""
        start = time.perf_counter()
        answer = self.server.answer()
        seconds = time.perf_counter() - start
        self.server.prepare_next_answer()
        if answer != self.expected:
            print(f"expected {self.expected!s:.300}\n but got {answer!s:.300}", file=sys.stderr)
        return seconds, answer == self.expected

    def settled_host_bytes(self) -> int:
        """A resume gives its host memory back in the background."""
        earlier, now = sys.maxsize, self.server.host_bytes()
        while earlier - now > 2**24:
            time.sleep(0.1)
            earlier, now = now, self.server.host_bytes()
        return now

    def cycle(self, suspend: Step, resume: Step) -> Row:
        awake = self.settled_host_bytes()
        row: Row = {"suspend": seconds_for(suspend)}
        row["host_bytes"] = self.server.host_bytes() - awake
        row["resume"] = seconds_for(resume)
        row["answer"], row["identical"] = self.timed_answer()
        row["turn"] = row["suspend"] + row["resume"] + row["answer"]
        return row

    def cycle_by_command(self, *options: str) -> Row:
        """For a server that is not under `vramp run`, the command takes the driver's own path."""
        self.cache_prompt()
        pid = self.server.pid
        return self.cycle(lambda: vramp("suspend", pid, *options), lambda: vramp("resume", pid))

    def cycle_from_cold_disk(self, files: Sequence[Path]) -> Row:
        """The model's files leave the page cache while the server is suspended."""
        self.cache_prompt()
        vramp("suspend", self.server.pid)
        drop_from_page_cache(files)
        disk_rate = bytes_in(files) / seconds_to_read(files)
        before = bytes_read_from_disks()
        row: Row = {"resume": seconds_for(lambda: vramp("resume", self.server.pid))}
        row["read_bytes"] = bytes_read_from_disks() - before
        row["of_the_disk"] = row["read_bytes"] / row["resume"] / disk_rate
        row["answer"], row["identical"] = self.timed_answer()
        return row

    def cycle_without_suspending(self) -> Row:
        """The control. If this answer differs, the engine does not repeat itself."""
        self.cache_prompt()
        return dict(zip(("answer", "identical"), self.timed_answer(), strict=True))

    def cycle_by_sleep_mode(self) -> Row:
        self.cache_prompt()
        self.expected = self.first_answer  # It loses its cache.
        post = functools.partial(self.server.request, body={})
        return self.cycle(lambda: post("/sleep?level=1"), lambda: post("/wake_up"))


def median_of(rows: Sequence[Row]) -> Row:
    medians = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
    return medians | {"identical": all(row["identical"] for row in rows)}


def with_kept_memory(row: Row, first: Row) -> Row:
    """For a method that keeps the host memory of its `first` cycle, and uses it again."""
    return row | {"host_bytes": first["host_bytes"] + row["host_bytes"]}


def measure_throughput(plain: Server, ours: Server, repeats: int) -> Row:
    """One request at a time, to each server in turn, so that a drift of the machine hits both."""
    rates: dict[Server, list[float]] = {plain: [], ours: []}
    for _, server in itertools.product(range(1 + repeats), rates):
        start = time.perf_counter()
        rates[server].append(server.generate(100, 96) / (time.perf_counter() - start))
    without, under = (statistics.median(found[1:]) for found in rates.values())
    spread = max((max(found[1:]) - min(found[1:])) / without for found in rates.values())
    pairs = list(zip(rates[plain], rates[ours], strict=True))[1:]
    lost = 1 - statistics.median(second / first for first, second in pairs)
    return {"unit": plain.unit, "plain": without, "vramp": under, "lost": lost, "spread": spread}


def measure_turns(ours: Subject, rival: Subject, repeats: int) -> dict[str, Row]:
    """Requests to the sleeping one of two, under a budget of 4 GiB more than one of them.

    With more room, less of the other server would have to leave."""

    def turn_to(subject: Subject, name: str) -> Row:
        time.sleep(1.1)  # The server that is awake has to be idle before it can be evicted.
        states = {one["name"]: one["state"] for one in vramp("top")[0]["holders"]}
        if states[name] != "asleep":
            raise RuntimeError(f"{name} was to be asleep: {states}")
        seconds, identical = subject.timed_answer()
        return {"turn": seconds, "identical": identical}

    rival.cache_prompt()
    ours.cache_prompt()
    vramp("budget", str(vramp("suspend", "rival")["bytes"] + 4 * 2**30))
    vramp("resume", "rival", "--wait", "60s")
    pairs = [(turn_to(ours, "ours"), turn_to(rival, "rival")) for _ in range(1 + repeats)]
    vramp("budget", "none")
    # The options that count are those of the server that has to leave.
    rival_leaves, ours_leaves = zip(*pairs[1:], strict=True)
    return {
        "vramp run --idle": median_of(ours_leaves),
        "vramp run --idle --keep-copy": median_of(rival_leaves),
    }


def measure_under_load(subject: Subject, cycles: int, *fixed_options: str) -> Row:
    """Suspends and resumes a server, with each option in turn, while clients keep it busy."""
    is_over = threading.Event()
    seeds = itertools.count(1000)

    def client(_number: int) -> list[bool]:
        outcomes = []
        while not is_over.is_set():
            try:
                outcomes.append(subject.server.generate(next(seeds), 16) > 0)
            except (OSError, ValueError, KeyError) as error:
                print(f"a request failed: {error!r}", file=sys.stderr)
                outcomes.append(False)
                is_over.wait(1)
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = threads.map(client, range(CLIENTS))
        try:
            for options in itertools.islice(itertools.cycle(VRAMP_OPTIONS), cycles):
                time.sleep(0.2)
                vramp("suspend", subject.server.pid, *{*options, *fixed_options})
                vramp("resume", subject.server.pid)
        except BaseException:
            subject.server.stop()  # Or the clients would wait for a server that stays suspended.
            raise
        finally:
            is_over.set()
        outcomes = list(itertools.chain.from_iterable(clients))
    counts = {"cycles": cycles, "requests": len(outcomes), "failed": outcomes.count(False)}
    subject.server.fill_cache()
    subject.expected = subject.first_answer
    return counts | {"identical": subject.timed_answer()[1]}


class Trial:
    """All measurements of one engine. Each row is printed as soon as it is known."""

    def __init__(
        self, engine: str, model: str, folder: Path, servers: contextlib.ExitStack
    ) -> None:
        self.engine, self.model, self.folder, self.servers = engine, model, folder, servers
        self.caches = ["one prompt", "full"] if ENGINES[engine].has_cache else ["none"]
        self.rows: list[Row] = []

    def start(self, name: str, prefix: Sequence[str] = (), options: Sequence[str] = ()) -> Server:
        log = self.folder / f"{self.engine}-{name}.log"
        server = ENGINES[self.engine](self.model, log, prefix, options)
        self.servers.callback(server.stop)
        return server

    def start_under_vramp(self, name: str, *options: str) -> Server:
        return self.start(name, ["vramp", "run", "--name", name, "--idle", "1h", *options, "--"])

    def add(self, cache: str, method: str, row: Row) -> None:
        self.rows.append({"engine": self.engine, "cache": cache, "method": method, **row})
        shown = (f"{key} {in_words(key, value)}" for key, value in row.items())
        print(f"{self.engine:10}{cache:12}{method:30}{', '.join(shown)}", flush=True)

    def measure_sleep_mode(self, subject: Subject, repeats: int) -> None:
        server = subject.server
        first = subject.cycle_by_sleep_mode()
        self.add(self.caches[0], "sleep mode, first", first)
        for cache in self.caches:
            rows = []
            for _ in range(repeats):
                if cache == "full":
                    server.fill_cache()  # Each sleep empties it.
                rows.append(subject.cycle_by_sleep_mode())
            self.add(cache, "sleep mode", with_kept_memory(median_of(rows), first))
        server.stop()

    def measure_vramp(self, cache: str, ours: Subject, repeats: int) -> None:
        if cache == self.caches[0]:
            self.add(cache, "vramp suspend, first", ours.cycle_by_command())
            self.add(cache, "vramp suspend --to", ours.cycle_by_command("--to", str(self.folder)))
        if cache == "one prompt":
            self.add(cache, "a cold disk", ours.cycle_from_cold_disk(files_in(Path(self.model))))
        for options in VRAMP_OPTIONS:
            first = ours.cycle_by_command(*options) if "--keep-copy" in options else None
            row = median_of([ours.cycle_by_command(*options) for _ in range(repeats)])
            method = " ".join(["vramp suspend", *options])
            self.add(cache, method, with_kept_memory(row, first) if first else row)
        ours.cycle_by_command()  # It gives the copy up.

    def run(self, repeats: int, cycles: int, *, turns_only: bool) -> None:
        if repeats > 0:
            subjects, sleeper = self.start_subjects()
            if sleeper:
                self.measure_sleep_mode(sleeper, repeats)
            if turns_only:
                for cache in self.caches:
                    self.fill(cache, subjects.values())
                    self.add_turns(cache, subjects, repeats)
            else:
                self.measure_methods(subjects, sleeper, repeats)
            ours = subjects.pop("ours")
            for rival in subjects.values():
                rival.server.stop()
        else:
            server = self.start_under_vramp("ours")
            server.wait_until_ready()
            ours = Subject(server)
        if cycles > 0:
            self.add(self.caches[-1], "under load", measure_under_load(ours, cycles))

    def start_subjects(self) -> tuple[dict[str, Subject], Subject | None]:
        """Returns the servers under vramp by their names, and the one with a sleep mode."""
        # These start side by side, and leave their compiled kernels cached for the restart.
        started = {"ours": self.start_under_vramp("ours")}
        if self.engine != "diffusers":  # An idle pipeline has left the GPU, so none is evicted.
            started["rival"] = self.start_under_vramp("rival", "--keep-copy")
        if self.engine == "vllm":
            developer_mode = ["env", "VLLM_SERVER_DEV_MODE=1"]
            started["sleeper"] = self.start("sleeper", developer_mode, ["--enable-sleep-mode"])
        for server in started.values():
            server.wait_until_ready()
        sleeper = Subject(started.pop("sleeper")) if "sleeper" in started else None
        return {name: Subject(server) for name, server in started.items()}, sleeper

    @staticmethod
    def fill(cache: str, subjects: Iterable[Subject]) -> None:
        for subject in subjects if cache == "full" else []:
            subject.server.fill_cache()

    def add_turns(self, cache: str, subjects: dict[str, Subject], repeats: int) -> None:
        if "rival" in subjects:
            for method, row in measure_turns(subjects["ours"], subjects["rival"], repeats).items():
                self.add(cache, method, row)

    def measure_methods(
        self, subjects: dict[str, Subject], sleeper: Subject | None, repeats: int
    ) -> None:
        ours = subjects["ours"]
        start = time.perf_counter()
        server = self.start("plain")
        server.wait_until_ready()
        restart: Row = {"resume": time.perf_counter() - start}
        plain = Subject(server)
        restart["answer"] = plain.first_seconds
        restart["identical"] = plain.first_answer == ours.first_answer
        if sleeper:  # The control. If this differs, so do two starts of the engine without vramp.
            restart["plain_starts_agree"] = plain.first_answer == sleeper.first_answer

        for cache in self.caches:
            self.fill(cache, [plain, *subjects.values()])
            self.add(cache, "throughput", measure_throughput(server, ours.server, 4 * repeats + 3))
            self.add(cache, "no suspension", plain.cycle_without_suspending())
            self.add(cache, "the driver's checkpoint", plain.cycle_by_command())
            self.measure_vramp(cache, ours, repeats)
            self.add_turns(cache, subjects, repeats)

        restart |= {"suspend": seconds_for(server.stop), "host_bytes": 0}
        restart["turn"] = restart["suspend"] + restart["resume"] + restart["answer"]
        self.add(self.caches[-1], "restart", restart)


def in_words(key: str, value: Any) -> str:
    if key.endswith("_bytes"):
        return f"{value / 2**30:.1f} GiB"
    if key in ("lost", "spread"):
        return f"{value:.2%}"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for engine in ENGINES:
        parser.add_argument(f"--{engine}", metavar="MODEL")
    parser.add_argument("--repeats", type=int, default=3, help="for each median; 0 times nothing")
    parser.add_argument("--cycles", type=int, default=50, help="under load")
    parser.add_argument(
        "--turns-only",
        action="store_true",
        help="time only the turns under --idle and vLLM's sleep mode; the cycles still run",
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--logs", type=Path, help="keep the servers' and keeper's logs here")
    options = parser.parse_args()
    models = {engine: model for engine in ENGINES if (model := getattr(options, engine))}
    if not models or max(options.repeats, options.cycles) < 1:
        parser.error("give at least one engine's model, and at least one repeat or cycle")
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    stop_cleanly_on_sigterm()
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    report: Row = {"gpu": subprocess.check_output(query, text=True).strip(), "rows": []}
    print(report["gpu"], flush=True)
    for engine, model in models.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
            os.environ["VRAMP_DIR"] = f"{options.logs or folder}/{engine}-keeper"
            trial = Trial(engine, model, options.logs or Path(folder), servers)
            try:
                trial.run(options.repeats, options.cycles, turns_only=options.turns_only)
            finally:
                report["rows"] += trial.rows
                if options.json:
                    options.json.write_text(json.dumps(report, indent=1) + "\n")
    return any(row.get("failed") or not row.get("identical", True) for row in report["rows"])


if __name__ == "__main__":
    sys.exit(main())
