"""Named buffers, events and barriers."""

import atexit
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from vramp import _core
from vramp._base.arguments import device_name, is_second, unsigned
from vramp._base.arrays import Array, ElementType, await_producer, element_type, extent_of
from vramp._base.errors import Error
from vramp._base.stream import StreamLike, native_stream

Shape = int | Sequence[int]
Lifetime = Literal["last_user", "until_dropped"]
Others = Literal["write", "read"]
_Self = TypeVar("_Self", bound="Closing")


def array_type(shape: Shape, dtype: ElementType) -> tuple[str, list[int]]:
    return element_type(dtype), list(shape) if isinstance(shape, Sequence) else [shape]


def expected_type(shape: Shape | None, dtype: ElementType | None) -> tuple[str, list[int]] | None:
    if (shape is None) != (dtype is None):
        raise Error("give both the expected shape and dtype, or neither.")
    return None if shape is None else array_type(shape, dtype)


def outlives_users(lifetime: Lifetime) -> bool:
    return is_second(lifetime, "last_user", "until_dropped")


def _only_read(others: Others) -> bool:
    return is_second(others, "write", "read")


def seconds_to_wait(wait: float | None) -> float:
    return float("inf") if wait is None else wait


@atexit.register
def _note_a_crash() -> None:
    """Python closes what is still open, but after an uncaught exception that is a death."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _core.set_process_failing()


class Closing:
    """If an exception ends its `with` block, its peers are told of a death."""

    def _close(self, failed: bool) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """It ends other threads' waits, and takes effect when all that was borrowed is back."""
        self._close(False)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(isinstance(error, (Exception, KeyboardInterrupt)))


class ArrayLike:
    """NumPy, PyTorch, CuPy and JAX take it by their from_dlpack, without a copy."""

    _tensor: _core.Tensor | None

    @property
    def tensor(self) -> _core.Tensor:
        if self._tensor is None:
            raise Error("it is closed, or has been given back.")
        return self._tensor

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.tensor.__array__(dtype, copy)


class SharedBuffer(Closing, ArrayLike):
    """An array that several processes have at once. Arrays made from it keep it open.

    Here and for the other shared objects: the name goes with its last user, or by `lifetime`
    stays until `vramp.drop`. `exist_ok` opens what is there already, if it is as asked for. `wait`
    is how many seconds the name may take to appear; None is for ever.
    """

    def __init__(self, tensor: _core.Tensor) -> None:
        self._tensor = tensor

    @classmethod
    def create(
        cls,
        name: str,
        shape: Shape,
        dtype: ElementType = "U8",
        device: str | int = "auto",
        *,
        others: Others = "write",
        lifetime: Lifetime = "last_user",
        exist_ok: bool = False,
    ) -> "SharedBuffer":
        """It starts as zeros. `others` is what those who open it may do."""
        wanted = device_name(device), array_type(shape, dtype)
        return cls(
            _core.create_buffer(
                name, *wanted, _only_read(others), outlives_users(lifetime), exist_ok
            )
        )

    @classmethod
    def publish(cls, name: str, array: Array, *, others: Others = "write") -> "SharedBuffer":
        """Shares a dense array from cudaMalloc, as PyTorch's and CuPy's are, without a copy.

        The name goes with this object, which keeps the array. Keep it for as long as others use
        that. Neither end can be suspended meanwhile.
        """
        read_only = _only_read(others)
        address, _ = extent_of(array, writable=not read_only)
        await_producer(array)
        its_type = array_type(tuple(array.shape), array.dtype)
        return cls(_core.publish_buffer(name, address, its_type, read_only, array))

    @classmethod
    def open(
        cls,
        name: str,
        shape: Shape | None = None,
        dtype: ElementType | None = None,
        *,
        wait: float | None = 0,
    ) -> "SharedBuffer":
        """`shape` and `dtype` are what it is expected to have."""
        return cls(_core.open_buffer(name, seconds_to_wait(wait), expected_type(shape, dtype)))

    def _close(self, failed: bool) -> None:
        self._tensor = None


class SharedEvent(Closing):
    """Orders one process's stream after another's. Records are numbered from 1.

    If a process dies before its stream reaches a record, the streams that wait for it go on, and
    the next `wait` or `synchronize` raises PeerDiedError.
    """

    def __init__(self, native: _core.SharedEvent) -> None:
        self._native = native

    @classmethod
    def create(
        cls, name: str, *, lifetime: Lifetime = "last_user", exist_ok: bool = False
    ) -> "SharedEvent":
        return cls(_core.SharedEvent.create(name, outlives_users(lifetime), exist_ok))

    @classmethod
    def open(cls, name: str, *, wait: float | None = 0) -> "SharedEvent":
        return cls(_core.SharedEvent.open(name, seconds_to_wait(wait)))

    def record(self, stream: StreamLike) -> int:
        """Marks the end of the work that `stream` has now; with None, this moment."""
        return self._native.record(native_stream(stream))

    def wait(self, stream: StreamLike, number: int = 0, timeout: float | None = None) -> None:
        """Holds the later work of `stream` until all records so far are reached.

        The caller itself waits only until there are `number` of them.
        """
        self._native.wait(native_stream(stream), unsigned(number, "a record's number"), timeout)

    def synchronize(self, number: int = 0, timeout: float | None = None) -> None:
        """Likewise holds the caller."""
        self.wait(None, number, timeout)

    @property
    def count(self) -> int:
        """How many records there have been, reached or not."""
        return self._native.count()

    def done(self) -> bool:
        return self._native.done()

    def _close(self, failed: bool) -> None:
        self._native.close(failed)


class Barrier(Closing):
    """Holds threads, of any processes, until `parties` of them have come; again and again."""

    def __init__(self, native: _core.Barrier) -> None:
        self._native = native

    @classmethod
    def create(
        cls, name: str, parties: int, *, lifetime: Lifetime = "last_user", exist_ok: bool = False
    ) -> "Barrier":
        return cls(
            _core.Barrier.create(
                name, unsigned(parties, "parties"), outlives_users(lifetime), exist_ok
            )
        )

    @classmethod
    def open(cls, name: str, *, wait: float | None = 0) -> "Barrier":
        return cls(_core.Barrier.open(name, seconds_to_wait(wait)))

    def wait(self, timeout: float | None = None, *, spin: bool = False) -> None:
        """Raises PeerDiedError once after a death. A wait that raises does not count."""
        self._native.wait(timeout, spin)

    def cancel(self) -> None:
        """Ends every process's present and later waits with an Error, until `reset`."""
        self._native.cancel()

    def reset(self) -> None:
        self._native.reset()

    @property
    def parties(self) -> int:
        return self._native.parties()

    def _close(self, failed: bool) -> None:
        self._native.close(failed)


def drop(name: str) -> None:
    """Takes away the name of a shared object or a bundle. Its users keep what they have."""
    _core.drop(name)
