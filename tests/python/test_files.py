"""File I/O and save_file from Python."""

import fcntl
import gc
import os
import random
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import safetensors
import safetensors.torch
import torch

import vramp
import vramp.torch
from harness import CUFILE_HEADER, GIB, MIB, eventually, over_tmpfs, python

CONTENTS = random.Random(0).randbytes(MIB + 3)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(CONTENTS)
    return tmp_path / "source"


def zeros(size, device):
    return torch.zeros(size, dtype=torch.uint8, device="cpu" if device == "host" else device)


def contents_of(tensor):
    return tensor.cpu().numpy().tobytes()


def test_the_enums_are_those_of_nvidias_header():
    header = CUFILE_HEADER.read_text()
    errors = {
        name: 5000 + int(at) for at, name in re.findall(r"ERR \+ (\d+), +CU_FILE_(\w+)", header)
    }
    assert {error.name: error.value for error in vramp.OpError} == {"SUCCESS": 0, **errors}
    assert len({error.message for error in vramp.OpError}) == len(vramp.OpError)
    numbered = [vramp.Status, vramp.DriverStatusFlags, vramp.DriverControlFlags, vramp.FeatureFlags]
    for member in (m for kind in [*numbered, vramp.FileHandleType, vramp.BatchMode] for m in kind):
        assert (
            int(re.search(rf"FILE_(?:HANDLE_TYPE_)?{member.name} *= *(\w+)", header)[1], 0)
            == member
        )
    in_order = [
        *vramp.SizeTConfigParameter,
        *vramp.BoolConfigParameter,
        *vramp.StringConfigParameter,
    ]
    assert [member.name for member in in_order] == re.findall(r"\tCUFILE_PARAM_(\w+),", header)[:-2]


def test_reading_and_writing(device, source, tmp_path):
    tensor, stream = zeros(2 * MIB, device), vramp.Stream(device)
    with vramp.File(source) as file, vramp.File(tmp_path / "copy", "w", direct=True) as copy:
        assert (file.size, file.engine) == (len(CONTENTS), "vramp")
        assert file.read(tensor[1:101]) == 100
        assert file.read_async(tensor[101:], 100).result() == len(CONTENTS) - 100
        written = copy.write_async(tensor[1 : len(CONTENTS) + 1], 2, stream)
        assert copy.write(b"ab") == 2
    stream.synchronize()
    assert written.done()
    assert (tmp_path / "copy").read_bytes() == b"ab" + CONTENTS
    with pytest.raises(vramp.Error, match="closed"):
        file.read(tensor)


def test_wrong_requests(source):
    file = vramp.File(source)
    for wrong in (b"constant", numpy.zeros(8)[::2], torch.zeros(8)[::2], [0], "text"):
        with pytest.raises(vramp.Error, match="dense"):
            file.read(wrong)
    with pytest.raises(vramp.Error, match="not open for writing") as raised:
        file.write(b"x")
    assert raised.value.op_error is vramp.OpError.INVALID_FILE_OPEN_FLAG
    assert raised.value.code == "invalid_file_open_flag"
    with pytest.raises(vramp.Error, match="'a' is none of"):
        vramp.File(source, "a")
    buffer = bytearray(4)
    vramp.register_buffer(buffer)
    with pytest.raises(vramp.Error, match="registered already"):
        vramp.register_buffer(buffer)
    vramp.deregister_buffer(buffer)
    assert source.read_bytes() == CONTENTS


def test_a_file_on_tmpfs_by_its_descriptor(device):
    fd = os.memfd_create("file")
    file, tensor = vramp.File(fd), zeros(len(CONTENTS), device)
    os.close(fd)
    assert file.write(CONTENTS, 1) == file.read(tensor, 1)
    assert contents_of(tensor) == CONTENTS


def test_more_than_4_gib_at_once(device, tmp_path):
    size, path = 4 * GIB + MIB, tmp_path / "large"
    tensor = torch.empty(size, dtype=torch.uint8, device="cpu" if device == "host" else device)
    marks = torch.arange(0, size, MIB // 4 - 1)
    expected = (marks % 251 + 1).to(torch.uint8)
    tensor[marks] = expected.to(tensor.device)
    with vramp.File(path, "w") as file:
        assert file.write(tensor, 1) == size
        tensor.zero_()
        assert file.read(tensor, 1) == size
    path.unlink()
    assert torch.equal(tensor[marks].cpu(), expected)


@pytest.mark.parametrize("path", ["/proc/self/environ", "/sys/devices/system/cpu/possible"])
def test_a_large_read_does_not_trust_a_size_that_is_made_up(device, path):
    tensor = zeros(MIB, device)
    count = vramp.File(path).read(tensor)
    assert contents_of(tensor)[:count] == Path(path).read_bytes()


def test_a_batch_keeps_its_buffers(device, source):
    file, tensor = vramp.File(source), zeros(10, device)
    with vramp.Batch(3) as batch:
        batch.submit(
            [
                vramp.BatchEntry(vramp.Opcode.READ, file, tensor, len(CONTENTS) - 4, "short"),
                vramp.BatchEntry(vramp.Opcode.READ, file, zeros(MIB, device), 0, "dropped"),
                vramp.BatchEntry(vramp.Opcode.WRITE, file, b"x", 0, "wrong"),
            ]
        )
        gc.collect()
        with pytest.raises(vramp.Error, match="1 more do not fit"):
            batch.submit([vramp.BatchEntry(vramp.Opcode.READ, file, tensor)])
        assert set(batch.status(3)) == {
            vramp.BatchEvent("short", vramp.Status.COMPLETE, 4, None),
            vramp.BatchEvent("dropped", vramp.Status.COMPLETE, MIB, None),
            vramp.BatchEvent(
                "wrong", vramp.Status.INVALID, 0, vramp.OpError.INVALID_FILE_OPEN_FLAG
            ),
        }
        assert batch.status(timeout=0) == []
    assert contents_of(tensor) == CONTENTS[-4:] + bytes(6)


def test_a_buffer_cannot_move_under_a_transfer(source):
    buffer, file = bytearray(9), vramp.File(source)
    with vramp.Batch(1) as batch:
        batch.submit([vramp.BatchEntry(vramp.Opcode.READ, file, buffer)])
        with pytest.raises(BufferError):
            buffer.clear()
    buffer.clear()
    with pytest.raises(vramp.Error, match="closed"):
        batch.submit([vramp.BatchEntry(vramp.Opcode.READ, file, buffer)])


def test_later_flags_of_the_descriptor_change_nothing(source):
    with source.open("r+b") as opened:
        file = vramp.File(opened.fileno())
        fcntl.fcntl(opened, fcntl.F_SETFL, os.O_APPEND)
        file.write(b"ab")
    assert source.read_bytes() == b"ab" + CONTENTS[2:]


def test_saving_a_mapping_that_makes_its_values(tmp_path):
    numpy.savez(tmp_path / "w.npz", **{str(value): numpy.full(999, value) for value in range(6)})
    with numpy.load(tmp_path / "w.npz") as lazy:
        vramp.save_file(lazy, tmp_path / "m")
    for name, tensor in safetensors.torch.load_file(tmp_path / "m").items():
        assert tensor.tolist() == [int(name)] * 999


def test_a_dead_context_fails_the_transfers_that_wait(gpu, source):
    script = """
import pytest, sys, torch, vramp
file, target = vramp.File(sys.argv[1]), torch.zeros(8, device="cuda")
stream, wrong = torch.cuda.current_stream(), torch.tensor([99], device="cuda")
file.read_async(target, stream=stream).result(), target[wrong * 0], torch.cuda._sleep(1)
torch.cuda._sleep(10**9), target[wrong]
with pytest.raises(vramp.Error, match="ASSERT"):
    file.read_async(target, stream=stream).result(20)
"""
    python(script, source)


def test_python_finishes_its_transfers_at_exit(tmp_path):
    script = "import sys, vramp; vramp.File(sys.argv[1], 'w').write_async(b'x' * (64 << 20))"
    python(script, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == b"x" * 64 * MIB


def test_streams_go_on_beside_frees_and_first_launches(gpu, source):
    file, streams = vramp.File(source), [torch.cuda.Stream() for _ in range(32)]
    targets = [zeros(len(CONTENTS), "cuda") for _ in streams]
    file.read_async(targets[0], stream=streams[0]).result()
    torch.cuda.synchronize()
    sums = []
    for stream, target in zip(streams, targets, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            target.fill_(1)
            file.read_async(target, stream=stream)
            sums.append(target.sum())
    torch.ones(
        GIB // 4, device="cuda"
    ).digamma().erfinv().sort()  # Kernels that are not loaded yet.
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == [sum(CONTENTS)] * 32


def test_a_waiting_stream_holds_up_neither_the_caller_nor_another(gpu, source):
    file, (slow, quick) = vramp.File(source), (torch.cuda.Stream(), torch.cuda.Stream())
    targets = zeros((2, len(CONTENTS)), "cuda")
    file.read_async(targets[1], stream=quick).result()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(4 * 10**9)
    waiting = file.read_async(targets[0], stream=slow)
    assert file.read_async(targets[1], stream=quick).result() == len(CONTENTS)
    assert not waiting.done()
    assert waiting.result() == len(CONTENTS)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        targets.zero_()
        with pytest.raises(vramp.Error, match="being captured"):
            file.read_async(targets[0], stream=torch.cuda.current_stream())


def test_the_reference_library_reads_what_is_saved(device, tmp_path):
    place = "cpu" if device == "host" else device
    kinds = [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.float8_e4m3fn]
    tensors = {f'"\n{kind}': torch.rand(3, 5).mul(9).to(place, kind) for kind in kinds}
    tensors |= {
        "large": torch.nn.Parameter(torch.rand(MIB + 1, device=place)),
        "host": torch.rand(2),
    }
    tensors |= {"scalar": torch.tensor(1.5, device=place), "empty": torch.zeros(0, 2, device=place)}
    vramp.torch.save_file(tensors, tmp_path / "m", {"é": "\\"}, sync=True)
    loaded = safetensors.torch.load_file(tmp_path / "m")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].float(), tensor.cpu().float())
    with safetensors.safe_open(tmp_path / "m", "pt") as saved:
        assert saved.metadata() == {"é": "\\"}

    vramp.save_file(
        {**vramp.load_file(tmp_path / "m", device), "n": numpy.arange(3)}, tmp_path / "m"
    )
    again = safetensors.torch.load_file(tmp_path / "m")
    assert again["n"].tolist() == [0, 1, 2]
    assert torch.equal(again["large"], loaded["large"])


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "m"
    vramp.save_file({}, path)
    path.chmod(0o640)
    old = path.read_bytes()
    for wrong, reason in [
        ({"__metadata__": numpy.zeros(1)}, "cannot be a tensor's name"),
        ({"w": numpy.zeros(1, complex)}, "no type for 'w'"),
        ({"w": torch.zeros(2, 2).T}, "not dense"),
    ]:
        with pytest.raises(vramp.Error, match=reason):
            vramp.save_file(wrong, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 * MIB, limits[1]))
    try:
        with pytest.raises(vramp.Error, match="cannot find room for"):
            vramp.save_file({"w": numpy.zeros(9 * MIB)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["m"], old)
    vramp.save_file({"w": numpy.zeros(1)}, path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_neighbours_in_separate_allocations_are_saved(gpu, tmp_path):
    tensors = {"odd": torch.ones(3, dtype=torch.uint8)} | {
        f"w{i:02}": torch.full((32 * MIB,), i, dtype=torch.uint8, device="cuda") for i in range(8)
    }
    by_address = sorted(list(tensors.values())[1:], key=torch.Tensor.data_ptr)
    tensors = dict(zip(tensors, [tensors["odd"], *by_address], strict=True))
    vramp.torch.save_file(tensors, tmp_path / "m")
    loaded = safetensors.torch.load_file(tmp_path / "m")
    assert all(torch.equal(loaded[name], tensor.cpu()) for name, tensor in tensors.items())


def test_a_full_disk_leaves_the_old_file(tmp_path):
    script = """
import numpy, os, sys, vramp
path = sys.argv[1] + "/m"
vramp.save_file({"w": numpy.arange(3)}, path)
try:
    vramp.save_file({"w": numpy.ones(2**20)}, path)
except vramp.Error as error:
    print(error.code, os.listdir(sys.argv[1]), numpy.asarray(vramp.load_file(path, "host")["w"]))
"""
    assert over_tmpfs(tmp_path, sys.executable, "-c", script, tmp_path) == "ENOSPC ['m'] [0 1 2]\n"


def test_a_killed_save_leaves_the_old_file_or_the_new(tmp_path):
    script = """
import itertools, numpy, sys, vramp
for version in itertools.count():
    vramp.save_file({"w": numpy.full(2**22, version)}, sys.argv[1])
"""
    for pause in (0.001, 0.013, 0.04):
        path = tmp_path / str(pause)
        with subprocess.Popen([sys.executable, "-c", script, path]) as saving:
            eventually(path.exists, pause)
            saving.kill()
        assert len(safetensors.torch.load_file(path)["w"].unique()) == 1
