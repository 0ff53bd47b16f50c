"""For code that uses CUDA directly beside vramp."""

from vramp import _core
from vramp._base.stream import Stream
from vramp._memory.buffer import Buffer


def ptx_version(ptx: str) -> str:
    """The operand of the `.version` directive: "9.0"."""
    return _core.ptx_version(ptx)


def min_cuda_version(ptx_version: str) -> int:
    """The first CUDA that loads PTX of that version, as the driver counts: 13000 is 13.0."""
    return _core.min_cuda_version(ptx_version)


def native_handle(wrapper: Stream | Buffer | _core.Tensor) -> int:
    """The CUstream of a Stream, or the CUdeviceptr of a Buffer or Tensor, which keeps owning it."""
    if isinstance(wrapper, Stream):
        return wrapper.native_handle()
    if isinstance(wrapper, Buffer | _core.Tensor):
        return wrapper.data_ptr()
    raise TypeError(f"{type(wrapper).__name__} has no CUDA handle")
