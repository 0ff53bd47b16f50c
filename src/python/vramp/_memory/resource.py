import enum
from typing import Protocol

from vramp import _core
from vramp._base.errors import Error
from vramp._base.stream import StreamLike
from vramp._memory.manager import Manager, NativeResource


class Handover(enum.Enum):
    """What the current resource says to being replaced."""

    GRANTED = "granted"
    NOT_NOW = "not_now"
    NEVER = "never"


class Resource(Protocol):
    """A source of one device's memory, in stream order.

    It may also have `hand_over() -> Handover`, which is asked before another becomes current.
    """

    def allocate(self, nbytes: int, stream: StreamLike = None) -> int:
        """An address that is a multiple of 256. Raises MemoryError."""

    def deallocate(self, address: int, stream: StreamLike = None, *, nbytes: int = 0) -> None: ...


class Bridge:
    """How C++ calls a resource that is written in Python."""

    def __init__(self, resource: Resource) -> None:
        self.resource = resource

    def allocate(self, nbytes: int, stream: int | None) -> int | None:
        try:
            return self.resource.allocate(nbytes, stream)
        except MemoryError:
            return None

    def deallocate(self, address: int, nbytes: int, stream: int | None) -> None:
        self.resource.deallocate(address, stream, nbytes=nbytes)

    def hand_over(self) -> str:
        ask = getattr(self.resource, "hand_over", lambda: Handover.GRANTED)
        return Handover(ask()).value


def current_resource(device: str | int = "auto") -> Resource:
    """Where `Buffer` and the CuPy allocator take memory. Until it is replaced, the `Manager`."""
    manager = Manager(device)
    return _from_native(_core.current_resource(manager.device), manager)


def set_current_resource(device: str | int, resource: Resource | None) -> Resource:
    """Return the one before. None means the `Manager`."""
    manager = Manager(device)
    if resource is None:
        resource = manager
    if isinstance(resource, NativeResource):
        if resource.device != manager.device:
            raise Error(f"a resource of {resource.device} cannot serve {manager.device}.")
        native = resource._resource
    elif hasattr(resource, "allocate") and hasattr(resource, "deallocate"):
        native = _core.resource_over(Bridge(resource))
    else:
        raise TypeError(f"a resource needs allocate and deallocate, which {resource!r} lacks")
    return _from_native(_core.set_current_resource(manager.device, native), manager)


def _from_native(native: _core.Resource, manager: Manager) -> Resource:
    if native.is_manager():
        return manager
    bridge: Bridge | None = native.bridge()
    return bridge.resource if bridge else NativeResource(native, manager.device)
