"""One `with resident():` block."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from vramp._base.arguments import device_name
from vramp._torch.guard import is_read_only
from vramp._torch.tensors import Device, current_device

Replacement = tuple[Any, str, Any]  # An owner, the name of an attribute, and its new value.
Replacements = Callable[[ModuleType], Iterable[Replacement]]


@dataclass
class Session:
    asked_device: Device
    has_shared: bool = False
    reasons: list[str] = field(default_factory=list)  # Why loads went the library's own way.

    @property
    def device(self) -> str:
        return device_name(current_device(self.asked_device))

    def note_model(self, model: torch.nn.Module) -> None:
        self.has_shared = self.has_shared or any(map(is_read_only, model.parameters()))

    def note_refusal(self, reason: object) -> None:
        self.reasons.append(str(reason).partition("\n")[0].rstrip("."))


current_session: ContextVar[Session | None] = ContextVar("session", default=None)
