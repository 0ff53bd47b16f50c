"""torch.cuda.MemPool over the manager. It sits under PyTorch's cache, so that keeps working."""

import contextlib
import contextvars
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from vramp import _core
from vramp._base.errors import Error
from vramp._memory.manager import Manager
from vramp._torch.peers import prepare_copies_from

current_tag: contextvars.ContextVar[str | None] = contextvars.ContextVar("tag", default=None)

_lock = threading.RLock()
_pools: dict[tuple[int, str], "torch.cuda.MemPool"] = {}
_entered: list[tuple[int, str]] = []


@contextlib.contextmanager
def pool(
    tag: str | None = None, device: str | int | torch.device | None = None
) -> Iterator["torch.cuda.MemPool"]:
    """Have this thread's new CUDA tensors come from the manager, under `tag` if there is one.

    Each tag has one MemPool on a device, which keeps its cache from one use to the next.
    """
    if not hasattr(torch.cuda, "MemPool"):
        raise Error(f"PyTorch {torch.__version__} has no memory pools.\nThey came with 2.5.")
    ordinal = _ordinal(device)
    key = (ordinal, tag or "")
    Manager(ordinal)._manager.require_awake(key[1])  # PyTorch would hand out its cache unasked.
    prepare_copies_from(ordinal)
    with _lock:
        if key in _entered:
            raise Error(f"PyTorch lets one block use a pool at a time, and {tag!r} is in use.")
        if key not in _pools:
            with torch.cuda.device(ordinal):
                _pools[key] = torch.cuda.MemPool(_allocator(key[1]))
        _entered.append(key)
    token = current_tag.set(tag)
    try:
        with torch.cuda.use_mem_pool(_pools[key], ordinal):
            yield _pools[key]
    finally:
        current_tag.reset(token)
        with _lock:
            _entered.remove(key)


def empty_cache() -> None:
    """As `torch.cuda.empty_cache`, which passes over the caches of `pool`, but with those too.

    Call it before parking a tag, so that memory which PyTorch only caches is not copied.
    """
    with _lock:
        # PyTorch would abort the process.
        if _entered or (_pools and torch.cuda.is_current_stream_capturing()):
            raise Error("the cache cannot be emptied inside vramp.torch.pool or a graph capture.")
        _pools.clear()
        torch.cuda.empty_cache()


def _ordinal(device: str | int | torch.device | None) -> int:
    chosen = torch.device("cuda" if device is None else device)
    if chosen.type != "cuda":
        raise Error(f"PyTorch has memory pools only on a GPU, and {chosen} is not one.")
    Manager("cuda")  # Says why, if there is no GPU.
    return torch.cuda.current_device() if chosen.index is None else chosen.index


@functools.cache
def _allocator(tag: str) -> Any:
    allocator = torch._C._cuda_customAllocator(*_core.torch_functions(tag))
    # Segments point at it without owning it, and can outlast the interpreter's modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    return allocator
