"""The keeper's promises, between real processes."""

import contextlib
import json
import os
import random
import signal

from harness import (
    MIB,
    eventually,
    failure,
    gpu_memory_in_use,
    keepers,
    names,
    report,
    run,
    start,
    write_model,
    write_sparse_model,
)

OLD = random.Random(1).randbytes(MIB)
NEW = random.Random(2).randbytes(MIB)


@contextlib.contextmanager
def attached(name):
    """A process that stays attached until its output, all of tensor w, is read."""
    with start("cat", name, "w") as cat:
        try:
            cat.stdout.peek(1)
            yield cat
        finally:
            cat.kill()


def kill_keeper():
    [keeper] = keepers()
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: keeper not in keepers())


def test_eight_loads_read_once(tmp_path, command_device):
    path = write_model(tmp_path / "m.safetensors", {"w": OLD * 32})
    loads = [start("load", path, "--device", command_device, "--json") for _ in range(8)]
    results = [json.loads(load.communicate()[0]) for load in loads]
    assert sorted(result["reused"] for result in results) == [False] + [True] * 7
    assert {result["generation"] for result in results} == {1}
    eventually(lambda: len(keepers()) == 1)
    assert run("cat", "m", "w").stdout == OLD * 32


def test_a_user_keeps_its_generation_through_a_change_and_a_drop(tmp_path, command_device):
    path = write_model(tmp_path / "m.safetensors", {"w": OLD * 40})
    run("load", path, "--device", command_device)
    assert b"unchanged" in run("load", path, "--device", command_device).stdout
    with attached("m") as user:
        assert report("ls")[0]["users"] == 1
        write_model(path, {"w": NEW * 40})
        assert report("load", path, "--device", command_device)["generation"] == 2
        assert run("cat", "m", "w").stdout == NEW * 40
        run("drop", "m")
        assert user.stdout.read() == OLD * 40


def test_a_bundle_survives_the_keeper_and_then_its_user(tmp_path, command_device):
    for name in ("kept", "dropped"):
        path = write_model(tmp_path / f"{name}.safetensors", {"w": OLD})
        run("load", path, "--device", command_device)
    with attached("kept") as user, attached("dropped"):
        run("drop", "dropped")
        kill_keeper()
        assert names() == ["kept"]
        assert user.stdout.read() == OLD
    assert run("cat", "kept", "w").stdout == OLD


def test_a_stopped_user_does_not_bring_back_a_dropped_name(tmp_path):
    for name in ("a", "b"):
        run("load", write_model(tmp_path / f"{name}.safetensors", {"w": OLD}), "--device", "host")
    with attached("a") as first, attached("b") as second:
        for user in (first, second):
            user.send_signal(signal.SIGSTOP)
            os.waitpid(user.pid, os.WUNTRACED)
        kill_keeper()
        run("drop", "a")
        for user in (first, second):
            user.send_signal(signal.SIGCONT)
        eventually(lambda: names() == ["b"])
        assert first.stdout.read() == OLD
    assert names() == ["b"]


def test_processes_that_number_gpus_differently_agree(tmp_path, fake_gpus):
    def seeing(gpus):
        return {"env": {**os.environ, "CUDA_VISIBLE_DEVICES": gpus}}

    path = write_model(tmp_path / "m.safetensors", {"w": OLD})
    uuid = report("load", path, "--device", "cuda:1", **seeing("0,1"))["device_uuid"]
    assert report("ls", **seeing("1"))[0]["device"] == "cuda:0"
    assert report("load", path, "--device", "cuda:0", **seeing("1,0"))["reused"]
    assert run("cat", "m", "w", **seeing("1")).stdout == OLD
    assert report("ls", **seeing("0"))[0]["device"] == uuid
    message = failure("cat", "m", "w", **seeing("0"))
    assert uuid in message
    assert "CUDA_VISIBLE_DEVICES" in message
    assert not report("load", path, "--device", "cuda:0", **seeing("0"))["reused"]


def test_gpu_memory_goes_with_the_last_user(tmp_path, gpu):
    size = 3072 * MIB
    before = gpu_memory_in_use()
    path = write_sparse_model(tmp_path / "m.safetensors", size)
    uuid = report("load", path, "--device", "cuda")["device_uuid"]
    by_uuid = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid}
    assert report("load", path, "--name", "alias", env=by_uuid)["reused"]
    eventually(lambda: abs(gpu_memory_in_use() - before - size) < 100 * MIB)
    with attached("m"):
        run("drop", "m")
        run("drop", "alias")
        assert gpu_memory_in_use() - before > size
    eventually(lambda: gpu_memory_in_use() - before < 100 * MIB)
