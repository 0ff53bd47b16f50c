"""Gives any module the tensors of a bundle."""

import contextlib
import dataclasses
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from vramp._errors import Error
from vramp._torch_guard import guard_module

_MOST_NAMED = 5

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
    if dtype is not None:
        weights = {
            key: one.to(dtype) if one.is_floating_point() else one for key, one in weights.items()
        }
    with _undone_on_error(module):
        if faults := {
            fault: keys for fault, keys in _load(module, weights, strict).items() if keys
        }:
            raise Error(
                f"cannot assign {source!r}: "
                + "; ".join(f"{fault} {_listed(keys)}" for fault, keys in faults.items())
                + ".\nThe module is as it was. `rename` maps the bundle's names to the module's, "
                "and strict=False passes over those that only one of them has."
            )
    if device is not None:
        module.to(device)
    guard_module(module)


@contextlib.contextmanager
def _undone_on_error(root: torch.nn.Module) -> Iterator[None]:
    tables: list[dict[str, Any]] = []
    for module in root.modules():
        tables += [vars(module), module._parameters, module._buffers]
    contents = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        raise


def _load(module: torch.nn.Module, weights: _Weights, strict: bool) -> _Faults:
    slots = module.state_dict(keep_vars=True)
    before = _registered(module)
    ties: dict[int, list[str]] = defaultdict(list)
    for key, tensor in before.items():
        ties[id(tensor)].append(key)
    faults = {"the bundle has different values for the tied": _broken_ties(ties, weights)}
    try:
        missing, unused = module.load_state_dict(weights, strict=False, assign=True)
    except RuntimeError as error:
        misfits = _misfits(slots, weights)
        refusal = {"load_state_dict says": [" ".join(str(error).split()).rstrip(".")]}
        return faults | (misfits if any(misfits.values()) else refusal)

    filled = _tie_again(module, before, ties)
    lacking = [
        key
        for key in missing
        if key not in filled and isinstance(slots.get(key), torch.Tensor) and strict
    ]
    empty = [key for key, tensor in _registered(module).items() if tensor.is_meta]
    lacking += [key for key in empty if key in slots and key not in lacking]
    faults["the bundle lacks"] = list(map(repr, lacking))
    if strict:
        faults["the module has no place for"] = list(map(repr, unused))
    elif len(unused) == len(weights):
        faults["the module has a place for none of"] = list(map(repr, unused))
    unsaved = [key for key in empty if key not in slots] + list(_attributes_on_meta(module))
    faults["these are never saved, so they must not be on the meta device:"] = list(
        map(repr, unsaved)
    )
    return faults


def _registered(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def _broken_ties(ties: Mapping[int, list[str]], weights: _Weights) -> list[str]:
    groups = ([key for key in keys if key in weights] for keys in ties.values())
    return [
        " = ".join(keys)
        for keys in groups
        if not all(torch.equal(weights[keys[0]], weights[key]) for key in keys[1:])
    ]


def _tie_again(
    module: torch.nn.Module, before: _Weights, ties: Mapping[int, list[str]]
) -> set[str]:
    """Gives each name of a tied tensor what one of them got. Returns the names that have values."""
    after = _registered(module)
    filled = set()
    for keys in ties.values():
        loaded = [after[key] for key in keys if key in after and after[key] is not before[key]]
        if not loaded or len(keys) == 1:
            continue
        filled.update(keys)
        for key in keys:
            owner, _, name = key.rpartition(".")
            setattr(module.get_submodule(owner), name, loaded[0])
    return filled


def _misfits(slots: Mapping[str, Any], weights: _Weights) -> _Faults:
    """Why load_state_dict has failed, where the names alone show it."""
    shapes, integers = [], []
    for key, old in slots.items():
        if key not in weights or not isinstance(old, torch.Tensor):
            continue
        new = weights[key]
        if not torch.nn.parameter.is_lazy(old) and old.shape != new.shape:
            shapes.append(
                f"{key!r} ({list(new.shape)} in the bundle, {list(old.shape)} in the module)"
            )
        elif old.requires_grad and not (new.is_floating_point() or new.is_complex()):
            integers.append(repr(key))
    return {"the shapes differ for": shapes, "the bundle has integers for": integers}


def _attributes_on_meta(root: torch.nn.Module) -> Iterator[str]:
    """Plain attributes, which no file fills. Some operations read them without a complaint."""
    for prefix, module in root.named_modules():
        # weight_norm, spectral_norm and pruning compute theirs again before each forward pass.
        computed = {
            getattr(hook, "name", getattr(hook, "_tensor_name", None))
            for hook in module._forward_pre_hooks.values()
        }
        passed_over = computed | {"_parameters", "_buffers", "_flat_weights"}
        for name, value in vars(module).items():
            if name not in passed_over and _holds_meta(value, set()):
                yield f"{prefix}.{name}" if prefix else name


def _holds_meta(value: object, seen: set[int]) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_meta
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, dict):
        return any(_holds_meta(item, seen) for item in value.values())
    if isinstance(value, list | tuple | set):
        return any(_holds_meta(item, seen) for item in value)
    is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_record and _holds_meta(getattr(value, "__dict__", None), seen)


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
