"""Turns writes to attached weights, which would end the CUDA context, into exceptions.

PyTorch has no read-only tensors, so a mark on the storage says what is. A `__torch_function__`
would see every write, but would put Python into every operation; even a bare subclass slows each
by half a microsecond. So parameters keep their exact class, and the methods that write, or whose
results share memory, are wrapped on that class. Other tensors get a subclass with the same methods.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch import config as compiler_settings
from torch.optim.optimizer import register_optimizer_step_pre_hook

from vramp._base.errors import ReadOnlyError
from vramp._torch.adapters import copy_weights_before_merges

_MARK = "_vramp_read_only"
_may_skip: ContextVar[Callable[[torch.Tensor], bool] | None] = ContextVar("may_skip", default=None)

# These end in an underscore, but leave the bytes alone.
_HARMLESS = """
    _coalesced_ as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ set_ share_memory_
    squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_
"""
_OPERATORS = """
    __iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__
    __irshift__ __isub__ __itruediv__ __ixor__ __setitem__
"""
# Not those of named tensors, which torch.compile could not trace once wrapped.
_VIEWS = """
    __getitem__ adjoint as_strided broadcast_to chunk conj detach diagonal dsplit expand expand_as
    flatten hsplit moveaxis movedim narrow new permute ravel reshape reshape_as select slice_inverse
    split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten
    unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze view view_as vsplit
"""


def is_read_only(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), _MARK)


@contextlib.contextmanager
def skipping_writes(may_skip: Callable[[torch.Tensor], bool]) -> Iterator[None]:
    """An in-place method does nothing, and is not refused, if `may_skip` says so of its tensor."""
    before = _may_skip.set(may_skip)
    try:
        yield
    finally:
        _may_skip.reset(before)


def _refusal(what: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"{what} would write to resident weights, which are read-only and shared.\n"
        "For a private, writable copy, pass copy=True to from_pretrained, assign or attach, or "
        "load outside resident()."
    )


class ReadOnlyTensor(torch.Tensor):
    """Over attached memory. Its copies are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    kind = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    return torch.Tensor._make_subclass(kind, torch.Tensor.detach(tensor), tensor.requires_grad)


def _is_guarded(tensor: torch.Tensor) -> bool:
    """torch.compile cannot trace the question, and other libraries' subclasses are their own."""
    is_ours = type(tensor) is ReadOnlyTensor or type(tensor) is torch.nn.Parameter
    return is_ours and not torch.compiler.is_dynamo_compiling() and is_read_only(tensor)


def _refusing(name: str, write: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if not _is_guarded(self):
            return write(self, *arguments, **options)
        if (may_skip := _may_skip.get()) and may_skip(self):
            return self
        raise _refusal(f"Tensor.{name}")

    return method


def _passing_on(view: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = view(self, *arguments, **options)
        if _is_guarded(self):
            for part in result if isinstance(result, tuple) else (result,):
                if type(part) is torch.Tensor and is_read_only(part):
                    part.__class__ = ReadOnlyTensor
        return result

    return method


def _view_property(name: str, traceable: Callable[[torch.Tensor], torch.Tensor]) -> property:
    """torch.compile would take the base class's property for this one again, without end."""
    original = getattr(torch.Tensor, name)
    get = _passing_on(original.__get__)
    return property(
        lambda self: traceable(self) if torch.compiler.is_dynamo_compiling() else get(self),
        _refusing(name, original.__set__) if name in ("real", "imag") else original.__set__,
    )


def _numpy(self: torch.Tensor, *, force: bool = False) -> Any:
    array = torch.Tensor.numpy(self, force=force)
    if self.is_cpu and _is_guarded(self):
        array.flags.writeable = False
    return array


def _wrap_methods(kind: type[torch.Tensor]) -> None:
    in_place = {name for name in dir(torch.Tensor) if name.endswith("_") and name[-2] != "_"}
    writers = in_place - set(_HARMLESS.split()) | set(_OPERATORS.split())
    views = set(_VIEWS.split()) & set(dir(torch.Tensor))  # Not every release has them all.
    wrapped = {
        **{name: _refusing(name, getattr(torch.Tensor, name)) for name in writers},
        **{name: _passing_on(getattr(torch.Tensor, name)) for name in views},
        "T": _view_property("T", lambda self: self.permute(list(range(self.ndim))[::-1])),
        "mT": _view_property("mT", lambda self: self.transpose(-2, -1)),
        "H": _view_property("H", lambda self: self.t().conj()),
        "mH": _view_property("mH", torch.adjoint),
        "real": _view_property("real", torch.real),
        "imag": _view_property("imag", torch.imag),
        "data": _view_property("data", lambda self: self.detach()),
        "numpy": _numpy,
    }
    for name, member in wrapped.items():
        setattr(kind, name, member)


def declare_read_only(tensors: Iterable[torch.Tensor]) -> None:
    _prepare_pytorch()
    for tensor in tensors:
        setattr(tensor.untyped_storage(), _MARK, True)
        tensor.__class__ = ReadOnlyTensor


def guard_module(root: torch.nn.Module) -> None:
    """Guards what `root` has of read-only memory, however it was viewed on its way there."""
    for module in root.modules():
        for tensor in _written_by_forward(module):
            if is_read_only(tensor):
                tensor.data = tensor.data.clone()
    for parameter in root.parameters():
        kind: type = type(parameter)
        if kind is ReadOnlyTensor:  # Parameter() leaves a subclass as it is, with a flag.
            del parameter.__dict__["_is_param"]
            parameter.__class__ = torch.nn.Parameter
    for buffer in root.buffers():
        if type(buffer) in (torch.Tensor, ReadOnlyTensor):
            buffer.__class__ = ReadOnlyTensor if is_read_only(buffer) else torch.Tensor
    hooks = [getattr(one, "hook", None) for one in root._load_state_dict_pre_hooks.values()]
    if _check_load not in hooks and any(map(is_read_only, (*root.parameters(), *root.buffers()))):
        register = torch.nn.Module._register_load_state_dict_pre_hook  # A ScriptModule hides it.
        register(root, _check_load, with_module=True)  # type: ignore[no-untyped-call]


def _written_by_forward(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """What PyTorch's own modules write from C++, where no guard sees it."""
    if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.max_norm:
        yield module.weight
    if isinstance(module, torch.nn.modules.batchnorm._NormBase):
        # Batch normalization counts the batch first, which is refused.
        counter = module.num_batches_tracked
        counts = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        if not (counts and counter is not None and is_read_only(counter)):
            yield from (one for one in (module.running_mean, module.running_var) if one is not None)


def _check_load(
    module: torch.nn.Module,
    incoming: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    *_: Any,
) -> None:
    """Before anything is copied, so that a refused load changes nothing."""
    if metadata.get("assign_to_params_buffers"):
        return
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        if name in incoming and isinstance(tensor, torch.Tensor) and is_read_only(tensor):
            if ".base_layer." not in name:
                raise _refusal(f"load_state_dict, for {name!r},")
            tensor.data = tensor.data.clone()  # PEFT saves an embedding along with its adapter.


@functools.cache
def _prepare_pytorch() -> None:
    _wrap_methods(torch.nn.Parameter)
    _wrap_methods(ReadOnlyTensor)
    register_optimizer_step_pre_hook(_check_step)
    copy_weights_before_merges(is_read_only)
    if broadcast := getattr(torch.distributed, "_broadcast_coalesced", None):
        torch.distributed._broadcast_coalesced = functools.partial(_sync_writable, broadcast)  # type: ignore[attr-defined]

    # This diagnostic, on a compiled graph's first call, fails on every subclass of Tensor.
    if hasattr(compiler_settings, "check_custom_op_aliasing"):
        compiler_settings.check_custom_op_aliasing = False


def _sync_writable(
    broadcast: Callable[..., None], group: Any, tensors: list[torch.Tensor], *rest: Any, **more: Any
) -> None:
    """DDP makes the ranks' states equal. Resident weights are so already, and cannot change."""
    if writable := [one for one in tensors if not is_read_only(one)]:
        broadcast(group, writable, *rest, **more)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            # Frozen weights are passed over, as beside a LoRA adapter.
            if (tensor.requires_grad or tensor.grad is not None) and _is_guarded(tensor):
                raise _refusal(f"{type(optimizer).__name__}.step")
