import json
import os
import pty
import random
import re
import subprocess

import pytest

from harness import (
    COMMAND,
    MIB,
    failure,
    keepers,
    names,
    over_tmpfs,
    report,
    run,
    start,
    write_model,
)

HOSTILE = 'a "b"\x1b[2J\r\n\x9b\u202e é模🦙'


def read_terminal(*arguments):
    """What a command writes when its stdout and stderr are a terminal."""
    ours, theirs = pty.openpty()
    with start(*arguments, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        try:
            while block := os.read(ours, 4096):
                shown += block
        except OSError:  # How Linux says that the other side has closed.
            os.close(ours)
    return shown.decode()


def test_load_ls_cat_drop(tmp_path, command_device):
    weights = random.Random(1).randbytes(40 * MIB + 1)
    path = write_model(
        tmp_path / "mé model.safetensors", {"odd": b"abc", "w": weights, "none": b""}
    )
    loaded = run("load", path, "--device", command_device)
    assert re.fullmatch(
        rf"mé model: 3 tensors, 40.0 MiB, loaded onto {command_device} in [\d.]+ m?s \(.*B/s\)\n",
        loaded.stdout.decode(),
    )
    assert loaded.stderr == b""
    path.unlink()

    [bundle] = report("ls")
    assert (bundle["name"], bundle["device"]) == ("mé model", command_device)
    assert (bundle["bytes"], bundle["tensors"], bundle["source"]) == (40 * MIB + 4, 3, str(path))
    assert run("cat", "mé model", "w").stdout == weights
    assert run("cat", "mé model", "none").stdout == b""
    assert "no tensor named 'absent'" in failure("cat", "mé model", "absent")
    assert report("drop", "mé model")["bytes"] == bundle["bytes"]
    assert report("ls") == []
    assert "no bundle named 'mé model'" in failure("drop", "mé model")


def test_inspect_needs_no_device_and_no_keeper(tmp_path, keeper_directory):
    path = write_model(tmp_path / "m.safetensors", {"w": ("BF16", [2, 3], bytes(12))}, {"k": "v"})
    assert report("inspect", path) == {
        "bytes": 12,
        "files": [{"path": str(path), "bytes": path.stat().st_size, "metadata": {"k": "v"}}],
        "tensors": [
            {
                "name": "w",
                "dtype": "BF16",
                "shape": [2, 3],
                "bytes": 12,
                "file": str(path),
                "offset": path.stat().st_size - 12,
            }
        ],
    }
    assert re.search(r"w +BF16 +\[2, 3\] +12 B\n.*k: v", run("inspect", path).stdout.decode(), re.S)
    assert list(keeper_directory.iterdir()) == []


def test_names_stay_text(tmp_path):
    path = write_model(tmp_path / f"{HOSTILE}.safetensors", {HOSTILE: b"x"}, {HOSTILE: HOSTILE})
    outputs = [
        run("inspect", path).stdout,
        run("inspect", path, "--json").stdout,
        run("load", path, "--name", HOSTILE, "--device", "host").stdout,
        run("ls").stdout,
        run("ls", "--json").stdout,
        failure("cat", HOSTILE, HOSTILE + "?").encode(),
        failure("load", f"{path}?").encode(),
        run("ls", HOSTILE, status=2).stderr,
    ]
    for output in outputs:
        assert not set(output.decode()) & set("\x1b\r\x9b\u202e")
    assert "é模🦙" in outputs[0].decode()
    assert json.loads(outputs[1])["tensors"][0]["name"] == HOSTILE
    assert json.loads(outputs[1])["files"][0]["metadata"] == {HOSTILE: HOSTILE}
    assert names() == [HOSTILE]
    assert run("cat", HOSTILE, HOSTILE).stdout == b"x"


def test_a_path_need_not_be_utf8(tmp_path):
    path = write_model(tmp_path / os.fsdecode(b"caf\xe9.safetensors"), {"w": b"x"})
    assert report("load", path, "--device", "host")["name"] == "caf\\xe9"


def test_a_terminal_gets_a_progress_bar_and_no_raw_bytes(tmp_path):
    path = write_model(tmp_path / "m.safetensors", {"w": b"\x1b[2J" * MIB})
    shown = read_terminal("load", path, "--device", "host")
    assert re.search(r"\[#+\] 100%  4.0 MiB of 4.0 MiB.*m: 1 tensor", shown)
    assert "not written to a terminal" in read_terminal("cat", "m", "w")


def test_a_full_disk_under_cat_is_a_failure(tmp_path):
    run("load", write_model(tmp_path / "m.safetensors", {"w": b"x"}), "--device", "host")
    with open("/dev/full", "wb") as full, start("cat", "m", "w", stdout=full) as cat:
        assert b"No space left" in cat.communicate()[1]
    assert cat.returncode == 1


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["fly"],
        ["load"],
        ["load", "m", "--device", "gpu"],
        ["load", "m", "--name", ""],
        ["cat", "m"],
        ["ls", "extra"],
        ["bench", "--size", "1GB", "load"],
        ["completion", "csh"],
        ["bench", "load", "--size", "big"],
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_2(arguments):
    result = run(*arguments, status=2)
    assert result.stdout == b""
    assert b"--help" in result.stderr


def test_cuda_never_becomes_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = write_model(tmp_path / "m.safetensors", {"w": b"x"})
    assert "cannot use cuda" in failure("load", path, "--device", "cuda")
    assert names() == []
    assert report("load", path)["device"] == "host"


def test_a_broken_driver_is_not_taken_for_no_gpu(tmp_path, fake_gpus, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_MISMATCHED", "1")
    path = write_model(tmp_path / "m.safetensors", {"w": b"x"})
    assert "driver did not start" in failure("load", path)
    assert re.search(r"failed +driver", run("doctor", status=1).stdout.decode())
    assert report("load", path, "--device", "host")["device"] == "host"


def test_bench_never_saves_beside_a_model(tmp_path):
    path = write_model(tmp_path / "model.safetensors", {"w": b"x"})
    assert "is not empty" in failure("bench", "load", "--size", "1MB", "--save", tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_is_written_to_the_working_directory(tmp_path):
    path = write_model(tmp_path / "m.safetensors", {"w": b"x"})
    for arguments in (["doctor"], ["load", path.name], ["ls"], ["drop", "m"]):
        run(*arguments, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_the_keeper_takes_nothing_of_its_starter(tmp_path):
    path = write_model(tmp_path / "m.safetensors", {"w": b"x"})
    reader, writer = os.pipe()
    preload = {**os.environ, "LD_PRELOAD": " "}
    subprocess.run([COMMAND, "load", path], pass_fds=[writer], env=preload, check=True)
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    [keeper] = keepers()
    with open(f"/proc/{keeper}/environ", "rb") as environment:
        assert b"LD_PRELOAD" not in environment.read()
    assert os.getsid(keeper) != os.getsid(0)
    assert os.readlink(f"/proc/{keeper}/cwd") == "/"


def test_doctor_tries_each_device_and_explains_a_fault(command_device, tmp_path, monkeypatch):
    checks = {check["name"]: check for check in report("doctor")["checks"]}
    assert checks[command_device]["status"] == checks["keeper"]["status"] == "ok"

    monkeypatch.setenv("VRAMP_DIR", str(write_model(tmp_path / "open/file", {}).parent))
    (tmp_path / "open").chmod(0o777)
    assert re.search(r"failed +keeper .*\n.*chmod 700", run("doctor", status=1).stdout.decode())


def test_bench_reports_every_figure_and_cleans_up(tmp_path, command_device):
    options = ["--size", "8MB", "--runs", "1", "--dir", tmp_path, "--device", command_device]
    figures = report("bench", "load", *options, "--save", tmp_path / "kept")
    assert figures["tensors"] == 291
    assert figures["bytes"] == report("inspect", tmp_path / "kept")["bytes"]
    assert {"link_bytes_per_second", "warm_first_seconds", "cold_seconds"} <= figures.keys()
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    assert names() == []


def test_bench_runs_all_and_goes_on_after_a_failure(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")  # Without Python, ipc leaves PyTorch out.
    result = run("bench", "--device", "host", "--size", "16MiB", "--json", status=1)
    assert b"these benchmarks failed: alloc" in result.stderr
    figures = json.loads(result.stdout)
    assert list(figures) == ["load", "alloc", "ipc"]
    assert [one and one["device"] for one in figures.values()] == ["host", None, "host"]


def test_bench_alloc(command_device):
    result = report("bench", "alloc", "--device", command_device, "--size", "256MiB")
    others = [] if command_device == "host" else ["vramp, native stream", "cudaMallocAsync"]
    assert [pair["allocator"] for pair in result["pairs"]] == ["vramp, own stream", *others]
    assert all(pair["random_seconds"] > 0 for pair in result["pairs"])
    live, reserved = result["trace_peak_live_bytes"], result["trace_peak_reserved_bytes"]
    assert live <= reserved <= 1.05 * live + 64 * MIB
    assert "256.0 MiB or more" in failure("bench", "alloc", "--size", "1MiB")
    assert "cannot load the peers" in failure("bench", "alloc", "--peers", "absent.so")


def test_doctor_suggests_nvidias_engine_where_its_module_is():
    script = 'mkdir /proc/driver/nvidia-fs && "$0" doctor'
    printed = over_tmpfs("/proc/driver", "sh", "-c", script, COMMAND)
    assert "though this machine has nvidia-fs" in printed
    assert "VRAMP_ENGINE=gds" in printed


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("lod m", "load"),
        ("laod", "load"),
        ("list", "ls"),
        ("SUSPEND 1", "suspend"),
        ("bench aloc", "bench alloc"),
        ("help resme", "resume"),
    ],
)
def test_a_mistyped_command_gets_a_suggestion(typed, meant):
    assert f"Did you mean `vramp {meant}`?" in run(*typed.split(), status=2).stderr.decode()


def test_nothing_is_suggested_for_a_word_that_is_near_no_command():
    assert b"Did you mean" not in run("frobnicate", status=2).stderr


@pytest.mark.parametrize("command", [[], ["load"], ["bench", "alloc"]])
def test_help_is_a_command_too(command):
    assert run("help", *command).stdout == run(*command, "--help").stdout


def test_the_host_is_also_called_cpu(tmp_path):
    model = write_model(tmp_path / "m.safetensors", {"w": b"abc"})
    assert report("load", model, "--device", "cpu")["device"] == "host"
