"""The CUDA driver by ctypes, and a transcript of its answers that no address or handle enters."""

import ctypes
import json
import re
import subprocess
import sys
from ctypes import byref, c_int, c_uint64
from pathlib import Path

MIB = 2**20
NOT_READY = 600
PER_THREAD = 2  # The handle of that default stream, and the flag that looks up its functions.
KERNELS = Path(__file__).parent.parent / "suspend/program/kernels.hpp"

ATTRIBUTES = {
    "context": 1,
    "memory type": 2,
    "device pointer": 3,
    "host pointer": 4,
    "sync memops": 6,
    "buffer id": 7,
    "managed": 8,
    "ordinal": 9,
    "legacy ipc": 10,
    "range start": 11,
    "range size": 12,
    "mapped": 13,
    "handle types": 14,
    "rdma": 15,
    "access": 16,
    "pool": 17,
    "decompression": 21,
}
MAPPING_SIZE, MAPPING_START, BLOCK_ID = 18, 19, 20


class IpcHandle(ctypes.Structure):
    _fields_ = (("words", c_uint64 * 8),)

    @classmethod
    def of(cls, digits):
        return cls.from_buffer_copy(bytes.fromhex(digits))


def integers(*values, length=32):
    """A structure of the driver's that begins with these 32-bit fields and is otherwise zero."""
    return (c_int * length)(*values)


class Driver:
    """Finds functions as the CUDA runtime does. The primary context of GPU 0 is current."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.lookup_flags = 0
        self.answers = {}
        self.names = {0: "null"}
        self.must("cuInit", 0)
        self.use_gpu(0)

    def use_gpu(self, ordinal):
        self.context = self.make("cuDevicePrimaryCtxRetain", ordinal)
        self.names[self.context] = f"context {ordinal}"
        self.must("cuCtxSetCurrent", self.context)
        self.module = None

    def call(self, name, *arguments, version=12080):
        found = ctypes.c_void_p()
        self.library.cuGetProcAddress_v2(
            name.encode(), byref(found), version, c_uint64(self.lookup_flags), None
        )
        if not found.value:
            return "missing"
        words = [c_uint64(one) if isinstance(one, int) else one for one in arguments]
        return ctypes.CFUNCTYPE(c_int)(found.value)(*words)

    def must(self, name, *arguments, **options):
        result = self.call(name, *arguments, **options)
        assert result == 0, f"{name} answers {result}"

    def make(self, name, *arguments, **options):
        """What the call puts in its first argument."""
        made = c_uint64()
        self.must(name, byref(made), *arguments, **options)
        return made.value

    def note(self, question, answer):
        assert question not in self.answers, question
        self.answers[question] = answer

    def try_out(self, question, name, *arguments, **options):
        self.note(question, self.call(name, *arguments, **options))

    def stream(self):
        return self.make("cuStreamCreate", 1)

    def pool(self, *properties):
        return self.make("cuMemPoolCreate", integers(*(properties or (1, 0, 1, 0))))

    def keep_all(self, pool):
        self.must("cuMemPoolSetAttribute", pool, 4, byref(c_uint64(2**64 - 1)))

    def pool_figure(self, pool, attribute):
        value = c_uint64()
        self.must("cuMemPoolGetAttribute", pool, attribute, byref(value))
        return value.value

    def free_memory(self):
        return self.make("cuMemGetInfo", byref(c_uint64()))

    def attribute(self, address, number):
        value = c_uint64()
        result = self.call("cuPointerGetAttribute", byref(value), number, address)
        return value.value if result == 0 else f"error {result}"

    def address_range(self, address, base):
        start, size = c_uint64(), c_uint64()
        result = self.call("cuMemGetAddressRange", byref(start), byref(size), address)
        return [start.value - base, size.value] if result == 0 else f"error {result}"

    def describe(self, label, base, offset=0):
        """Notes all that the driver says of an address, one by one and all at once."""
        address = base + offset
        values = [c_uint64() for _ in ATTRIBUTES]
        places = (c_uint64 * len(values))(*map(ctypes.addressof, values))
        numbers = integers(*ATTRIBUTES.values())
        self.try_out(
            f"{label}: all at once", "cuPointerGetAttributes", len(values), numbers, places, address
        )
        for (name, number), together in zip(ATTRIBUTES.items(), values, strict=True):
            both = [self.attribute(address, number), together.value]
            self.note(f"{label}: {name}", [self.in_words(name, one, base) for one in both])
        self.note(f"{label}: range", self.address_range(address, base))

    def in_words(self, name, value, base):
        if isinstance(value, str) or (value == 0 and name != "context"):
            return value
        if name in ("device pointer", "host pointer", "range start"):
            return f"base + {value - base}"
        if name in ("context", "pool"):
            return self.names.get(value, "another")
        return "some" if name == "buffer id" else value

    def fill(self, address, byte, size, stream=0):
        self.must("cuMemsetD8Async", address, byte, size, stream)
        self.must("cuStreamSynchronize", stream)

    def read(self, address, size=4):
        found = ctypes.create_string_buffer(size)
        result = self.call("cuMemcpyDtoHAsync", found, address, size, 0)
        result = result or self.call("cuStreamSynchronize", 0)
        return list(found.raw) if result == 0 else f"error {result}"

    def launch(self, name, stream, *arguments):
        """One of the test program's kernels, whose parameters all have 64 bits."""
        if self.module is None:
            source = re.search(r'R"\((.*)\)"', KERNELS.read_text(), re.DOTALL)[1]
            self.module = self.make("cuModuleLoadData", source.encode())
        kernel = self.make("cuModuleGetFunction", self.module, name.encode())
        values = list(map(c_uint64, arguments))
        parameters = (c_uint64 * len(values))(*map(ctypes.addressof, values))
        self.must("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0)

    def occupy(self, stream, seconds=0.5):
        """Queues a kernel that runs for that long."""
        self.launch("spin", stream, int(seconds * 1e9))

    def is_busy(self, stream):
        return self.call("cuStreamQuery", stream) == NOT_READY

    def ipc_handle(self, address):
        handle = IpcHandle()
        result = self.call("cuIpcGetMemHandle", byref(handle), address)
        return bytes(handle).hex() if result == 0 else result

    def evaluate(self, expression):
        """For a Peer's calls whose arguments are not JSON."""
        return eval(expression, {**globals(), "cuda": self})

    def open_handle(self, digits, flags=1):
        """The result, and the address."""
        address = c_uint64()
        result = self.call("cuIpcOpenMemHandle", byref(address), IpcHandle.of(digits), flags)
        return result, address.value


class Peer:
    """Another process with a Driver, whose methods it calls when asked."""

    def __init__(self, *prefix, script=__file__, **options):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )
        self.pid = str(self.process.pid)

    def __getattr__(self, method):
        def ask(*arguments):
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return ask

    def end(self):
        self.process.kill()
        self.process.communicate()


def serve(driver):
    """Answers a Peer."""
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(driver, method)(*arguments)), flush=True)


if __name__ == "__main__":
    serve(Driver())
