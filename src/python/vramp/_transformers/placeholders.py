"""Tensors without bytes, which transformers can rename, tie and place while the bytes load."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from vramp._base.arrays import element_type
from vramp._base.errors import Error
from vramp._model.checkpoint import open_on_host

# All that may be asked of a placeholder, besides what its class defines.
_ATTRIBUTES = """
    dim dtype grad_fn is_floating_point ndim numel requires_grad requires_grad_ shape size
"""
_WITHOUT_BYTES = frozenset(_ATTRIBUTES.split())


class BytesNeeded(BaseException):
    """No Exception, which transformers would report as a weight that it failed to convert."""

    count = 0  # In this process. A model's own code may still swallow one.

    def __init__(self) -> None:
        BytesNeeded.count += 1


class Placeholder(torch.Tensor):
    """Raises BytesNeeded at any other use than becoming a parameter or a buffer as it is."""

    # As transformers expects. It is really on the meta device, so that the few functions that
    # bypass a subclass refuse it, and do not read through a null pointer.
    device = torch.device("cpu")
    is_meta = False

    def __new__(cls, shape: list[int], dtype: torch.dtype) -> "Placeholder":
        meta = torch.device("meta")
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=meta)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        called = getattr(func, "__name__", None)
        if (func.__self__.__name__ if called == "__get__" else called) not in _WITHOUT_BYTES:
            raise BytesNeeded
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise BytesNeeded

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a weight that is being loaded: {self.dtype} {list(self.shape)}>"

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._itself_if(index is ...)

    def to(
        self, *positional: Any, dtype: torch.dtype | None = None, **options: Any
    ) -> torch.Tensor:
        return self._itself_if(
            not positional and options.keys() <= {"device"} and dtype in (None, self.dtype)
        )

    def detach(self) -> torch.Tensor:
        """For transformers' Parameter(), which then marks it as one, before it is placed."""
        is_placed = isinstance(self, torch.nn.Parameter) or hasattr(self, "_is_hf_initialized")
        return self._itself_if(not is_placed)

    def _itself_if(self, is_unchanged: bool) -> torch.Tensor:
        if not is_unchanged:
            raise BytesNeeded
        return self


def placeholders_for(source: Path) -> dict[str, Placeholder]:
    """None at all if a type is unusual, or if the files are amiss, which their load will say."""
    try:
        with open_on_host(source) as opened:
            tensors = {name: opened.get_slice(name) for name in opened.offset_keys()}
    except Error:
        return {}
    types = {element_type(one): one for one in vars(torch).values() if type(one) is torch.dtype}
    if any(one.get_dtype() not in types for one in tensors.values()):
        return {}
    return {
        name: Placeholder(one.get_shape(), types[one.get_dtype()]) for name, one in tensors.items()
    }


def _holders(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Those that would be left with the placeholder: weak ones, C++, and `other.data = tensor`."""
    storage = tensor.untyped_storage()
    return (
        weakref.getweakrefcount(tensor),
        tensor._use_count(),  # type: ignore[attr-defined]
        torch._C._storage_Use_Count(storage._cdata),
    )


def fill_in(placeholders: Mapping[str, Placeholder], weights: Mapping[str, torch.Tensor]) -> bool:
    """Turns each placeholder into its weight, for all that refer to it, or else changes nothing."""
    with torch._C.DisableTorchFunctionSubclass():
        unheld = _holders(Placeholder([1], torch.uint8))
        if placeholders.keys() != weights.keys() or any(
            (one.shape, one.dtype) != (weights[name].shape, weights[name].dtype)
            or _holders(one) != unheld
            for name, one in placeholders.items()
        ):
            return False
        for name, tensor in placeholders.items():
            marks, requires_grad = tensor.__dict__, tensor.requires_grad
            torch.utils.swap_tensors(tensor, weights[name])  # type: ignore[no-untyped-call]
            tensor.requires_grad = requires_grad
            if marks.pop("_is_param", False):
                tensor.__class__ = torch.nn.Parameter  # type: ignore[assignment]
            tensor.__dict__.update(marks)
    return True
