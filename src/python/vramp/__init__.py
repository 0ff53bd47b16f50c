"""Load models onto a GPU at the speed of the link, keep them there, and attach from any process.

PyTorch users want `vramp.torch`, which has the same functions and returns torch tensors.
"""

import os

from vramp import _core
from vramp._core import Tensor, __version__
from vramp._errors import Error, InvalidFileError, NotFoundError, OutOfMemoryError

__all__ = [
    "Error",
    "InvalidFileError",
    "NotFoundError",
    "OutOfMemoryError",
    "Tensor",
    "__version__",
    "attach",
    "load_file",
]


def load_file(path: str | os.PathLike[str], device: str = "auto") -> dict[str, Tensor]:
    """Read a safetensors file, an index or a model folder into this process's own memory.

    `device` is "auto", "cuda", "cuda:N", a GPU's UUID, or "host" ("cpu" too). The tensors are
    writable, and usable from any stream on return.
    """
    return _core.load_file(os.fsencode(path), "host" if device == "cpu" else device)


def attach(name: str) -> dict[str, Tensor]:
    """Map a bundle that `vramp load` made resident: read-only, and without a copy."""
    return _core.attach(name)
