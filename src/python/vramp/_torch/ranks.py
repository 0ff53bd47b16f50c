"""One load for all ranks of a process group, which reads each byte from storage once."""

import contextlib
import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist

from vramp import _core
from vramp._base.arguments import device_name
from vramp._base.errors import Error, PeerDiedError, about
from vramp._torch.tensors import to_state_dict

# gloo stages each broadcast of GPU memory in pinned memory of that size.
_LARGEST_BROADCAST = 256 * 2**20


def load_together(
    path: str | os.PathLike[str], device: str | int, tag: str, group: "dist.ProcessGroup"
) -> dict[str, torch.Tensor]:
    if not dist.is_initialized() or (rank := dist.get_rank(group)) < 0:
        raise Error("this process is not a member of the process group.")
    ranks = dist.get_process_group_ranks(group)
    try:
        name = os.fsdecode(path)
        reader = _core.CheckpointReader.open(os.fsencode(path), device_name(device))
        tensors, memory, bounds = reader.read_share(rank, len(ranks), tag)
        weights, flat = to_state_dict(tensors), to_state_dict({"": memory})[""]
        traits = reader.tensors(), reader.metadata(), reader.sample()
        digest = hashlib.sha256(repr(traits).encode()).hexdigest()
    except BaseException as failure:
        with contextlib.suppress(RuntimeError):  # This rank's own reason comes first.
            _gather(_portable(failure), group)
        raise

    try:
        _require_agreement(_gather(digest, group), ranks, name)
        for source, begin, end in zip(ranks, bounds[:-1], bounds[1:], strict=True):
            for start in range(begin, end, _LARGEST_BROADCAST):
                dist.broadcast(flat[start : min(end, start + _LARGEST_BROADCAST)], source, group)
        # No rank returns unless all have everything.
        if flat.is_cuda:
            torch.cuda.current_stream(flat.device).synchronize()
        _gather(None, group)
    except RuntimeError as broken:
        lost = PeerDiedError(f"cannot load {name!r}: the exchange failed: {broken}")
        raise about(name, lost) from broken
    return weights


def _gather(own: object, group: "dist.ProcessGroup") -> list[Any]:
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group)
    return gathered


def _portable(failure: BaseException) -> Error:
    return failure if isinstance(failure, Error) else Error(repr(failure))


def _require_agreement(outcomes: list[Error | str], ranks: list[int], path: str) -> None:
    for rank, outcome in zip(ranks, outcomes, strict=True):
        if isinstance(outcome, Error):
            outcome.args = (f"rank {rank} failed: {outcome}", *outcome.args[1:])
            raise outcome
    for rank, outcome in zip(ranks, outcomes, strict=True):
        if outcome != outcomes[0]:
            raise Error(
                f"cannot load {path!r}: ranks {ranks[0]} and {rank} have different checkpoints."
            )
