"""timm makes a model with random weights, and then copies the pretrained ones into it.

Here its parameters are made on the meta device instead, and the resident tensors take their places.
A model with parameters that the checkpoint lacks, such as a new head, is made once more in the
usual way, and only the copying is replaced.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from vramp._base.errors import ReadOnlyError
from vramp._libraries.session import Replacement, Session, current_session
from vramp._torch.attributes import held_tensors
from vramp._torch.placement import one_device_of
from vramp._torch.sources import Source, settle
from vramp._torch.tensors import torch_device

# With any other option timm may compute new weights. To get the stock loader's bits, it must do
# that on the CPU, and before they are rounded.
_PLAIN_OPTIONS = {
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "cache_dir",
    "device",
    "dtype",
    "num_classes",
}


@dataclass
class _Creation:
    device: str
    dtype: torch.dtype | None
    may_compute: bool = False
    weights_device: torch.device | None = None  # Set once a safetensors file has been loaded.
    # By the id of a tensor that timm was given: that tensor, its version, and its resident twin.
    twins: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = field(default_factory=dict)

    def in_type(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`tensor` as `dtype`: its resident copy if that has the type and is still equal to it."""
        if id(tensor) in self.twins:
            _, version, twin = self.twins[id(tensor)]
            if twin.dtype == dtype and tensor._version == version:
                return twin
        return tensor.to(dtype)


_creation: ContextVar[_Creation | None] = ContextVar("creation", default=None)
_is_hollow: ContextVar[bool] = ContextVar("is_hollow", default=False)


def replacements(models: ModuleType) -> Iterator[Replacement]:
    import safetensors.torch

    find_entry, load_file = models._factory.model_entrypoint, safetensors.torch.load_file
    load_pretrained, load_checkpoint = models._builder.load_pretrained, models.load_checkpoint

    def entry_over_resident_weights(*arguments: Any, **options: Any) -> Any:
        entry, session = find_entry(*arguments, **options), current_session.get()
        return entry if session is None else functools.partial(_create, session, entry)

    def load_resident(filename: Any, *arguments: Any, **options: Any) -> Any:
        if (creation := _creation.get()) is None:
            return load_file(filename, *arguments, **options)
        weights = Source(Path(filename), creation.device, creation.dtype).weights()
        creation.weights_device = next(iter(weights.values())).device
        if not creation.may_compute:
            return weights
        with torch.inference_mode(False):  # A tensor of that mode has no version.
            mapped = load_file(filename, *arguments, **options)
        creation.twins = {
            id(one): (one, one._version, weights[name]) for name, one in mapped.items()
        }
        return mapped

    def assign_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        if (creation := _creation.get()) is None:
            return load_pretrained(model, *arguments, **options)
        with _assigning(model, creation):
            return load_pretrained(model, *arguments, **options)

    def assign_checkpoint(model: Any, *arguments: Any, **options: Any) -> Any:
        if (session := current_session.get()) is None:
            return load_checkpoint(model, *arguments, **options)
        creation = _Creation(session.device, None)
        before = _creation.set(creation)
        try:
            with _assigning(model, creation):
                result = load_checkpoint(model, *arguments, **options)
        finally:
            _creation.reset(before)
        _finish(session, creation, model)
        return result

    yield models._factory, "model_entrypoint", entry_over_resident_weights
    yield models._factory, "load_checkpoint", assign_checkpoint
    yield models._builder, "load_pretrained", assign_pretrained
    yield safetensors.torch, "load_file", load_resident


@contextlib.contextmanager
def _assigning(model: Any, creation: _Creation) -> Iterator[None]:
    before = _is_hollow.set(False)
    model.load_state_dict = functools.partial(_assign, creation, model, model.load_state_dict)
    try:
        yield
    finally:
        del model.load_state_dict
        _is_hollow.reset(before)


def _assign(
    creation: _Creation,
    model: torch.nn.Module,
    load: Callable[..., Any],
    weights: Mapping[str, Any],
    strict: bool,
) -> Any:
    slots = model.state_dict()
    fitted = {
        name: creation.in_type(one, slots[name].dtype).contiguous() if name in slots else one
        for name, one in weights.items()
    }
    return load(fitted, strict=strict, assign=True)


def _create(session: Session, entry: Callable[..., Any], **options: Any) -> Any:
    if not options.get("pretrained") or str(options.get("device")) == "meta":
        return entry(**options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    may_compute = not options.keys() <= _PLAIN_OPTIONS
    device = one_device_of(options.get("device")) or session.device
    creation = _Creation(device, dtype, may_compute)
    randomness, before = torch.get_rng_state(), _creation.set(creation)
    try:
        model = _create_hollow(entry, options)
        if model is None:
            torch.set_rng_state(randomness)
            model = entry(**options)
    except ReadOnlyError:
        session.note_refusal("timm changes this model's weights in place as it loads them")
        _creation.set(None)
        torch.set_rng_state(randomness)
        return entry(**options)
    finally:
        _creation.reset(before)
    _finish(session, creation, model)
    return model


def _finish(session: Session, creation: _Creation, model: torch.nn.Module) -> None:
    if creation.weights_device is None:
        session.note_refusal("timm has no safetensors file for this model")
    settle(model, creation.weights_device or torch_device(creation.device))
    session.note_model(model)


def _create_hollow(entry: Callable[..., Any], options: dict[str, Any]) -> Any:
    """None unless that gives a whole model. A real error shows again in the usual way."""
    with contextlib.suppress(Exception), _parameters_on_meta():
        model = entry(**options)
        held = (one.tensor for one in held_tensors(model))
        if not any(one.is_meta for one in (*model.parameters(), *model.buffers(), *held)):
            return model
    return None


class _SkippingInitialization(TorchFunctionMode):
    """Filling a meta tensor has no effect, but PyTorch emulates it in Python."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        fills = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if fills and isinstance(first, torch.Tensor) and first.is_meta:
            return first
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since a checkpoint does not have all of them."""

    def to_meta(_module: Any, _name: str, given: torch.nn.Parameter) -> Any:
        if not _is_hollow.get() or given.is_meta:
            return None
        return torch.nn.Parameter(given.to("meta"), given.requires_grad)

    before = _is_hollow.set(True)
    try:
        with register_module_parameter_registration_hook(to_meta), _SkippingInitialization():
            yield
    finally:
        _is_hollow.reset(before)
