"""An unmodified program's copies between ordinary host memory and the GPU.

python bench/copies.py [MIB...]

It measures itself twice, plainly and under `vramp run`, which must be on PATH. The link is the
same copy from pinned memory. The bytes are random, and each copy that is timed is checked.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from ctypes import byref, c_uint64

MIB = 2**20
SIZES_MIB = ["0.004", "1", "4", "16", "64", "1024"]

Rates = dict[str, float]


class Cuda:
    """The driver, with the first GPU's primary context current."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        context = c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if result := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} answers {result}")

    def seconds_of(self, name: str, *arguments: object) -> float:
        start = time.perf_counter()
        self.call(name, *arguments, None)
        self.call("cuStreamSynchronize", None)
        return time.perf_counter() - start


def measure_size(cuda: Cuda, size: int, is_pinned: bool) -> Rates:
    """The median rate in each direction, in bytes a second."""
    content, block, count = os.urandom(size), c_uint64(), c_uint64(size)
    host = ctypes.create_string_buffer(content, size)
    cuda.call("cuMemAlloc_v2", byref(block), count)
    if is_pinned:
        cuda.call("cuMemHostRegister_v2", host, count, 0)
    up, down = [], []
    for _ in range(min(max(7, 256 * MIB // size), 201)):
        cuda.seconds_of("cuMemsetD8Async", block, 0, count)
        up.append(cuda.seconds_of("cuMemcpyHtoDAsync_v2", block, host, count))
        ctypes.memset(host, 0, size)
        down.append(cuda.seconds_of("cuMemcpyDtoHAsync_v2", host, block, count))
        if host.raw != content:
            raise RuntimeError(f"a copy of {size} bytes came back changed")
    if is_pinned:
        cuda.call("cuMemHostUnregister", host)
    cuda.call("cuMemFree_v2", block)
    return {"up": size / statistics.median(up), "down": size / statistics.median(down)}


def measure_in_child(kind: str, sizes: list[int], *prefix: str) -> list[Rates]:
    command = [*prefix, sys.executable, __file__, "--measure", kind, *map(str, sizes)]
    rates: list[Rates] = json.loads(subprocess.check_output(command))
    return rates


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        cuda, is_pinned = Cuda(), sys.argv[2] == "pinned"
        print(json.dumps([measure_size(cuda, int(size), is_pinned) for size in sys.argv[3:]]))
        return
    sizes = [int(float(size) * MIB) for size in sys.argv[1:] or SIZES_MIB]
    links = measure_in_child("pinned", sizes)
    drivers = measure_in_child("pageable", sizes)
    ours = measure_in_child("pageable", sizes, "vramp", "run", "--")
    print("     MiB   way  link GB/s  driver GB/s  vramp GB/s  of the link  x the driver")
    for size, link, driver, vramp in zip(sizes, links, drivers, ours, strict=True):
        for way in ("up", "down"):
            print(
                f"{size / MIB:8.3f}  {way:>4}  {link[way] / 1e9:9.2f}  {driver[way] / 1e9:11.2f}"
                f"  {vramp[way] / 1e9:10.2f}  {vramp[way] / link[way]:11.2f}"
                f"  {vramp[way] / driver[way]:12.2f}"
            )


if __name__ == "__main__":
    main()
