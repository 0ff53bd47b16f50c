import weakref
from dataclasses import dataclass
from typing import Any

from vramp import _core
from vramp._base.errors import Error
from vramp._base.stream import StreamLike, native_stream
from vramp._memory.manager import Manager, NativeResource
from vramp._memory.resource import Resource, current_resource

_PER_THREAD_STREAM = 2  # The same handle is another stream on each thread.


@dataclass
class _Block:
    resource: Resource
    address: int
    nbytes: int
    stream: StreamLike

    def free(self) -> None:
        try:
            self.resource.deallocate(self.address, self.stream, nbytes=self.nbytes)
        except Error as error:
            if error.code != "forked":  # Then it is the parent's to free.
                raise


class Buffer:
    """A block of device memory, freed with the last reference, in the order of its stream.

    It comes from `resource`, or from the manager if it has a `tag`, or else from the current
    resource. NumPy, PyTorch, CuPy and JAX take it as flat bytes, by their from_dlpack.
    """

    def __init__(
        self,
        nbytes: int,
        device: str | int = "auto",
        stream: StreamLike = None,
        *,
        tag: str | None = None,
        resource: Resource | None = None,
    ) -> None:
        if tag and resource is not None:
            raise Error("a buffer takes a tag or a resource, and not both.")
        manager = Manager(resource.device if isinstance(resource, NativeResource) else device)
        if native_stream(stream) == _PER_THREAD_STREAM:
            stream = None
        if tag:
            resource, address = manager, manager.allocate(nbytes, stream, tag=tag)
        else:
            resource = current_resource(manager.device) if resource is None else resource
            address = resource.allocate(nbytes, stream)
        self._device = manager.device
        self._tag = tag or ""
        self._block = _Block(resource, address, nbytes, stream)
        weakref.finalize(self, self._block.free).atexit = False

    @property
    def device(self) -> str:
        return self._device

    @property
    def nbytes(self) -> int:
        return self._block.nbytes

    def data_ptr(self) -> int:
        return self._block.address

    def __dlpack__(self, **options: Any) -> Any:
        """The consumer may use any stream, so this waits for the buffer's, and freeing for all."""
        Manager(self.device)._manager.require_awake(self._tag)
        if (stream := self._block.stream) is not None:
            _core.synchronize(self.device, native_stream(stream))
            self._block.stream = None
        return self._view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, ordinal = self._view().__dlpack_device__()
        return kind, ordinal

    def __repr__(self) -> str:
        return f"<vramp.Buffer of {self.nbytes} bytes on {self.device}>"

    def _view(self) -> Any:
        return _core.view_bytes(self.device, self.data_ptr(), self.nbytes, self)
