"""Gives any module the tensors of a bundle."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from vramp._errors import Error
from vramp._torch_guard import guard_module

_MOST_NAMED = 5


def assign_weights(
    module: torch.nn.Module,
    weights: Mapping[str, torch.Tensor],
    source: str,
    rename: Callable[[str], str] | None,
    dtype: torch.dtype | None,
    strict: bool,
) -> None:
    """All is checked and converted first, so that after an error the module is as it was."""
    device = next((tensor.device for tensor in weights.values()), None)
    if rename is not None:
        weights = _renamed(weights, rename)
    slots = module.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = defaultdict(list)
    for key, old in slots.items():
        tied[id(old)].append(key)

    faults: dict[str, list[str]] = defaultdict(list)
    chosen = {}
    for keys in tied.values():
        old = slots[keys[0]]
        found = [key for key in keys if key in weights]
        if not isinstance(old, torch.Tensor):  # Extra state.
            chosen.update({key: weights[key] for key in found})
        elif not found:
            # load_state_dict makes up the counter that old checkpoints lack.
            if (strict or old.is_meta) and not keys[0].endswith("num_batches_tracked"):
                faults["the bundle lacks"].append(repr(keys[0]))
        elif not torch.nn.parameter.is_lazy(old) and old.shape != (got := weights[found[0]].shape):
            faults["the shapes differ for"].append(
                f"{found[0]!r} ({list(got)} in the bundle, {list(old.shape)} in the module)"
            )
        elif old.requires_grad and not _is_differentiable(weights[found[0]]):
            faults["the bundle has integers for"].append(repr(found[0]))
        elif not all(torch.equal(weights[found[0]], weights[key]) for key in found[1:]):
            faults["the bundle has different values for the tied"].append(" = ".join(found))
        else:
            chosen.update(dict.fromkeys(keys, _in_place_of(old, weights[found[0]], dtype)))
    if strict and (unused := [repr(key) for key in weights if key not in slots]):
        faults["the module has no place for"] = unused
    elif weights and not any(key in slots for key in weights):
        faults["the module has a place for none of"] = list(map(repr, weights))
    unsaved = [
        (key, buffer)
        for key, buffer in module.named_buffers(remove_duplicate=False)
        if key not in slots
    ]
    if empty := [repr(key) for key, buffer in unsaved if buffer.is_meta]:
        faults["these buffers are never saved, so they must not be on the meta device:"] = empty
    if faults:
        raise Error(
            f"cannot assign {source!r}: "
            + "; ".join(f"{fault} {_listed(keys)}" for fault, keys in faults.items())
            + ".\nThe module is as it was. `rename` maps the bundle's names to the module's, and "
            "strict=False passes over those that only one of them has."
        )

    module.load_state_dict(chosen, strict=False, assign=True)
    if device is not None:
        module.to(device)
    guard_module(module)


def _renamed(
    weights: Mapping[str, torch.Tensor], rename: Callable[[str], str]
) -> dict[str, torch.Tensor]:
    origins: dict[str, str] = {}
    for key in weights:
        if (other := origins.setdefault(new := rename(key), key)) != key:
            raise Error(f"`rename` gives both {other!r} and {key!r} the name {new!r}.")
    return {new: weights[key] for new, key in origins.items()}


def _in_place_of(old: torch.Tensor, new: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is not None and new.is_floating_point():
        new = new.to(dtype)
    return (
        torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
    )


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _listed(keys: list[str]) -> str:
    rest = len(keys) - _MOST_NAMED
    return ", ".join(keys[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
