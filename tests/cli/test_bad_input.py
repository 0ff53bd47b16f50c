"""Each of these exits 1, names the file and the cause, and leaves nothing behind."""

import json
import os
import pickle
import re
import signal
import zipfile

import pytest

from harness import (
    MIB,
    eventually,
    failure,
    file_bytes,
    gpu_memory_in_use,
    is_transferring,
    keepers,
    names,
    report,
    run,
    start,
    write_model,
    write_sparse_model,
)


def u8(begin, end):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}


BAD_FILES = {
    "truncated": file_bytes({"w": u8(0, 100)}, bytes(60)),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "HTML": b"<!DOCTYPE html>\n<html><title>403 Forbidden</title></html>",
    "convert it to safetensors": pickle.dumps({"w": [1.0]}),
    "overlap": file_bytes({"a": u8(0, 4), "b": u8(2, 6)}, bytes(6)),
    "overflows": file_bytes({"w": {"dtype": "F64", "shape": [2**62], "data_offsets": [0, 0]}}),
    "past the limit": (10**8 + 1).to_bytes(8, "little") + b"{}",
    "nested deeper": file_bytes(b'{"w":{"extra":' + b"[" * 10**6),
}


def assert_nothing_is_left():
    assert names() == []
    eventually(lambda: not keepers())


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file(tmp_path, cause):
    path = tmp_path / "model.safetensors"
    path.write_bytes(BAD_FILES[cause])
    for arguments in (["load", path], ["load", tmp_path], ["inspect", path]):
        assert cause in failure(*arguments).partition(str(path))[2]
    assert_nothing_is_left()


def test_a_torch_checkpoint_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        assert re.search("pytorch_model.bin' is a pickle.*\n.*convert", failure("load", path))
    assert not (tmp_path / "unpickled").exists()


def test_an_index_that_its_shards_do_not_match(tmp_path):
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    write_model(tmp_path / "one.safetensors", {"a": b"a"})
    assert "two.safetensors' is missing" in failure("load", tmp_path)
    write_model(tmp_path / "two.safetensors", {"c": b"c"})
    assert "two.safetensors' lacks tensor 'b'" in failure("load", tmp_path)
    assert_nothing_is_left()


def test_a_model_larger_than_free_memory(tmp_path, command_device):
    path = write_sparse_model(tmp_path / "huge.safetensors", 2**42)
    message = failure("load", path, "--device", command_device)
    assert re.search(
        rf"huge.safetensors.*needs 4.0 TiB on {command_device} and [\d.]+ .iB is free", message
    )
    assert_nothing_is_left()


@pytest.fixture
def frozen_load(tmp_path, command_device, request):
    """A load that is stopped in the middle of its transfer, and its file."""
    on_gpu = "gpu" in request.fixturenames
    before = gpu_memory_in_use() if on_gpu else 0
    path = write_sparse_model(tmp_path / "slow.safetensors", 1000 * MIB)
    slow = {**os.environ, "VRAMP_THREADS": "1", "VRAMP_READ": "buffered"}
    with start("load", path, "--device", command_device, env=slow) as load:
        eventually(lambda: is_transferring(load.pid), pause=0)
        load.send_signal(signal.SIGSTOP)
        assert names() == []
        yield load, path
        load.kill()
    assert_nothing_is_left()
    if on_gpu:
        eventually(lambda: gpu_memory_in_use() < before + 100 * MIB)


def let_it_fail(load):
    load.send_signal(signal.SIGCONT)
    output, message = load.communicate()
    assert (load.returncode, output) == (1, b"")
    return message.decode()


def test_a_file_that_shrinks_mid_read(frozen_load):
    load, path = frozen_load
    os.truncate(path, 900 * MIB)
    assert f"{path}' shrank" in let_it_fail(load)


def test_ctrl_c_mid_load(frozen_load):
    load, path = frozen_load
    load.send_signal(signal.SIGINT)
    assert f"{path}': interrupted" in let_it_fail(load)


def test_kill_9_mid_load_passes_the_turn_to_a_waiting_load(frozen_load, tmp_path):
    load, _ = frozen_load
    other = write_model(tmp_path / "other.safetensors", {"w": b"x"})
    with start("load", other, "--name", "slow", "--device", "host") as waiting:
        load.kill()
        assert waiting.wait() == 0
    assert [(bundle["bytes"], bundle["generation"]) for bundle in report("ls")] == [(1, 1)]
    run("drop", "slow")
