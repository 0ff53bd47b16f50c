import os
from collections.abc import Mapping

from vramp import _core
from vramp._base.arguments import with_safetensors_keywords
from vramp._base.arrays import Array, await_producer, element_type, extent_of, with_plain_values
from vramp._base.errors import BadValueError, Error, about

View = tuple[str, str, list[int], int]  # A name, a type, a shape and an address.


@with_safetensors_keywords
def save_file(
    tensors: Mapping[str, Array],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    sync: bool = False,
) -> None:
    """Write dense arrays, on any devices, as a safetensors file.

    After a failure or a kill, `path` is the old file or the new one, whole. With `sync` that holds
    for a crash of the machine too.
    """
    for key, text in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise TypeError(f"metadata takes strings only, not {key!r}: {text!r}. Use str().")
    views, _held = views_of(tensors, "save")
    _core.save_file(views, os.fsencode(path), dict(metadata or {}), sync)


def views_of(tensors: Mapping[str, Array], action: str) -> tuple[list[View], object]:
    """They are valid, and their values ready, while the second result lasts."""
    if not hasattr(tensors, "items"):
        raise BadValueError(
            f"the tensors must be a mapping from names to arrays, not {type(tensors).__name__}."
        )
    # A mapping may make its values as they are asked for, and each has to last until the end.
    held = {name: with_plain_values(tensor) for name, tensor in tensors.items()}
    views = []
    for name, tensor in held.items():
        try:
            views.append(_view_of(name, tensor))
        except Error as error:
            raise about(str(name), type(error)(f"cannot {action} {name!r}: {error}")) from None
        await_producer(tensor)
    return views, held


def _view_of(name: str, tensor: Array) -> View:
    if not isinstance(name, str):
        raise BadValueError("a tensor's name must be a string.")
    if not hasattr(tensor, "dtype"):
        raise BadValueError(f"it is a {type(tensor).__name__}, and not an array.")
    if getattr(tensor.dtype, "hasobject", False):
        raise BadValueError("it holds Python objects.\nConvert it to numbers with .astype().")
    address, _ = extent_of(tensor, writable=False)
    dtype, shape = element_type(tensor.dtype), list(tensor.shape)
    if dtype == "float4_e2m1fn_x2":
        dtype, shape = "F4", [*shape[:-1], 2 * shape[-1]] if shape else [2]
    return name, dtype, shape, address
