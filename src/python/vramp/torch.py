"""vramp for PyTorch: state dicts, modules, transformers models, and memory pools."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

try:
    import torch
except ModuleNotFoundError as missing:
    missing.msg += ". vramp.torch needs PyTorch (pip install torch); vramp itself does not."
    raise

from vramp import _core
from vramp._base import arguments as _arguments
from vramp._base import errors as _errors
from vramp._ipc import objects as _sharing
from vramp._libraries.patching import loaders_patched as _loaders_patched
from vramp._model import checkpoint as _checkpoint
from vramp._model import whole as _models
from vramp._model.save import save_file
from vramp._model.save import views_of as _views_of
from vramp._torch import pickles as _pickles
from vramp._torch import tensors as _torch_tensors
from vramp._torch.assign import assign_weights as _assign_weights
from vramp._torch.pool import current_tag as _current_tag
from vramp._torch.pool import empty_cache, pool
from vramp._torch.ranks import load_together as _load_together
from vramp._torch.sources import dense_values as _dense_values
from vramp._torch.tensors import Device as _Device
from vramp._torch.tensors import current_device as _current_device

__all__ = [
    "as_tensor",
    "assign",
    "attach",
    "empty_cache",
    "from_pretrained",
    "iter_weights",
    "keep",
    "load_file",
    "pool",
    "resident",
    "safe_open",
    "save_file",
]

_Module = TypeVar("_Module", bound=torch.nn.Module)


@_arguments.with_safetensors_keywords
def load_file(
    path: str | os.PathLike[str],
    device: _Device = "auto",
    *,
    tag: str | None = None,
    backend: str = "mmap",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, torch.Tensor]:
    """As `safetensors.torch.load_file`, but it also takes an index or a model folder.

    A .bin, .pt, .pth or .ckpt file is read by PyTorch's weights-only reader, into its own memory,
    unless there is a `group`.
    `device` is anything that PyTorch or `vramp.load_file` takes for a GPU or the CPU. Inside
    `pool`, `tag` defaults to the pool's.

    With a `group`, all of its ranks must call this. Each reads a share, and they exchange the rest.
    If one fails, all raise its error.
    """
    _arguments.check_backend(backend)
    device, tag = _current_device(device), tag or _current_tag.get()
    if group is not None:
        return _load_together(path, device, tag or "", group)
    if _pickles.is_pickle(path):
        return _pickles.load_pickle(
            path, _torch_tensors.torch_device(_arguments.device_name(device))
        )
    return _torch_tensors.to_state_dict(_models.load_file(path, device, tag=tag))


@_arguments.with_safetensors_keywords
def safe_open(
    path: str | os.PathLike[str],
    framework: _Device | None = None,
    device: _Device = "auto",
    *,
    tag: str | None = None,
    backend: str = "mmap",
) -> _checkpoint.Checkpoint[torch.Tensor]:
    """As `vramp.safe_open` with the framework "pt"."""
    _arguments.check_backend(backend)
    framework, device = _checkpoint.framework_and_device(framework, device)
    if framework == "np":
        raise _errors.Error("vramp.torch gives PyTorch's tensors; vramp.safe_open has NumPy's.")
    return _checkpoint.Checkpoint(
        path,
        _current_device(device),
        _torch_tensors.to_state_dict,
        tag or _current_tag.get(),
        torch,
    )


def iter_weights(
    path: str | os.PathLike[str], device: _Device = "auto", *, max_bytes: int | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """As `vramp.iter_weights`."""
    return _checkpoint.in_batches(safe_open(path, device=device), max_bytes)


def attach(name: str, copy: bool = False) -> dict[str, torch.Tensor]:
    """Map a resident bundle, without a copy.

    The tensors are read-only. The usual ways of writing raise ReadOnlyError; any other ends the
    CUDA context, or, on the host, the process. With `copy=True` they are a private, writable copy.
    """
    if copy:
        return _torch_tensors.to_copied_state_dict(_models.attach(name))
    return _torch_tensors.to_read_only_state_dict(_models.attach(name))


def assign(
    module: _Module,
    name: str,
    copy: bool = False,
    *,
    dtype: torch.dtype | None = None,
    rename: Callable[[str], str] | None = None,
    strict: bool = True,
) -> _Module:
    """Make the tensors of a resident bundle the module's parameters and buffers, as by `attach`.

    The module may be on the meta device, and ends up on the bundle's. Tied weights stay tied.
    `dtype` converts the floating-point tensors that have another, into private memory. `rename`
    turns a name in the bundle into the module's. Unless `strict` is false, every name must match.
    """
    _assign_weights(module, attach(name, copy), name, rename, dtype, strict)
    return module


def from_pretrained(
    path: str | os.PathLike[str],
    device: _Device = "auto",
    *,
    copy: bool = False,
    model_class: type | None = None,
    **options: Any,
) -> Any:
    """A transformers model over resident weights, which are loaded first if need be.

    `path` is a folder or a Hub id, of a model or of a PEFT adapter. The class is the one that the
    config names, unless `model_class` gives another or an Auto class. `options`, `dtype` among
    them, are those of transformers' from_pretrained. The weights are read-only, as by `attach`;
    with `copy=True` they are private and writable, and nothing is made resident.
    """
    from vramp._transformers.build import Build

    target = _arguments.device_name(_current_device(device))
    build = Build(path, target, model_class, options, device_is_default=device == "auto")
    return build.run_privately(_current_tag.get()) if copy else build.run()


def resident(device: _Device = "auto") -> AbstractContextManager[None]:
    """In this block, other libraries' own loaders give models over resident weights on `device`.

    That holds for transformers, diffusers, timm and what is built on them, in the calling thread.
    The weights are loaded first if need be, and are read-only, as by `attach`. A model that cannot
    be shared is loaded as usual, and a warning says why.
    """
    return _loaders_patched(device)


def keep(name: str, state_dict: Mapping[str, torch.Tensor], device: _Device = "auto") -> None:
    """Make a copy of any tensors resident as `name`, in place of what that name holds.

    No file stands behind such a bundle, so it is never parked.
    """
    target = _core.device_name(_arguments.device_name(_current_device(device)))
    views, _held = _views_of(_dense_values(state_dict, target), "keep")
    _core.keep(name, views, target)


def as_tensor(shared: _sharing.ArrayLike, *, copy: bool = False) -> torch.Tensor:
    """A shared buffer or a borrowed slot; quicker than `torch.from_dlpack`.

    It is the shared memory itself, unless `copy` asks for a tensor of your own.
    """
    tensor = shared.tensor
    on_host = tensor.device == "host"
    tensor._prepare_for(None if on_host else torch.cuda.current_stream(tensor.device).cuda_stream)
    convert = _torch_tensors.to_copied_state_dict if copy else _torch_tensors.to_state_dict
    return convert({"": tensor})[""]
