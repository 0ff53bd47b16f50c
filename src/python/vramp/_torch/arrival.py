"""A state dict that is being loaded while the caller does other work."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

import torch

from vramp._core import Tensor

Weights = dict[str, torch.Tensor]
Loaded = tuple[dict[str, Tensor], Callable[[dict[str, Tensor]], Weights]]


class Arrival:
    """Runs `load` in a thread. It gives vramp's tensors, and how to make PyTorch's of them.

    That is left to the caller's thread, whose stream and pool a copy has to use. PyTorch would also
    abort a process that exits while another thread is inside it.
    """

    def __init__(self, load: Callable[[], Loaded]) -> None:
        self._loading = _in_background(load)
        self._weights: Weights | None = None

    def has_ended(self) -> bool:
        return self._loading.done()

    def weights(self) -> Weights:
        """Waits for them, and raises what the load raised."""
        if self._weights is None:
            tensors, convert = self._loading.result()
            with torch.inference_mode(False):  # transformers' own can be trained afterwards.
                self._weights = convert(tensors)
        return self._weights

    def close(self) -> None:
        """Lets go of the memory, once the load has ended, whoever still refers to this object."""
        (self._weights or {}).clear()
        self._loading.add_done_callback(_release)


def _in_background(load: Callable[[], Loaded]) -> Future[Loaded]:
    loading: Future[Loaded] = Future()

    def run() -> None:
        try:
            loading.set_result(load())
        except BaseException as failure:
            loading.set_exception(failure)

    # Not an executor's thread, which would hold up the exit after Ctrl-C.
    Thread(target=run, name="vramp-load", daemon=True).start()
    return loading


def _release(loading: Future[Loaded]) -> None:
    if loading.exception() is None:
        tensors, _ = loading.result()
        tensors.clear()
