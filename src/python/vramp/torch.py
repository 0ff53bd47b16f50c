"""vramp for PyTorch: state dicts, and memory pools."""

import os

import vramp

try:
    import torch
    from torch.utils.dlpack import from_dlpack
except ModuleNotFoundError as missing:
    missing.msg += ". vramp.torch needs PyTorch (pip install torch); vramp itself does not."
    raise

from vramp._save import save_file
from vramp._sharing import ArrayLike
from vramp._torch_pool import current_tag as _current_tag
from vramp._torch_pool import empty_cache, pool

__all__ = ["as_tensor", "attach", "empty_cache", "load_file", "pool", "save_file"]

# Older releases of PyTorch have these types, but do not take them by DLPack.
_VIEWED_TYPES = {
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F4": "float4_e2m1fn_x2",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
}


def load_file(
    path: str | os.PathLike[str],
    device: str | int | torch.device = "cuda",
    *,
    tag: str | None = None,
) -> dict[str, torch.Tensor]:
    """As `safetensors.torch.load_file`, but it also takes an index or a model folder.

    `device` is anything that PyTorch or `vramp.load_file` takes for a GPU or the CPU. Inside
    `pool`, `tag` defaults to the pool's.
    """
    return _to_state_dict(
        vramp.load_file(path, _device_name(device), tag=tag or _current_tag.get())
    )


def attach(name: str, copy: bool = False) -> dict[str, torch.Tensor]:
    """Map a bundle that `vramp load` made resident, without a copy.

    The memory is read-only, which PyTorch cannot express: a write ends the CUDA context, or, on
    the host, the process. With `copy=True` the tensors are a private, writable copy.
    """
    tensors = _to_state_dict(vramp.attach(name))
    return {key: tensor.clone() for key, tensor in tensors.items()} if copy else tensors


def as_tensor(shared: ArrayLike) -> torch.Tensor:
    """A shared buffer or a borrowed slot, without a copy; quicker than `torch.from_dlpack`."""
    return _to_state_dict({"": shared.tensor})[""]


def _device_name(device: str | int | torch.device) -> str | int:
    if str(device) == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return f"cuda:{torch.cuda.current_device()}"
    return device if isinstance(device, int) else str(device)


def _to_state_dict(tensors: dict[str, vramp.Tensor]) -> dict[str, torch.Tensor]:
    if tensors and next(iter(tensors.values())).device != "host":
        torch.cuda.init()  # type: ignore[no-untyped-call]
    # A bare capsule spares each tensor the protocol's negotiation of versions and streams.
    return {
        name: _view_bytes(name, tensor)
        if tensor.dtype in _VIEWED_TYPES
        else from_dlpack(tensor._capsule())
        for name, tensor in tensors.items()
    }


def _view_bytes(name: str, tensor: vramp.Tensor) -> torch.Tensor:
    dtype = getattr(torch, _VIEWED_TYPES[tensor.dtype], None)
    shape = tensor.shape
    paired = tensor.dtype == "F4"  # PyTorch's element is two of them.
    if dtype is None or (paired and shape[-1] % 2 != 0):
        raise vramp.Error(
            f"PyTorch {torch.__version__} cannot hold tensor {name!r}, "
            f"{tensor.dtype} {list(shape)}.\n"
            "Use vramp.load_file or vramp.attach, and take its bytes with .raw()."
        )
    if paired:
        shape = (*shape[:-1], shape[-1] // 2)
    return from_dlpack(tensor.raw()._capsule()).view(dtype).view(shape)
