"""Priorities, time slices and a router, with llama.cpp.

python bench/fairness.py GGUF [--parts urgent slices router unloading] [--requests 500]

It needs `vramp` and `llama-server` on PATH. The router's five models are links to the one file.
The part `unloading` is that router without vramp, which restarts a model for half of the requests.
A failed request ends the benchmark.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine_servers import LlamaCpp, Server, random_tokens
from engines import Subject, stop_cleanly_on_sigterm, vramp

SIZE = ["-c", "20000", "-np", "1"]
SATURATED_SECONDS = 50
MODELS = 5

Answers = list[tuple[float, int]]
"""When each came, and how many tokens it had."""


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


def keeper_count(decision: str) -> int:
    metrics = subprocess.check_output(["vramp", "metrics"], text=True)
    return sum(
        map(int, re.findall(rf'^vramp_decisions_total.*"{decision}".* (\d+)$', metrics, re.M))
    )


def answers_until(server: Server, is_over: threading.Event) -> Answers:
    """It never leaves the server idle. The request that is under way at the end does not count."""
    answers = []
    for seed in itertools.count():
        tokens = server.generate(seed, 32)
        if is_over.is_set():
            break
        answers.append((time.perf_counter(), tokens))
    return answers


@contextlib.contextmanager
def saturated(servers: Sequence[Server]) -> Iterator[list[Answers]]:
    """The list has each server's answers once the block has ended."""
    is_over = threading.Event()
    answers: list[Answers] = []
    with ThreadPoolExecutor(len(servers)) as threads:
        clients = [threads.submit(answers_until, server, is_over) for server in servers]
        try:
            yield answers
        finally:
            is_over.set()
        answers += [client.result() for client in clients]


def measure_urgent(model: str, folder: Path) -> None:
    with two_that_do_not_fit(model, folder, ["--priority", "1"], []) as (urgent, neighbour):
        subject = Subject(urgent)
        subject.cache_prompt()

        def turn(pause: float) -> float:
            neighbour.generate(0, 1)
            time.sleep(pause)
            if vramp("state", urgent.pid)["state"] == "running":
                raise RuntimeError("the urgent server was to be asleep")
            seconds, is_identical = subject.timed_answer()
            if not is_identical:
                raise RuntimeError("the answer has changed")
            return seconds

        beside_idle = statistics.median([turn(1.2) for _ in range(4)][1:])
        with saturated([neighbour]):
            # The pauses include a neighbour that has only just come back.
            beside_busy = [turn(pause) for pause in (0, 0.1, 0.3, 0.6, 1.2)]
        preemptions = keeper_count("preempt")
    median = statistics.median(beside_busy)
    print(
        f"An urgent request: {median:.2f} s beside a busy neighbour and {max(beside_busy):.2f} s "
        f"at worst, {beside_idle:.2f} s beside an idle one; {median / beside_idle:.2f}x."
    )
    if preemptions < len(beside_busy):
        raise RuntimeError(f"the busy neighbour was preempted only {preemptions} times")


def tokens_a_second(answers: Answers, start: float, end: float) -> float:
    return sum(tokens for at, tokens in answers if start < at <= end) / (end - start)


def measure_slices(model: str, folder: Path) -> None:
    with two_that_do_not_fit(model, folder, ["--slice", "5s"], ["--slice", "5s"]) as servers:
        for server in servers * 2:  # The first sleep compares the weights with their file.
            server.generate(0, 1)
        with saturated(servers[1:]) as one_alone:
            time.sleep(SATURATED_SECONDS / 10)
        with saturated(servers) as both:
            time.sleep(SATURATED_SECONDS)
    [answers] = one_alone
    (first, _), (last, _) = answers[0], answers[-1]
    alone = tokens_a_second(answers, first, last)
    # Only whole rounds count, and not the first. One begins where the first server ends a wait.
    times = [at for at, _ in both[0]]
    rounds = [later for earlier, later in itertools.pairwise(times) if later - earlier > 4]
    if len(rounds) < 2:
        raise RuntimeError("the servers were to take turns")
    shares = (f"{tokens_a_second(one, rounds[0], rounds[-1]) / alone:.0%}" for one in both)
    print(
        f"Two saturated servers with slices of 5 s, over {len(rounds) - 1} rounds: "
        f"{' and '.join(shares)} of {alone:.0f} tokens a second."
    )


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


def measure_router(model: str, folder: Path, requests: int, *, uses_vramp: bool) -> float:
    """Returns the median time of the requests that need a swap."""
    models = Path(tempfile.mkdtemp(dir=folder))
    for number in range(MODELS):
        (models / f"model{number}.gguf").symlink_to(os.path.abspath(model))
    prefix = ["vramp", "run", "--each", "--idle", "1h", "--keep-copy", "--"] if uses_vramp else []
    most = MODELS if uses_vramp else 2
    router = Router(str(models), folder / "router.log", prefix, ["--models-max", str(most)])
    try:
        router.wait_until_ready()
        router.seconds_to_first_token("model0", 0)
        if uses_vramp:
            vramp("budget", str(sum(one["bytes"] for one in vramp("ls")) * 230 // 100))
        before = keeper_count("resume")
        every, swaps = time_requests(router, requests)
        wakes = f" There were {keeper_count('resume') - before} wakes." if uses_vramp else ""
    finally:
        router.stop()
        vramp("budget", "none")
    print(
        f"A router with {'vramp' if uses_vramp else 'its own unloading'}: median "
        f"{statistics.median(every):.2f} s, p99 "
        f"{statistics.quantiles(every, n=100, method='inclusive')[-1]:.2f} s, and "
        f"{statistics.median(swaps):.2f} s for the {len(swaps)} that need a swap.{wakes}"
    )
    return statistics.median(swaps)


def main() -> None:
    parts = ["urgent", "slices", "router", "unloading"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="GGUF")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--requests", type=int, default=500, help="to the router")
    parser.add_argument("--logs", type=Path, help="keep the servers' and keeper's logs here")
    options = parser.parse_args()
    stop_cleanly_on_sigterm()
    swap_seconds = {}
    with tempfile.TemporaryDirectory() as temporary:
        for part in options.parts:
            folder = Path(options.logs or temporary, part)
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["VRAMP_DIR"] = f"{folder}/keeper"
            if part == "urgent":
                measure_urgent(options.model, folder)
            elif part == "slices":
                measure_slices(options.model, folder)
            else:
                swap_seconds[part] = measure_router(
                    options.model, folder, options.requests, uses_vramp=part == "router"
                )
            sys.stdout.flush()
    if swap_seconds.keys() == {"router", "unloading"}:
        ratio = swap_seconds["unloading"] / swap_seconds["router"]
        print(f"Where a swap is needed, vramp is {ratio:.1f} times as fast.")


if __name__ == "__main__":
    main()
