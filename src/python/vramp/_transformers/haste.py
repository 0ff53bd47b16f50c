"""Spares transformers work that has no effect, which is half of building over resident weights.

Each replacement gives the same results as the original, so other threads can meet it unharmed, and
is left out where another release of transformers lacks the name.
"""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

_one_at_a_time = threading.RLock()


class _UncompiledPattern:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    @functools.cached_property
    def _compiled(self) -> Any:
        return re.compile(*self._arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def __reduce__(self) -> Any:
        return re.compile, self._arguments


class _CompilingOnUse:
    """transformers compiles a pattern for each tensor and each architecture, and uses few."""

    compile = _UncompiledPattern

    def __getattr__(self, name: str) -> Any:
        return getattr(re, name)


@contextlib.contextmanager
def in_haste() -> Iterator[None]:
    with _one_at_a_time, contextlib.ExitStack() as undo:
        initialize = torch.nn.Linear.reset_parameters
        loading = sys.modules.get("transformers.core_model_loading")
        for owner, name, replacement in (
            (loading, "re", _CompilingOnUse()),
            # Without a pool it takes each weight in turn, and there is nothing to read.
            (loading, "ThreadPoolExecutor", lambda **_: None),
            (torch.nn.Linear, "reset_parameters", _unless_meta(initialize)),
        ):
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
        yield


def _unless_meta(initialize: Any) -> Any:
    def reset_parameters(self: torch.nn.Linear) -> None:
        if not self.weight.is_meta:
            initialize(self)

    return reset_parameters
