"""vramp's file I/O against its peers in Python: KvikIO, and safetensors' save_file.

python bench/io_peers.py [FOLDER]
"""

import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import kvikio
import kvikio.defaults
import safetensors.torch
import torch

import vramp
import vramp.torch

KIB = 2**10
MIB = 2**20
NBYTES = 2048 * MIB

Step = Callable[[], object]


def median_seconds(work: Step, before: Step, runs: int) -> float:
    times = []
    for _ in range(runs):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(what: str, ours: float, theirs: dict[str, float]) -> None:
    peer = min(theirs, key=theirs.__getitem__)
    times = f"vramp {ours * 1e3:.3f} ms, {peer} {theirs[peer] * 1e3:.3f} ms"
    print(f"{what}: {times}, {theirs[peer] / ours:.2f}x")


def require_equal(found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(found, expected):
        raise RuntimeError("the bytes differ")


def kvikio_settings(threads: tuple[int, ...], tasks: tuple[int, ...]) -> Iterator[str]:
    kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON)
    for count in threads:
        for task in tasks:
            kvikio.defaults.set({"num_threads": count, "task_size": task * MIB})
            yield f"KvikIO ({count} threads, {task} MiB)"


def flush(path: Path, *, evict: bool = False) -> None:
    with path.open("rb") as file:
        os.fsync(file)
        if evict:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare_writes(contents: torch.Tensor, path: Path) -> None:
    def timed(open_file: Callable[[], vramp.File | kvikio.CuFile]) -> float:
        def write() -> None:
            with open_file() as file:
                file.write(contents)
            flush(path)

        return median_seconds(write, lambda: path.unlink(missing_ok=True), 1)

    theirs = {
        name: timed(lambda: kvikio.CuFile(path, "w")) for name in kvikio_settings((16,), (4, 16))
    }
    ours = min(timed(lambda: vramp.File(path, "w", direct=True)) for _ in theirs)
    compare("synced writes", ours, theirs)


def compare_reads(contents: torch.Tensor, path: Path) -> None:
    target = torch.empty_like(contents)

    def timed(file: vramp.File | kvikio.CuFile, *, cold: bool) -> float:
        def prepare() -> None:
            target.zero_()
            flush(path, evict=cold)

        with file:
            seconds = median_seconds(lambda: file.read(target), prepare, 1 if cold else 5)
        require_equal(target, contents)
        return seconds

    theirs = {
        name: timed(kvikio.CuFile(path), cold=True) for name in kvikio_settings((16,), (4, 16))
    }
    compare("cold reads", min(timed(vramp.File(path), cold=True) for _ in theirs), theirs)
    path.read_bytes()
    settings = kvikio_settings((8, 16), (1, 4, 16))
    theirs = {name: timed(kvikio.CuFile(path), cold=False) for name in settings}
    compare("cached reads", timed(vramp.File(path), cold=False), theirs)


def compare_small_reads(contents: torch.Tensor, path: Path, count: int, size: int) -> None:
    target = torch.empty((count, size), dtype=torch.uint8, device="cuda")
    rows, offsets = list(target), [0] * count

    def choose() -> None:
        offsets[:] = (random.randrange(NBYTES // size) * size for _ in rows)

    def timed(read: Step) -> float:
        seconds = median_seconds(read, choose, 100)
        require_equal(target, torch.stack([contents[at : at + size] for at in offsets]))
        return seconds

    with vramp.File(path) as file, vramp.Batch(count) as batch:

        def read_ours() -> object:
            if count == 1:
                return file.read(rows[0], offsets[0])
            pairs = zip(rows, offsets, strict=True)
            batch.submit([vramp.BatchEntry(vramp.Opcode.READ, file, *pair) for pair in pairs])
            return batch.status(count)

        ours = timed(read_ours)

    theirs = {}
    for name in kvikio_settings((1, 4, 16), (4,)):
        with kvikio.CuFile(path) as peer:

            def read_theirs(peer: kvikio.CuFile = peer) -> object:
                started = [peer.pread(row, size, at) for row, at in zip(rows, offsets, strict=True)]
                return [future.get() for future in started]

            theirs[name] = timed(read_theirs)
    compare(f"{count} reads of {size // KIB} KiB", ours, theirs)


def compare_saving(contents: torch.Tensor, path: Path) -> None:
    tensors = {str(index): part.clone() for index, part in enumerate(contents.chunk(64))}

    def timed(save: Callable[[dict[str, torch.Tensor], Path], object]) -> float:
        seconds = median_seconds(lambda: save(tensors, path), path.unlink, 3)
        loaded = safetensors.torch.load_file(path, device="cuda")
        for name, tensor in tensors.items():
            require_equal(loaded[name], tensor)
        return seconds

    theirs = {"safetensors": timed(safetensors.torch.save_file)}
    compare("save_file", timed(vramp.torch.save_file), theirs)


def main() -> None:
    contents = torch.randint(256, (NBYTES,), dtype=torch.uint8, device="cuda")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as folder:
        path = Path(folder, "file")
        compare_writes(contents, path)
        compare_reads(contents, path)
        for count, size in ((128, 4 * KIB), (64, 64 * KIB), (1, 4 * KIB)):
            compare_small_reads(contents, path, count, size)
        compare_saving(contents, path)


if __name__ == "__main__":
    main()
