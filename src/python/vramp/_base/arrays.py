"""Finding the memory of other libraries' arrays."""

import sys
from collections.abc import Iterable
from typing import Any

from vramp import _core
from vramp._base.errors import BadValueError, Error, NoDataError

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
_ML_TYPES = {ours: name for name, ours in _TYPES.items() if name.startswith(("bfloat", "float8"))}
_NUMPY_TYPES = set(_TYPES.values()) - set(_ML_TYPES)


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
        _require_plain(array)
        return array.data_ptr(), array.nbytes
    if _is_numpy(array):  # Its DLPack refuses some types, such as those that ml_dtypes adds.
        if not array.flags.c_contiguous:
            raise BadValueError("the array is not dense.\nUse numpy.ascontiguousarray on it.")
        if not array.dtype.isnative:
            raise BadValueError(
                "the array is big-endian.\nUse its .astype(array.dtype.newbyteorder())."
            )
        if not array.dtype.hasobject and (array.flags.writeable or not writable):
            return array.ctypes.data, array.nbytes
    try:
        if not hasattr(array, "__dlpack__"):
            array = _flat_bytes(array)
        return (_core.writable_extent if writable else _core.readable_extent)(array)
    except TypeError:
        wanted = "writable, dense" if writable else "dense"
        raise BadValueError(f"this {type(array).__name__} is not a {wanted} array.") from None


def _flat_bytes(buffer: Array) -> memoryview:
    """ctypes gives no strides, and other buffers have formats that are no type of element."""
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes > 0 else memoryview(bytearray())


def type_and_shape(array: Array) -> tuple[str, list[int]]:
    """A flat buffer that has no dtype counts as plain bytes."""
    if hasattr(array, "dtype"):
        return element_type(array.dtype), list(array.shape)
    try:
        view = memoryview(array)
    except TypeError:
        return "U8", []
    if view.ndim <= 1:
        return "U8", [view.nbytes]
    code = view.format[-1]
    kind = "F" if code in "efd" else "I" if code in "bhilqn" else "U"
    return "BOOL" if code == "?" else f"{kind}{8 * view.itemsize}", list(view.shape or ())


def _require_plain(tensor: Array) -> None:
    """Raises unless the memory of PyTorch's `tensor` holds its values, one after another."""
    if tensor.is_meta:
        raise NoDataError("the tensor is on the meta device, so it has no values.\nLoad them.")
    if tensor.is_nested:
        raise BadValueError("the tensor is nested.\nUse the tensors of its .unbind().")
    if str(tensor.layout) != "torch.strided":
        raise BadValueError("the tensor is sparse, and so not dense.\nUse its .to_dense().")
    if not tensor.is_contiguous():
        raise BadValueError("the tensor is not dense.\nUse its .contiguous().")
    if tensor.is_conj() or tensor.is_neg():
        raise BadValueError(
            "the tensor is a lazy view of other values.\nUse its .resolve_conj().resolve_neg()."
        )


def with_plain_values(array: Array) -> Array:
    """A copy where a dense array's memory does not hold its values as a file has them."""
    if _is_torch(array):
        return array.resolve_conj().resolve_neg()
    if _is_numpy(array) and not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder())
    return array


def numpy_array(name: str, tensor: _core.Tensor) -> Array:
    """For a writable tensor on the host. NumPy has bfloat16 and 8-bit floats only by ml_dtypes."""
    if tensor.dtype in _NUMPY_TYPES:
        return tensor._numpy()
    try:
        values = tensor.raw()._numpy().view(_ML_TYPES[tensor.dtype])
    except (KeyError, TypeError):
        remedy = "Import ml_dtypes first, or open" if tensor.dtype in _ML_TYPES else "Open"
        raise BadValueError(
            f"NumPy has no type for tensor {name!r}, which is {tensor.dtype}.\n"
            f"{remedy} the file without a framework, and take the tensor's bytes with .raw()."
        ) from None
    return values.reshape(tensor.shape)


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


def _is_numpy(array: Array) -> bool:
    return "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray)


def _is_torch(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)
