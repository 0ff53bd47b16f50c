"""Gives any module the tensors of a bundle."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from vramp._base.errors import Error
from vramp._torch.attributes import Held, held_tensors
from vramp._torch.guard import guard_module

_MOST_NAMED = 5
_UNSAVED = "these are never saved, so they must not be on the meta device:"

_Weights = Mapping[str, torch.Tensor]
_Faults = dict[str, list[str]]  # The names that each complaint is about.


def assign_weights(
    module: torch.nn.Module,
    weights: _Weights,
    source: str,
    rename: Callable[[str], str] | None,
    dtype: torch.dtype | None,
    strict: bool,
) -> None:
    """The module's own load_state_dict places the tensors, so its hooks for old checkpoints run."""
    device = next((tensor.device for tensor in weights.values()), None)
    if rename is not None:
        weights = _renamed(weights, rename)
    before = _registered(module)
    weights = {key: _converted(one, before.get(key), dtype) for key, one in weights.items()}
    with _undone_on_error(module):
        faults = _load(module, weights, before, strict)
        after = _registered(module)
        replacements = {id(old): after[key] for key, old in before.items() if key in after}
        aliases: list[Held] = []
        for held in held_tensors(module) if _UNSAVED in faults else ():
            if id(held.tensor) in replacements and held.container is not None:
                aliases.append(held)
            elif held.tensor.is_meta and repr(held.attribute) not in faults[_UNSAVED]:
                faults[_UNSAVED].append(repr(held.attribute))
        if any(faults.values()):
            raise _refusal(source, faults)
    # A second reference to a weight follows it, as it would if the values were copied in.
    for _, tensor, container, key in aliases:
        assert container is not None
        container[key] = replacements[id(tensor)]
    if device is not None:
        module.to(device)
    guard_module(module)


def _refusal(source: str, faults: _Faults) -> Error:
    complaints = [f"{fault} {_listed(keys)}" for fault, keys in faults.items() if keys]
    remedy = (
        "Make those tensors on a real device first."
        if len(complaints) == 1 and faults.get(_UNSAVED)
        else "`rename` maps the bundle's names to the module's, and strict=False passes over "
        "those that only one of them has."
    )
    return Error(
        f"cannot assign {source!r}: {'; '.join(complaints)}.\nThe module is as it was. {remedy}"
    )


@contextlib.contextmanager
def _undone_on_error(root: torch.nn.Module) -> Iterator[None]:
    """Meanwhile PyTorch replaces tensors, and does not swap their contents, which has no undo."""
    tables: list[Any] = []
    for module in root.modules():
        tables += [vars(module), module._parameters, module._buffers]
    contents = [dict(table.items()) for table in tables]
    is_lazy = torch.nn.parameter.is_lazy
    lazy = [(one, type(one), one.data) for one in _registered(root).values() if is_lazy(one)]
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            if isinstance(table, dict):  # A scripted module's tables have fixed keys.
                table.clear()
            for key, value in content.items():
                table[key] = value
        for tensor, kind, data in lazy:
            tensor.data, tensor.__class__ = data, kind
        raise
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def _converted(
    new: torch.Tensor, old: torch.Tensor | None, dtype: torch.dtype | None
) -> torch.Tensor:
    is_integer = not (new.is_floating_point() or new.is_complex())
    if is_integer and old is not None and old.requires_grad:  # Only floats can have gradients.
        new = new.to(old.dtype)
    return new.to(dtype) if dtype is not None and new.is_floating_point() else new


def _load(module: torch.nn.Module, weights: _Weights, before: _Weights, strict: bool) -> _Faults:
    slots = module.state_dict(keep_vars=True)
    try:
        missing, unused = module.load_state_dict(weights, strict=False, assign=True)
    except RuntimeError as error:
        if shapes := _other_shapes(slots, weights):
            return {"the shapes differ for": shapes}
        return {"load_state_dict says": [" ".join(str(error).split()).rstrip(".")]}
    if weights and len(unused) == len(weights) and not strict:
        warnings.warn("the module has a place for none of the bundle's tensors", stacklevel=4)

    filled = _tie_again(module, before)
    lacking = [
        key
        for key in (missing if strict else ())
        if key not in filled and isinstance(slots.get(key), torch.Tensor)
    ]
    empty = [key for key, tensor in _registered(module).items() if tensor.is_meta]
    lacking += [key for key in empty if key in slots and key not in lacking]
    return {
        "the bundle lacks": list(map(repr, lacking)),
        "the module has no place for": list(map(repr, unused if strict else ())),
        _UNSAVED: [repr(key) for key in empty if key not in slots],
    }


def _registered(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer under each of its names, in the order in which they load."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def _tie_again(module: torch.nn.Module, before: _Weights) -> set[str]:
    """Gives all names of a tied tensor what the last of them got, and returns those names."""
    after = _registered(module)
    ties: dict[int, list[str]] = defaultdict(list)
    for key, tensor in before.items():
        ties[id(tensor)].append(key)
    filled = set()
    for keys in ties.values():
        loaded = [after[key] for key in keys if key in after and after[key] is not before[key]]
        if not loaded or len(keys) == 1:
            continue
        if not all(_have_same_bytes(one, loaded[-1]) for one in loaded[:-1]):
            tied = " = ".join(keys)
            warnings.warn(
                f"the bundle has different values for {tied}; the last counts", stacklevel=5
            )
        filled.update(keys)
        for key in keys:
            owner, _, name = key.rpartition(".")
            setattr(module.get_submodule(owner), name, loaded[-1])
    return filled


def _have_same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*(each.detach().reshape(-1).view(torch.uint8) for each in (one, other)))


def _other_shapes(slots: Mapping[str, Any], weights: _Weights) -> list[str]:
    return [
        f"{key!r} ({list(weights[key].shape)} in the bundle, {list(old.shape)} in the module)"
        for key, old in slots.items()
        if key in weights
        and isinstance(old, torch.Tensor)
        and not torch.nn.parameter.is_lazy(old)
        and old.shape != weights[key].shape
    ]


def _renamed(
    weights: Mapping[str, torch.Tensor], rename: Callable[[str], str]
) -> dict[str, torch.Tensor]:
    origins: dict[str, str] = {}
    for key in weights:
        if (other := origins.setdefault(new := rename(key), key)) != key:
            raise Error(f"`rename` gives both {other!r} and {key!r} the name {new!r}.")
    return {new: weights[key] for new, key in origins.items()}


def _listed(keys: list[str]) -> str:
    rest = len(keys) - _MOST_NAMED
    return ", ".join(keys[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
