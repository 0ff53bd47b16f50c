"""vramp's memory for CuPy: `cupy.cuda.set_allocator(vramp.cupy.allocator())`."""

from collections.abc import Callable

import vramp

try:
    import cupy
except ModuleNotFoundError as missing:
    missing.msg += ". vramp.cupy needs CuPy; vramp itself does not."
    raise

__all__ = ["allocator"]


def allocator(tag: str | None = None) -> Callable[[int], cupy.cuda.MemoryPointer]:
    """For `cupy.cuda.set_allocator` or `using_allocator`.

    Arrays are allocated and freed in the order of the stream that was current when they were made:
    under `tag` if there is one, else from the current resource. A failure is CuPy's own
    OutOfMemoryError, with vramp's as its cause.
    """

    def allocate(nbytes: int) -> cupy.cuda.MemoryPointer:
        ordinal = cupy.cuda.runtime.getDevice()
        try:
            buffer = vramp.Buffer(nbytes, ordinal, cupy.cuda.get_current_stream(), tag=tag)
        except vramp.OutOfMemoryError as error:
            live = vramp.Manager(ordinal).statistics().live
            limit = 0 if error.limit is vramp.Limit.DEVICE else live + error.available
            raise cupy.cuda.memory.OutOfMemoryError(nbytes, live, limit) from error
        memory = cupy.cuda.UnownedMemory(buffer.data_ptr(), nbytes, buffer, ordinal)
        return cupy.cuda.MemoryPointer(memory, 0)

    return allocate
