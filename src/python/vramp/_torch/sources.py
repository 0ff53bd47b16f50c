"""Where a library's model gets its weights from."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from vramp import _core
from vramp._base.arrays import element_type
from vramp._base.errors import BadValueError
from vramp._model import whole
from vramp._model.checkpoint import Checkpoint, open_on_host
from vramp._model.save import views_of
from vramp._torch import tensors as convert
from vramp._torch.arrival import Loaded, Weights
from vramp._torch.guard import guard_module

_CONVERTIBLE = ("F32", "F16", "BF16")


class Source:
    """The safetensors of one model, for one device.

    With a `dtype` that most of their bytes do not have, the bundle holds them converted.
    """

    def __init__(self, path: Path, device: str, dtype: torch.dtype | None = None) -> None:
        self.path, self.device = path, device
        self.converted = _to_be_converted(path, dtype)
        self.dtype = dtype if self.converted else None
        self._own_name = ""  # Of a bundle that was not there before load().

    def load(self) -> Loaded:
        """Makes them resident if they are not. It runs none of PyTorch, so any thread may."""
        arguments = os.fsencode(self.path), self.device, element_type(self.dtype or "")
        tensors = _core.attach_if_resident(*arguments)
        if tensors is None:
            names_before = {bundle.name for bundle in whole.bundles()}
            tensors, name = _core.load_and_attach(*arguments)
            self._own_name = "" if name in names_before else name
        return tensors, convert.to_read_only_state_dict

    def weights(self) -> Weights:
        tensors, to_state_dict = self.load()
        with torch.inference_mode(False):
            return to_state_dict(tensors)

    def in_type(self, name: str, weight: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        """`weight` as `dtype`. One that has been rounded already is read from its file again."""
        if name in self.converted and dtype != weight.dtype:
            with Checkpoint(self.path, self.device, convert.to_state_dict, None) as stored:
                weight = stored.get_tensor(name)
        return weight.to(dtype=dtype)

    def drop_if_own(self) -> None:
        if self._own_name:
            _core.drop(self._own_name)


class PrivateSource(Source):
    """Gives writable weights, and makes nothing resident."""

    def __init__(self, path: Path, device: str, tag: str | None) -> None:
        super().__init__(path, device)
        self._tag = tag

    def load(self) -> Loaded:
        resident = _core.attach_if_resident(os.fsencode(self.path), self.device, "")
        if resident is not None:
            return resident, convert.to_copied_state_dict
        return whole.load_file(self.path, self.device, tag=self._tag), convert.to_state_dict


def _to_be_converted(path: Path, dtype: torch.dtype | None) -> frozenset[str]:
    """A model often has a few tensors in another type. Those are not worth a second bundle."""
    if element_type(dtype) not in _CONVERTIBLE:
        return frozenset()
    with open_on_host(path) as opened:
        entries = opened._entries
    others = set(_CONVERTIBLE) - {element_type(dtype)}
    sizes = {entry.name: entry.nbytes for entry in entries if entry.dtype in others}
    is_most = 2 * sum(sizes.values()) > sum(entry.nbytes for entry in entries)
    return frozenset(sizes if is_most else ())


class Derivation:
    """A bundle of what a library makes of a model's files. `recipe` says all that decides that."""

    def __init__(self, path: Path, files: Iterable[Path], recipe: str, device: str) -> None:
        stamps = [
            (one.st_dev, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns)
            for one in map(os.stat, sorted(files))
        ]
        self._arguments = os.fsencode(path), device, (_digest(recipe), _digest((recipe, stamps)))

    def attach(self) -> Weights | None:
        tensors = _core.attach_if_derived(*self._arguments)
        with torch.inference_mode(False):
            return None if tensors is None else convert.to_read_only_state_dict(tensors)

    def keep(self, weights: Mapping[str, torch.Tensor]) -> Weights:
        views, _held = views_of(dense_values(weights, self._arguments[1]), "keep")
        with torch.inference_mode(False):
            return convert.to_read_only_state_dict(_core.keep_derived(*self._arguments, views))


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def dense_values(weights: Mapping[str, torch.Tensor], device: str) -> Weights:
    """vramp copies from the host or within a GPU, so a tensor on another GPU goes by the host."""
    if not isinstance(weights, Mapping):
        raise BadValueError(f"a {type(weights).__name__} is no state dict.")
    dense = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, torch.Tensor):
            raise BadValueError(f"cannot keep {name!r}: it is a {type(tensor).__name__}.")
        is_elsewhere = tensor.is_cuda and str(tensor.device) != device
        here = tensor.cpu() if is_elsewhere else tensor
        dense[name] = here.contiguous() if here.layout == torch.strided else here
    return dense


def settle(model: torch.nn.Module, device: torch.device) -> None:
    """Moves what was not in the checkpoint to the weights' device, and guards the weights."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device != device and not tensor.is_meta:
            tensor.data = tensor.data.to(device)
    guard_module(model)
