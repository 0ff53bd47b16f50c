"""Checkpoints that torch.save wrote."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch

from vramp._base.errors import InvalidFileError, about

_EXTENSIONS = (".bin", ".pt", ".pth", ".ckpt")

# Where training frameworks put the weights, beside an optimizer's state.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "module")


def is_pickle(path: str | os.PathLike[str]) -> bool:
    """A safetensors file may have such a name too. Its header begins at the ninth byte."""
    if Path(path).suffix not in _EXTENSIONS or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    return start.startswith((b"PK\x03\x04", b"\x80")) and start[4:] != b"\0\0\0\0{"


def load_pickle(path: str | os.PathLike[str], device: torch.device) -> dict[str, torch.Tensor]:
    """Its weights, read by PyTorch's reader that runs no code from the file."""
    name = os.fspath(path)
    try:
        found = torch.load(name, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        refusal = InvalidFileError(
            f"PyTorch's weights-only reader cannot read {name!r}: it is damaged, or holds other "
            "objects than tensors and plain values.\nIf you trust it, load it with torch.load(..., "
            "weights_only=False), and give the tensors to vramp.torch.keep or save_file."
        )
        raise about(name, refusal) from error
    while isinstance(found, Mapping):
        if all(isinstance(value, torch.Tensor) for value in found.values()):
            return {key: one.detach().contiguous().to(device) for key, one in found.items()}
        found = next((found[key] for key in _WEIGHTS_KEYS if key in found), None)
    keys = ", ".join(map(repr, _WEIGHTS_KEYS))
    lacking = f"{name!r} holds no state dict, neither at its top nor under one of {keys}."
    raise about(name, InvalidFileError(lacking))
