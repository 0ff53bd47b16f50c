"""A process that shares memory as NCCL's ranks do, and launches kernels that wait for a peer's."""

import ctypes
import mmap
import os
import socket
import sys
import threading
from ctypes import byref, c_int

from driver_calls import MIB, Driver, Peer, integers, serve

BUFFER_BYTES = 2 * MIB
PINNED, DESCRIPTOR, READ_WRITE = 1, 1, 3
ON_GPU, ON_HOST = 1, 3
WAYS = ["virtual", "legacy", "host"]


def mailbox_of(pid):
    return f"\0vramp-test-rank-{pid}"


class Rank(Driver):
    """`way` is one of WAYS. The first GPU that it can see need not be the one that it uses."""

    def __init__(self):
        super().__init__()
        self.ordinal = 0
        self.mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.mailbox.bind(mailbox_of(os.getpid()))
        self.handles, self.kept, self.nccl = {}, [], None
        self.round = self.last_round = 0

    def move_to(self, ordinal):
        self.use_gpu(ordinal)
        self.ordinal = ordinal

    def map(self, handle, way, size):
        hint, access = 0, [ON_GPU, self.ordinal, READ_WRITE]
        if way == "host":
            access += [ON_HOST, 0, READ_WRITE]
            self.listen_as_nccl()
        if way == "host" and "FAKE_CUDA_PROCESSES" in os.environ:
            self.kept.append(mmap.mmap(-1, 2 * size))
            hint = -(-ctypes.addressof(ctypes.c_char.from_buffer(self.kept[-1])) // size) * size
        address = self.make("cuMemAddressReserve", size, 0, hint, 0)
        self.must("cuMemMap", address, size, 0, handle, 0)
        self.must("cuMemSetAccess", address, size, integers(*access), len(access) // 3)
        self.handles[address] = handle
        return address

    def buffer(self, way, size=BUFFER_BYTES):
        if way == "legacy":
            address = self.make("cuMemAlloc", size)
        else:
            location = (ON_HOST, 0) if way == "host" else (ON_GPU, self.ordinal)
            handle = self.make("cuMemCreate", size, integers(PINNED, DESCRIPTOR, *location), 0)
            address = self.map(handle, way, size)
        self.fill(address, 0, size)
        return address

    def export(self, address):
        descriptor = c_int()
        self.must(
            "cuMemExportToShareableHandle", byref(descriptor), self.handles[address], DESCRIPTOR, 0
        )
        return descriptor.value

    def send_descriptor(self, descriptor, pid):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.connect(mailbox_of(pid))
            socket.send_fds(sender, [b"memory"], [descriptor])

    def send(self, address, way, pid):
        """Returns what the other's receive() takes."""
        if way == "legacy":
            return self.ipc_handle(address)
        descriptor = self.export(address)
        self.send_descriptor(descriptor, pid)
        os.close(descriptor)
        return None

    def receive(self, way, handle=None, size=BUFFER_BYTES):
        if way == "legacy":
            result, address = self.open_handle(handle)
            assert result == 0
            return address
        _, [descriptor], *_ = socket.recv_fds(self.mailbox, 64, 1)
        imported = self.make("cuMemImportFromShareableHandle", descriptor, DESCRIPTOR)
        os.close(descriptor)
        return self.map(imported, way, size)

    def drop(self, address, way, size=BUFFER_BYTES):
        """As NCCL does, it asks for its buffer's handle again, and releases that twice."""
        if way == "legacy":
            return self.must("cuMemFree", address)
        handle = self.make("cuMemRetainAllocationHandle", address)
        assert handle == self.handles.pop(address)
        self.must("cuMemRelease", handle)
        self.must("cuMemUnmap", address, size)
        return self.must("cuMemRelease", handle)

    def read_by_cpu(self, address):
        return list(ctypes.string_at(address, 4))

    def write_by_cpu(self, address, byte):
        ctypes.memset(address, byte, 4)

    def listen_as_nccl(self):
        if self.nccl is None:
            self.nccl = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self.nccl.bind(f"\0tmp/nccl-socket-0-{os.getpid():x}")

    def start_collectives(self, own, others, between_waits):
        """A thread launches one after another, until the round that stop_collectives() names."""

        def launch_all():
            self.must("cuCtxSetCurrent", self.context)
            while self.round < self.last_round:
                self.launch("meet", 0, own, others, self.round + 1)
                self.round += 1
                if self.round % between_waits == 0:
                    self.must("cuStreamSynchronize", 0)
            self.must("cuStreamSynchronize", 0)

        self.last_round = 2**62
        self.launcher = threading.Thread(target=launch_all, daemon=True)
        self.launcher.start()

    def rounds(self):
        return self.round

    def stop_collectives(self, last_round):
        self.last_round = last_round


def connect(exporter, importer, way, size=BUFFER_BYTES):
    """The addresses of one new buffer in two Peers."""
    own = exporter.buffer(way, size)
    return own, importer.receive(way, exporter.send(own, way, importer.pid), size)


def serve_as_tree(way):
    """For each line, a child writes the next number to a shared buffer, and the parent reads it."""
    parent, child = Rank(), Peer(script=__file__)
    child.rounds()  # It has its mailbox once it answers.
    own, others = connect(parent, child, way)
    print(os.getpid(), flush=True)
    for _ in sys.stdin:
        child.fill(others, child.read(others)[0] + 1, 1)
        print(parent.read(own)[0], flush=True)


if __name__ == "__main__":
    serve_as_tree(sys.argv[1]) if sys.argv[1:] else serve(Rank())
