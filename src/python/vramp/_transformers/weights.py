"""The state dicts that transformers builds a model from, while its weights are being loaded."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from vramp._torch.arrival import Arrival
from vramp._torch.guard import skipping_writes
from vramp._torch.sources import Source
from vramp._transformers.placeholders import BytesNeeded, Placeholder, fill_in, placeholders_for

T = TypeVar("T")

_log = logging.getLogger("transformers.modeling_utils")


def _in_type(weight: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return weight.to(dtype=dtype)


class _StaysWhereItIs(torch.Tensor):
    """transformers takes each weight by `weight[...].to(device, dtype)`, and without a device_map
    the device is the CPU. With one it would need accelerate, and allocate the model's size."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    weight: torch.Tensor
    in_type: Callable[[torch.Tensor, torch.dtype | None], torch.Tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self if index is ... else self.weight[index]

    def to(self, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> torch.Tensor:
        return self.in_type(self.weight, dtype)


class StateDict(Mapping[str, torch.Tensor]):
    """Gets its tensors at its first use, which is after transformers has built the modules."""

    def __init__(
        self, get: Callable[[], Mapping[str, torch.Tensor]], source: Source | None = None
    ) -> None:
        self._get, self._source = get, source

    def __getitem__(self, name: str) -> torch.Tensor:
        weight = self._get()[name]
        if isinstance(weight, Placeholder):
            return weight
        standing_in = weight.as_subclass(_StaysWhereItIs)
        standing_in.weight = weight
        standing_in.in_type = (
            functools.partial(self._source.in_type, name) if self._source else _in_type
        )
        return standing_in

    def __iter__(self) -> Iterator[str]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())


@contextlib.contextmanager
def _report_held_back(applies: Callable[[], bool]) -> Iterator[list[logging.LogRecord]]:
    """transformers reports missing weights even of a build that it did not finish."""
    caller = threading.get_ident()
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        is_ours = record.funcName == "log_state_dict_report" and threading.get_ident() == caller
        if is_ours and applies():
            held.append(record)
            return False
        return True

    _log.addFilter(passes)
    try:
        yield held
    finally:
        _log.removeFilter(passes)


class _Writes:
    """Which read-only weights a build tried to change, as some models' initialization does."""

    def __init__(self, arrival: Arrival) -> None:
        self._arrival = arrival
        self._name_by_storage: dict[int, str] = {}
        self.names: set[str] = set()

    def note(self, tensor: torch.Tensor) -> bool:
        """False if it is part of no weight."""
        self._name_by_storage = self._name_by_storage or {
            one.untyped_storage()._cdata: name for name, one in self._arrival.weights().items()
        }
        if (name := self._name_by_storage.get(tensor.untyped_storage()._cdata)) is not None:
            self.names.add(name)
        return name is not None

    def make_private(self) -> None:
        for name in self.names:
            weights = self._arrival.weights()
            with torch.inference_mode(False):
                weights[name] = weights[name].clone()
        self._name_by_storage, self.names = {}, set()


def build_while_loading(
    source: Source,
    build: Callable[[Mapping[str, torch.Tensor]], T],
) -> tuple[T, list[torch.Tensor]]:
    """What `build` makes of the weights, and those.

    If they are late it gets placeholders, and if it then fails or needs bytes it is called again.
    So it is, with copies of them, if it writes to some that are read-only.
    """
    arrival = Arrival(source.load)
    writes = _Writes(arrival)
    placeholders: dict[str, Placeholder] | None = None

    def without_waiting() -> Mapping[str, torch.Tensor]:
        nonlocal placeholders
        if placeholders is None:
            placeholders = {} if arrival.has_ended() else placeholders_for(source.path)
            for name in source.converted & placeholders.keys():
                shape = list(placeholders[name].shape)
                placeholders[name] = Placeholder(shape, source.dtype or torch.float32)
        return placeholders or arrival.weights()

    def is_draft() -> bool:
        return bool(placeholders or writes.names)

    try:
        randomness = torch.get_rng_state()
        while True:
            needs_before = BytesNeeded.count
            try:
                with _report_held_back(is_draft) as report, skipping_writes(writes.note):
                    built = build(StateDict(without_waiting, source))
            except (BytesNeeded, Exception):
                if not is_draft():
                    raise
            else:
                if not is_draft():
                    return built, list(arrival.weights().values())
                is_sound = BytesNeeded.count == needs_before and not writes.names
                if placeholders and is_sound and fill_in(placeholders, arrival.weights()):
                    for record in report:
                        _log.handle(record)
                    return built, list(placeholders.values())
            placeholders = {}
            writes.make_private()
            torch.set_rng_state(randomness)  # Missing weights are drawn as by a single build.
    finally:
        # transformers' cycles could keep the state dict, and so the memory, for long.
        (placeholders or {}).clear()
        arrival.close()
