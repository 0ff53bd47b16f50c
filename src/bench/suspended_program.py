"""The process that `vramp bench suspend` measures. It answers each line of stdin with one line."""

import ctypes
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

WIDTH = 8192
ON_GPU: dict[str, Any] = {"dtype": torch.bfloat16, "device": "cuda"}
EMPTY_KERNEL = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }"


class Model:
    """Random weights, and a captured graph that reads all of them."""

    def __init__(self, nbytes: int) -> None:
        count = max(1, nbytes // (2 * WIDTH * WIDTH))
        self.weights = [torch.randn(WIDTH, WIDTH, **ON_GPU) for _ in range(count)]
        self.input = torch.randn(WIDTH, 8, **ON_GPU)
        self.through_all()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.through_all()

    def through_all(self) -> torch.Tensor:
        values = self.input
        for weight in self.weights:
            values = weight @ values / WIDTH**0.5
        return values

    def digest(self) -> int:
        self.output.zero_()
        self.graph.replay()
        sums = [tensor.view(torch.int64).sum(1) for tensor in [*self.weights, self.output]]
        return hash(tuple(torch.cat(sums).tolist()))


@functools.cache
def transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, **ON_GPU)
    return torch.nn.TransformerEncoder(layer, 24).eval()


def seconds_for(work: Callable[[], object], times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


@torch.inference_mode()
def forward_seconds(batch: int, tokens: int) -> float:
    values = torch.randn(batch, tokens, 1024, **ON_GPU)

    def forward() -> None:
        transformer()(values)
        torch.cuda.synchronize()

    return min(seconds_for(forward, 1) for _ in range(4))


def launch_seconds() -> tuple[float, float]:
    """Through the driver's own function, and what the one that the program is given adds."""
    driver = ctypes.CDLL("libcuda.so.1")
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuModuleLoadData(ctypes.byref(module), EMPTY_KERNEL)
    driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"empty")
    own_dlsym = ctypes.CDLL("libc.so.6").dlsym
    own_dlsym.restype = ctypes.c_void_p
    own = own_dlsym(ctypes.c_void_p(driver._handle), b"cuLaunchKernel")
    given = ctypes.cast(driver.cuLaunchKernel, ctypes.c_void_p).value
    if own == given:
        raise RuntimeError("the launch is not intercepted")

    def timed(address: int | None) -> float:
        function = ctypes.CFUNCTYPE(ctypes.c_int)(address or 0)
        launch = functools.partial(function, kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        if launch() != 0:
            raise RuntimeError("the launch has failed")
        torch.cuda.synchronize()
        return seconds_for(launch, 200)

    rounds = [(timed(own), timed(given), timed(given), timed(own)) for _ in range(300)]
    added = statistics.median((b + c - a - d) / 2 for a, b, c, d in rounds)
    return statistics.median(times[0] for times in rounds), added


def main() -> None:
    torch.cuda.set_device(sys.argv[1])
    torch.manual_seed(0)
    model = Model(int(sys.argv[2]))
    print(sum(weight.nbytes for weight in model.weights), flush=True)
    for line in sys.stdin:
        command, *numbers = line.split()
        if command == "digest":
            print(model.digest(), flush=True)
        elif command == "launch":
            print(*launch_seconds(), flush=True)
        else:
            print(forward_seconds(*map(int, numbers)), flush=True)


if __name__ == "__main__":
    main()
