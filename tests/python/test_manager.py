import pickle
from pathlib import Path

import numpy as np
import pytest

import vramp
from harness import BUILD, MIB, python, write_model

# An installation is for the life of the process, so those tests have their own.
PRELUDE = """
import sys, threading, pytest, vramp
from vramp import InstallationCause as Cause, InstallationRetry as Retry
from vramp import InstallationStatus as Status
device, MIB = sys.argv[1], 2**20
identity = vramp.InstallationIdentity(b"o" * 16, 3, b"p" * 16)
options = vramp.ManagerOptions(8 * MIB, vramp.OwnPool(2 * MIB, 16 * MIB))
manager = vramp.Manager(device)
"""


def in_new_process(script, device):
    return python(PRELUDE + script, device)


def test_a_buffer_is_freed_with_its_last_reference(device):
    manager = vramp.Manager(device)
    before = manager.statistics().live
    buffer = vramp.Buffer(1000, device, vramp.Stream(device))
    assert (buffer.nbytes, buffer.device, buffer.data_ptr() % 256) == (1000, device, 0)
    assert manager.statistics().live == before + 1024
    del buffer
    assert manager.statistics().live == before
    assert vramp.Buffer(0, device).data_ptr() == 0


def test_an_array_keeps_its_buffer_and_parks_with_its_tag(tmp_path):
    manager = vramp.Manager("cpu")
    array = np.from_dlpack(vramp.Buffer(3 * MIB, "host", vramp.Stream("host"), tag="é\n"))
    expected = array[:] = np.random.default_rng(0).integers(256, size=len(array), dtype=np.uint8)
    for folder in (None, tmp_path):
        manager.park("é\n", folder)
        assert manager.statistics().tags["é\n"] == vramp.TagStatistics(3 * MIB, 3 * MIB, 0, True)
        with pytest.raises(vramp.Error, match=r"tag 'é\\x0a' is parked") as caught:
            manager.allocate(1, tag="é\n")
        assert caught.value.code == "parked"
        manager.wake("é\n")
        assert np.array_equal(array, expected)
    manager.discard("é\n")
    manager.wake("é\n")
    assert not array.any()
    del array
    assert manager.statistics().tags["é\n"].live == 0


def test_bad_arguments_are_named(device):
    manager = vramp.Manager(device)
    for size in (-1, 2**64):
        with pytest.raises(vramp.Error, match="a size must be from 0"):
            manager.allocate(size)
    with pytest.raises(vramp.OutOfMemoryError, match="the device is full") as caught:
        manager.allocate(2**64 - 1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.needed, copy.limit) == (2**64 - 1, vramp.Limit.DEVICE)
    with pytest.raises(TypeError, match="str is not a stream"):
        manager.allocate(1, "default")
    with pytest.raises(vramp.NotFoundError, match="cannot park tag 'typo'"):
        manager.park("typo")
    with pytest.raises(TypeError, match="needs allocate and deallocate"):
        vramp.set_current_resource(device, object())

    address = manager.allocate(1)
    manager.deallocate(address)
    with pytest.raises(vramp.Error, match=f"cannot free {address:#x}: .* freed already"):
        manager.deallocate(address)


def test_a_reservation_gives_back_what_is_left(device):
    manager = vramp.Manager(device)
    before = manager.statistics().live
    with manager.reserve(MIB) as reservation:
        buffer = vramp.Buffer(1000, resource=reservation)
        assert (buffer.device, reservation.remaining) == (device, MIB - 1024)
    assert (manager.statistics().live, reservation.remaining) == (before + 1024, 0)
    del buffer
    assert manager.statistics().live == before


def test_one_tensor_of_a_model_does_not_hold_the_rest(tmp_path, device):
    manager = vramp.Manager(device)
    before = manager.statistics().live
    tensors = {"a": bytes(3 * MIB), "bias": b"small", "z": bytes(3 * MIB)}
    bias = vramp.load_file(write_model(tmp_path / "m.safetensors", tensors), device)["bias"]
    assert manager.statistics().live == before + 256
    assert bias.tobytes() == b"small"


def test_installing_and_reusing(command_device):
    script = """
class Cache:
    def evict(self, failure): ...
cache, outcomes = Cache(), []
earlier = vramp.Buffer(100, device)
assert vramp.installation_state(device) == vramp.InstallationState(
    0, Status.UNINSTALLED, Retry.INSTALLABLE, Cause.NONE, None, None, None, False, False, False)
for bad in (dict(identity=identity), dict(options=vramp.ManagerOptions(1, vramp.OwnPool(2)))):
    with pytest.raises(vramp.Error, match="cannot install"):
        vramp.install(device, **bad)
with pytest.raises(ValueError, match="16 bytes"):
    vramp.install(device, on_failure=print, identity=vramp.InstallationIdentity(b"", 0, b""))

def race():
    reply = vramp.install(device, options, on_failure=cache.evict, identity=identity)
    outcomes.append(reply.outcome.value)
threads = [threading.Thread(target=race) for _ in range(32)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert sorted(outcomes) == ["installed"] + 31 * ["reused"]

with pytest.raises(vramp.InstallationRefusedError, match="another failure callback") as caught:
    vramp.install(device, options, on_failure=Cache().evict, identity=identity)
assert caught.value.state.cause is Cause.CALLBACK_BINDING_MISMATCH
assert vramp.installation_state(device) == vramp.InstallationState(
    0, Status.OWNED, Retry.REUSABLE, Cause.NONE, options, identity, 1, True, True, False)
"""
    in_new_process(script, command_device)


def test_the_failure_callback(command_device):
    script = """
cache, told, unraisable = [vramp.Buffer(6 * MIB, device)], [], []
sys.unraisablehook = unraisable.append
def evict(failure):
    told.append(failure)
    return cache.pop() is not None
vramp.install(device, options, on_failure=evict, identity=identity)
kept = vramp.Buffer(4 * MIB, device)
limit = vramp.Limit.HARD_LIMIT
assert told == [vramp.AllocationFailure(device, 4 * MIB, 6 * MIB, 6 * MIB, limit, 0)]

with pytest.raises(vramp.OutOfMemoryError, match="hard limit of 8.0 MiB leaves 4.0 MiB") as caught:
    vramp.Buffer(5 * MIB, device)
assert (caught.value.limit, caught.value.available) == (limit, 4 * MIB)
assert [event.exc_type for event in unraisable] == [IndexError]
assert vramp.installation_state(device).status is Status.CALLBACK_PANICKED
"""
    in_new_process(script, command_device)


def test_ctrl_c_in_the_failure_callback_is_no_panic():
    script = """
def interrupted(failure):
    raise KeyboardInterrupt
vramp.install(device, options, on_failure=interrupted, identity=identity)
with pytest.raises(KeyboardInterrupt):
    manager.allocate(9 * MIB)
assert vramp.installation_state(device).status is Status.OWNED
"""
    in_new_process(script, "host")


def test_a_parked_buffer_is_not_exported():
    buffer = vramp.Buffer(1, "host", tag="exported")
    vramp.Manager("host").discard("exported")
    with pytest.raises(vramp.Error, match="is parked"):
        np.from_dlpack(buffer)


def test_a_resource_written_in_python(command_device):
    script = """
class Logging:
    calls, answer = [], vramp.Handover.NOT_NOW
    def allocate(self, nbytes, stream=None):
        self.calls.append(nbytes)
        return manager.allocate(nbytes, stream)
    def deallocate(self, address, stream=None, *, nbytes=0):
        self.calls.append(-nbytes)
        manager.deallocate(address, stream)
    def hand_over(self):
        return self.answer
logging = Logging()
assert vramp.set_current_resource(device, logging) == manager
assert vramp.current_resource(device) is logging
buffer = vramp.Buffer(5, device)

from_cpp = vramp._core.current_resource(device)
from_cpp.deallocate(from_cpp.allocate(7, None), 7, vramp.Stream(device)._native)
with pytest.raises(vramp.OutOfMemoryError):
    from_cpp.allocate(2**60, None)

with pytest.raises(vramp.InstallationRefusedError) as caught:
    vramp.install(device, on_failure=print, identity=identity)
assert caught.value.state.retry is Retry.RETRYABLE
logging.answer = vramp.Handover.GRANTED
assert vramp.install(device, on_failure=print, identity=identity).state.status is Status.OWNED
del buffer
assert logging.calls == [5, 7, -7, 2**60, -5]
"""
    in_new_process(script, command_device)


def test_exit_with_blocks_a_callback_and_busy_threads(command_device):
    script = """
vramp.install(device, options, on_failure=lambda failure: True)
stream = vramp.Stream(device)
kept = [vramp.Buffer(100, device, stream, tag=tag) for tag in (None, "w")], manager.reserve(100)
manager.park("w")
started = threading.Event()
def churn():
    while True:
        vramp.Buffer(100, device, stream)
        with pytest.raises(MemoryError):
            manager.allocate(9 * MIB)
        started.set()
threading.Thread(target=churn, daemon=True).start()
started.wait()
print("bye")
"""
    assert in_new_process(script, command_device) == "bye\n"


def test_a_profiler_sees_the_slow_paths(monkeypatch):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(BUILD / "fake-driver/libfake_profiler.so"))
    script = """
buffer = vramp.Buffer(1, device, tag="w")
manager.park("w"), manager.wake("w"), manager.trim()
"""
    names = ["grow", "park", "wake", "wait for freed memory", "trim"]
    assert in_new_process(script, "host") == "".join(f"vramp: {name} {{\n}}\n" for name in names)


@pytest.mark.parametrize("change", ["nothing", "the file", "the tensor"])
def test_a_parked_tag_leaves_its_weights_in_their_file(tmp_path, change):
    content = bytearray(np.random.default_rng(0).bytes(5 * MIB + 3))
    path = write_model(tmp_path / "w.safetensors", {"small": b"abc", "large": content})
    manager, tag = vramp.Manager("host"), f"weights: {change}"
    tensors = vramp.load_file(path, "host", tag=tag)
    if change == "the tensor":
        np.from_dlpack(tensors["large"])[-1] = content[-1] = content[-1] ^ 1
    manager.park(tag, tmp_path)
    open_files = [one for one in Path("/proc/self/fd").iterdir() if one.exists()]
    [copy] = [one for one in open_files if f"{tmp_path}/vramp-parked" in str(one.readlink())]
    assert (copy.stat().st_size > MIB) == (change == "the tensor")
    if change == "the file":
        path.write_bytes(b"")
    manager.wake(tag)
    assert (tensors["small"].tobytes(), tensors["large"].tobytes()) == (b"abc", content)


def test_guarding_a_file_sends_the_program_no_signal(tmp_path):
    script = """
import signal, sys, vramp
tensors = vramp.load_file(sys.argv[1], "host", tag="weights")
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
seen = []
for number in signal.SIGCHLD, signal.SIGIO:
    signal.signal(number, lambda number, frame: seen.append(number))
vramp.Manager("host").park("weights")
open(sys.argv[1], "wb").close()
vramp.Manager("host").wake("weights")
print(seen + list(signal.sigpending()), set(tensors["w"].tobytes()))
"""
    path = write_model(tmp_path / "w.safetensors", {"w": b"\7" * (2 * MIB)})
    assert python(script, path) == "[] {7}\n"
