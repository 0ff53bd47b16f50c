import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

from vramp import _core
from vramp._base.arguments import device_name, is_second, unsigned
from vramp._base.arrays import Array, ElementType, await_producer, extent_of, held, type_and_shape
from vramp._base.errors import Error, PeerClosedError
from vramp._base.stream import StreamLike, current_stream, native_stream
from vramp._ipc.objects import (
    ArrayLike,
    Closing,
    Lifetime,
    Shape,
    array_type,
    expected_type,
    outlives_users,
    seconds_to_wait,
)
from vramp._ipc.slot_order import SlotOrder

_Loan = TypeVar("_Loan")


class MessageInfo(NamedTuple):
    """What a message carries beside its bytes."""

    nbytes: int
    sequence: int
    """From 1, and it goes on with the next writer."""
    missed: int
    """Between this reader's last message and this one."""
    time: float
    """When it was published, as `time.monotonic()` counts."""


class Draft(ArrayLike):
    """A slot that the writer has. `with` publishes it whole, unless an exception ends the block."""

    def __init__(
        self, native: _core.Draft, tensor: _core.Tensor, order: SlotOrder, stream: StreamLike
    ) -> None:
        tensor._call_before_use(order.before_use)
        self._native, self._tensor, self._order = native, tensor, order
        self._stream = stream  # It has to last, and goes after the others.

    def publish(self, nbytes: int | None = None, timeout: float | None = None) -> int:
        """Makes its first `nbytes`, or all, a message. Returns the sequence number."""
        length = self.tensor.nbytes if nbytes is None else unsigned(nbytes, "a message's length")
        self._order.before_return()
        sequence = self._native.publish(length, timeout)
        self._order.end()
        self._tensor = None
        return sequence

    def discard(self) -> None:
        self._tensor = None
        self._order.before_return()
        self._order.end()
        self._native.close(False)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and self._tensor is not None:
                self.publish()
        finally:
            self.discard()


class Delivery(ArrayLike):
    """A message that a reader has: of the slot's type, or flat if it is shorter.

    With `copy=True`, from_dlpack and `vramp.torch.as_tensor` give an array of your own. Without it
    they give the slot itself, which other readers see too: do not write to that array, nor use it
    after the release. If there is no release, the slot goes back with the last such array.
    """

    def __init__(
        self,
        native: _core.Delivery,
        tensor: _core.Tensor,
        info: tuple[int, int, int, float],
        order: SlotOrder,
        stream: StreamLike,
    ) -> None:
        tensor._call_before_use(order.before_use)
        self._native, self._tensor, self._order = native, tensor, order
        self._stream = stream  # It has to last, and goes after the others.
        self.info = MessageInfo(*info)

    def release(self, timeout: float | None = None) -> None:
        """On a stream-ordered channel, raises PeerDiedError if the message was not whole."""
        self._order.before_return()
        try:
            self._native.release(timeout)
        finally:
            if not self._native.is_held():
                self._order.end()
                self._tensor = None

    def __enter__(self) -> "Delivery":
        return self

    def __exit__(self, *details: object) -> None:
        if self._tensor is not None:
            self.release()


class _End(Closing):
    def __init__(self, native: _core.ChannelWriter | _core.ChannelReader) -> None:
        self._end = native
        self.device = native.device()
        self.slot_bytes = native.slot_bytes()
        self.dtype = native.dtype()
        self._shape = native.shape()
        self._sleepers: set[Callable[[], object]] = set()

    def fileno(self) -> int:
        """For poll, select and asyncio: readable while `borrow` would not wait."""
        return self._end.descriptor()

    def _close(self, failed: bool) -> None:
        self._end.close(failed)
        for wake in list(self._sleepers):
            wake()

    def _extent_of(self, array: Array, *, writable: bool) -> tuple[int, int]:
        if misfit := self._misfit_of(array):
            error = Error(misfit)
            error.code = "wrong_type"
            raise error
        extent = extent_of(array, writable=writable)
        await_producer(array)
        return extent

    def _misfit_of(self, array: Array) -> str | None:
        """Flat bytes, on either side, say nothing of what they hold, so they always fit."""
        dtype, shape = type_and_shape(array)
        is_flat = len(shape) <= 1
        if is_flat and "U8" in (dtype, self.dtype):
            return None
        if self.dtype == "U8" and len(self._shape) <= 1:
            return None
        if dtype != self.dtype:
            return (
                f"the channel carries {self.dtype}, and the array is {dtype}.\n"
                "Convert it, or pass its bytes as a flat array of U8."
            )
        if not is_flat and shape[1:] != self._shape[1:]:
            return (
                f"the channel carries the shape {self._shape}, and the array has {shape}.\n"
                "Only the length of the first axis may differ. Give it those axes, or flatten it."
            )
        return None

    def _stream_for(self, stream: StreamLike) -> _core.Stream | int | None:
        if stream is None and self.device != "host":
            return current_stream(self.device)
        return native_stream(stream)

    async def _when_ready(self, attempt: Callable[[], _Loan | None]) -> _Loan:
        import asyncio

        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        while (loan := attempt()) is None:
            ready.clear()
            own = os.dup(self.fileno())  # A loop has one reader for each descriptor.
            loop.add_reader(own, ready.set)
            self._sleepers.add(wake := functools.partial(loop.call_soon_threadsafe, ready.set))
            try:
                await ready.wait()
            finally:
                self._sleepers.remove(wake)
                loop.remove_reader(own)
                os.close(own)
        return loan


class ChannelWriter(_End):
    """The one writer of a ring of slots.

    The `stream` of a borrow is the one on which the slot is used. On a GPU it is by default the
    current stream of PyTorch or CuPy.
    """

    def __init__(self, native: _core.ChannelWriter) -> None:
        super().__init__(native)
        self._native = native

    @classmethod
    def create(
        cls,
        name: str,
        shape: Shape,
        dtype: ElementType = "U8",
        device: str | int = "auto",
        *,
        slots: int = 4,
        mode: Literal["queue", "latest"] = "queue",
        stream_ordered: bool = False,
        lifetime: Lifetime = "last_user",
        spin: bool = False,
    ) -> "ChannelWriter":
        """Makes the channel, or takes over one of the same kind that has no writer."""
        ring = device_name(device), array_type(shape, dtype), unsigned(slots, "slots")
        options = is_second(mode, "queue", "latest"), stream_ordered, outlives_users(lifetime), spin
        return cls(_core.ChannelWriter.create(name, *ring, *options))

    def borrow(self, stream: StreamLike = None, timeout: float | None = None) -> Draft:
        """Raises PeerDiedError or PeerClosedError, once, if the last reader has gone."""
        draft = self._borrow(stream, True, timeout)
        assert draft is not None
        return draft

    def try_borrow(self, stream: StreamLike = None) -> Draft | None:
        return self._borrow(stream, False, None)

    def _borrow(self, stream: StreamLike, waits: bool, timeout: float | None) -> Draft | None:
        loan = self._native.borrow(native := self._stream_for(stream), waits, timeout)
        return None if loan is None else Draft(*loan, SlotOrder(native, self.device), stream)

    async def borrow_async(self, stream: StreamLike = None) -> Draft:
        return await self._when_ready(lambda: self.try_borrow(stream))

    def write(self, array: Array, timeout: float | None = None) -> int:
        """Publishes a copy of a dense array, from any device."""
        _hold = held(array)
        return self._native.write(*self._extent_of(array, writable=False), timeout)

    @property
    def readers(self) -> int:
        return self._native.readers()

    def await_readers(self, count: int, timeout: float | None = None) -> None:
        self._native.await_readers(unsigned(count, "a count of readers"), timeout)


class ChannelReader(_End):
    """A reader of a channel. Iterating borrows each message in turn, until the writer closes.

    The next turn, borrow or close releases it, so keep a copy of a message, and not its slot.
    """

    def __init__(self, native: _core.ChannelReader) -> None:
        super().__init__(native)
        self._native = native
        self._current: Delivery | None = None

    @classmethod
    def open(
        cls,
        name: str,
        shape: Shape | None = None,
        dtype: ElementType | None = None,
        *,
        wait: float | None = 0,
        spin: bool = False,
    ) -> "ChannelReader":
        """`shape` and `dtype` are what a slot is expected to have."""
        expected = expected_type(shape, dtype)
        return cls(_core.ChannelReader.open(name, seconds_to_wait(wait), expected, spin))

    def borrow(self, stream: StreamLike = None, timeout: float | None = None) -> Delivery:
        """Raises PeerDiedError or PeerClosedError, once, after a writer's last message."""
        delivery = self._borrow(stream, True, timeout)
        assert delivery is not None
        return delivery

    def try_borrow(self, stream: StreamLike = None) -> Delivery | None:
        return self._borrow(stream, False, None)

    def _borrow(self, stream: StreamLike, waits: bool, timeout: float | None) -> Delivery | None:
        self._release_current()
        loan = self._native.borrow(native := self._stream_for(stream), waits, timeout)
        return None if loan is None else Delivery(*loan, SlotOrder(native, self.device), stream)

    async def borrow_async(self, stream: StreamLike = None) -> Delivery:
        return await self._when_ready(lambda: self.try_borrow(stream))

    def read(self, array: Array, timeout: float | None = None) -> MessageInfo:
        """Copies a message into a dense array on any device. One that does not fit stays."""
        _hold = held(array)
        self._release_current()
        return MessageInfo(*self._native.read(*self._extent_of(array, writable=True), timeout))

    def __iter__(self) -> Iterator[Delivery]:
        with contextlib.suppress(PeerClosedError):
            while True:
                self._current = self.borrow()
                yield self._current

    async def __aiter__(self) -> AsyncIterator[Delivery]:
        with contextlib.suppress(PeerClosedError):
            while True:
                self._current = await self.borrow_async()
                yield self._current

    def _release_current(self) -> None:
        if self._current is not None:
            current, self._current = self._current, None
            current.__exit__()

    def _close(self, failed: bool) -> None:
        try:
            self._release_current()
        finally:
            super()._close(failed)
