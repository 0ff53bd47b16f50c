"""Sequences of driver calls. `python sequences.py NAME` runs one, and prints its answers."""

import ctypes
import json
import sys
import threading
from ctypes import byref, c_int, c_uint64

from driver_calls import (
    ATTRIBUTES,
    BLOCK_ID,
    MAPPING_SIZE,
    MAPPING_START,
    MIB,
    PER_THREAD,
    Driver,
    Peer,
    integers,
)

SEQUENCES = {}
BUFFER_ID, POOL, SYNC_MEMOPS = (ATTRIBUTES[name] for name in ("buffer id", "pool", "sync memops"))
THRESHOLD, RESERVED, MOST_RESERVED, USED, MOST_USED = range(4, 9)
DEVICE_0 = integers(1, 0)


def sequence(function):
    SEQUENCES[function.__name__] = function
    return function


def default_pool(cuda):
    pool = cuda.make("cuDeviceGetDefaultMemPool", 0)
    cuda.names[pool] = "the default pool"
    return pool


@sequence
def plain_pointers(cuda):
    for label, size in ("small", 1000), ("large", 3 * MIB + 8):
        block = cuda.make("cuMemAlloc", size)
        cuda.note(f"{label}: alignment", block % 512)
        cuda.describe(label, block)
        cuda.describe(f"{label}, inside", block, size - 1)
        cuda.try_out(f"{label}: free inside", "cuMemFree", block + 256)
        cuda.try_out(f"{label}: free", "cuMemFree", block)
        cuda.try_out(f"{label}: free again", "cuMemFree", block)
        cuda.describe(f"{label}, freed", block)


@sequence
def neighbours(cuda):
    first, second, third = (cuda.make("cuMemAlloc", 1000) for _ in range(3))
    ids = [cuda.attribute(address, BUFFER_ID) for address in (first, first + 8, second)]
    cuda.note("a block has one id", ids[0] == ids[1])
    cuda.note("neighbours have two", ids[0] != ids[2])
    cuda.describe("past the end", third, 1000)
    cuda.must("cuMemFree", second)
    cuda.describe("freed between others", second)
    cuda.try_out("free it again", "cuMemFree", second)
    cuda.note("a new id", cuda.attribute(cuda.make("cuMemAlloc", 1000), BUFFER_ID) not in ids)


@sequence
def large_mappings(cuda):
    size = 1026 * MIB
    block = cuda.make("cuMemAlloc", size)
    cuda.describe("far inside", block, size - 1)
    last = block + size - 1
    cuda.note("mapping start", cuda.attribute(last, MAPPING_START) - block)
    cuda.note("mapping size", cuda.attribute(last, MAPPING_SIZE))
    for name, number in ("buffer", BUFFER_ID), ("block", BLOCK_ID):
        cuda.note(f"one {name} id", cuda.attribute(block, number) == cuda.attribute(last, number))


@sequence
def bad_arguments(cuda):
    address, pitch, stream = c_uint64(7), c_uint64(), cuda.stream()
    cuda.try_out("nothing", "cuMemAlloc", byref(address), 0)
    cuda.try_out("nowhere", "cuMemAlloc", 0, 8)
    cuda.try_out("too much", "cuMemAlloc", byref(address), 2**50)
    cuda.try_out("far too much", "cuMemAlloc", byref(address), 2**64 - 1)
    cuda.try_out("free null", "cuMemFree", 0)
    cuda.try_out("free a stray", "cuMemFree", 4096)
    cuda.try_out("async: nothing", "cuMemAllocAsync", byref(address), 0, stream)
    cuda.try_out("async: too much", "cuMemAllocAsync", byref(address), 2**50, stream)
    cuda.try_out("async: free null", "cuMemFreeAsync", 0, stream)
    block = cuda.make("cuMemAllocAsync", 4096, stream)
    cuda.try_out("async: free inside", "cuMemFreeAsync", block + 512, stream)
    for width, rows, element in (100, 7, 4), (513, 3, 16), (0, 3, 4), (100, 7, 3):
        result = cuda.call("cuMemAllocPitch", byref(address), byref(pitch), width, rows, element)
        found = result or [pitch.value, cuda.address_range(address.value, address.value)]
        cuda.note(f"{rows} rows of {width} by {element}", found)
    block = cuda.make("cuMemAlloc", 4096)
    cuda.must("cuCtxSetCurrent", 0)
    cuda.try_out("no context: allocate", "cuMemAlloc", byref(address), 8)
    cuda.try_out("no context: async", "cuMemAllocAsync", byref(address), 8, stream)
    cuda.describe("no context", block)
    cuda.try_out("no context: free", "cuMemFree", block)


@sequence
def overruns(cuda):
    block = cuda.make("cuMemAlloc", 1000)
    cuda.try_out("fill past the end", "cuMemsetD8Async", block, 0, 4096, 0)
    cuda.note("read past the end", isinstance(cuda.read(block + 998), str))


@sequence
def plain_memory_is_not_virtual(cuda):
    plain = cuda.make("cuMemAlloc", 4 * MIB)
    pooled = cuda.make("cuMemAllocAsync", 4 * MIB, 0)
    for label, block in ("plain", plain), ("pooled", pooled):
        out = c_uint64()
        cuda.try_out(f"{label}: retain", "cuMemRetainAllocationHandle", byref(out), block)
        cuda.try_out(f"{label}: get access", "cuMemGetAccess", byref(out), DEVICE_0, block)
        cuda.try_out(f"{label}: set access", "cuMemSetAccess", block, 4 * MIB, integers(1, 0, 3), 1)
    cuda.try_out("unmap", "cuMemUnmap", plain, 4 * MIB)
    cuda.note("a handle for pooled memory", cuda.ipc_handle(pooled))


@sequence
def synchronous_memops(cuda):
    plain, other = (cuda.make("cuMemAlloc", 1000) for _ in range(2))
    pooled = cuda.make("cuMemAllocAsync", 1000, 0)
    for label, block in ("plain", plain), ("pooled", pooled):
        for value in 1, 0:
            question = f"{label}: set {value}"
            cuda.try_out(question, "cuPointerSetAttribute", byref(c_int(value)), SYNC_MEMOPS, block)
            cuda.note(
                f"{question}, get", [cuda.attribute(at, SYNC_MEMOPS) for at in (block, other)]
            )
    cuda.try_out("set another", "cuPointerSetAttribute", byref(c_int(1)), BUFFER_ID, plain)


@sequence
def pool_pointers(cuda):
    stream, own = cuda.stream(), cuda.pool()
    cuda.names[own] = "its own pool"
    default_pool(cuda)
    first = cuda.make("cuMemAllocAsync", 1000, stream)
    second = cuda.make("cuMemAllocFromPoolAsync", 3 * MIB + 8, own, stream)
    third = cuda.make("cuMemAllocAsync", 1000, stream)
    cuda.must("cuStreamSynchronize", stream)
    cuda.describe("default", first, 10)
    cuda.describe("own", second, 3 * MIB)
    ids = {cuda.attribute(block, BUFFER_ID) for block in (first, first + 8, second, third)}
    cuda.note("ids", len(ids))
    cuda.try_out("destroy the pool", "cuMemPoolDestroy", own)
    cuda.fill(second, 5, 8, stream)
    cuda.note("its block lives on", cuda.read(second))
    cuda.try_out("free that", "cuMemFreeAsync", second, stream)


@sequence
def current_pools(cuda):
    def note_current(label):
        block = cuda.make("cuMemAllocAsync", MIB, 0)
        pools = [
            cuda.attribute(block, POOL),
            cuda.make("cuDeviceGetMemPool", 0),
            cuda.make("cuMemGetMemPool", DEVICE_0, 1, version=13000),
        ]
        cuda.note(label, [cuda.names.get(pool) for pool in pools])
        cuda.note(f"{label}: used", cuda.pool_figure(pools[1], USED))

    default_pool(cuda)
    note_current("at first")
    first, second = cuda.pool(), cuda.pool()
    cuda.names |= {first: "first", second: "second"}
    cuda.must("cuDeviceSetMemPool", 0, first)
    note_current("set for the device")
    cuda.must("cuMemSetMemPool", DEVICE_0, 1, second, version=13000)
    note_current("set for the location")
    cuda.must("cuMemPoolDestroy", second)
    note_current("destroyed")


@sequence
def pool_figures(cuda):
    stream, pool = cuda.stream(), default_pool(cuda)

    def note_figures(label):
        figures = [
            cuda.pool_figure(pool, one) for one in (RESERVED, MOST_RESERVED, USED, MOST_USED)
        ]
        cuda.note(label, [figure / MIB for figure in figures])

    def churn():
        blocks = [cuda.make("cuMemAllocAsync", 64 * MIB, stream) for _ in range(4)]
        for block in blocks:
            cuda.must("cuMemFreeAsync", block, stream)
        cuda.must("cuStreamSynchronize", stream)

    churn()
    note_figures("with no threshold")
    cuda.keep_all(pool)
    churn()
    note_figures("with all kept")
    for least in 1024 * MIB, 128 * MIB, 0:
        cuda.must("cuMemPoolTrimTo", pool, least)
        note_figures(f"trimmed to {least // MIB}")
    for peak in MOST_RESERVED, MOST_USED:
        cuda.must("cuMemPoolSetAttribute", pool, peak, byref(c_uint64(0)))
    note_figures("peaks reset")
    cuda.must("cuMemPoolSetAttribute", pool, THRESHOLD, byref(c_uint64(128 * MIB)))
    churn()
    note_figures("with a threshold")
    cuda.make("cuMemAllocAsync", 1000, stream)
    cuda.note("used by a small block", cuda.pool_figure(pool, USED))


@sequence
def small_pools(cuda):
    cuda.make("cuMemAllocAsync", 1000, 0)
    cuda.note("reserved", cuda.pool_figure(default_pool(cuda), RESERVED))


@sequence
def waits(cuda):
    """Which calls return while another stream, or their own, is still busy."""
    busy, idle, pool = cuda.stream(), cuda.stream(), default_pool(cuda)
    cuda.keep_all(pool)
    cuda.occupy(busy, 0)
    plain = [cuda.make("cuMemAlloc", 4 * MIB) for _ in range(3)]
    pooled = [cuda.make("cuMemAllocAsync", 64 * MIB, idle) for _ in range(3)]
    cuda.must("cuCtxSynchronize")
    out = c_uint64()
    for label, name, *arguments in (
        ("allocate", "cuMemAlloc", byref(out), 4 * MIB),
        ("allocate much", "cuMemAlloc", byref(out), 64 * MIB),
        ("free pooled", "cuMemFree", pooled[0]),
        ("free pooled in order", "cuMemFreeAsync", pooled[1], busy),
        ("free plain in order", "cuMemFreeAsync", plain[0], busy),
        ("free plain on an idle stream", "cuMemFreeAsync", plain[1], idle),
        ("trim", "cuMemPoolTrimTo", pool, 0),
        ("free plain", "cuMemFree", plain[2]),
    ):
        cuda.occupy(busy)
        cuda.note(label, [cuda.call(name, *arguments), cuda.is_busy(busy)])
        cuda.must("cuCtxSynchronize")
    cuda.note("freed in order, it is gone", cuda.address_range(plain[0], plain[0]))


@sequence
def relaxed_captures(cuda):
    call_during_captures(cuda, 2)


@sequence
def global_captures(cuda):
    call_during_captures(cuda, 0)


def call_during_captures(cuda, mode):
    for label in (
        "allocate plain",
        "free plain",
        "free pooled",
        "free plain in order",
        "free pooled in order",
        "free plain beside",
        "free pooled beside",
        "allocate beside",
        "trim",
    ):
        stream, beside, out = cuda.stream(), cuda.stream(), c_uint64()
        plain = cuda.make("cuMemAlloc", 4 * MIB)
        pooled = cuda.make("cuMemAllocAsync", MIB, beside)
        cuda.must("cuCtxSynchronize")
        block = plain if "plain" in label else pooled
        name, *arguments = {
            "allocate plain": ("cuMemAlloc", byref(out), 4 * MIB),
            "allocate beside": ("cuMemAllocAsync", byref(out), MIB, beside),
            "trim": ("cuMemPoolTrimTo", default_pool(cuda), 0),
            "free plain": ("cuMemFree", block),
            "free pooled": ("cuMemFree", block),
        }.get(label, ("cuMemFreeAsync", block, beside if "beside" in label else stream))
        cuda.must("cuStreamBeginCapture", stream, mode)
        result = cuda.call(name, *arguments)
        ended = cuda.call("cuStreamEndCapture", stream, byref(out))
        cuda.note(label, [result, ended])


@sequence
def graph_memory(cuda):
    stream, graph = cuda.stream(), c_uint64()
    result = cuda.make("cuMemAlloc", 4)
    cuda.must("cuStreamBeginCapture", stream, 0)
    block = cuda.make("cuMemAllocAsync", MIB, stream)
    cuda.must("cuMemsetD8Async", block, 9, 4, stream)
    cuda.must("cuMemcpyDtoDAsync", result, block, 4, stream)
    cuda.must("cuMemFreeAsync", block, stream)
    cuda.must("cuStreamEndCapture", stream, byref(graph))
    cuda.must("cuGraphLaunch", cuda.make("cuGraphInstantiateWithFlags", graph, 0), stream)
    cuda.must("cuStreamSynchronize", stream)
    cuda.note("result", cuda.read(result))


@sequence
def per_thread_streams(cuda):
    """A block that one thread's busy stream has freed must not be handed to another's."""
    cuda.keep_all(default_pool(cuda))
    cuda.must("cuMemPoolSetAttribute", default_pool(cuda), 3, byref(c_int(0)))
    cuda.lookup_flags = PER_THREAD
    cuda.occupy(0, 0)
    first = cuda.make("cuMemAllocAsync", MIB, 0)
    cuda.occupy(0)
    cuda.must("cuMemsetD8Async", first, 1, 4, 0)
    cuda.must("cuMemFreeAsync", first, 0)
    made = []

    def other_thread():
        cuda.must("cuCtxSetCurrent", cuda.context)
        made.append(cuda.make("cuMemAllocAsync", MIB, 0))
        cuda.fill(made[0], 2, 4)

    thread = threading.Thread(target=other_thread)
    thread.start()
    thread.join()
    cuda.note("the first is still busy", cuda.is_busy(0))
    cuda.must("cuCtxSynchronize")
    cuda.lookup_flags = 0
    cuda.note("the other's bytes", cuda.read(made[0]))


@sequence
def resets(cuda):
    stream = cuda.stream()
    cuda.keep_all(default_pool(cuda))
    plain = cuda.make("cuMemAlloc", 4 * MIB)
    pooled, freed = (cuda.make("cuMemAllocAsync", MIB, stream) for _ in range(2))
    cuda.must("cuMemFreeAsync", freed, stream)
    cuda.fill(pooled, 3, 4, stream)
    context = cuda.context
    cuda.must("cuDevicePrimaryCtxReset", 0)
    cuda.try_out("allocate at once", "cuMemAlloc", byref(c_uint64()), 8)
    active = c_int()
    cuda.must("cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(active))
    cuda.note("active", active.value)
    cuda.use_gpu(0)
    cuda.note("the same context", cuda.context == context)
    cuda.note("plain", cuda.address_range(plain, plain))
    cuda.note("pooled", [cuda.address_range(pooled, pooled), cuda.read(pooled)])
    stream = cuda.stream()
    block = cuda.make("cuMemAllocAsync", 128 * MIB, stream)
    cuda.fill(block, 4, 4, stream)
    cuda.note("anew", [cuda.read(block), cuda.call("cuMemFreeAsync", block, stream)])
    cuda.try_out("free pooled", "cuMemFreeAsync", pooled, stream)
    cuda.try_out("trim", "cuMemPoolTrimTo", default_pool(cuda), 0)
    cuda.describe("plain anew", cuda.make("cuMemAlloc", 1000))


@sequence
def reset_after_a_fault(cuda):
    kept = cuda.make("cuMemAlloc", 64 * MIB)
    cuda.launch("churn", 0, 8, 1)  # No memory is at that address.
    cuda.try_out("wait", "cuCtxSynchronize")
    cuda.try_out("allocate", "cuMemAlloc", byref(c_uint64()), 8)
    cuda.try_out("reset", "cuDevicePrimaryCtxReset", 0)
    retained = cuda.call("cuDevicePrimaryCtxRetain", byref(c_uint64()), 0)
    cuda.note("start again", retained)
    if retained == 0:
        cuda.use_gpu(0)
        cuda.try_out("free what was left", "cuMemFree", kept)
        cuda.try_out("allocate anew", "cuMemAlloc", byref(c_uint64()), 8)


@sequence
def last_release(cuda):
    block = cuda.make("cuMemAlloc", 4 * MIB)
    cuda.must("cuDevicePrimaryCtxRelease", 0)
    active = c_int()
    cuda.must("cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(active))
    cuda.note("active", active.value)
    cuda.use_gpu(0)
    cuda.note("the block", cuda.address_range(block, block))


@sequence
def own_contexts(cuda):
    primary = cuda.make("cuMemAlloc", 1000)
    own = cuda.make("cuCtxCreate", 0, 0, 0)
    cuda.names[own] = "its own"
    cuda.describe("own", cuda.make("cuMemAlloc", 1000))
    cuda.fill(primary, 6, 4)
    cuda.note("the primary's", cuda.read(primary))
    cuda.try_out("free the primary's", "cuMemFreeAsync", primary, cuda.stream())
    cuda.try_out("destroy", "cuCtxDestroy", own)


@sequence
def copies(cuda):
    source, target = (cuda.make("cuMemAlloc", 4096) for _ in range(2))
    context = cuda.context
    for byte, (name, *arguments) in enumerate(
        (
            ("cuMemcpy", target, source, 4),
            ("cuMemcpyAsync", target, source, 4, 0),
            ("cuMemcpyDtoD", target, source, 4),
            ("cuMemcpyDtoDAsync", target, source, 4, 0),
            ("cuMemcpyPeer", target, context, source, context, 4),
            ("cuMemcpyPeerAsync", target, context, source, context, 4, 0),
        )
    ):
        cuda.fill(source, byte + 1, 4)
        cuda.note(name, [cuda.call(name, *arguments), cuda.read(target)])
    host = ctypes.create_string_buffer(b"abc")
    cuda.note("from the host", [cuda.call("cuMemcpy", target, host, 4), cuda.read(target)])


@sequence
def legacy_ipc(cuda):
    exporter = Peer()
    exporter.make("cuMemAlloc", 1000)
    for label, size in ("small", 1000), ("large", 3 * MIB + 8):
        block = exporter.make("cuMemAlloc", size)
        exporter.fill(block, 1, size)
        exporter.fill(block + 512, 2, 4)
        handle, inner = exporter.ipc_handle(block), exporter.ipc_handle(block + 512)
        cuda.note(f"{label}: one handle", [handle == exporter.ipc_handle(block), handle == inner])
        cuda.note(f"{label}: its own", exporter.open_handle(handle)[0])
        cuda.note(f"{label}: no flags", cuda.open_handle(handle, 0)[0])
        result, opened = cuda.open_handle(handle)
        cuda.note(f"{label}: open", [result, cuda.read(opened), cuda.read(opened + 512)])
        cuda.describe(label, opened, 8)
        result, again = cuda.open_handle(inner)
        cuda.note(f"{label}: open inside", [result, again - opened])
        cuda.note(f"{label}: pass it on", isinstance(cuda.ipc_handle(opened), str))
        cuda.fill(opened + size - 4, 3, 4)
        cuda.note(f"{label}: written", exporter.read(block + size - 4))
        closed = [cuda.call("cuIpcCloseMemHandle", opened) for _ in range(4)]
        cuda.note(f"{label}: close", closed)
        exporter.must("cuMemFree", block)
    cuda.note("a new handle", exporter.ipc_handle(exporter.make("cuMemAlloc", size)) != handle)
    cuda.try_out("close its own", "cuIpcCloseMemHandle", cuda.make("cuMemAlloc", 1000))
    cuda.note("a handle for a stray", cuda.ipc_handle(4096))
    exporter.end()


@sequence
def dead_exporter(cuda):
    exporter = Peer()
    first, second, third = (exporter.make("cuMemAlloc", 4 * MIB) for _ in range(3))
    exporter.fill(first, 7, 4)
    handles = [exporter.ipc_handle(block) for block in (first, second, third)]
    _, opened = cuda.open_handle(handles[0])
    exporter.must("cuMemFree", third)
    cuda.note("open what is freed", cuda.open_handle(handles[2])[0])
    exporter.end()
    cuda.note("read", cuda.read(opened))
    cuda.note("open", cuda.open_handle(handles[1])[0])
    cuda.try_out("close", "cuIpcCloseMemHandle", opened)


if __name__ == "__main__":
    driver = Driver()
    try:
        SEQUENCES[sys.argv[1]](driver)
    finally:
        print(json.dumps(driver.answers))
