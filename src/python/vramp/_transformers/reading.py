"""Gives transformers a state dict where it would read a checkpoint's files.

Its from_pretrained takes a state dict only in place of the path, which Auto classes, generation
configs, adapters and models' own code all need.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers

from vramp._base.errors import Error
from vramp._transformers.files import ModelFiles

_READ = "_load_pretrained_model"
_is_reading: ContextVar[bool] = ContextVar("is_reading", default=False)


def is_reading() -> bool:
    """Whether this thread is inside read_as()."""
    return _is_reading.get()


@contextlib.contextmanager
def read_as(
    files: ModelFiles, weights: Mapping[str, torch.Tensor] | None, is_converted: bool
) -> Iterator[set[str]]:
    """For one thread at a time. Other threads, other checkpoints and a second read go as ever.

    Without `weights`, transformers reads the files itself. If `is_converted`, they have the model's
    own names and layout already. The set that this gives gets the names of the model's tensors that
    the read did not fill. Raises at the end unless there was such a read.
    """
    owner, caller = transformers.PreTrainedModel, threading.get_ident()
    original = vars(owner).get(_READ)
    if not isinstance(original, staticmethod | classmethod):
        raise _not_taken(files.source)
    signature, were_taken = inspect.signature(original.__func__), False
    unread: set[str] = set()

    @functools.wraps(original.__func__)
    def read(*positional: Any, **named: Any) -> Any:
        nonlocal were_taken
        call = signature.bind(*positional, **named)
        wanted = {Path(file).resolve() for file in call.arguments.get("checkpoint_files") or ()}
        if threading.get_ident() != caller or wanted != files.shards or were_taken:
            return original.__func__(*positional, **named)
        call.arguments["state_dict"], were_taken = weights, True
        if is_converted:
            settings = call.arguments["load_config"]
            call.arguments["load_config"] = dataclasses.replace(settings, weight_mapping=[])
        result = original.__func__(*call.args, **call.kwargs)
        unread.update(result[0].missing_keys, (name for name, *_ in result[0].mismatched_keys))
        if is_converted:  # save_pretrained then undoes the architecture's usual conversions.
            vars(call.arguments["model"]).pop("_weight_conversions", None)
        return result

    setattr(owner, _READ, type(original)(read))
    before = _is_reading.set(True)
    try:
        yield unread
    finally:
        _is_reading.reset(before)
        setattr(owner, _READ, original)
    if not were_taken:
        raise _not_taken(files.source)


def _not_taken(source: Path) -> Error:
    return Error(
        f"in transformers {transformers.__version__} this model reads {str(source)!r} in a way of "
        "its own, so it cannot be given the weights.\nBuild it, and call vramp.torch.assign."
    )
