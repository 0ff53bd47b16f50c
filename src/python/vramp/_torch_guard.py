"""Turns writes to attached weights, which would end the CUDA context, into exceptions.

PyTorch has no read-only tensors. A `__torch_function__` would see every write, but would put Python
into every operation of a forward pass. So the class below only overrides the methods that write,
and those whose results share its memory. The storage has the mark that says what is read-only.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from vramp._errors import ReadOnlyError

_MARK = "_vramp_read_only"

# These end in an underscore, but leave the bytes alone.
_HARMLESS = """
    _coalesced_ as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ set_ share_memory_
    squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_
"""
_OPERATORS = """
    __iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__
    __irshift__ __isub__ __itruediv__ __ixor__ __setitem__
"""
_VIEWS = """
    __getitem__ as_strided chunk detach diagonal expand expand_as flatten movedim narrow permute
    ravel reshape reshape_as select split squeeze swapaxes t transpose unbind unflatten unsqueeze
    view view_as
"""


def is_read_only(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _MARK)


def _refusal(what: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"{what} would write to resident weights, which are read-only and shared.\n"
        "Pass copy=True to from_pretrained, assign or attach for a private, writable copy."
    )


class ReadOnlyTensor(torch.Tensor):
    """A tensor, or with `_is_param` a parameter, over attached memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """For libraries that replace a parameter with `type(old)(data, requires_grad)`."""
        return torch.nn.Parameter(data, requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def numpy(self, *, force: bool = False) -> Any:
        array = super().numpy(force=force)
        if array.ctypes.data == self.data_ptr():
            array.flags.writeable = not is_read_only(self)
        return array

    # By methods: torch.compile would take the base class's properties for these again.
    @property
    def T(self) -> torch.Tensor:
        return self.permute(tuple(range(self.ndim - 1, -1, -1)))

    @property
    def mT(self) -> torch.Tensor:
        return self.transpose(-2, -1)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        if not is_read_only(self):  # As after module.half().
            is_parameter = self.__dict__.pop("_is_param", False)
            self.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor  # type: ignore[assignment]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    kind = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    return torch.Tensor._make_subclass(kind, torch.Tensor.detach(tensor), tensor.requires_grad)


def _guarded(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is torch.nn.Parameter:
        tensor.__dict__["_is_param"] = True
    tensor.__class__ = ReadOnlyTensor
    return tensor


def _refusing(name: str) -> Callable[..., Any]:
    write = getattr(torch.Tensor, name)

    def method(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or is_read_only(self):
            raise _refusal(f"Tensor.{name}")
        return write(self, *arguments, **options)

    return method


def _passing_on(view: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = view(self, *arguments, **options)
        if not torch.compiler.is_compiling():
            for part in result if isinstance(result, tuple) else (result,):
                if torch._C._is_alias_of(part, self):  # type: ignore[attr-defined]
                    _guarded(part)
        return result

    return method


def _override_methods() -> None:
    in_place = {name for name in dir(torch.Tensor) if name.endswith("_") and name[-2] != "_"}
    for name in in_place - set(_HARMLESS.split()) | set(_OPERATORS.split()):
        setattr(ReadOnlyTensor, name, _refusing(name))
    for name in _VIEWS.split():
        setattr(ReadOnlyTensor, name, _passing_on(getattr(torch.Tensor, name)))


_override_methods()


def declare_read_only(tensors: Iterable[torch.Tensor]) -> None:
    _watch_optimizers()
    for tensor in tensors:
        setattr(tensor.untyped_storage(), _MARK, True)
        _guarded(tensor)


def guard_module(root: torch.nn.Module) -> None:
    """Guards what `root` has of read-only memory, however it was viewed on its way there."""
    for module in root.modules():
        for tensor in _written_by_forward(module):
            if is_read_only(tensor):
                tensor.data = tensor.data.clone()
    for tensor in itertools.chain(root.parameters(), root.buffers()):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_read_only(tensor):
            _guarded(tensor)
    root._register_load_state_dict_pre_hook(_check_load, with_module=True)  # type: ignore[no-untyped-call]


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
            raise _refusal(f"load_state_dict, for {name!r},")


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            # Frozen weights are passed over, as beside a LoRA adapter.
            if (
                type(tensor) is ReadOnlyTensor
                and (tensor.requires_grad or tensor.grad is not None)
                and is_read_only(tensor)
            ):
                raise _refusal(f"{type(optimizer).__name__}.step")
