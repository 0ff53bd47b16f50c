"""Shared objects from Python."""

import asyncio
import ctypes
import select
import signal
import subprocess
import sys
import threading
import time

import numpy
import pytest
import torch

import vramp
import vramp.torch
from harness import ROOT, names, python


def torch_device(device):
    return "cpu" if device == "host" else device


def test_a_buffer_is_an_array_in_another_process(device):
    with vramp.SharedBuffer.create(
        "b", (2, 3), torch.float32, device, lifetime="until_dropped"
    ) as buffer:
        assert torch.from_dlpack(buffer).fill_(2).sum().item() == 12
    script = "import torch, vramp; print(torch.from_dlpack(vramp.SharedBuffer.open('b')).tolist())"
    assert python(script) == f"{[[2.0] * 3] * 2}\n"
    with pytest.raises(vramp.Error, match=r"F32 \[2, 3\].*not of I32 \[6\]"):
        vramp.SharedBuffer.open("b", 6, numpy.int32)
    with pytest.raises(vramp.Error, match="closed"):
        torch.from_dlpack(buffer)
    vramp.drop("b")
    with pytest.raises(vramp.NotFoundError):
        vramp.SharedBuffer.open("b")


def test_as_tensor_takes_the_types_that_dlpack_may_not(device):
    buffer = vramp.SharedBuffer.create("b", (2, 1), torch.float8_e4m3fn, device)
    tensor = vramp.torch.as_tensor(buffer)
    assert (tensor.dtype, tensor.shape) == (torch.float8_e4m3fn, (2, 1))
    assert tensor.data_ptr() == buffer.tensor.data_ptr()


def test_an_array_keeps_its_buffer_open():
    with vramp.SharedBuffer.create("b", 4, "U8", "host", others="read") as buffer:
        written, seen = numpy.asarray(buffer), numpy.asarray(vramp.SharedBuffer.open("b"))
    written[:] = 5
    assert (seen.tolist(), seen.flags.writeable, names()) == ([5] * 4, False, ["b"])
    del written, seen
    assert names() == []


def test_a_torch_tensor_is_published_from_inside_its_allocation(gpu):
    whole = torch.arange(100, device="cuda")
    script = """
import torch, vramp
print(torch.from_dlpack(vramp.SharedBuffer.open("t")).neg_().tolist())
"""
    with vramp.SharedBuffer.publish("t", whole[41:44]):
        assert python(script) == "[-41, -42, -43]\n"
    assert (whole[40:45].tolist(), names()) == ([40, -41, -42, -43, 44], [])


def test_an_event_orders_torchs_streams_in_two_processes(gpu):
    script = """
import torch, vramp
source, event = torch.from_dlpack(vramp.SharedBuffer.open("b")), vramp.SharedEvent.open("e")
source.sum().item()
event.record(None)
with torch.cuda.stream(stream := torch.cuda.Stream()):
    event.wait(stream, 2)
    print(event.done(), source.sum().item())
"""
    buffer, stream = vramp.SharedBuffer.create("b", 100, "I64", "cuda"), torch.cuda.Stream()
    with vramp.SharedEvent.create("e") as event, torch.cuda.stream(stream):
        target = torch.from_dlpack(buffer).fill_(1)
        other = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
        event.synchronize(1)
        torch.cuda._sleep(2 * 10**9)
        target.fill_(7)
        event.record(stream)
        assert other.communicate()[0] == b"False 700\n"


@pytest.mark.parametrize("stream_ordered", [False, True])
def test_slots_are_arrays_on_the_current_stream(device, stream_ordered):
    writer = vramp.ChannelWriter.create("c", (2, 2), "F32", device, stream_ordered=stream_ordered)
    reader = vramp.ChannelReader.open("c", (2, 2), torch.float32)
    side = torch.cuda.Stream() if device != "host" else None
    with torch.cuda.stream(side), writer.borrow() as draft:
        if side:
            torch.cuda._sleep(10**8)
        torch.from_dlpack(draft).fill_(3)
    with pytest.raises(ZeroDivisionError), writer.borrow():
        _ = 1 / 0
    writer.write(torch.ones(3, device=torch_device(device)))
    writer.write(b"odd")
    writer.close()
    found = [(one.info.sequence, torch.from_dlpack(one).tolist()) for one in reader]
    assert found == [(1, [[3, 3], [3, 3]]), (2, [1, 1, 1]), (3, list(b"odd"))]


def test_errors_leave_the_message_and_the_slot(device):
    with vramp.ChannelWriter.create("c", 4, device=device) as writer:
        reader, target = vramp.ChannelReader.open("c"), bytearray(4)
        with pytest.raises(TimeoutError):
            reader.borrow(timeout=0.01)
        draft = writer.borrow()
        with pytest.raises(vramp.Error, match="does not fit"):
            draft.publish(5)
        draft.discard()
        writer.write(b"abcd")
        with pytest.raises(vramp.Error, match="It is still there"):
            reader.read(bytearray(3))
        info = reader.read(target)
    assert (target, *info[:3]) == (b"abcd", 4, 1, 0)
    assert 0 <= time.monotonic() - info.time < 60
    for misuse in (draft.publish, writer.borrow):
        with pytest.raises(vramp.Error, match="closed"):
            misuse()


def test_an_array_outlives_its_channel():
    with vramp.ChannelWriter.create("c", 2, device="host") as writer, writer.borrow() as draft:
        array = numpy.asarray(draft)
    array[:] = 1
    assert (array.sum(), names()) == (2, [])


def test_an_array_keeps_its_message_and_a_loop_its_last_one():
    writer = vramp.ChannelWriter.create("c", 1, "I32", "host", slots=1)
    reader = vramp.ChannelReader.open("c")
    with pytest.raises(vramp.Error, match="carries I32, and the array is F32"):
        writer.write(numpy.ones(1, numpy.float32))
    writer.write(numpy.ones(1, numpy.int32))
    array = numpy.from_dlpack(reader.borrow())
    assert writer.try_borrow() is None
    del array
    writer.write(b"1234")
    assert next(iter(reader)).tensor.tobytes() == b"1234"
    assert (writer.try_borrow(), reader.try_borrow()) == (None, None)
    assert writer.try_borrow()


def test_a_crash_is_a_death_that_no_later_close_hides():
    barrier, event = vramp.Barrier.create("b", 2), vramp.SharedEvent.create("e")
    follower = vramp.SharedEvent.open("e")
    python(
        "import vramp; b, e = vramp.Barrier.open('b'), vramp.SharedEvent.open('e'); 1/0", status=1
    )
    writer, reader = (
        vramp.ChannelWriter.create("c", 1, device="host"),
        vramp.ChannelReader.open("c"),
    )
    with pytest.raises(ZeroDivisionError), writer:
        _ = 1 / 0
    vramp.ChannelWriter.create("c", 1, device="host").close()
    waits = barrier.wait, lambda: event.synchronize(1), lambda: follower.synchronize(1)
    for wait in (*waits, lambda: list(reader)):
        with pytest.raises(vramp.PeerDiedError):
            wait()


def test_closing_ends_the_waits_of_other_threads_and_tasks():
    async def close_meanwhile(reader):
        asyncio.get_running_loop().call_later(0.05, reader.close)
        await reader.borrow_async()

    with vramp.ChannelWriter.create("c", 1, device="host"):
        with pytest.raises(vramp.Error, match="lifetime"):
            vramp.ChannelWriter.create("c", 1, device="host", lifetime="until_dropped")
        with pytest.raises(vramp.Error, match="closed"):
            asyncio.run(close_meanwhile(vramp.ChannelReader.open("c")))
        reader = vramp.ChannelReader.open("c")
        threading.Timer(0.05, reader.close).start()
        with pytest.raises(vramp.Error, match=r"interrupted|closed"):
            reader.borrow()


def test_poll_and_asyncio():
    writer = vramp.ChannelWriter.create("c", 1, device="host", slots=1)
    reader = vramp.ChannelReader.open("c")
    assert select.select([reader, writer], [], [], 0)[0] == [writer]

    async def produce():
        with writer:
            for number in range(20):
                with await writer.borrow_async() as draft:
                    numpy.asarray(draft)[0] = number

    async def consume():
        return [numpy.asarray(one)[0] async for one in reader]

    async def both():
        return await asyncio.gather(consume(), produce())

    assert asyncio.run(both())[0] == list(range(20))


def test_a_barrier_between_threads():
    with vramp.Barrier.create("b", 2) as barrier:
        other = threading.Thread(target=vramp.Barrier.open("b").wait)
        other.start()
        barrier.wait(60)
        other.join()
        barrier.cancel()
        with pytest.raises(vramp.Error, match="canceled"):
            barrier.wait()
        barrier.reset()
        with pytest.raises(vramp.TimedOutError):
            barrier.wait(0)


@pytest.mark.parametrize("spin", [False, True])
def test_ctrl_c_ends_a_wait(spin):
    with vramp.ChannelWriter.create("c", 1, device="host"):
        reader = vramp.ChannelReader.open("c", spin=spin)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            reader.borrow(timeout=60)


def test_the_pipeline_example():
    script = [sys.executable, ROOT / "examples/pipeline/pipeline.py"]
    roles = "controller", "model", "camera"
    started = [subprocess.Popen([*script, role], stdout=subprocess.PIPE) for role in roles]
    printed = [process.communicate()[0] for process in started]
    assert [process.returncode for process in started] == [0, 0, 0]
    assert printed[0] == b"after 40 frames the spot is at [240, 624]\n"


@pytest.mark.parametrize(
    ("slot", "array", "is_taken"),
    [
        (((3, 4, 5), "F32"), ((3, 4, 5), "u1"), False),
        (((3, 4, 5), "F32"), ((4, 5, 3), "f4"), False),
        (((3, 4, 5), "F32"), ((3, 20), "f4"), False),
        (((3, 4, 5), "F32"), (60, "i4"), False),
        (((3, 4, 5), "U8"), ((4, 5, 3), "u1"), False),
        (((3, 4, 5), "U8"), ((1, 3), "f4"), False),
        (((3, 4, 5), "F32"), ((2, 4, 5), "f4"), True),
        (((3, 4, 5), "F32"), (60, "f4"), True),
        (((3, 4, 5), "F32"), (240, "u1"), True),
        ((240, "U8"), ((4, 5, 3), "f4"), True),
        (((3, 4, 5), "U8"), (15, "f4"), True),
    ],
)
def test_an_array_must_be_of_the_channels_type_and_shape(slot, array, is_taken):
    writer = vramp.ChannelWriter.create("c", *slot, "host")
    reader, sent, received = vramp.ChannelReader.open("c"), numpy.ones(*array), numpy.zeros(*array)
    if is_taken:
        writer.write(sent)
        reader.read(received)
        assert received.tolist() == sent.tolist()
        return
    for call in (writer.write, reader.read):
        with pytest.raises(vramp.Error, match=r"carries .*, and the array") as raised:
            call(sent)
        assert raised.value.code == "wrong_type"


@pytest.mark.parametrize("take", [vramp.torch.as_tensor, torch.from_dlpack])
def test_copies_of_frames_can_be_kept_and_written_to(device, take):
    writer = vramp.ChannelWriter.create("c", (2, 2), "I64", device, slots=1)
    readers, kept = [vramp.ChannelReader.open("c") for _ in "ab"], []
    for number in (1, 2):
        writer.write(numpy.full((2, 2), number))
        for reader in readers:
            with reader.borrow() as frame:
                kept.append(take(frame, copy=True).mul_(10))
    assert [frame.tolist() for frame in kept] == [[[n, n], [n, n]] for n in (10, 10, 20, 20)]


def test_the_host_sees_a_stream_ordered_message_whole(command_device, tmp_path):
    script = """
import sys, numpy, vramp
device, size = sys.argv[1], 2**25
writer = vramp.ChannelWriter.create("c", size, "U8", device, stream_ordered=True)
reader, streams = vramp.ChannelReader.open("c"), [vramp.Stream(device) for _ in "abc"]
for use in ("tobytes", "dlpack"):
    with vramp.File(sys.argv[2]) as file, writer.borrow(streams[0]) as draft:
        reading = file.read_async(draft.tensor, stream=streams[0])
    with reader.borrow(streams[1]) as frame:
        if use == "tobytes":
            print(frame.tensor.tobytes()[-1])
        elif device == "host":
            print(numpy.from_dlpack(frame)[-1])
        else:
            frame.__dlpack__(stream=streams[2].native_handle())
            frame.tensor._call_before_use(lambda _: None)
            print(frame.tensor.tobytes()[-1])
"""
    (tmp_path / "sevens").write_bytes(b"\7" * 2**25)
    assert python(script, command_device, tmp_path / "sevens") == "7\n7\n"


def test_a_frame_may_be_used_on_another_stream_than_its_borrows(gpu):
    writer = vramp.ChannelWriter.create("c", 4, "I64", "cuda", slots=1, stream_ordered=True)
    reader, (writing, borrowing, using) = (
        vramp.ChannelReader.open("c"),
        [torch.cuda.Stream() for _ in "abc"],
    )
    sums = []
    for number in (1, 2):
        with torch.cuda.stream(writing), writer.borrow() as draft:
            torch.cuda._sleep(10**8)
            torch.from_dlpack(draft).fill_(number)
        with reader.borrow(borrowing) as frame, torch.cuda.stream(using):
            slot = torch.from_dlpack(frame)
            sums.append(slot.sum())
            torch.cuda._sleep(10**9)
            sums.append(slot.sum())
    torch.cuda.synchronize()
    assert [one.item() for one in sums] == [4, 4, 8, 8]


def test_buffers_that_have_no_dtype():
    writer = vramp.ChannelWriter.create("c", (2, 3), "F32", "host")
    reader, received = vramp.ChannelReader.open("c"), ctypes.create_string_buffer(24)
    writer.write(((ctypes.c_float * 3) * 2)((1, 2, 3), (4, 5, 6)))
    reader.read(received)
    assert numpy.frombuffer(received, "f4").tolist() == [1, 2, 3, 4, 5, 6]
    for dtype in ("u1", "i4"):
        with pytest.raises(vramp.Error, match="carries F32, and the array is"):
            writer.write(memoryview(numpy.zeros((2, 3), dtype)))
