"""The drop-in libcufile, against NVIDIA's and under unmodified programs; and the engine gds."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys

import pytest

from harness import (
    BUILD,
    MIB,
    NEWEST_HEADERS,
    NVIDIAS_WHEELS,
    ROOT,
    failure,
    python,
    report,
    run,
    write_model,
)

DROP_IN = BUILD / "vramp/lib/vramp/cufile/libcufile.so.0"
CONTENTS = random.Random(1).randbytes(3 * MIB + 1)

# What the drop-in gives for each call of cufile_calls.py, and for which ones NVIDIA's differs.
EXPECTED = json.loads((ROOT / "tests/compat/outcomes.json").read_text())


def outcomes_of(library, folder, *groups):
    calls = [sys.executable, ROOT / "tests/compat/cufile_calls.py", library, folder, *groups]
    return dict(map(json.loads, subprocess.check_output(calls, cwd=folder).splitlines()))


def test_it_exports_every_function_of_the_header():
    header = (NEWEST_HEADERS / "cufile.h").read_text()
    declared = set(re.findall(r"^\w+ (cuFile\w+)\(", header, re.M))
    exported = subprocess.check_output(["nm", "-D", "--defined-only", DROP_IN], text=True).split()
    assert len(declared) > 40
    assert declared | {"cuFileDriverClose_v2"} == {name for name in exported if "cuFile" in name}
    assert python("import vramp; print(vramp.library_path('cufile'))").strip() == str(DROP_IN)


def test_right_and_wrong_calls(driver, tmp_path):
    assert outcomes_of(DROP_IN, tmp_path) == EXPECTED["both"] | EXPECTED["vramp"]


@pytest.mark.parametrize("group", ["vectors", "later_settings"])
def test_what_later_releases_added(driver, tmp_path, group):
    outcomes = outcomes_of(DROP_IN, tmp_path, group)
    earlier = EXPECTED["both"].keys() | EXPECTED["vramp"].keys()
    assert {case: outcomes[case] for case in outcomes.keys() - earlier} == EXPECTED[group]


def test_stream_ordered_transfers_on_driver_525(fake, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_VERSION", "12000")
    assert outcomes_of(DROP_IN, tmp_path, "streams")["read on a stream"] == [0, 70000, True]


def test_a_new_stream_does_not_get_the_flags_of_one_that_had_its_handle(fake, tmp_path):
    assert outcomes_of(DROP_IN, tmp_path, "reused_stream")["reused"] == [True, 2]


def test_nvidias_library_differs_only_where_the_docs_say(gpu, tmp_path):
    if "VRAMP_GDS_LIBRARY" not in os.environ:
        pytest.skip("needs VRAMP_GDS_LIBRARY")
    theirs = outcomes_of(os.environ["VRAMP_GDS_LIBRARY"], tmp_path)
    assert {case: theirs[case] for case in EXPECTED["both"]} == EXPECTED["both"]
    assert [case for case, ours in EXPECTED["vramp"].items() if theirs[case] == ours] == []


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    includes = [f"-I{NVIDIAS_WHEELS}/include", "-I/usr/local/cuda/include"]
    libraries = [NVIDIAS_WHEELS / "lib/libcufile.so.0", BUILD / "fake-driver/libcuda.so.1"]
    source = ROOT / "tests/compat/program.c"
    subprocess.run(["cc", *includes, source, *libraries, "-o", folder / "a"], check=True)
    return folder / "a"


@pytest.mark.parametrize("way", ["run", "LD_PRELOAD", "LD_LIBRARY_PATH"])
def test_a_c_program(driver, c_program, tmp_path, monkeypatch, way):
    (tmp_path / "in").write_bytes(CONTENTS)
    if way != "run":
        monkeypatch.setenv(
            way, str(DROP_IN if way == "LD_PRELOAD" else DROP_IN.parent), prepend=":"
        )
    command = (
        [BUILD / "vramp/bin/vramp", "run", "--cufile", c_program] if way == "run" else [c_program]
    )
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", str(int(way == "LD_PRELOAD")))
    subprocess.run([*command, "in", "out"], cwd=tmp_path, check=True)
    assert (tmp_path / "out").read_bytes() == CONTENTS
    subprocess.run([*command, "in", "out", "leave it in flight"], cwd=tmp_path, check=True)


CLIENTS = {
    "cuda.bindings": """
from cuda.bindings import cufile
cufile.driver_open()
description = cufile.Descr()
description.type, description.handle.fd = cufile.FileHandleType.OPAQUE_FD, os.open(path, os.O_RDWR)
handle = cufile.handle_register(description.ptr)
cufile.buf_register(source.data_ptr(), source.nbytes, 0)
cufile.write(handle, source.data_ptr(), source.nbytes, 3, 0)
cufile.read(handle, target.data_ptr(), target.nbytes, 3, 0)
cufile.buf_deregister(source.data_ptr()), cufile.handle_deregister(handle), cufile.driver_close()
""",
    "torch": """
file = torch.cuda.gds.GdsFile(path, os.O_RDWR)
torch.cuda.gds.gds_register_buffer(source.untyped_storage())
file.save_storage(source.untyped_storage(), 3), file.load_storage(target.untyped_storage(), 3)
""",
    "kvikio": """
import kvikio
with kvikio.CuFile(path, "r+") as file:
    file.write(source, file_offset=3), file.read(target[:-5], file_offset=3)
    stream = torch.cuda.Stream().cuda_stream
    file.raw_read_async(target[-5:], stream, 5, len(source) - 2).check_bytes_done()
""",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_an_unmodified_client(gpu, tmp_path, client):
    if importlib.util.find_spec(client) is None:
        pytest.skip(f"needs {client}")
    script = f"""
import ctypes, os, torch
ours, counters, path = ctypes.CDLL({str(DROP_IN)!r}), (ctypes.c_uint64 * 99)(), "file"
ours.cuFileSetStatsLevel(1)
source = torch.randint(256, (2**22,), dtype=torch.uint8, device="cuda")
target = torch.zeros_like(source)
torch.cuda.synchronize()
{CLIENTS[client]}
assert torch.equal(source, target)
ours.cuFileDriverOpen(), ours.cuFileGetStatsL1(counters)
assert counters[12:14] == [2**22] * 2, counters[:14]
"""
    (tmp_path / "file").touch()
    run("run", "--cufile", sys.executable, "-c", script, cwd=tmp_path)


def test_suspending_with_io_in_flight(driver, program, tmp_path):
    (tmp_path / "in").write_bytes(CONTENTS)
    script = """
import ctypes, os, select, sys, vramp
source, copy = vramp.File(sys.argv[1]), vramp.File(sys.argv[1] + ".copy", "w")
expected, stream = open(sys.argv[1], "rb").read(), vramp.Stream("cuda")
buffers = [vramp.Buffer(size, "cuda") for size in (len(expected), len(expected), 5000)]
batch, extra = vramp.Batch(8), vramp.Buffer(9000, "cuda")
print(os.getpid(), flush=True)
while not select.select([0], [], [], 0)[0]:
    futures = [source.read_async(one, 0, on) for one, on in zip(buffers, (None, stream, None))]
    batch.submit([vramp.BatchEntry(vramp.Opcode.READ, source, extra)] * 8)
    stream.synchronize()
    assert [event.nbytes for event in batch.status(8)] == [9000] * 8
    for future, buffer in zip(futures, buffers):
        assert future.result() == copy.write(buffer) == buffer.nbytes
        assert open(sys.argv[1] + ".copy", "rb").read() == expected
print("ok")
"""
    running = program(command=[sys.executable, "-c", script, tmp_path / "in"])
    for _ in range(6):
        running.cycle()
    assert running.ask("") == "ok"


def test_a_model_loads_by_the_engine_gds(driver, tmp_path, monkeypatch):
    if driver is not None:
        monkeypatch.setenv("VRAMP_GDS_LIBRARY", "libfake_cufile.so")
    elif "VRAMP_GDS_LIBRARY" not in os.environ:
        pytest.skip("needs VRAMP_GDS_LIBRARY")
    monkeypatch.setenv("VRAMP_ENGINE", "gds")
    model = write_model(tmp_path / "m.safetensors", {"a": b"abc", "none": b"", "b": CONTENTS})
    assert b"read by libcufile" in run("load", model, env={**os.environ, "VRAMP_DEBUG": "1"}).stderr
    assert run("cat", "m", "a").stdout + run("cat", "m", "b").stdout == b"abc" + CONTENTS
    assert any("GPUDirect" in check["detail"] for check in report("doctor")["checks"])


def test_the_engine_gds_never_silently_becomes_ours(fake, tmp_path, monkeypatch):
    model = write_model(tmp_path / "m.safetensors", {"a": b"abc"})
    monkeypatch.setenv("VRAMP_ENGINE", "gds")
    monkeypatch.setenv("FAKE_CUFILE_REFUSES", "1")
    for library, reason in [
        ("libnone.so", "Set VRAMP_GDS_LIBRARY"),
        (str(DROP_IN), "leads to vramp's drop-in"),
        ("libfake_cufile.so", "works on any file system"),
    ]:
        monkeypatch.setenv("VRAMP_GDS_LIBRARY", library)
        assert reason in failure("load", model)


def test_the_benchmark_runs(fake, tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMP_GDS_LIBRARY", "libnone.so")
    figures = report("bench", "io", "--size", "192MiB", "--dir", tmp_path)["figures"]
    assert [(figure["vramp"] > 0, figure["nvidia"]) for figure in figures[-4:]] == [
        (True, None)
    ] * 4
