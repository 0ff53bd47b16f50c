"""Gives transformers a state dict where it would read a checkpoint's files.

Its from_pretrained takes a state dict only in place of the path, which Auto classes, generation
configs, adapters and models' own code all need.
"""

import contextlib
import inspect
import json
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from vramp._errors import Error

_READ = "_load_pretrained_model"


@contextlib.contextmanager
def read_as(source: Path, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """For one thread at a time. Other threads and other checkpoints are read as ever.

    Raises at the end unless `weights` were taken.
    """
    owner, caller, files = transformers.PreTrainedModel, threading.get_ident(), _files_of(source)
    original = vars(owner).get(_READ)
    if not isinstance(original, staticmethod | classmethod):
        raise _not_taken(source)
    signature, were_taken = inspect.signature(original.__func__), False

    def read(*positional: Any, **named: Any) -> Any:
        nonlocal were_taken
        call = signature.bind(*positional, **named)
        wanted = {Path(file).resolve() for file in call.arguments.get("checkpoint_files") or ()}
        if threading.get_ident() == caller and wanted == files:
            call.arguments["state_dict"], were_taken = weights, True
        return original.__func__(*call.args, **call.kwargs)

    setattr(owner, _READ, type(original)(read))
    try:
        yield
    finally:
        setattr(owner, _READ, original)
    if not were_taken:
        raise _not_taken(source)


def _files_of(source: Path) -> set[Path]:
    if source.suffix != ".json":
        return {source.resolve()}
    shards = set(json.loads(source.read_bytes())["weight_map"].values())
    return {(source.parent / shard).resolve() for shard in shards}


def _not_taken(source: Path) -> Error:
    return Error(
        f"in transformers {transformers.__version__} this model reads {str(source)!r} in a way of "
        "its own, so it cannot be given the weights.\nBuild it, and call vramp.torch.assign."
    )
