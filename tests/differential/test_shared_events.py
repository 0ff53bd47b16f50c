"""Interprocess events order the work of several processes, before and after a suspension."""

import json
import sys

import event_peer
import pytest
from driver_calls import NOT_READY
from event_peer import BLOCKING_SYNC
from rank import connect

from harness import COMMAND, eventually, failure, report, run
from suspension_harness import states

INVALID_CONTEXT, INVALID_HANDLE, NOT_SUPPORTED, CAPTURE_UNSUPPORTED = 201, 400, 801, 900


@pytest.fixture
def party(peer):
    def party(*options, under_vramp=True, **settings):
        prefix = (COMMAND, "run", *options, "--") if under_vramp else ()
        return peer(prefix, script=event_peer.__file__, **settings)

    return party


class Tensor:
    """A buffer and an event that two processes share."""

    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        own, others = connect(sender, receiver, "legacy")
        event = sender.event()
        self.handle = sender.event_handle(event)
        result, opened = receiver.open_event(self.handle)
        assert result == 0
        self.own, self.others, self.event, self.opened = own, others, event, opened
        self.byte = 0

    def check(self):
        """Each end in turn writes behind a stream that is held, and the other waits for that."""
        ends = [(self.sender, self.own, self.event), (self.receiver, self.others, self.opened)]
        for (writer, target, recorded), (reader, source, awaited) in ends, ends[::-1]:
            self.byte += 1
            writer.write_when_released(target, self.byte, recorded)
            assert reader.query(awaited) == NOT_READY
            writer.release_soon()
            assert reader.read_after(awaited, source) == [self.byte] * 4
            assert reader.query(awaited) == 0


def test_events_order_work_as_the_drivers_do(gpu, party):
    Tensor(party(under_vramp=False), party(under_vramp=False)).check()


def test_events_order_work_before_and_after_suspensions(driver, party):
    tensor = Tensor(party(), party())
    for end in tensor.sender, tensor.receiver:
        tensor.check()
        assert len(report("suspend", end.pid)["pids"]) == 2
        run("resume", end.pid)
    tensor.check()


def test_the_calls_of_torch_multiprocessing_with_a_suspension_in_flight(driver, party):
    sender, receiver = party(), party()
    own = sender.buffer("legacy")
    memory_handle, event = sender.ipc_handle(own), sender.event(BLOCKING_SYNC)
    sender.write_when_released(own, 5, event)
    _, opened = receiver.open_event(sender.event_handle(event))
    receiver.must("cuStreamWaitEvent", 0, opened, 0)
    receiver.must("cuEventDestroy", opened)
    sender.release_soon()
    _, others = receiver.open_handle(memory_handle)
    assert len(report("suspend", receiver.pid)["pids"]) == 2
    run("resume", receiver.pid)
    assert receiver.read(others) == [5] * 4


def test_an_interprocess_event_that_is_not_shared_is_no_obstacle(driver, party):
    cuda = party()
    event = cuda.event()
    cuda.must("cuEventRecord", event, 0)
    run("suspend", cuda.pid)
    run("resume", cuda.pid)
    assert cuda.call("cuEventSynchronize", event) == 0


def test_the_host_waits_for_another_processs_record(driver, party):
    tensor = Tensor(party(), party())
    tensor.sender.write_when_released(tensor.own, 5, tensor.event)
    tensor.sender.release_soon()
    tensor.receiver.must("cuEventSynchronize", tensor.opened)
    assert tensor.receiver.read(tensor.others) == [5] * 4


def test_a_later_record_does_not_end_the_wait_for_an_earlier_one(driver, party):
    tensor = Tensor(party(), party())
    receiver, third = tensor.receiver, party()
    tensor.sender.write_when_released(tensor.own, 5, tensor.event)
    receiver.must("cuStreamWaitEvent", 0, tensor.opened, 0)
    _, opened = third.open_event(tensor.handle)
    third.must("cuEventRecord", opened, 0)
    third.must("cuEventSynchronize", opened)
    tensor.sender.release_soon()
    assert receiver.read(tensor.others) == [5] * 4


def test_the_handle_of_a_destroyed_event_never_names_another(fake, party):
    tensor = Tensor(party(), party())
    sender, receiver = tensor.sender, tensor.receiver
    sender.must("cuEventDestroy", tensor.event)
    sender.write_when_released(tensor.own, 5, sender.event())
    result, stale = receiver.open_event(tensor.handle)
    assert [result, receiver.query(stale)] == [0, 0]


def test_a_handle_is_opened_while_its_exporter_is_suspended(driver, party):
    sender, receiver = party(), party()
    sender.ipc_handle(sender.buffer("legacy"))
    handle = sender.event_handle(sender.event())
    assert sender.open_event(handle)[0] == INVALID_CONTEXT
    run("suspend", sender.pid)
    result, opened = receiver.open_event(handle)
    assert [result, receiver.query(opened)] == [0, 0]


def test_a_record_of_a_dead_exporter_is_not_waited_for(fake, party):
    tensor = Tensor(party(), party())
    tensor.sender.write_when_released(tensor.own, 5, tensor.event)
    tensor.sender.end()
    for cuda in tensor.receiver, party():
        assert cuda.open_event(tensor.handle)[0] == INVALID_HANDLE


def test_a_sleeper_answers_for_anothers_record_without_waking(fake, party):
    sender, sleeper = party(), party("--name", "a", "--idle", "200ms")
    own = sender.buffer("legacy")
    sender.ipc_handle(own)
    event = sender.event()
    _, opened = sleeper.open_event(sender.event_handle(event))
    eventually(lambda: fake.states(sleeper.pid) == [2])
    sender.write_when_released(own, 5, event)
    assert sleeper.query(opened) == NOT_READY
    sender.release_soon()
    eventually(lambda: sleeper.query(opened) == 0)
    assert states()["a"] == "asleep"
    assert fake.steps().count("restore") == 0


def test_a_destroyed_event_leaves_its_place_to_the_next(fake, party):
    cuda = party()
    cuda.ipc_handle(cuda.buffer("legacy"))
    slot = slice(48, 56)  # Of a handle's hexadecimal digits.
    slots = set()
    for _ in range(3):
        event = cuda.event()
        slots.add(cuda.event_handle(event)[slot])
        cuda.must("cuEventDestroy", event)
    assert len(slots) == 1
    assert len({cuda.event_handle(cuda.event())[slot] for _ in range(3)}) == 3


def test_events_work_after_a_reset(driver, party):
    tensor = Tensor(party(), party())
    tensor.receiver.must("cuDevicePrimaryCtxReset", 0)
    tensor.receiver.use_gpu(0)
    Tensor(tensor.sender, tensor.receiver).check()


def test_an_event_on_one_gpu_does_not_start_another_that_was_reset(fake, party):
    cuda = party()
    cuda.ipc_handle(cuda.buffer("legacy"))
    cuda.must("cuEventRecord", first := cuda.event(), 0)
    cuda.must("cuEventSynchronize", first)
    cuda.move_to(1)
    cuda.must("cuDevicePrimaryCtxReset", 0)
    cuda.must("cuEventRecord", second := cuda.event(), 0)
    cuda.must("cuEventSynchronize", second)
    assert [cuda.has_context(0), cuda.has_context(1)] == [False, True]


def test_a_use_that_the_other_process_would_miss_is_refused(fake, party, tmp_path):
    with (tmp_path / "errors").open("w") as errors:
        tensor = Tensor(party(stderr=errors), party())
    cuda, stream = tensor.sender, tensor.sender.stream()
    assert cuda.call("cuCtxRecordEvent", 0, tensor.event) == NOT_SUPPORTED
    cuda.must("cuStreamBeginCapture", stream, 0)
    assert cuda.call("cuEventRecord", tensor.event, stream) == CAPTURE_UNSUPPORTED
    assert cuda.call("cuStreamWaitEvent", stream, tensor.event, 0) == CAPTURE_UNSUPPORTED
    assert (tmp_path / "errors").read_text().count("vramp run --legacy-ipc") == 3


@pytest.mark.parametrize("options", [[], ["--legacy-ipc"]])
def test_an_event_that_a_process_outside_may_open_stays_the_drivers(driver, party, options):
    inside, outside = party(*options), party(under_vramp=False)
    if options:
        other = party()
        assert inside.open_handle(other.ipc_handle(other.buffer("legacy")))[0] == 0
    event = inside.event()
    assert outside.open_event(inside.event_handle(event))[0] == 0
    message = failure("suspend", inside.pid)
    assert "a CUDA event that it shares" in message
    assert "make the event after its first cudaIpcGetMemHandle" in message
    run("suspend", inside.pid, "--keep-context")


def test_a_tree_that_shares_an_event_is_saved(driver, images):
    running = images.start(command=(sys.executable, event_peer.__file__, "tree"))
    assert running.ask("") == "1"
    images.save()
    restored = images.restore()
    assert [restored.ask("") for _ in range(2)] == ["2", "3"]


class Savable:
    """An EventPeer that the fixture `images` starts, saves and restores."""

    def __init__(self, images):
        self.images = images
        self.program = images.start(command=(sys.executable, event_peer.__file__, "alone"))
        self.pid = self.program.pid

    def save_and_restore(self):
        self.images.save()
        self.program = self.images.restore()

    def __getattr__(self, method):
        return lambda *arguments: json.loads(self.program.ask(json.dumps([method, *arguments])))


@pytest.mark.parametrize("is_sender", [False, True])
def test_a_restored_process_shares_new_events_with_an_old_peer(fake, images, party, is_sender):
    saved = Savable(images)
    ends = (saved, party()) if is_sender else (party(), saved)
    earlier = Tensor(*ends)
    earlier.check()
    earlier.receiver.must("cuIpcCloseMemHandle", earlier.others)
    earlier.sender.must("cuMemFree", earlier.own)
    saved.save_and_restore()
    Tensor(*ends).check()
