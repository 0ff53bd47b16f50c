"""A rank that shares events too, and can hold a stream until it is told to release it."""

import ctypes
import mmap
import os
import sys
import threading
from ctypes import byref, c_uint64

from driver_calls import IpcHandle, Peer, serve
from rank import Rank, connect

BLOCKING_SYNC, NO_TIMING, INTERPROCESS = 1, 2, 4


class EventPeer(Rank):
    def __init__(self):
        super().__init__()
        self.releases = c_uint64.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        self.held = self.releases_on_gpu = None

    def use_gpu(self, ordinal):
        super().use_gpu(ordinal)
        self.held = None

    def has_context(self, ordinal):
        flags, is_active = c_uint64(), c_uint64()
        self.must("cuDevicePrimaryCtxGetState", ordinal, byref(flags), byref(is_active))
        return bool(is_active)

    def event(self, flags=0):
        return self.make("cuEventCreate", INTERPROCESS | NO_TIMING | flags)

    def event_handle(self, event):
        handle = IpcHandle()
        self.must("cuIpcGetEventHandle", byref(handle), event)
        return bytes(handle).hex()

    def open_event(self, digits):
        """The result, and the event."""
        event = c_uint64()
        return self.call("cuIpcOpenEventHandle", byref(event), IpcHandle.of(digits)), event.value

    def query(self, event):
        """Without the lookup of call(), which would wake a sleeper."""
        return self.library.cuEventQuery(c_uint64(event))

    def write_when_released(self, address, byte, event):
        """On the fake driver, this process's next call may wait for that release too."""
        if self.held is None:
            self.held, on_host = self.stream(), ctypes.addressof(self.releases)
            self.must("cuMemHostRegister", on_host, mmap.PAGESIZE, 0)
            self.releases_on_gpu = self.make("cuMemHostGetDevicePointer", on_host, 0)
        self.must(
            "cuStreamWaitValue64", self.held, self.releases_on_gpu, self.releases.value + 1, 0
        )
        self.must("cuMemsetD8Async", address, byte, 4, self.held)
        self.must("cuEventRecord", event, self.held)

    def release_soon(self):
        """The delay lets a reader that does not wait see the old bytes."""
        threading.Timer(0.2, setattr, (self.releases, "value", self.releases.value + 1)).start()

    def read_after(self, event, address):
        self.must("cuStreamWaitEvent", 0, event, 0)
        return self.read(address)


def serve_as_tree():
    """For each line, a child writes the next number behind an event that the parent waits for."""
    parent, child = EventPeer(), Peer(script=__file__)
    own, others = connect(parent, child, "legacy")
    event = parent.event()
    _, opened = child.open_event(parent.event_handle(event))
    print(os.getpid(), flush=True)
    for _ in sys.stdin:
        child.write_when_released(others, child.read(others)[0] + 1, opened)
        child.release_soon()
        print(parent.read_after(event, own)[0], flush=True)


if __name__ == "__main__":
    if "alone" in sys.argv:
        print(os.getpid(), flush=True)
    serve_as_tree() if "tree" in sys.argv else serve(EventPeer())
