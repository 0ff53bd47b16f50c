"""Gives transformers a state dict where it would read a checkpoint's files.

Its from_pretrained takes a state dict only in place of the path, which Auto classes, generation
configs, adapters and models' own code all need.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from vramp._base.errors import Error
from vramp._transformers.files import ModelFiles

_READ = "_load_pretrained_model"


@contextlib.contextmanager
def read_as(files: ModelFiles, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """For one thread at a time. Other threads, other checkpoints and a second read go as ever.

    Raises at the end unless `weights` were taken.
    """
    owner, caller = transformers.PreTrainedModel, threading.get_ident()
    original = vars(owner).get(_READ)
    if not isinstance(original, staticmethod | classmethod):
        raise _not_taken(files.source)
    signature, were_taken = inspect.signature(original.__func__), False

    @functools.wraps(original.__func__)
    def read(*positional: Any, **named: Any) -> Any:
        nonlocal were_taken
        call = signature.bind(*positional, **named)
        wanted = {Path(file).resolve() for file in call.arguments.get("checkpoint_files") or ()}
        if threading.get_ident() == caller and wanted == files.shards and not were_taken:
            call.arguments["state_dict"], were_taken = weights, True
        return original.__func__(*call.args, **call.kwargs)

    setattr(owner, _READ, type(original)(read))
    try:
        yield
    finally:
        setattr(owner, _READ, original)
    if not were_taken:
        raise _not_taken(files.source)


def _not_taken(source: Path) -> Error:
    return Error(
        f"in transformers {transformers.__version__} this model reads {str(source)!r} in a way of "
        "its own, so it cannot be given the weights.\nBuild it, and call vramp.torch.assign."
    )
