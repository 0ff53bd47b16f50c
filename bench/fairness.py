"""Priorities, time slices and a router, with llama.cpp.

python bench/fairness.py GGUF [--parts urgent slices router] [--requests 500]

It needs `vramp` and `llama-server` on PATH. The router's five models are links to the one file.
A failed request ends the benchmark.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine_servers import LlamaCpp, Server, random_tokens
from engines import Subject, vramp

SIZE = ["-c", "20000", "-np", "1"]
SATURATED_SECONDS = 40
MODELS = 5


class Router(LlamaCpp):
    def command(self, model: str) -> list[str]:
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        return ["llama-server", "--models-dir", model, *address, *SIZE, "--cache-ram", "0"]

    def seconds_to_first_token(self, name: str, seed: int) -> float:
        start = time.perf_counter()
        self.request(
            "/completion", {"model": name, "prompt": random_tokens(32, seed), "n_predict": 1}
        )
        return time.perf_counter() - start


@contextlib.contextmanager
def two_that_do_not_fit(model: str, folder: Path, *options: list[str]) -> Iterator[list[Server]]:
    """Each has its own options of `vramp run`."""
    with contextlib.ExitStack() as stack:
        servers: list[Server] = []
        for name, more in zip("ab", options, strict=True):
            prefix = ["vramp", "run", "--name", name, "--idle", "1h", "--keep-copy", *more, "--"]
            servers.append(LlamaCpp(model, folder / f"{name}.log", prefix, SIZE))
            stack.callback(servers[-1].stop)
            servers[-1].wait_until_ready()
            servers[-1].answer()
        vramp("budget", str(max(one["bytes"] for one in vramp("ls")) * 115 // 100))
        stack.callback(vramp, "budget", "none")
        yield servers


def tokens_until(server: Server, is_over: threading.Event) -> int:
    """It never leaves the server idle. The request that is under way at the end does not count."""
    tokens = 0
    for seed in itertools.count():
        made = server.generate(seed, 32)
        if is_over.is_set():
            break
        tokens += made
    return tokens


@contextlib.contextmanager
def saturated(servers: Sequence[Server], counts: list[int]) -> Iterator[None]:
    is_over = threading.Event()
    with ThreadPoolExecutor(len(servers)) as threads:
        clients = [threads.submit(tokens_until, server, is_over) for server in servers]
        try:
            yield
        finally:
            is_over.set()
        counts += [client.result() for client in clients]


def measure_urgent(model: str, folder: Path) -> None:
    with two_that_do_not_fit(model, folder, ["--priority", "1"], []) as (urgent, neighbour):
        subject = Subject(urgent)
        subject.cache_prompt()

        def turn() -> float:
            neighbour.generate(0, 1)
            time.sleep(1.2)  # Nothing is evicted within a second of its resume.
            if vramp("state", urgent.pid)["state"] == "running":
                raise RuntimeError("the urgent server was to be asleep")
            seconds, is_identical = subject.timed_answer()
            if not is_identical:
                raise RuntimeError("the answer has changed")
            return seconds

        beside_idle = statistics.median([turn() for _ in range(4)][1:])
        with saturated([neighbour], []):
            beside_busy = statistics.median([turn() for _ in range(4)][1:])
    print(
        f"An urgent request: {beside_busy:.2f} s beside a busy neighbour, {beside_idle:.2f} s "
        f"beside an idle one; {beside_busy / beside_idle:.2f}x."
    )


def measure_slices(model: str, folder: Path) -> None:
    def rates(servers: Sequence[Server], seconds: float) -> list[float]:
        counts: list[int] = []
        with saturated(servers, counts):
            time.sleep(seconds)
        return [count / seconds for count in counts]

    with two_that_do_not_fit(model, folder, ["--slice", "5s"], ["--slice", "5s"]) as servers:
        for server in servers * 2:  # The first sleep compares the weights with their file.
            server.generate(0, 1)
        [alone] = rates(servers[1:], SATURATED_SECONDS / 4)
        shares = " and ".join(f"{rate / alone:.0%}" for rate in rates(servers, SATURATED_SECONDS))
    print(f"Two saturated servers with slices of 5 s: {shares} of {alone:.0f} tokens a second.")


def time_requests(router: Router, requests: int) -> tuple[list[float], list[float]]:
    """Also gives those for a model that was not among the last two that were used."""
    names = [f"model{number}" for number in range(MODELS)]
    weights = [1 / rank for rank in range(1, MODELS + 1)]
    recent: collections.deque[str] = collections.deque(maxlen=2)
    every, swaps = [], []
    for seed, name in enumerate(names + random.Random(0).choices(names, weights, k=requests)):
        seconds = router.seconds_to_first_token(name, seed)
        if seed >= MODELS:
            every.append(seconds)
            swaps += [] if name in recent else [seconds]
        if name in recent:
            recent.remove(name)
        recent.append(name)
    return every, swaps


def measure_router(model: str, folder: Path, requests: int) -> None:
    models = folder / "models"
    models.mkdir()
    for number in range(MODELS):
        (models / f"model{number}.gguf").symlink_to(os.path.abspath(model))
    medians = []
    under_vramp = ["vramp", "run", "--each", "--idle", "1h", "--"]
    for method, prefix, most in [("its own unloading", [], 2), ("vramp", under_vramp, MODELS)]:
        router = Router(str(models), folder / "router.log", prefix, ["--models-max", str(most)])
        try:
            router.wait_until_ready()
            router.seconds_to_first_token("model0", 0)
            if prefix:
                vramp("budget", str(sum(one["bytes"] for one in vramp("ls")) * 230 // 100))
            every, swaps = time_requests(router, requests)
        finally:
            router.stop()
            vramp("budget", "none")
        print(
            f"A router with {method}: median {statistics.median(every):.2f} s, p99 "
            f"{statistics.quantiles(every, n=100, method='inclusive')[-1]:.2f} s, and "
            f"{statistics.median(swaps):.2f} s for the {len(swaps)} that need a swap."
        )
        medians.append(statistics.median(swaps))
    print(f"Where a swap is needed, vramp is {medians[0] / medians[1]:.1f} times as fast.")


def main() -> None:
    parts = ["urgent", "slices", "router"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="GGUF")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--requests", type=int, default=500, help="to the router")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VRAMP_DIR"] = f"{folder}/keeper"
        if "urgent" in options.parts:
            measure_urgent(options.model, Path(folder))
        if "slices" in options.parts:
            measure_slices(options.model, Path(folder))
        if "router" in options.parts:
            measure_router(options.model, Path(folder), options.requests)


if __name__ == "__main__":
    main()
