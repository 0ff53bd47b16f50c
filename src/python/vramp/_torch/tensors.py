"""vramp's tensors as PyTorch's."""

import torch
from torch.utils.dlpack import from_dlpack

from vramp import _core
from vramp._base.errors import Error
from vramp._core import Tensor
from vramp._torch.guard import declare_read_only
from vramp._torch.peers import prepare_copies_from

Device = str | int | torch.device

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


def current_device(device: Device) -> str | int:
    """Without a number, a GPU is the one that PyTorch has current."""
    if str(device) in ("cuda", "auto") and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return f"cuda:{torch.cuda.current_device()}"
    return device if isinstance(device, int) else str(device)


def torch_device(device: str) -> torch.device:
    """PyTorch's name for what vramp opens as `device`."""
    name = _core.device_name(device)
    return torch.device("cpu" if name == "host" else name)


def to_state_dict(tensors: dict[str, Tensor]) -> dict[str, torch.Tensor]:
    if tensors and (device := next(iter(tensors.values())).device) != "host":
        torch.cuda.init()  # type: ignore[no-untyped-call]
        prepare_copies_from(int(device.removeprefix("cuda:")))
    # A bare capsule spares each tensor the protocol's negotiation of versions and streams.
    return {
        name: _view_bytes(name, tensor)
        if tensor.dtype in _VIEWED_TYPES
        else from_dlpack(tensor._capsule())
        for name, tensor in tensors.items()
    }


def to_read_only_state_dict(tensors: dict[str, Tensor]) -> dict[str, torch.Tensor]:
    weights = to_state_dict(tensors)
    declare_read_only(weights.values())
    return weights


def to_copied_state_dict(tensors: dict[str, Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in to_state_dict(tensors).items()}


def _view_bytes(name: str, tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, _VIEWED_TYPES[tensor.dtype], None)
    shape = tensor.shape
    paired = tensor.dtype == "F4"  # PyTorch's element is two of them.
    if dtype is None or (paired and shape[-1] % 2 != 0):
        raise Error(
            f"PyTorch {torch.__version__} cannot hold tensor {name!r}, "
            f"{tensor.dtype} {list(shape)}.\n"
            "Use vramp.load_file or vramp.attach, and take its bytes with .raw()."
        )
    if paired:
        shape = (*shape[:-1], shape[-1] // 2)
    return from_dlpack(tensor.raw()._capsule()).view(dtype).view(shape)
