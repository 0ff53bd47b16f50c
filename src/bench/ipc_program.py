"""For `vramp bench ipc`: DEVICE ROUNDS. Prints each way's name, and the seconds of its round trips.

Two processes pass a frame back and forth, and each adds 1 to it with a kernel.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing

import vramp
from vramp.torch import as_tensor

SHAPE = (1024, 1024)
WARM_UP = 20
DEVICE, ROUNDS = sys.argv[1], int(sys.argv[2]) + WARM_UP
NAME = f"bench/{os.getpid()}/python"
CONTEXT = torch.multiprocessing.get_context("fork")  # Before CUDA starts.


def random_frame() -> torch.Tensor:
    return torch.randint(2**30, SHAPE, dtype=torch.int32, device=DEVICE)


def report(name: str, times: list[float], first: torch.Tensor, last: torch.Tensor) -> None:
    if not torch.equal(first + 2 * ROUNDS, last):
        raise RuntimeError("the frame came back changed")
    print(name, *times[WARM_UP:], flush=True)


def by_queues(queues: list[Any], serves: bool) -> None:
    outgoing, incoming = queues if serves else reversed(queues)
    first = frame = random_frame()
    times: list[float] = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        if not serves:
            frame = incoming.get()
        outgoing.put(frame + 1)
        if serves:
            frame = incoming.get()
        times.append(time.perf_counter() - start)
    if serves:
        report("torch.multiprocessing", times, first, frame)
    del frame
    outgoing.put(None)
    incoming.get()


def by_channels(_queues: list[Any], serves: bool) -> None:
    writer = vramp.ChannelWriter.create(f"{NAME}/{serves}", SHAPE, "I32", DEVICE, spin=True)
    reader = vramp.ChannelReader.open(f"{NAME}/{not serves}", wait=60, spin=True)
    first, stream = random_frame(), torch.cuda.current_stream(DEVICE)
    if serves:
        writer.write(first + 1)
    times: list[float] = []
    for turn in range(ROUNDS):
        start = time.perf_counter()
        draft = writer.borrow(stream)
        target = as_tensor(draft)
        with reader.borrow(stream) as delivery:
            if serves and turn == ROUNDS - 1:
                report("vramp", times, first, as_tensor(delivery))
            torch.add(as_tensor(delivery), 1, out=target)
            draft.publish()
        times.append(time.perf_counter() - start)
    writer.close()
    reader.close()


def play(way: Callable[[list[Any], bool], None]) -> None:
    queues = [CONTEXT.SimpleQueue() for _ in range(2)]
    sides = [CONTEXT.Process(target=way, args=(queues, serves)) for serves in (True, False)]
    for side in sides:
        side.start()
    for side in sides:
        side.join()
    if any(side.exitcode != 0 for side in sides):
        sys.exit(1)


play(by_queues)
play(by_channels)
