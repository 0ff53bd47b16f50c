import enum
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vramp import _core
from vramp._base.errors import Error


class ProcessState(enum.IntEnum):
    """CUprocessState. A value that a newer driver adds is kept, and prints as "unknown(7)"."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3
    CHECKPOINTING = 4
    RESTORING = 5
    PARKED = 1 << 16
    """vramp's own: its memory is off the GPU and its CUDA calls wait, but it has its context."""

    @classmethod
    def _missing_(cls, value: object) -> "ProcessState | None":
        if not isinstance(value, int) or not 0 <= value < 2**32:
            return None
        unknown = int.__new__(cls, value)
        unknown._name_, unknown._value_ = f"UNKNOWN({value})", value
        return unknown

    @classmethod
    def checked(cls, value: int) -> "ProcessState":
        """Raises ValueError for a value that is none of the driver's six."""
        if not cls.RUNNING <= value <= cls.RESTORING:
            raise ValueError(f"{int(value)} is not a state of the driver's that this version knows")
        return cls(value)

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __hash__(self) -> int:
        return int.__hash__(self)


@dataclass(frozen=True)
class SuspensionReport:
    """What `suspend` or `resume` did, to a process and its descendants."""

    pids: list[int]
    state: ProcessState
    changed: bool
    """False if all were in that state already."""
    nbytes: int
    """Of GPU memory that was given up, or taken again."""
    copied_bytes: int
    driver_bytes: int
    notes: list[str]
    """For the user: what took the slow path."""


class Process:
    """The driver's four steps on one process. They check nothing; `suspend` and `resume` do."""

    def __init__(self, pid: int | str) -> None:
        self.pid = _pid(pid)
        self._native = _core.Process(self.pid)

    def state(self) -> ProcessState:
        return ProcessState(self._native.state())

    def restore_thread_id(self) -> int:
        return self._native.restore_thread_id()

    def lock(self, timeout: float | None = None) -> None:
        """Running to locked, once its queued work is done. `timeout` is in seconds."""
        self._native.lock(None if timeout is None else _milliseconds(timeout))

    def checkpoint(self) -> None:
        """Locked to checkpointed. A process that maps another's memory can never be restored."""
        self._native.checkpoint()

    def restore(self, moves: Mapping[str, str] | None = None) -> None:
        """Checkpointed to locked. If the GPU lacks the room, the process is lost.

        `moves` maps the UUID of every GPU to the one that takes its place.
        """
        self._native.restore(list((moves or {}).items()))

    def unlock(self) -> None:
        self._native.unlock()


def suspend(
    pid: int | str,
    timeout: float | None = 30,
    *,
    to: str | os.PathLike[str] | None = None,
    keep_context: bool = False,
    keep_copy: bool = False,
) -> SuspensionReport:
    """Move the GPU memory of a process and its descendants to the host, or leave them running.

    `pid` may be a name given to `vramp run`, or the caller's own pid. Unless the caller is under
    `vramp run`, none of its threads may then call CUDA until it has been resumed.
    """
    folder = b"" if to is None else os.fsencode(to)
    return _report(
        *_core.suspend(_pid(pid), _milliseconds(timeout), folder, keep_context, keep_copy)
    )


def resume(pid: int | str, wait: float | None = 0) -> SuspensionReport:
    """Raises OutOfMemoryError, and leaves them suspended, if no room comes in `wait` seconds.

    None is for ever.
    """
    return _report(*_core.resume(_pid(pid), _milliseconds(wait)))


def process_state(pid: int | str) -> ProcessState:
    """Of the process or descendant that is furthest from running."""
    return ProcessState(_core.process_state(_pid(pid)))


def _pid(pid: int | str) -> int:
    if not isinstance(pid, str):
        return pid
    return int(pid) if pid.isascii() and pid.isdigit() else _core.find_process(pid)


def _report(pids: list[int], state: int, *rest: Any) -> SuspensionReport:
    return SuspensionReport(pids, ProcessState(state), *rest)


def _milliseconds(seconds: float | None) -> int:
    seconds = math.inf if seconds is None else seconds
    if not seconds >= 0:
        raise Error(f"a time must be 0 seconds or more, and {seconds} is not.")
    return math.ceil(min(seconds * 1000, 2**62))
