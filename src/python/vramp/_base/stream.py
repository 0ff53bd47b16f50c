import sys
from typing import Any

from vramp import _core
from vramp._base.arguments import device_name, unsigned

StreamLike = Any
"""None, a `vramp.Stream`, a CUstream as an int, or a stream of PyTorch, CuPy or cuda.core."""


class Stream:
    """One of vramp's own streams, on which the manager is fastest."""

    def __init__(self, device: str | int = "auto") -> None:
        self._native = _core.Stream(device_name(device))

    @property
    def device(self) -> str:
        return self._native.device

    def synchronize(self) -> None:
        self._native.synchronize()

    def native_handle(self, *, never_captured: bool = False) -> int:
        """The CUstream; 0 on the host.

        Without the promise that it will take part in no graph capture, the manager has to ask the
        driver from then on, as it does for other libraries' streams.
        """
        return self._native.native_handle(never_captured)

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.device == "host":
            raise TypeError("a stream of the host device is not a CUDA stream")
        return 0, self.native_handle()


def current_stream(gpu: str) -> int:
    """That of PyTorch, else of CuPy, else CUDA's default."""
    ordinal, torch, cupy = int(gpu.removeprefix("cuda:")), *map(sys.modules.get, ("torch", "cupy"))
    stream = 0
    if torch is not None and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(ordinal).cuda_stream
    if stream == 0 and cupy is not None:
        stream = cupy.cuda.get_current_stream(ordinal).ptr
    return stream


def native_stream(stream: StreamLike) -> _core.Stream | int | None:
    if stream is None:
        return None
    if isinstance(stream, Stream):
        return stream._native
    if isinstance(stream, int):
        return unsigned(stream, "a stream's handle")
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):  # Older PyTorch and CuPy.
        if hasattr(stream, attribute) and hasattr(stream, "synchronize"):
            return int(getattr(stream, attribute))
    raise TypeError(f"{type(stream).__name__} is not a stream")
