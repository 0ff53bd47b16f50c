"""The state dicts that transformers builds a model from, while its weights are being loaded."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import torch

from vramp._transformers_placeholders import BytesNeeded, Placeholder, fill_in, placeholders_for

T = TypeVar("T")
Weights = dict[str, torch.Tensor]


class _StaysWhereItIs(torch.Tensor):
    """transformers takes each weight by `weight[...].to(device, dtype)`, and without a device_map
    the device is the CPU. With one it would need accelerate, and allocate the model's size."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    weight: torch.Tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self if index is ... else self.weight[index]

    def to(self, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> torch.Tensor:
        return self.weight.to(dtype=dtype)


class _StateDict(Mapping[str, torch.Tensor]):
    """Gets its tensors at its first use, which is after transformers has built the modules."""

    def __init__(self, get: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._get = get

    def __getitem__(self, name: str) -> torch.Tensor:
        weight = self._get()[name]
        if isinstance(weight, Placeholder):
            return weight
        standing_in = weight.as_subclass(_StaysWhereItIs)
        standing_in.weight = weight
        return standing_in

    def __iter__(self) -> Iterator[str]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())


def _in_background(load: Callable[[], Weights]) -> Future[Weights]:
    arrival: Future[Weights] = Future()

    def run() -> None:
        try:
            arrival.set_result(load())
        except BaseException as failure:
            arrival.set_exception(failure)

    # Not an executor's thread, which would hold up the exit after Ctrl-C.
    Thread(target=run, name="vramp-load", daemon=True).start()
    return arrival


def build_while_loading(
    source: Path,
    load: Callable[[Path], Weights],
    build: Callable[[Mapping[str, torch.Tensor]], T],
) -> tuple[T, list[torch.Tensor]]:
    """What `build` makes of the weights, and those.

    If they are late it gets placeholders, and if it turns out to need bytes it is called again.
    """
    arrival = _in_background(lambda: load(source))
    placeholders: dict[str, Placeholder] | None = None

    def without_waiting() -> Mapping[str, torch.Tensor]:
        nonlocal placeholders
        if placeholders is None:
            placeholders = {} if arrival.done() else placeholders_for(source)
        return placeholders or arrival.result()

    try:
        randomness, needs_before = torch.get_rng_state(), BytesNeeded.count
        with contextlib.suppress(BytesNeeded):
            built = build(_StateDict(without_waiting))
            if not placeholders:
                return built, list(arrival.result().values())
            if BytesNeeded.count == needs_before and fill_in(placeholders, arrival.result()):
                return built, list(placeholders.values())
        torch.set_rng_state(randomness)  # Missing weights are drawn as by a single build.
        return build(_StateDict(arrival.result)), list(arrival.result().values())
    finally:
        # transformers' cycles could keep the state dict, and so the memory, for long.
        (placeholders or {}).clear()
        if arrival.done() and arrival.exception() is None:
            arrival.result().clear()
