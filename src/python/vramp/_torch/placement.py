"""The `device_map` of transformers and diffusers."""

from collections.abc import Mapping
from typing import Any

import torch

from vramp._base.arguments import device_name
from vramp._base.errors import Error
from vramp._torch.tensors import current_device

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def places_in(device_map: Any) -> dict[str, str]:
    """The device of each module that the map names. The whole model has the empty name."""
    if device_map is None:
        return {}
    # Such a split goes by what is free, so each process would make other bundles than the last.
    if device_map in _STRATEGIES and torch.cuda.device_count() > 1:
        raise Error(
            f"the device_map {device_map!r} would split the model anew for each process.\n"
            "Pass a dict, such as the hf_device_map of the model as transformers loads it."
        )
    if not isinstance(device_map, Mapping):
        device_map = {"": "auto" if device_map in _STRATEGIES else device_map}
    places = {
        module: f"cuda:{place}" if isinstance(place, int) else str(current_device(place))
        for module, place in device_map.items()
    }
    if unfit := sorted({"disk", "meta"} & {*places.values()}):
        raise Error(f"resident weights are in memory, and the device_map names {unfit[0]!r}.")
    return places


def place_of(tensor_name: str, places: Mapping[str, str]) -> str:
    """That of the innermost module that has one."""
    name = tensor_name
    while name and name not in places:
        name = name.rpartition(".")[0]
    if name not in places:
        raise Error(f"the device_map gives {tensor_name!r} no device.")
    return places[name]


def one_device_of(device_map: Any) -> str | None:
    """None if there is no map. Raises unless the map puts the whole model on one device."""
    devices = sorted({*map(device_name, places_in(device_map).values())})
    if len(devices) > 1:
        raise Error(f"this model can be resident on one device, and its map names {devices}.")
    return devices[0] if devices else None
