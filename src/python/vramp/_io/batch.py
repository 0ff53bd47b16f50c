import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vramp import _core
from vramp._base.arguments import unsigned
from vramp._base.arrays import Array, await_producers, extent_of, held
from vramp._base.errors import Error
from vramp._base.op_error import Opcode, OpError, Status
from vramp._io.file import File


@dataclass(frozen=True)
class BatchEntry:
    """A read or a write of all of `buffer`, at `offset` in the file."""

    opcode: Opcode
    file: File
    buffer: Array
    offset: int = 0
    cookie: Any = None
    """Its event has it too."""


@dataclass(frozen=True)
class BatchEvent:
    """How an entry ended."""

    cookie: Any
    status: Status
    nbytes: int
    """If complete; fewer than were asked for where a read met the end of the file. Else 0."""
    error: OpError | int | None
    """If failed or invalid: an OpError, or an errno."""


class Batch:
    """Many transfers at once, in any order. Each gets exactly one event.

    `capacity` counts the entries whose events have not been taken.
    """

    def __init__(self, capacity: int) -> None:
        self._native = _core.Batch(unsigned(capacity, "a capacity"))
        self._numbers = itertools.count()
        self._entries: dict[int, tuple[Any, object]] = {}
        weakref.finalize(self, _close, self._native, self._entries)

    def submit(self, entries: Iterable[BatchEntry]) -> None:
        """Takes all of them, or raises and takes none."""
        numbered = {next(self._numbers): entry for entry in entries}
        holds = {number: (entry.cookie, held(entry.buffer)) for number, entry in numbered.items()}
        described = [_describe(number, entry) for number, entry in numbered.items()]
        await_producers(entry.buffer for entry in numbered.values())
        self._entries.update(holds)
        try:
            self._native.submit(described)
        except Error:
            for number in numbered:
                del self._entries[number]
            raise

    def status(
        self, least: int = 1, most: int | None = None, timeout: float | None = None
    ) -> list[BatchEvent]:
        """Takes up to `most` events, once there are `least`, or none can come, or at `timeout`."""
        nanoseconds = None if timeout is None else int(max(0, min(timeout * 1e9, 2**62)))
        limits = unsigned(least, "least"), 2**64 - 1 if most is None else unsigned(most, "most")
        return [
            BatchEvent(self._entries.pop(number)[0], Status(status), nbytes, _error_of(error))
            for number, status, nbytes, error in self._native.status(*limits, nanoseconds)
        ]

    def cancel(self) -> None:
        """Entries that have not started never do, and large ones stop between chunks."""
        self._native.cancel()

    def close(self) -> None:
        """Cancels, and returns once no buffer will be touched again."""
        self._native.close()
        for number, (cookie, _hold) in list(self._entries.items()):
            self._entries[number] = cookie, None

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _describe(number: int, entry: BatchEntry) -> tuple[int, _core.File, int, int, int, int]:
    extent = extent_of(entry.buffer, writable=entry.opcode == Opcode.READ)
    return entry.opcode, entry.file._open(), *extent, unsigned(entry.offset, "an offset"), number


def _error_of(number: int) -> OpError | int | None:
    return OpError(number) if number >= OpError.DRIVER_NOT_INITIALIZED else number or None


def _close(native: _core.Batch, _buffers_kept_until_now: object) -> None:
    native.close()
