"""Calls under `vramp run` whose effects show on a second GPU, another process or a suspension."""

import os
import struct
import subprocess

import pytest
from driver_calls import ATTRIBUTES

from harness import COMMAND, GIB, MIB, eventually, failure, report, run, write_model
from suspension_harness import holders

INVALID_VALUE = 1
VRAMP_RUN = (COMMAND, "run", "--")


def cycle(cuda):
    suspended = report("suspend", cuda.pid)
    run("resume", cuda.pid)
    return suspended


def filled(cuda, byte, size=4096):
    block = cuda.make("cuMemAlloc", size)
    cuda.fill(block, byte, size)
    return block


@pytest.mark.parametrize("name", ["cuMemcpy", "cuMemcpyAsync", "cuMemcpyDtoD", "cuMemcpyDtoDAsync"])
def test_a_plain_copy_between_gpus_that_are_not_peers(fake, peer, name):
    cuda = peer()
    first = filled(cuda, 1)
    cuda.use_gpu(1)
    second, third = filled(cuda, 2), filled(cuda, 3)
    assert cuda.call(name, second, first, 2, 0) == 0
    assert cuda.read(second) == [1, 1, 2, 2]
    assert cuda.call(name, first, third, 1, 0) == 0
    assert cuda.read(first) == [3, 1, 1, 1]


def test_rows_are_copied_between_gpus_that_are_not_peers(fake, peer):
    cuda = peer()
    source = filled(cuda, 1)
    cuda.fill(source + 512 + 8, 7, 1)
    cuda.use_gpu(1)
    target = filled(cuda, 2)
    device = 2  # CU_MEMORYTYPE_DEVICE.
    shape = struct.pack("16Q", 8, 1, device, 0, source, 0, 512, 1, 0, device, 0, target, 0, 2, 1, 2)
    assert cuda.evaluate(f"cuda.call('cuMemcpy2DAsync', {shape!r}, 0)") == 0
    assert cuda.read(target) == [2, 7, 2, 1]


def access_of_gpu_1(cuda, address):
    return cuda.evaluate(f"cuda.make('cuMemGetAccess', integers(1, 1), {address})")


def test_enabling_peer_access_opens_earlier_and_later_memory(fake, peer, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    cuda = peer()
    earlier, owner = filled(cuda, 1), cuda.evaluate("cuda.context")
    assert access_of_gpu_1(cuda, earlier) == 0
    cuda.use_gpu(1)
    cuda.must("cuCtxEnablePeerAccess", owner, 0)
    cuda.use_gpu(0)
    assert [access_of_gpu_1(cuda, at) for at in (earlier, filled(cuda, 2, 4 * MIB))] == [3, 3]


@pytest.mark.parametrize("loader", ["load_file(path, 'cuda:0')", "attach('w')"])
@pytest.mark.parametrize("setting", ["peers", "vramp run"])
def test_loaded_tensors_are_copied_to_another_gpu(
    fake, peer, monkeypatch, tmp_path, loader, setting
):
    if setting == "peers":
        monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    path = write_model(tmp_path / "w.safetensors", {"w": b"abcd"})
    run("load", path, "--device", "cuda:0")
    cuda = peer(() if setting == "peers" else VRAMP_RUN)
    load = f"__import__('vramp').{loader.replace('path', repr(str(path)))}['w']"
    source = cuda.evaluate(f"vars(cuda).setdefault('kept', {load}).data_ptr()")
    cuda.use_gpu(1)
    target = filled(cuda, 0)
    assert cuda.call("cuMemcpyAsync", target, source, 4, 0) == 0
    assert cuda.read(target) == list(b"abcd")


def test_memory_that_the_worker_made_can_be_shared_too(driver, peer, monkeypatch):
    monkeypatch.setenv("VRAMP_WORKER", "on")
    if driver:
        driver.set_free(4 * GIB)
    exporter, importer = peer(), peer()
    block = filled(exporter, 5)
    run("suspend", exporter.pid, "--keep-copy")
    eventually(lambda: "worker" in holders("host"))
    run("resume", exporter.pid)
    assert "vramp-handed-memory" in subprocess.getoutput(f"ls -l /proc/{exporter.pid}/fd")
    _, opened = importer.open_handle(exporter.ipc_handle(block))
    importer.fill(opened, 6, 2)
    assert exporter.read(block) == [6, 6, 5, 5]


def test_a_block_of_several_pieces_is_shared_after_a_suspension(driver, peer, monkeypatch):
    if driver:
        monkeypatch.setenv("FAKE_CUDA_MEMORY_MIB", "4096")
        driver.set_free(8 * GIB)
    exporter, importer = peer(), peer()
    block = exporter.make("cuMemAlloc", GIB + 4 * MIB)
    exporter.fill(block + GIB - 2, 6, 4)
    block_id = exporter.attribute(block, ATTRIBUTES["buffer id"])
    cycle(exporter)
    assert exporter.attribute(block, ATTRIBUTES["buffer id"]) == block_id
    _, opened = importer.open_handle(exporter.ipc_handle(block))
    assert importer.read(opened + GIB - 2) == [6] * 4
    importer.must("cuIpcCloseMemHandle", opened)
    assert importer.address_range(opened + GIB, opened) == "error 500"
    cycle(importer)


def test_open_handles_take_no_descriptors(driver, peer):
    exporter, importer = peer(), peer()
    handles = [exporter.ipc_handle(filled(exporter, 1, 2 * MIB)) for _ in range(3)]
    importer.open_handle(handles[0])
    before = len(os.listdir(f"/proc/{importer.pid}/fd"))
    assert [importer.open_handle(handle)[0] for handle in handles[1:]] == [0, 0]
    fakes_own = 2 if driver else 0
    assert len(os.listdir(f"/proc/{importer.pid}/fd")) - before == fakes_own


def test_handles_between_a_program_under_vramp_run_and_one_outside(driver, peer):
    inside, outside = peer(), peer(())
    _, opened = inside.open_handle(outside.ipc_handle(filled(outside, 1)))
    assert inside.read(opened) == [1] * 4
    assert outside.open_handle(inside.ipc_handle(filled(inside, 2)))[0] == INVALID_VALUE
    with_flag = peer((COMMAND, "run", "--legacy-ipc", "--"))
    _, opened = outside.open_handle(with_flag.ipc_handle(filled(with_flag, 3)))
    assert outside.read(opened) == [3] * 4


def test_a_reset_ends_the_obstacles_of_its_context(driver, peer, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    cuda = peer()
    cuda.make("cuMemAllocManaged", 4096, 1)
    cuda.ipc_handle(filled(cuda, 1))
    pooled = cuda.make("cuMemAllocAsync", 4096, 0)
    cuda.must("cuMemFreeAsync", cuda.make("cuMemAllocAsync", 4096, 0), 0)
    cuda.fill(pooled, 2, 4)
    assert "which would not survive" in failure("suspend", cuda.pid)
    cuda.must("cuDevicePrimaryCtxReset", 0)
    cuda.use_gpu(0)
    cycle(cuda)
    assert cuda.read(pooled) == [2] * 4


def test_a_reset_ends_the_captures_of_its_context(fake, peer):
    cuda = peer()
    cuda.must("cuStreamBeginCapture", cuda.stream(), 0)
    cuda.must("cuDevicePrimaryCtxReset", 0)
    cuda.use_gpu(0)
    cuda.must("cuMemFree", filled(cuda, 1, 32 * MIB))
    assert report("suspend", cuda.pid, "--keep-context", "--timeout", "5s")["bytes"] == 0


def test_resetting_another_gpu_leaves_an_export_an_obstacle(fake, peer):
    cuda = peer((COMMAND, "run", "--legacy-ipc", "--"))
    block = filled(cuda, 1)
    cuda.use_gpu(1)
    cuda.ipc_handle(block)
    cuda.must("cuDevicePrimaryCtxReset", 1)
    assert "uses a legacy CUDA IPC handle" in failure("suspend", cuda.pid)


@pytest.mark.parametrize("are_peers", [False, True])
def test_opened_memory_is_copied_to_another_gpu(fake, peer, monkeypatch, are_peers):
    if are_peers:
        monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    exporter, cuda = peer(), peer()
    _, opened = cuda.open_handle(exporter.ipc_handle(filled(exporter, 1)))
    owner = cuda.evaluate("cuda.context")
    cuda.use_gpu(1)
    assert (cuda.call("cuCtxEnablePeerAccess", owner, 0) == 0) == are_peers
    target = filled(cuda, 2)
    assert cuda.call("cuMemcpyAsync", target, opened, 2, 0) == 0
    assert cuda.read(target) == [1, 1, 2, 2]


@pytest.mark.parametrize("allocate", [("cuMemAlloc", MIB), ("cuMemAllocAsync", MIB, 0)])
def test_an_allocation_that_fits_does_not_wait_for_a_queued_free(
    driver, peer, monkeypatch, allocate
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    cuda = peer()
    stream, block = cuda.stream(), cuda.make(*allocate)
    cuda.must("cuCtxSynchronize")
    cuda.occupy(stream, 3)
    cuda.must("cuMemFreeAsync", block, stream)
    cuda.make("cuMemAlloc", 64 * MIB)
    assert cuda.is_busy(stream)


def test_a_suspension_is_not_taken_for_a_reset(driver, peer):
    """vramp knows a reset by the context's id."""
    cuda = peer()
    ask = "[cuda.must('cuCtxGetId', cuda.context, byref(found := c_uint64())), found.value]"
    before = cuda.evaluate(ask)
    cycle(cuda)
    assert cuda.evaluate(ask) == before


def test_a_free_in_order_gives_its_memory_back_once_the_stream_gets_there(driver, peer):
    cuda = peer()
    stream, block = cuda.stream(), cuda.make("cuMemAlloc", 256 * MIB)
    cuda.must("cuMemsetD8Async", block, 1, 4096, stream)
    cuda.must("cuMemFreeAsync", block, stream)
    before = cuda.free_memory()
    cuda.must("cuStreamSynchronize", stream)
    assert cuda.free_memory() - before >= 128 * MIB


def test_an_allocation_waits_for_a_queued_free_that_makes_its_room(fake, peer):
    fake.set_free(100 * MIB)
    cuda = peer()
    stream, block = cuda.stream(), cuda.make("cuMemAlloc", 60 * MIB)
    cuda.occupy(stream)
    cuda.must("cuMemFreeAsync", block, stream)
    assert cuda.read(filled(cuda, 1, 60 * MIB)) == [1] * 4


def test_synchronous_memops_are_set_for_the_context(driver, peer):
    cuda = peer()
    block = filled(cuda, 1)
    cuda.evaluate(f"cuda.must('cuPointerSetAttribute', byref(c_int(1)), 6, {block})")
    assert cuda.make("cuCtxGetFlags") & 0x80


def own_mapping(cuda, size=2 * MIB):
    """The handle of new virtual memory, which is mapped."""
    handle = cuda.evaluate(f"cuda.make('cuMemCreate', {size}, integers(1, 0, 1, 0), 0)")
    address = cuda.make("cuMemAddressReserve", size, 0, 0, 0)
    cuda.must("cuMemMap", address, size, 0, handle, 0)
    cuda.evaluate(f"cuda.must('cuMemSetAccess', {address}, {size}, integers(1, 0, 3), 1)")
    return handle


def test_handles_reach_the_driver_in_each_position_after_a_suspension(fake, peer):
    """The fake aborts at a handle that is not live, as one from before the suspension may be."""
    cuda = peer()
    handles = [own_mapping(cuda) for _ in range(3)]
    cycle(cuda)
    for handle in handles:
        entry = struct.pack("<56xIIQ24x", 1, 0, handle)
        assert cuda.evaluate(f"cuda.call('cuMemMapArrayAsync', {entry!r}, 1, 0)") == 0
    assert "virtual memory that is not mapped exactly once" in cycle(cuda)["notes"][0]
    for handle in handles:
        bind = f"cuda.library.cuMulticastBindMem_v2(0, 0, 0, c_uint64({handle}))"
        assert cuda.evaluate(bind) == 0
    assert "uses a multicast object" in failure("suspend", cuda.pid)


def test_a_recapture_is_not_interrupted(fake, peer):
    cuda = peer()
    stream = cuda.stream()
    cuda.must("cuStreamBeginRecaptureToGraph", stream, 0)
    assert "a graph capture to end" in failure("suspend", cuda.pid, "--timeout", "50ms")


def test_an_unknown_version_of_a_function_is_passed_on_and_forbids_suspension(fake, peer):
    for call in "cuda.library.cuMemFree_v9({})", "cuda.call('cuMemFree', {}, version=99000)":
        cuda = peer()
        block = filled(cuda, 1)
        cuda.evaluate("cuda.must('cuCtxSynchronize', version=99000)")
        cycle(cuda)
        assert cuda.evaluate(call.format(f"c_uint64({block})")) == 0
        assert cuda.read(block) == [1] * 4
        assert "this release cannot follow" in failure("suspend", cuda.pid)
