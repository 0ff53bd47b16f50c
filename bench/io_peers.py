"""vramp's file I/O against its peers in Python: KvikIO's reads, and safetensors' save_file.

python bench/io_peers.py [FOLDER]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kvikio
import kvikio.defaults
import safetensors.torch
import torch

import vramp
import vramp.torch

MIB = 2**20
NBYTES = 4096 * MIB


def median_seconds(work: Callable[[], object], before: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(what: str, ours: float, peer: str, theirs: float) -> None:
    rates = f"vramp {NBYTES / ours / 1e9:.2f} GB/s, {peer} {NBYTES / theirs / 1e9:.2f} GB/s"
    print(f"{what}: {rates}, {theirs / ours:.2f}x")


def compare_reads(contents: torch.Tensor, path: Path) -> None:
    target = torch.empty_like(contents)

    def timed(read: Callable[[torch.Tensor], object]) -> float:
        seconds = median_seconds(lambda: read(target), target.zero_, 5)
        if not torch.equal(target, contents):
            raise RuntimeError("the bytes differ")
        return seconds

    with vramp.File(path, "w") as file:
        file.write(contents)
        file.sync()
        ours = timed(file.read)
    theirs = {}
    kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON)
    for threads in (8, 16):
        for task in (MIB, 4 * MIB, 16 * MIB):
            kvikio.defaults.set({"num_threads": threads, "task_size": task})
            with kvikio.CuFile(path) as peer:
                theirs[f"KvikIO ({threads} threads, {task // MIB} MiB)"] = timed(peer.read)
    compare("cached reads", ours, *min(theirs.items(), key=lambda entry: entry[1]))


def compare_saving(contents: torch.Tensor, path: Path) -> None:
    tensors = {str(index): part.clone() for index, part in enumerate(contents.chunk(64))}

    def timed(save: Callable[[dict[str, torch.Tensor], Path], object]) -> float:
        seconds = median_seconds(lambda: save(tensors, path), path.unlink, 3)
        loaded = safetensors.torch.load_file(path, device="cuda")
        if not all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items()):
            raise RuntimeError("the bytes differ")
        return seconds

    compare(
        "save_file", timed(vramp.torch.save_file), "safetensors", timed(safetensors.torch.save_file)
    )


def main() -> None:
    contents = torch.randint(256, (NBYTES,), dtype=torch.uint8, device="cuda")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as folder:
        compare_reads(contents, Path(folder, "file"))
        compare_saving(contents, Path(folder, "file"))


if __name__ == "__main__":
    main()
