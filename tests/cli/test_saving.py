"""Saving a running tree to disk, and restoring it."""

import ctypes
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import COMMAND, GIB, MIB, ROOT, eventually, keepers, names, report, run, write_model
from suspension_harness import TEST_PROGRAM, holders, states

SERVER = [sys.executable, ROOT / "tests/cli/savable_server.py"]


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(random.randbytes(32 * MIB))
    return path


def reboot(keeper_directory):
    for keeper in keepers():
        os.kill(keeper, signal.SIGKILL)
    eventually(lambda: not keepers())
    shutil.rmtree(keeper_directory)


def test_one_image_restores_twice_and_refers_to_the_weights(
    driver, images, weights, keeper_directory
):
    lines = [f"load-read {weights}", f"allocate {2 * MIB}", f"map {2 * MIB}", "capture"]
    images.start(*lines, "end-capture", options=["--memory", "4GiB"])
    assert images.save()["referred_bytes"] > 32 * MIB
    assert sum(path.stat().st_size for path in images.files() if "parked" in path.name) <= 6 * MIB
    for _ in range(2):
        reboot(keeper_directory)
        restored = images.restore()
        assert [restored.ask(line) for line in ["check", "replay", "flip 7"]] == ["ok"] * 3
        assert report("suspend", "chat")["copied_bytes"] == 6 * MIB
        run("resume", "chat")
        assert restored.is_well()
        assert restored.ask(f"reserve {4 * GIB}") == "CUDA error 2"
        images.end()


def test_it_can_run_on_and_be_saved_again_after_a_restore(driver, images):
    running = images.start(f"allocate {2 * MIB}", "work")
    images.save("--keep-running")
    assert running.ask("rest") == running.ask("flip 1") == running.ask("check") == "ok"
    assert "it is running already" in images.refusal()
    images.end()
    images.folder = images.folder.rename(images.folder.with_name("moved, with ü"))
    restored = images.restore("--name", "other")
    eventually(lambda: "other" in states())
    assert restored.ask("flip 2") == "ok"
    images.save(name=str(restored.process.pid))
    assert len(list(images.folder.iterdir())) == 2
    restored = images.restore()
    assert restored.ask("rest") == restored.ask("check") == "ok"
    assert [one["name"] for one in report("ls")] == ["other"]


@pytest.mark.parametrize("options", [[], ["--idle", "200ms"]])
def test_asleep_it_takes_no_gpu_memory_until_its_first_call(driver, images, options):
    running = images.start(f"allocate {2 * MIB}", options=options)
    eventually(lambda: not options or running.state() == "checkpointed")
    images.save()
    restored = images.restore("--asleep")
    assert (restored.said.endswith(", asleep.\n"), restored.ask("query")) == (True, "0 finished")
    eventually(lambda: states().get("chat") == "asleep")
    assert (restored.state(), holders()["chat"]["bytes"]) == ("checkpointed", 0)
    assert restored.ask("check") == "ok"
    eventually(lambda: restored.state() == ("checkpointed" if options else "running"))


def test_a_standalone_image_needs_no_model_and_is_compressed(driver, images, weights):
    weights.write_bytes(bytes(b for _ in range(2 * MIB) for b in (random.getrandbits(7), 60)))
    running = images.start(f"load-read {weights}")
    images.save("--standalone", "--keep-running")
    [parked] = [path for path in images.files() if "parked" in path.name]
    assert 2 * MIB < parked.stat().st_size < 3.5 * MIB
    assert report("suspend", running.pid)["copied_bytes"] == 0
    images.end()
    weights.unlink()
    assert images.restore().is_well()


@pytest.mark.parametrize("options", [[], ["--standalone"]])
def test_a_bundle_is_loaded_again(driver, images, tmp_path, keeper_directory, options):
    model = write_model(tmp_path / "models/w.safetensors", {"w": random.randbytes(3 * MIB)})
    run("load", model, "--device", "cuda")
    running = images.start("attach")
    images.save("--keep-running", *options)
    assert (running.is_well(), report("ls")[0]["users"]) == (True, 1)
    images.end()
    reboot(keeper_directory)
    shutil.move(model.parent, tmp_path / "elsewhere")
    if not options:
        shutil.copytree(tmp_path / "elsewhere", model.parent)
    restored = images.restore("--asleep")
    assert names() == ["chat"]
    assert restored.ask("check") == "ok"
    assert (names(), report("ls")[0]["users"]) == (["w", "chat"], 1)


def test_it_goes_on_with_another_gpu_of_the_same_model(fake, images):
    images.start(f"allocate {2 * MIB}", options=["--idle", "1h"])
    images.save()
    (fake.folder / "another-machine").touch()
    restored = images.restore("--asleep")
    assert restored.ask("check") == "ok"
    restored.cycle()
    assert restored.is_well()
    restores = [step for step in fake.steps() if step.startswith("restore")]
    assert restores == ["restore:-96>-80:-95>-79", "restore"]
    eventually(lambda: [one["device"] for one in report("top") if one["holders"]] == ["cuda:0"])


def test_a_parent_that_only_uses_nvml_comes_back_with_it(fake, images):
    script = "import ctypes, subprocess, sys\n"
    script += "ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2()\nsubprocess.run(sys.argv[1])"
    child = images.start(f"allocate {MIB}", command=[sys.executable, "-c", script, TEST_PROGRAM])
    images.pid = str(os.getsid(int(child.pid)))
    assert images.save()["processes"] == 2
    assert fake.states(images.pid, child.pid) == [2, 2]
    restored = images.restore("--asleep")
    assert fake.states(images.pid, child.pid) == [0, 2]
    assert restored.ask("check") == "ok"


def test_a_server_without_a_gpu_comes_back_without_its_temporary_files(images, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    running = images.start(command=[*SERVER, scratch], PYTHONDONTWRITEBYTECODE="1")
    port, shared = running.ask("where").split()
    assert running.ask("count") == "1 1 1 1 1"
    assert running.ask("io_uring") == "ENOSYS"
    client = socket.create_connection(("127.0.0.1", int(port)))
    before = float(running.ask("clock"))
    images.save()
    client.close()
    for lose_files in (True, False, True):
        if lose_files:
            shutil.rmtree(scratch)
            Path(shared).unlink()
        restored = images.restore()
        assert restored.ask("count") == "2 2 2 2 2"
        assert restored.ask("compiled") == "from a temporary library"
        # Had it followed the machine's, a boot would have turned it back.
        assert 0 < float(restored.ask("clock")) - before < time.monotonic() - before - 0.05
        with socket.create_connection(("127.0.0.1", int(port))) as client:
            assert client.recv(5) == b"hello"
        restored.tell("complain")
        if not lose_files:
            assert b"rewritten' is back as it was at the save" in restored.process.stderr.readline()
        assert restored.process.stderr.readline() == b"a complaint\n"
        images.end()
    Path(shared).unlink()
    assert not list(Path(shared).parent.glob(f"{Path(shared).name}*"))
    assert (scratch / "log").read_text().split() == ["1", "2"]


def test_a_program_without_a_gpu_is_never_said_to_sleep(images):
    images.start_python("", "'awake'")
    images.save()
    restored = images.restore("--asleep")
    assert ("asleep" in restored.said, restored.ask("")) == (False, "awake")


def test_it_is_restored_on_a_clock_that_has_started_again(images):
    script = "import os, sys, time\nprint(os.getpid())\nfor _ in sys.stdin: print(time.monotonic())"
    running = images.start(command=[sys.executable, "-u", "-c", script])
    before = float(running.ask(""))
    images.save()
    booted = ["unshare", "--time", f"--monotonic={1 - int(time.monotonic())}", "--fork"]
    ran = subprocess.run(
        [*booted, COMMAND, "restore", images.folder], input=b"\n", capture_output=True, check=True
    )
    assert 0 < float(ran.stdout) - before < 30


def test_it_holds_vramps_libraries_and_outlasts_an_upgrade(fake, images, tmp_path):
    installed = shutil.copytree(COMMAND.parent.parent, tmp_path / "vramp")
    start = [installed / "bin/vramp", "run", "--savable", "--name", "chat", "--", TEST_PROGRAM]
    images.start(f"allocate {MIB}", command=start, preloaded=False)
    images.save()
    for library in installed.rglob("libvramp*.so"):
        contents = library.read_bytes()
        library.unlink()
        library.write_bytes(contents + b"a later version")
    restored = images.restore()
    restored.cycle()
    assert restored.is_well()


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_the_command_stands_for_the_program(images, sent, status):
    run("run", "--savable", "sh", "-c", "exit 7", status=7)
    echoed = run("run", "--savable", "sh", "-c", "cat; echo b >&2", input=b"a" * MIB)
    assert (echoed.stdout, echoed.stderr) == (b"a" * MIB, b"b\n")
    running = images.start(command=["sh", "-c", "echo $$; exec sleep 100"])
    running.process.send_signal(sent)
    assert running.process.wait(30) == status
    images.start(command=["sh", "-c", "echo $$; exec sleep 100"]).process.kill()
    eventually(images.is_gone)


def test_no_child_outlasts_a_crash(images):
    running = images.start(command=["sh", "-c", "sleep 100 & echo $$; wait"])
    os.kill(int(running.pid), signal.SIGKILL)
    assert running.process.wait(30) == 137
    eventually(images.is_gone)


def test_a_save_does_not_wait_for_a_child_that_the_command_inherited(images, program):
    run_savable = f'exec "{COMMAND}" run --savable --name chat sh -c "echo $$; exec sleep 100"'
    running = program(command=["bash", "-c", f"{run_savable} > >(cat)"], preloaded=False)
    eventually(lambda: Path(f"/proc/{report('ls')[0]['pid']}/comm").read_text() == "sleep\n")
    report("save", "chat", images.folder)
    assert running.process.wait(8) == 0  # It would give up waiting after 10 s.


def test_a_save_frees_its_ids_under_a_parent_that_never_reaps(images):
    set_child_subreaper = functools.partial(ctypes.CDLL(None).prctl, 36)
    set_child_subreaper(1)
    try:
        running = images.start(command=["sh", "-c", "setsid sleep 100 & echo $$; echo $!; wait"])
        child = Path("/proc", running.answer())
        eventually(lambda: (child / "comm").read_text() == "sleep\n")
        images.save()
    finally:
        set_child_subreaper(0)
    assert not child.exists()
