"""What the benchmarks of loading share."""

import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from loaders import DEVICE, MIB, StateDict, shards_of

Result = dict[str, Any]


def checksum(tensors: StateDict) -> dict[str, int]:
    """Every byte, weighted by a random odd number for its position."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    weights = torch.randint(2**62, (32 * MIB,), device=DEVICE, generator=generator) | 1
    sums = {}
    for name, tensor in tensors.items():
        total = torch.zeros((), dtype=torch.int64, device=DEVICE)
        for block in torch.split(tensor.reshape(-1).view(torch.uint8), len(weights)):
            total = total * 31 + (block * weights[: len(block)]).sum()
        sums[name] = int(total)
    return sums


def time_link() -> Result:
    source = torch.randint(256, (256 * MIB,), dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device=DEVICE)
    best = 0.0
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(8):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        best = max(best, 8 * source.nbytes / (time.perf_counter() - start))
    return {"bytes_per_second": best, "device_model": torch.cuda.get_device_name(DEVICE)}


def report_from_child(measure: Callable[[], Result], pipe: Connection) -> None:
    os.dup2(2, 1)  # Only the table goes to stdout.
    try:
        torch.zeros(1, device=DEVICE)
        pipe.send(measure())
    except Exception as error:
        pipe.send({"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]})


def in_fresh_process(measure: Callable[[], Result], timeout: float) -> Result:
    """This process never starts CUDA, so it can fork, which spares each child importing torch."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=report_from_child, args=(measure, writer))
    child.start()
    writer.close()
    try:
        result: Result = reader.recv() if reader.poll(timeout) else {"error": "timed out"}
    except EOFError:
        result = {"error": "crashed"}
    child.kill()
    child.join()
    return result


def fill_page_cache(model: Path) -> None:
    subprocess.run(["cat", *shards_of(model)], stdout=subprocess.DEVNULL, check=True)
