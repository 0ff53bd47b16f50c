"""Lets PyTorch copy vramp's memory to a GPU that has no peer access to it.

PyTorch makes such a copy with cudaMemcpyAsync, which takes only memory from cudaMalloc, and vramp's
is virtual memory. It changes to cudaMemcpyPeerAsync, which takes any, once its allocator has
virtual memory of its own on either GPU: an expandable segment. So vramp has it keep a small one.
"""

import warnings

import torch

_PER_THREAD_STREAM = 2  # cudaStreamPerThread.
_kept: dict[int, torch.Tensor | None] = {}  # By ordinal. Each keeps its segment alive.


def prepare_copies_from(ordinal: int) -> None:
    """It does nothing after the first time, or in a capture, whose graph would own the segment."""
    if ordinal in _kept or torch.cuda.is_current_stream_capturing():
        return
    others = set(range(torch.cuda.device_count())) - {ordinal}
    are_peers = all(torch.cuda.can_device_access_peer(other, ordinal) for other in others)
    # Only this allocator has such segments. The one over cudaMallocAsync makes peer copies anyway.
    is_needed = not are_peers and torch.cuda.get_allocator_backend() == "native"
    _kept[ordinal] = expandable_byte(ordinal) if is_needed else None


def expandable_byte(ordinal: int) -> torch.Tensor:
    """A tensor in an expandable segment. The allocator's settings end as they were."""
    before = torch.cuda.memory._snapshot()["allocator_settings"]

    def set_expandable(value: bool) -> None:
        # Each call resets the settings that it does not repeat.
        settings = [before["PYTORCH_CUDA_ALLOC_CONF"], f"expandable_segments:{value}"]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It is deprecated, but older releases have no other.
            torch.cuda.memory._set_allocator_settings(",".join(filter(None, settings)))

    set_expandable(True)
    try:
        # PyTorch does not use this stream, so it has no cached block to serve the request from.
        stream = torch.cuda.ExternalStream(_PER_THREAD_STREAM, ordinal)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(stream):
            return torch.empty(1, dtype=torch.uint8, device=ordinal)
    finally:
        set_expandable(before["expandable_segments"])
