"""The ranks that groups.py measures. Usage: group_program.py nccl|none RANKS BYTES

Each rank holds that many bytes of normal bfloat16 values. The parent answers each line with the
word `answers` and a JSON list of the ranks' own:

    check   whether the values are unchanged, and an all-reduce is right
    work    starts all-reduces that go on until the next line
    rest    how many of those there were, or 0 if one was wrong
"""

import json
import sys
import tempfile
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as distributed
from waking_program import TENSOR_BYTES, make, sums_of


def all_reduce(number: int, wants_to_stop: bool) -> tuple[bool, bool]:
    """Whether the sum was right, and whether any rank wants to stop, so that all do together."""
    values = torch.full((2**20,), number % 1000, dtype=torch.int32, device="cuda")
    values[0] = wants_to_stop
    ranks = 1
    if distributed.is_initialized():
        ranks = distributed.get_world_size()
        distributed.all_reduce(values)
    return bool((values[1:] == ranks * (number % 1000)).all()), bool(values[0])


def serve(
    rank: int, ranks: int, size: int, store: str | None, parent: "Connection[Any, Any]"
) -> None:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if store:
        distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=ranks)
    tensors = [make("weights", TENSOR_BYTES) for _ in range(size // TENSOR_BYTES)]
    sums = sums_of(tensors)
    rounds, are_right = 0, True
    while True:
        verb = parent.recv()
        if verb == "check":
            parent.send(all_reduce(1, False)[0] and sums_of(tensors) == sums)
        else:
            parent.send(rounds * are_right)
        stops = verb != "work"
        while not stops:
            rounds += 1
            is_right, stops = all_reduce(rounds, parent.poll())
            are_right &= is_right


def main() -> None:
    ranks, size = int(sys.argv[2]), int(sys.argv[3])
    context = get_context("spawn")
    pipes = [context.Pipe() for _ in range(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store" if sys.argv[1] == "nccl" else None
        for rank, (_, theirs) in enumerate(pipes):
            context.Process(
                target=serve, args=(rank, ranks, size, store, theirs), daemon=True
            ).start()
            theirs.close()
        for line in sys.stdin:
            for ours, _ in pipes:
                ours.send(line.strip())
            print("answers", json.dumps([ours.recv() for ours, _ in pipes]), flush=True)


if __name__ == "__main__":
    main()
