import os
from dataclasses import dataclass

from vramp import _core
from vramp._base.arguments import device_name, unsigned
from vramp._base.stream import StreamLike, native_stream


@dataclass(frozen=True)
class TagStatistics:
    """One tag's part of the Statistics."""

    live: int
    """Parked or not."""
    peak: int
    reserved: int
    parked: bool


@dataclass(frozen=True)
class Statistics:
    """In bytes. Blocks count rounded up to 256."""

    live: int
    """Blocks and reservations on the device: what the hard limit bounds."""
    peak: int
    reserved: int
    """Physical memory held."""
    largest_free: int
    tags: dict[str, TagStatistics]


class NativeResource:
    """A resource of the C++ library."""

    def __init__(self, resource: _core.Resource, device: str) -> None:
        self._resource = resource
        self.device = device

    def allocate(self, nbytes: int, stream: StreamLike = None) -> int:
        return self._resource.allocate(unsigned(nbytes, "a size"), native_stream(stream))

    def deallocate(self, address: int, stream: StreamLike = None, *, nbytes: int = 0) -> None:
        """Free a block in the stream's order; with no stream, after waiting for the device."""
        self._resource.deallocate(
            unsigned(address, "an address"), unsigned(nbytes, "a size"), native_stream(stream)
        )


class Reservation(NativeResource):
    """Memory that is set aside, so that allocating it cannot fail. Each byte is given out once.

    What is left goes back at `close`, at the end of a `with` block, or with the object.
    """

    @property
    def remaining(self) -> int:
        return self._resource.remaining()

    def close(self) -> None:
        self._resource = Manager(self.device).reserve(0)._resource

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Manager(NativeResource):
    """A handle to a device's memory manager. It works from first use; `install` sets it up."""

    def __init__(self, device: str | int = "auto") -> None:
        self._manager = _core.Manager(device_name(device))
        super().__init__(self._manager.as_resource(), self._manager.device)

    def allocate(self, nbytes: int, stream: StreamLike = None, *, tag: str | None = None) -> int:
        """The address of a block, in the stream's order. `vramp.Buffer` also frees it."""
        return self._manager.allocate(unsigned(nbytes, "a size"), native_stream(stream), tag or "")

    def reserve(self, nbytes: int, *, tag: str | None = None) -> Reservation:
        held = self._manager.reserve(unsigned(nbytes, "a size"), tag or "")
        return Reservation(held, self.device)

    def park(self, tag: str, to: str | os.PathLike[str] | None = None) -> None:
        """Move a tag's live blocks to host memory or a folder. Use none until `wake`."""
        self._manager.park(tag, os.fsencode(to or ""))

    def discard(self, tag: str) -> None:
        """As `park`, but keep nothing: the blocks come back zeroed."""
        self._manager.discard(tag)

    def wake(self, tag: str) -> None:
        """Put every block back at its address, or raise and leave the tag parked."""
        self._manager.wake(tag)

    def trim(self) -> int:
        """Give every empty piece back to the device, and return how many bytes that was."""
        return self._manager.trim()

    def statistics(self) -> Statistics:
        live, peak, reserved, largest_free, tags = self._manager.statistics()
        by_name = {os.fsdecode(name): TagStatistics(*values) for name, values in tags.items()}
        return Statistics(live, peak, reserved, largest_free, by_name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manager) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)

    def __repr__(self) -> str:
        return f"vramp.Manager({self.device!r})"
