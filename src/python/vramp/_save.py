import os
from collections.abc import Mapping

from vramp import _core
from vramp._arrays import Array, await_producer, element_type, extent_of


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
    views = []
    held = dict(tensors.items())  # A mapping may make its values as they are asked for.
    for name, tensor in held.items():
        dtype, shape = element_type(tensor.dtype), list(tensor.shape)
        if dtype == "float4_e2m1fn_x2":
            dtype, shape = "F4", [*shape[:-1], 2 * shape[-1]] if shape else [2]
        views.append((name, dtype, shape, extent_of(tensor, writable=False)[0]))
        await_producer(tensor)
    _core.save_file(views, os.fsencode(path), dict(metadata or {}), sync)
