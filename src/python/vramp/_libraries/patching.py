"""Puts the replacements in place while any thread is in a block, and takes them out afterwards.

In a thread that is in no block, each replacement calls the original.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

from vramp._base.after_import import ImportWatcher
from vramp._libraries import for_diffusers, for_timm, for_transformers
from vramp._libraries.session import Replacements, Session, current_session
from vramp._torch.tensors import Device

_BY_MODULE: dict[str, Replacements] = {
    "transformers.modeling_utils": for_transformers.replacements,
    "diffusers.models.modeling_utils": for_diffusers.replacements,
    "timm.models": for_timm.replacements,
}


class _Patches:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._blocks == 0:
                actions = {name: functools.partial(self._patch, name) for name in _BY_MODULE}
                watcher = ImportWatcher(actions)
                with contextlib.ExitStack() as on_error:
                    on_error.push(self._undo)
                    self._undo.callback(watcher.stop)
                    watcher.start()
                    on_error.pop_all()
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._undo.close()

    def _patch(self, name: str, module: ModuleType) -> None:
        with self._lock:
            for owner, attribute, replacement in _BY_MODULE[name](module):
                self._undo.callback(setattr, owner, attribute, vars(owner)[attribute])
                setattr(owner, attribute, replacement)


_patches = _Patches()


@contextlib.contextmanager
def loaders_patched(device: Device) -> Iterator[None]:
    session = Session(device)
    before = current_session.set(session)
    try:
        with _patches:
            yield
    finally:
        current_session.reset(before)
    if not session.has_shared:
        reasons = session.reasons or ["no from_pretrained or timm.create_model loaded any"]
        warnings.warn(f"vramp could share no weights: {reasons[0]}.", stacklevel=3)
    elif session.reasons:
        warnings.warn(f"vramp could not share every model: {session.reasons[0]}.", stacklevel=3)
