"""Finding the memory of other libraries' arrays."""

import sys
from collections.abc import Iterable
from typing import Any

from vramp import _core
from vramp._errors import Error

Array = Any
"""Anything dense, on a GPU or the host, that has DLPack or the buffer protocol."""


ElementType = Any
"""As safetensors spells it, "F32", or as NumPy or PyTorch have it."""

_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def element_type(dtype: ElementType) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return _TYPES.get(name, name)


def extent_of(array: Array, *, writable: bool) -> tuple[int, int]:
    """Its address and size, which last as long as it does."""
    if isinstance(array, _core.Tensor):
        if writable and array.read_only:
            raise Error("the tensor is read-only.")
        return array.data_ptr(), array.nbytes
    if _is_torch(array):  # Its DLPack refuses parameters and the newer types.
        if not array.is_contiguous() or array.is_conj() or array.is_neg() or array.is_meta:
            raise Error("the tensor is not dense.\nUse its .contiguous().")
        return array.data_ptr(), array.nbytes
    try:
        return (_core.writable_extent if writable else _core.readable_extent)(array)
    except TypeError:
        wanted = "writable, dense" if writable else "dense"
        raise Error(f"this {type(array).__name__} is not a {wanted} array.") from None


def held(array: Array) -> object:
    """While this exists, the array's memory can be neither freed nor moved."""
    if _is_torch(array):
        return array
    try:
        return array, memoryview(array)
    except (TypeError, ValueError, BufferError):
        return array


def await_producer(array: Array) -> None:
    """Waits for its library's current stream, which may still use it."""
    if _is_torch(array):
        if array.is_cuda:
            sys.modules["torch"].cuda.current_stream(array.device).synchronize()
    elif "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        with array.device:
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    elif hasattr(array, "block_until_ready"):
        array.block_until_ready()


def await_producers(arrays: Iterable[Array]) -> None:
    """With one wait for all of PyTorch's on one GPU."""
    distinct = {(array.get_device(),) if _is_torch(array) else id(array): array for array in arrays}
    for array in distinct.values():
        await_producer(array)


def _is_torch(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)
