"""Whole models: private, or resident."""

import os
from dataclasses import dataclass

from vramp import _core
from vramp._base.arguments import check_backend, device_name, with_safetensors_keywords
from vramp._base.arrays import ElementType, element_type
from vramp._core import Tensor


@with_safetensors_keywords
def load_file(
    path: str | os.PathLike[str],
    device: str | int = "auto",
    *,
    tag: str | None = None,
    backend: str = "mmap",
) -> dict[str, Tensor]:
    """Read a safetensors file, an index or a model folder into blocks of the device's manager.

    `device` is "auto", "cuda", "cuda:N" or N, a GPU's UUID, or "host" ("cpu" too). The tensors are
    writable, and usable from any stream on return. Under a `tag` they can be parked.
    """
    check_backend(backend)
    return _core.load_file(os.fsencode(path), device_name(device), tag or "")


def load(
    path: str | os.PathLike[str],
    device: str | int = "auto",
    *,
    name: str | None = None,
    dtype: ElementType = None,
    variant: str | None = None,
    revision: str | None = None,
    remember: bool = False,
) -> str:
    """Make a model resident, as `vramp load` does with these options, and return its name."""
    reading = variant or "", "" if dtype is None else element_type(dtype)
    return _core.load(
        os.fsencode(path), device_name(device), name or "", reading, revision or "", remember
    )


@dataclass(frozen=True)
class BundleInfo:
    """What `vramp ls` lists of a bundle."""

    name: str
    device: str
    device_uuid: str
    source: str  # Empty for tensors that were kept from memory.
    bytes: int
    tensors: int
    generation: int
    users: int
    parked: bool


def bundles() -> list[BundleInfo]:
    """The resident and the parked bundles, sorted by name."""
    return [
        BundleInfo(row[0], row[1], row[2], os.fsdecode(row[3]), *row[4:]) for row in _core.bundles()
    ]


def attach(name: str) -> dict[str, Tensor]:
    """Map a resident bundle: read-only, and without a copy."""
    return _core.attach(name)


def park(name: str) -> None:
    """Free a bundle's memory and keep its names, unless it is attached or its files changed."""
    _core.park(name)


def wake(name: str) -> None:
    """Read a parked bundle from its files again, as `attach` also does."""
    _core.wake(name)
