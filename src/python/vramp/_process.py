import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from vramp import _core
from vramp._errors import Error


class ProcessState(enum.IntEnum):
    """CUprocessState. A value that a newer driver adds is kept, and prints as "unknown(7)"."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3

    @classmethod
    def _missing_(cls, value: object) -> "ProcessState | None":
        if not isinstance(value, int) or not 0 <= value < 2**32:
            return None
        unknown = int.__new__(cls, value)
        unknown._name_, unknown._value_ = f"UNKNOWN({value})", value
        return unknown

    @classmethod
    def checked(cls, value: int) -> "ProcessState":
        """Raises ValueError for a value that is none of the four."""
        if value not in list(cls):
            raise ValueError(f"{int(value)} is not a process state that this version knows")
        return cls(value)

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __hash__(self) -> int:
        return int.__hash__(self)


@dataclass(frozen=True)
class SuspensionReport:
    pids: list[int]
    changed: bool
    """False if all were in that state already."""
    nbytes: int


class Process:
    """The driver's four steps on one process. They check nothing; `suspend` and `resume` do."""

    def __init__(self, pid: int) -> None:
        self._native = _core.Process(pid)
        self.pid = pid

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


def suspend(pid: int, timeout: float = 30) -> SuspensionReport:
    """Move the GPU memory of a process and its descendants to the host, or leave them running."""
    return SuspensionReport(*_core.suspend(pid, _milliseconds(timeout)))


def resume(pid: int, wait: float = 0) -> SuspensionReport:
    """Raises OutOfMemoryError, and leaves them suspended, if no room comes in `wait` seconds."""
    return SuspensionReport(*_core.resume(pid, _milliseconds(wait)))


def process_state(pid: int) -> ProcessState:
    """Of the process or descendant that is furthest from running."""
    return ProcessState(_core.process_state(pid))


def _milliseconds(seconds: float) -> int:
    if not seconds >= 0:
        raise Error(f"a time must be 0 seconds or more, and {seconds} is not.")
    return math.ceil(min(seconds * 1000, 2**62))
