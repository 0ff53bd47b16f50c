import os
from collections.abc import Mapping

from vramp import _core
from vramp._arrays import Array, await_producer, extent_of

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
        dtype, shape = str(tensor.dtype).removeprefix("torch."), list(tensor.shape)
        if dtype == "float4_e2m1fn_x2":
            dtype, shape = "F4", [*shape[:-1], 2 * shape[-1]] if shape else [2]
        views.append((name, _TYPES.get(dtype, dtype), shape, extent_of(tensor, writable=False)[0]))
        await_producer(tensor)
    _core.save_file(views, os.fsencode(path), dict(metadata or {}), sync)
