"""`vramp.safe_open`, which chooses between the frameworks and so stands above them."""

import os
from typing import Any

from vramp._base.arguments import check_backend, device_name, with_safetensors_keywords
from vramp._base.arrays import numpy_array
from vramp._base.errors import Error
from vramp._core import Tensor
from vramp._model.checkpoint import Checkpoint, framework_and_device


@with_safetensors_keywords
def safe_open(
    path: str | os.PathLike[str],
    framework: str | int | None = None,
    device: str | int = "auto",
    *,
    tag: str | None = None,
    backend: str = "mmap",
) -> Checkpoint[Any]:
    """As `safetensors.safe_open`, but it also takes an index or a model folder.

    The tensors are vramp's, or with the framework "pt" or "np" PyTorch's or NumPy's. Without a
    framework the device may come second.
    """
    check_backend(backend)
    framework, device = framework_and_device(framework, device)
    if framework == "pt":
        import vramp.torch

        return vramp.torch.safe_open(path, device=device, tag=tag)
    if framework == "np":
        if device_name(device) not in ("auto", "host"):
            raise Error(f"NumPy's arrays are on the host, and cannot be on {device}.")
        import numpy

        return Checkpoint(path, "host", _to_numpy, tag, numpy)
    return Checkpoint(path, device, dict, tag)


def _to_numpy(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: numpy_array(name, tensor) for name, tensor in tensors.items()}
