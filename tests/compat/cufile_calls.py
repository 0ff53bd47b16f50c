"""cufile_calls.py LIBRARY FOLDER [GROUP]: prints what right and wrong calls give."""

import ctypes as c
import json
import os
import sys

MIB = 2**20
Pointer, Size, Offset = c.c_void_p, c.c_size_t, c.c_long
CONTENTS = bytes(range(251)) * 8400  # A little over 2 MiB.


class Outcome(c.Structure):
    _fields_ = (("error", c.c_int), ("cuda_error", c.c_int))


class Description(c.Structure):
    _fields_ = (("type", c.c_long), ("fd", c.c_long), ("operations", Pointer))


class Entry(c.Structure):
    _fields_ = tuple(
        (name, c.c_long)
        for name in ("mode", "base", "file_offset", "offset", "size", "file", "opcode", "cookie")
    )


class Event(c.Structure):
    _fields_ = (("cookie", c.c_long), ("status", c.c_int), ("count", c.c_long))


cuda, cufile = c.CDLL("libcuda.so.1"), c.CDLL(sys.argv[1], use_errno=True)
path = os.path.join(sys.argv[2], "file")


def say(case, *outcome):
    print(json.dumps([case, outcome[0] if len(outcome) == 1 else outcome]), flush=True)


def call(name, *arguments):
    function = cufile[f"cuFile{name}"]
    function.restype = Outcome
    return function(*arguments).error


def get(name, kind, *arguments):
    value = kind()
    return call(name, *arguments, c.byref(value)) or value.value


def transfer(name, handle, base, size, file_offset=0, offset=0):
    function = cufile[f"cuFile{name}"]
    function.restype = c.c_ssize_t
    count = function(handle, base, Size(size), Offset(file_offset), Offset(offset))
    return f"errno {c.get_errno()}" if count == -1 else count


def register(fd, kind=1):
    handle = Pointer()
    return call("HandleRegister", c.byref(handle), c.byref(Description(kind, fd))), handle


def holds(memory, expected, offset=0):
    found = c.create_string_buffer(len(expected))
    cuda.cuMemcpyDtoHAsync_v2(found, Pointer(memory.value + offset), Size(len(expected)), None)
    cuda.cuStreamSynchronize(None)
    return found.raw == expected


def settings():
    say("version", get("GetVersion", c.c_int), call("GetVersion", None))
    say("close before open", call("DriverClose_v2"), cufile.cuFileUseCount())
    say("set size", call("SetParameterSizeT", 2, Size(6)), get("GetParameterSizeT", Size, 2))
    say("set bool", call("SetParameterBool", 0, 1), get("GetParameterBool", c.c_bool, 0))
    say("set string", call("SetParameterString", 0, b"WARN"), call("SetParameterString", 0, None))
    say(
        "unknown parameter",
        call("SetParameterSizeT", 99, Size(1)),
        get("GetParameterBool", c.c_bool, 99),
    )
    say("statistics before open", call("StatsStart"))
    say("open twice", call("DriverOpen"), call("DriverOpen"), cufile.cuFileUseCount())
    say("close once", call("DriverClose_v2"), cufile.cuFileUseCount())
    say("set while open", call("SetParameterSizeT", 2, Size(4)), call("SetParameterBool", 0, 0))
    say("sizes", *(get("GetParameterSizeT", Size, number) for number in range(12)))
    say("flags", *(get("GetParameterBool", c.c_bool, number) for number in range(12)))
    least, most, text = Size(), Size(), c.create_string_buffer(64)
    limits = (
        call("GetParameterMinMaxValue", number, c.byref(least), c.byref(most))
        or (least.value, most.value)
        for number in range(12)
    )
    # Two maxima are the size of the card's BAR.
    say("limits", *(pair[0] if at in (6, 8) else pair for at, pair in enumerate(limits)))
    say("string", call("GetParameterString", 0, text, 64), text.value.decode())
    sizes, counts = (Size * 3)(), (Size * 3)()
    say("slabs", call("GetParameterPosixPoolSlabArray", sizes, counts, 3), *sizes, *counts)
    say("poll mode", call("DriverSetPollMode", 0, Size(8)), call("DriverSetPollMode", 1, Size(3)))
    say("direct size", *(call("DriverSetMaxDirectIOSize", Size(size)) for size in (1024, 3, 2**20)))
    say("cache size", *(call("DriverSetMaxCacheSize", Size(size)) for size in (65536, 3)))
    say("pinned size", *(call("DriverSetMaxPinnedMemSize", Size(size)) for size in (2**25, 3)))
    words = (c.c_uint * 14)()
    say("properties", call("DriverGetProperties", words), *words, call("DriverGetProperties", None))
    say(
        "statistics level",
        call("SetStatsLevel", 4),
        call("GetStatsL1", (Size * 99)()),
        call("SetStatsLevel", 2),
    )
    say("bar", get("GetBARSizeInKB", Size, 0) > 0, get("GetBARSizeInKB", Size, 99))


def handles():
    fd = os.open(path, os.O_RDWR | os.O_DIRECT)
    error, handle = register(fd)
    say("register", error)
    say("register twice", register(fd)[0])
    say("register a closed descriptor", register(999)[0])
    say("register a pipe", register(os.pipe()[0])[0])
    say("register a folder", register(os.open(sys.argv[2], os.O_RDONLY))[0])
    say("register for appending", register(os.open(path, os.O_WRONLY | os.O_APPEND))[0])
    say("register another type", register(os.open(path, os.O_RDONLY), 2)[0])
    say("register nothing", call("HandleRegister", None, None))
    say("register on tmpfs", register(os.memfd_create("file"))[0])
    return handle


def transfers(handle, memory):
    say(
        "read",
        transfer("Read", handle, memory, MIB + 1, 3, 5),
        holds(memory, CONTENTS[3 : MIB + 4], 5),
    )
    say("read across the end", transfer("Read", handle, memory, MIB, 2 * MIB, 2 * MIB))
    say("read past the end", transfer("Read", handle, memory, 4096, 8 * MIB))
    say("read nothing", transfer("Read", handle, memory, 0))
    host = c.create_string_buffer(9)
    say("read to the host", transfer("Read", handle, host, 9, 1), host.raw == CONTENTS[1:10])
    say("write", transfer("Write", handle, memory, 9000, 3, 5))
    with open(path, "rb") as file:
        say("file after the write", file.read() == CONTENTS)
    counters = (Size * 200)()
    say("statistics", call("GetStatsL2", counters), *counters[:4], *counters[12:14])
    say("null handle", transfer("Read", None, memory, 1))
    say("null buffer", transfer("Read", handle, None, 1))
    say("negative file offset", transfer("Read", handle, memory, 1, -1))
    say("negative buffer offset", transfer("Read", handle, memory, 1, 0, -1))
    say("past the allocation", transfer("Read", handle, memory, 8192, 0, 4 * MIB - 4096))
    say(
        "write to a read-only file",
        transfer("Write", register(os.open(path, os.O_RDONLY))[1], memory, 4096),
    )
    say(
        "read a write-only file",
        transfer("Read", register(os.open(path, os.O_WRONLY))[1], memory, 4096),
    )
    gone = register(os.open(path, os.O_RDONLY))[1]
    cufile.cuFileHandleDeregister(gone)
    say("deregistered handle", transfer("Read", gone, memory, 1))


def buffers(handle, memory):
    say("register a buffer twice", *(call("BufRegister", memory, Size(MIB), 0) for _ in "12"))
    say("past the registration", transfer("Read", handle, memory, MIB + 4096))
    say("deregister a buffer twice", *(call("BufDeregister", memory) for _ in "12"))
    say(
        "register a null buffer", call("BufRegister", None, Size(1), 0), call("BufDeregister", None)
    )
    say("register no bytes", call("BufRegister", memory, Size(0), 0))
    say("register too much", call("BufRegister", memory, Size(64 * MIB), 0))


def streams(handle, memory):
    stream, size, in_file, in_buffer, count = Pointer(), Size(70000), Offset(7), Offset(1), Offset()
    cuda.cuStreamCreate(c.byref(stream), 1)
    say("register a stream", call("StreamRegister", stream, 0))
    arguments = *map(c.byref, (size, in_file, in_buffer, count)), stream
    for name in ("Read", "Write"):
        count.value = 0
        error = call(f"{name}Async", handle, memory, *arguments)
        cuda.cuStreamSynchronize(stream)
        say(f"{name.lower()} on a stream", error, count.value, holds(memory, CONTENTS[7:70007], 1))
    say("null size on a stream", call("ReadAsync", handle, memory, None, *arguments[1:]))
    say("deregister a stream twice", *(call("StreamDeregister", stream) for _ in "12"))


def reused_stream(handle, memory):
    old, new, size, zero, count = Pointer(), Pointer(), Size(1), Offset(0), c.c_ssize_t()
    cuda.cuStreamCreate(c.byref(old), 0)
    call("StreamRegister", old, 7)  # Every argument is fixed at the call.
    cuda.cuStreamDestroy_v2(old)
    cuda.cuStreamCreate(c.byref(new), 0)
    cuda.cuMemsetD8Async(memory, 2, Size(1), new)
    cuda.cuMemcpyDtoHAsync_v2(c.byref(size), memory, Size(1), new)
    call("ReadAsync", handle, memory, *map(c.byref, (size, zero, zero, count)), new)
    cuda.cuStreamSynchronize(new)
    say("reused", old.value == new.value, count.value)


def batches(handle, memory):
    batch = Pointer()
    say("batch sizes", *(call("BatchIOSetUp", c.byref(batch), size) for size in (0, 257, 256, 4)))

    def entries(*ranges):
        made = [
            Entry(1, memory.value, at, i * MIB, size, handle.value, 0, i)
            for i, (at, size) in enumerate(ranges)
        ]
        return len(made), (Entry * len(made))(*made), 0

    def events(expected):
        found, taken = [], (Event * 4)()
        for _ in range(20):
            count = c.c_uint(4)
            if len(found) < expected and not call(
                "BatchIOGetStatus", batch, 1, c.byref(count), taken, (Offset * 2)(0, 10**8)
            ):
                found += [
                    (event.cookie, event.status, event.count) for event in taken[: count.value]
                ]
        return sorted(found)

    say("batch", call("BatchIOSubmit", batch, *entries((1, 5000), (2 * MIB, MIB))), events(2))
    say("batch's bytes", holds(memory, CONTENTS[1:5001]), holds(memory, CONTENTS[2 * MIB :], MIB))
    say("batch too full", call("BatchIOSubmit", batch, *entries(*[(0, 1)] * 5)))
    say("batch of none", call("BatchIOSubmit", batch, 0, *entries((0, 1))[1:]))
    say(
        "batch that is null",
        call("BatchIOSubmit", None, *entries((0, 1))),
        call("BatchIOCancel", None),
    )
    say("batch with a wrong entry", call("BatchIOSubmit", batch, *entries((-1, 1))), events(1))
    call("BatchIOSubmit", batch, *entries(*[(0, MIB)] * 4))
    say("events after a cancel", call("BatchIOCancel", batch), len(events(4)))
    cufile.cuFileBatchIODestroy(batch)


def vectors(handle, memory):
    """This and the next are of cuFile 1.20."""

    def move(name, *parts, at=0, flags=0, file=handle):
        function = cufile[f"cuFile{name}"]
        function.restype = c.c_ssize_t
        words = (Size * (2 * len(parts)))(*(word for part in parts for word in part))
        count = function(file, words, Size(len(parts)), Offset(at), flags)
        return f"errno {c.get_errno()}" if count == -1 else count

    host = c.create_string_buffer(9)
    parts = (memory.value + 5, MIB + 1), (c.addressof(host), 9), (memory.value + 2 * MIB, 5000)
    say(
        "scatter",
        move("Readv", *parts, at=3),
        holds(memory, CONTENTS[3 : MIB + 4], 5),
        host.raw == CONTENTS[MIB + 4 : MIB + 13],
        holds(memory, CONTENTS[MIB + 13 : MIB + 5013], 2 * MIB),
    )
    say("gather", move("Writev", *parts, at=len(CONTENTS)))
    with open(path, "r+b") as file:
        say("file after the gather", file.read() == CONTENTS + CONTENTS[3 : MIB + 5013])
        file.truncate(len(CONTENTS))
    say("scatter across the end", move("Readv", parts[0], parts[2], at=2 * MIB))
    say("scatter an empty part", move("Readv", (memory.value, 0), parts[2]))
    say("scatter no parts", move("Readv"))
    say("scatter with flags", move("Readv", parts[2], flags=1))
    say("scatter with a null handle", move("Readv", parts[2], file=None))
    say("gather from null", move("Writev", parts[2], (0, 1), at=len(CONTENTS)))
    say("file after that", os.path.getsize(path) == len(CONTENTS))


def later_settings(_handle, _memory):
    text, sizes, counts = c.create_string_buffer(64), (Size * 2)(4, 1024), (Size * 2)(8, 2)
    say("later flags", *(get("GetParameterBool", c.c_bool, number) for number in (12, 13, 14)))
    say("transport", call("GetParameterString", 3, text, 64), text.value.decode())
    say("p2p flags", *(get("DriverGetP2PFlags", c.c_int, kind) for kind in (4, 99)))
    say("p2p flags to null", call("DriverGetP2PFlags", 4, None))
    say("set p2p flags", *(call("DriverSetP2PFlags", *pair) for pair in ((4, 0), (4, 2), (99, 0))))
    say("set p2p dma", call("DriverSetP2PFlags", 4, 1), get("DriverGetP2PFlags", c.c_int, 4))
    say("topology", call("ExportPCIeTopology", None), call("ExportPCIeTopology", b"topology"))
    say("bounce slabs while open", call("SetParameterGpuBounceBufferSlabArray", sizes, counts, 2))
    found = (Size * 9)(), (Size * 9)()
    lengths = [n for n in range(9) if not call("GetParameterGpuBounceBufferSlabArray", *found, n)]
    say("default bounce slabs", lengths, *(part[: max(lengths, default=0)] for part in found))
    while cufile.cuFileUseCount() > 0:
        call("DriverClose_v2")
    say("p2p flags while closed", get("DriverGetP2PFlags", c.c_int, 4))
    say(
        "wrong bounce slabs",
        *(
            call("SetParameterGpuBounceBufferSlabArray", (Size * 2)(*wrong), counts, 2)
            for wrong in ((5, 1024), (1024, 4))
        ),
    )
    say(
        "bounce slabs",
        call("SetParameterGpuBounceBufferSlabArray", sizes, counts, 2),
        call("GetParameterGpuBounceBufferSlabArray", *found, 2),
        *(part[:2] for part in found),
    )


def main():
    context, memory = Pointer(), Pointer()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuMemAlloc_v2(c.byref(memory), Size(4 * MIB))
    with open(path, "wb") as file:
        file.write(CONTENTS)
    settings()
    handle = handles()
    for group in sys.argv[3:] or ("transfers", "buffers", "streams", "batches"):
        globals()[group](handle, memory)


main()
