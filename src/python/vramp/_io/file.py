import atexit
import collections
import contextlib
import math
import os
import time
from typing import Literal

from vramp import _core
from vramp._base.arguments import unsigned
from vramp._base.arrays import Array, await_producer, extent_of, held
from vramp._base.errors import Error
from vramp._base.stream import StreamLike, native_stream

Engine = Literal["auto", "vramp", "gds"]
_ENGINES: tuple[Engine, ...] = ("auto", "vramp", "gds")
_MODES = ("r", "w", "r+")


_in_use: collections.OrderedDict[_core.Pending, object] = collections.OrderedDict()


class Future:
    """A transfer under way. Its buffer is kept until it ends, even if this object is dropped."""

    def __init__(self, native: _core.Pending, hold: object) -> None:
        self._native = native
        _in_use[native] = hold
        with contextlib.suppress(KeyError):  # Another thread has taken the last.
            for _ in range(2):
                oldest, its_hold = _in_use.popitem(last=False)
                if not oldest.wait(0):
                    _in_use[oldest] = its_hold

    def done(self) -> bool:
        if is_done := self._native.wait(0):
            _in_use.pop(self._native, None)
        return is_done

    def result(self, timeout: float | None = None) -> int:
        """The count of bytes. Raises the transfer's error, or TimeoutError."""
        end = math.inf if timeout is None else time.monotonic() + timeout
        while not self._native.wait(max(0, min(0.05, end - time.monotonic()))):
            if time.monotonic() >= end:
                raise TimeoutError("the transfer has not ended yet")
        _in_use.pop(self._native, None)
        return self._native.result()


@atexit.register
def _finish_transfers() -> None:
    """Python is about to free their buffers."""
    for pending in _in_use.copy():
        while not pending.wait(0.05):
            pass


os.register_at_fork(after_in_child=_in_use.clear)


class File:
    """A regular file, for moving bytes to and from arrays on a GPU or the host.

    `mode` is "r", "w" (made or emptied) or "r+" (made if missing). A descriptor stays the caller's,
    and has its own mode. With `direct`, writes go around the page cache.

    A transfer takes the whole of a dense array; slice it for less. It gives the count of bytes,
    which is short only for a read that meets the end of the file. Without a `stream` it first waits
    for the current stream of the array's library.
    """

    def __init__(
        self,
        path: str | bytes | os.PathLike[str] | int,
        mode: Literal["r", "w", "r+"] = "r",
        *,
        direct: bool = False,
        engine: Engine = "auto",
    ) -> None:
        self._native: _core.File | None
        if isinstance(path, int):
            self._native = _core.File.from_descriptor(path, _number_of(engine, _ENGINES))
        else:
            self._native = _core.File.open(
                os.fsencode(path), _number_of(mode, _MODES), direct, _number_of(engine, _ENGINES)
            )

    @property
    def size(self) -> int:
        return self._open().size()

    @property
    def engine(self) -> Engine:
        return _ENGINES[self._open().engine()]

    def read(self, buffer: Array, offset: int = 0) -> int:
        return self._transfer(buffer, offset, writes=False)

    def write(self, buffer: Array, offset: int = 0) -> int:
        return self._transfer(buffer, offset, writes=True)

    def read_async(self, buffer: Array, offset: int = 0, stream: StreamLike = None) -> Future:
        """With a `stream`: after the work that it has now, and before any that it gets later."""
        return self._start(buffer, offset, stream, writes=False)

    def write_async(self, buffer: Array, offset: int = 0, stream: StreamLike = None) -> Future:
        return self._start(buffer, offset, stream, writes=True)

    def sync(self) -> None:
        """Returns when what has been written is on the disk."""
        self._open().sync()

    def close(self) -> None:
        """Transfers under way go on."""
        self._native = None

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _open(self) -> _core.File:
        if self._native is None:
            raise Error("the file is closed.")
        return self._native

    def _transfer(self, buffer: Array, offset: int, *, writes: bool) -> int:
        _hold = held(buffer)
        extent = extent_of(buffer, writable=not writes)
        await_producer(buffer)
        return self._open().transfer(writes, *extent, unsigned(offset, "an offset"))

    def _start(self, buffer: Array, offset: int, stream: StreamLike, *, writes: bool) -> Future:
        hold = held(buffer)
        extent = extent_of(buffer, writable=not writes)
        if stream is None:
            await_producer(buffer)
        pending = self._open().start(
            writes, *extent, unsigned(offset, "an offset"), native_stream(stream)
        )
        return Future(pending, hold)


def register_buffer(buffer: Array, engine: Engine = "auto") -> None:
    """No transfer needs it; the engine "gds" can then pin the memory. Deregister before it goes."""
    _core.register_buffer(*extent_of(buffer, writable=False), _number_of(engine, _ENGINES))


def deregister_buffer(buffer: Array) -> None:
    """Undoes `register_buffer`."""
    _core.deregister_buffer(extent_of(buffer, writable=False)[0])


def library_path(name: Literal["cufile"]) -> str:
    """Where the drop-in libcufile.so.0 is."""
    _number_of(name, ("cufile",))
    return os.fsdecode(_core.cufile_library())


def _number_of(word: str, choices: tuple[str, ...]) -> int:
    if word not in choices:
        raise Error(f"{word!r} is none of {', '.join(map(repr, choices))}.")
    return choices.index(word)
