"""The tensors that a module holds in plain attributes, where load_state_dict does not see them."""

import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Held(NamedTuple):
    attribute: str  # As "layers.0.table".
    tensor: torch.Tensor
    container: dict[Any, Any] | list[Any] | None  # None if the tensor cannot be replaced there.
    key: Any


def held_tensors(root: torch.nn.Module) -> Iterator[Held]:
    """Looks through containers, helper objects, closures and modules that are not registered."""
    # The values keep the objects alive, so that no id is used twice.
    seen: dict[int, object] = {id(module): module for module in root.modules()}
    for prefix, module in root.named_modules():
        # weight_norm, spectral_norm and pruning compute theirs again before each forward pass.
        passed_over = {"_parameters", "_buffers"} | {
            getattr(hook, "name", getattr(hook, "_tensor_name", None))
            for hook in module._forward_pre_hooks.values()
        }
        for name in vars(module).keys() - passed_over:
            places: list[tuple[Any, Any, Any]] = [(vars(module)[name], vars(module), name)]
            while places:
                value, container, key = places.pop()
                if isinstance(value, torch.Tensor):
                    yield Held(f"{prefix}.{name}" if prefix else name, value, container, key)
                elif id(value) not in seen and not _is_beyond(value, root):
                    seen[id(value)] = value
                    places += _places_in(value)


def _is_beyond(value: object, root: torch.nn.Module) -> bool:
    """Whether it belongs to the program, or to a larger model, and not to this module."""
    if isinstance(value, torch.nn.Module):
        return any(module is root for module in value.modules())
    return isinstance(value, type | types.ModuleType | types.FrameType | torch.optim.Optimizer)


def _places_in(value: object) -> list[tuple[Any, Any, Any]]:
    if isinstance(value, dict):
        return [(item, value, key) for key, item in value.items()]
    if isinstance(value, list):
        return [(item, value, at) for at, item in enumerate(value)]
    if isinstance(value, types.FunctionType):  # Not its globals.
        return [(part, None, None) for part in (value.__closure__, value.__defaults__)]
    if type(value).__dictoffset__:
        vars(value)  # Python makes that dict only when it is asked for, and it is then a referent.
    return [(part, None, None) for part in gc.get_referents(value)]
