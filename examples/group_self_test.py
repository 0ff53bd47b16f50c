"""Checks on this machine's GPUs that NCCL's ranks survive a suspension.

    python examples/group_self_test.py [--ranks N] [--cycles N]

It needs PyTorch, and `vramp` on PATH. It trains a small model with DDP three times: undisturbed,
with a suspension after each step, and with an automatic sleep. The results must be identical.
Ranks that share a GPU keep their contexts, so only one rank for each GPU tests all of it.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as distributed

Ranks = list[subprocess.Popen[str]]


def serve_as_rank(rank: int, ranks: int, store: str) -> None:
    """For each line, takes a training step, replays a captured all-reduce, and prints both sums."""
    torch.cuda.set_device(rank % torch.cuda.device_count())
    distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    values = torch.rand(2**20, device="cuda")
    distributed.all_reduce(values)  # NCCL connects here, which it may not do during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        distributed.all_reduce(values)
        values.sin_()
    for _ in sys.stdin:
        optimizer.zero_grad()
        model(torch.rand(64, 1024).cuda()).square().mean().backward()
        optimizer.step()
        graph.replay()
        print("result", model.module.weight.sum().item(), values.sum().item(), flush=True)


@contextlib.contextmanager
def started_ranks(count: int, *options: str) -> Iterator[Ranks]:
    """Each has a `vramp run` of its own, so only their shared memory makes them a group."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["vramp", "run", *options, "--", sys.executable, __file__, "--ranks", str(count)]
        ranks = [
            subprocess.Popen(
                [*command, "--rank", str(rank), "--store", os.path.join(folder, "store")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(count)
        ]
        try:
            yield ranks
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def take_step(ranks: Ranks) -> list[str]:
    signal.alarm(300)
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    results = [
        next((line for line in rank.stdout or () if line.startswith("result")), "")
        for rank in ranks
    ]
    signal.alarm(0)
    if not all(results):
        sys.exit("A rank has ended.")
    return results


def keep_context_option(count: int) -> list[str]:
    """Empty if each of that many ranks has its own GPU."""
    return ["--keep-context"] if count > torch.cuda.device_count() else []


def vramp(command: str, rank: subprocess.Popen[str], *options: str) -> Any:
    """Returns the command's report."""
    arguments = ["vramp", command, str(rank.pid), *options, "--json"]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(f"`vramp {command}` has failed.")
    return json.loads(result.stdout)


def suspend_and_resume(ranks: Ranks) -> None:
    suspended = vramp("suspend", ranks[0], *keep_context_option(len(ranks)))["pids"]
    vramp("resume", ranks[0])
    if len(suspended) < len(ranks):
        sys.exit(
            "The ranks share no GPU memory, so NCCL has another transport, and this tests nothing."
        )


def await_sleep(ranks: Ranks) -> None:
    deadline = time.monotonic() + 60
    asleep = "parked" if keep_context_option(len(ranks)) else "checkpointed"
    while any(vramp("state", rank)["state"] != asleep for rank in ranks):
        if time.monotonic() > deadline:
            sys.exit("The ranks do not fall asleep. The keeper's log says why.")
        time.sleep(0.5)


def train(
    count: int, cycles: int, between_steps: Callable[[Ranks], None], *options: str
) -> list[list[str]]:
    with started_ranks(count, *options) as ranks:
        results = [take_step(ranks)]
        for _ in range(cycles):
            between_steps(ranks)
            results.append(take_step(ranks))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks that NCCL's ranks survive a suspension.")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count())
    parser.add_argument("--cycles", type=int, default=3)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        serve_as_rank(options.rank, options.ranks, options.store)
        return
    if torch.cuda.device_count() == 0:
        sys.exit("PyTorch sees no GPU.")
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("A step has not ended in five minutes."))
    expected = train(options.ranks, options.cycles, lambda _: None)
    for name, between_steps, run_options in [
        ("suspend and resume", suspend_and_resume, []),
        ("automatic sleep", await_sleep, ["--idle", "2s", *keep_context_option(options.ranks)]),
    ]:
        if train(options.ranks, options.cycles, between_steps, *run_options) != expected:
            sys.exit(f"The results differ after {name}.")
        print(f"ok  {name}: {options.ranks} ranks, {options.cycles} cycles")


if __name__ == "__main__":
    main()
