"""A save that fails loses nothing, and a restore that cannot work says why before anything runs."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from harness import COMMAND, MIB, ROOT, eventually, failure, report, run, start
from saving_harness import pause_criu
from suspension_harness import TEST_PROGRAM

ECHO = ["sh", "-c", 'echo $$; while read -r line; do echo "$0 $line"; done', "it says"]


def contents_of(images):
    return {path: path.read_bytes() for path in images.files()}


def test_a_save_that_is_killed_at_any_moment_loses_nothing(fake, images):
    running = images.start(f"allocate {2 * MIB}")
    whole = images.save("--keep-running")["seconds"]
    for part in range(1, 8):
        with start("save", "chat", images.folder, "--keep-running") as save:
            time.sleep(whole * part / 8)
            save.kill()
            save.communicate()  # It returns once the command's helper has ended too.
        assert running.is_well()
        assert len(list(images.folder.iterdir())) == 2
    images.end()
    assert images.restore().is_well()


@pytest.mark.parametrize("share", [0.1, 0.4, 0.9])
def test_a_full_disk_leaves_it_running_and_the_earlier_image_whole(fake, images, share):
    running = images.start(f"allocate {2 * MIB}")
    images.folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=700", "none", images.folder], check=True)
    try:
        size = int(images.save("--keep-running")["bytes"] * (1 + share))
        subprocess.run(["mount", "-o", f"remount,size={size}", images.folder], check=True)
        earlier = contents_of(images)
        message = failure("save", "chat", images.folder)
        assert (
            "is free" in message or "No space left" in message or "Unable to splice" in message
        ), message
        assert (running.is_well(), contents_of(images) == earlier) == (True, True)
    finally:
        subprocess.run(["umount", "--lazy", images.folder], check=True)


def test_what_criu_cannot_save_is_named_and_runs_on(images):
    script = "import ctypes, os, sys\nctypes.CDLL(None).syscall(323, 1)  # userfaultfd\n"
    script += "print(os.getpid())\nfor _ in sys.stdin: print(1)"
    running = images.start(command=[sys.executable, "-u", "-c", script])
    message = failure("save", "chat", images.folder)
    assert "CRIU has failed: Can't dump file" in message, message
    assert (running.ask(""), images.files()) == ("1", [])


def test_a_process_that_has_lost_its_parent_is_not_left_out(images):
    running = images.start(command=["sh", "-c", f"(sleep 777 &); {ECHO[2]}", "it says"])
    assert "has lost its parent" in failure("save", "chat", images.folder)
    assert running.ask("a") == "it says a"


def test_a_running_program_is_not_started_a_second_time(images):
    images.start(command=ECHO)
    images.save("--keep-running")
    said = images.refusal("--or-start", "--name", "other")
    assert ("running already" in said, "afresh" in said) == (True, False)


def test_what_cannot_be_saved_is_named(fake, images, program, monkeypatch, tmp_path):
    assert "not started with `vramp run --savable`" in failure("save", program().pid, images.folder)
    running = images.start("managed")
    assert "managed memory" in failure("save", "chat", images.folder)
    images.folder.chmod(0o770)
    assert "another user can write to" in failure("save", "chat", images.folder)
    assert running.is_well()

    old = tmp_path / "criu"
    old.write_text("#!/bin/sh\necho Version: 3.17.1")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "CRIU 3.17.1 is too old" in failure("run", "--savable", "true")
    old.unlink()
    [check] = [one for one in report("doctor")["checks"] if one["name"] == "save"]
    assert (check["status"], check["detail"]) == ("limited", "`criu` is not on PATH.")


def test_it_takes_privileges(criu):
    lacking = ["setpriv", "--bounding-set=-sys_admin", COMMAND, "run", "--savable", "true"]
    assert b"CRIU needs root" in subprocess.run(lacking, capture_output=True, check=False).stderr


def test_each_obstacle_to_a_restore_is_named_first(fake, images, tmp_path, monkeypatch, program):
    weights = tmp_path / "weights"
    weights.write_bytes(original := random.randbytes(2 * MIB))
    images.start(f"load-read {weights}", f"allocate {100 * MIB}")
    images.save()

    weights.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    assert f"it needs '{weights}', which has changed" in images.refusal()
    weights.unlink()
    assert f"it needs '{weights}', which is missing" in images.refusal()
    weights.write_bytes(original)

    for variable, value, cause in [
        ("FAKE_NVML_DRIVER", "590.2", "NVIDIA's driver 580.1, and this machine has 590.2"),
        ("FAKE_NVML_MODEL", "Other GPU", "with 'Fake GPU', and this one has 'Other GPU'"),
        ("VRAMP_DIR", str(tmp_path / "other"), "it was saved with VRAMP_DIR="),
    ]:
        with monkeypatch.context() as changed:
            changed.setenv(variable, value)
            assert cause in images.refusal()

    fake.set_free(300 * MIB)
    assert "and there is room for 300.0 MiB" in images.refusal()
    fake.set_free(1024 * MIB)
    program(options=["--name", "chat"])
    assert "is already named 'chat'" in images.refusal()
    assert images.restore("--name", "other").is_well()


def test_a_changed_library_and_a_port_in_use_are_named(images, tmp_path):
    library = ROOT / f"build/library-{os.getpid()}.so"  # Temporary ones are in the image.
    shutil.copy(TEST_PROGRAM.with_name("fake-driver") / "libfake_profiler.so", library)
    script = "import ctypes, os, socket, sys\nctypes.CDLL(sys.argv[1])\nprint(os.getpid())\n"
    script += "own = socket.create_server(('127.0.0.1', 0))\n"
    script += "for _ in sys.stdin: print(own.getsockname()[1])"
    try:
        port = images.start(command=[sys.executable, "-u", "-c", script, library]).ask("")
        images.save()
        with socket.create_server(("127.0.0.1", int(port))):
            assert f"port {port} is in use" in images.refusal()
        library.write_bytes(library.read_bytes()[::-1])
        assert f"it needs '{library}', which has changed" in images.refusal()
    finally:
        library.unlink()


def test_damage_to_any_file_is_named(images):
    assert "image" in images.refusal()
    images.start(command=ECHO)
    images.save()
    for path, contents in contents_of(images).items():
        at = random.randrange(len(contents) or 1)
        for damaged in (contents[:at] + b"\1\2\3" + contents[at + 3 :], contents[:-1] or b"x"):
            path.write_bytes(damaged)
            assert damaged == contents or "the image is damaged" in images.refusal(), path
        path.write_bytes(contents)
    path.rename(images.folder / "aside")
    assert "is missing" in images.refusal()
    (images.folder / "aside").rename(path)
    assert images.restore().ask("a") == "it says a"


def test_an_image_is_private_and_one_that_is_not_is_never_used(images):
    images.start(command=ECHO)
    images.save()
    paths = [images.folder, *images.folder.rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}
    for path in [*paths[:3], paths[-1]]:
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        assert f"another user can write to '{path}'" in images.refusal("--or-start")
        path.chmod(mode)
        os.chown(path, 1, -1)
        assert f"another user owns '{path}'" in images.refusal("--or-start")
        os.chown(path, 0, -1)


def test_a_program_that_is_started_afresh_gets_the_name_of_the_restore(images):
    images.start(command=["sh", "-c", 'echo $$; read -r line; "$0" ls --json', COMMAND])
    images.save()
    max(images.files(), key=os.path.getsize).write_bytes(b"")
    for options, name in ([], "chat"), (["--name", "other"], "other"):
        restore = [COMMAND, "restore", images.folder, "--or-start", *options]
        pid, listed = subprocess.check_output(restore, input=b"\n").split(b"\n", 1)
        assert [(one["name"], one["pid"]) for one in json.loads(listed)] == [(name, int(pid))]


def test_ctrl_c_during_criu_is_no_failure_and_starts_nothing_afresh(images, tmp_path, monkeypatch):
    images.start(command=ECHO)
    images.save()
    ready = pause_criu("restore", tmp_path, monkeypatch)
    with start("restore", images.folder, "--or-start", start_new_session=True) as restore:
        eventually(ready.exists)
        os.killpg(restore.pid, signal.SIGINT)
        said = restore.communicate()[1].decode()
    assert said == f"vramp: cannot restore '{images.folder}': it was interrupted.\n"


def test_the_systemd_unit_starts_the_program_afresh_if_the_image_is_refused(images, monkeypatch):
    monkeypatch.setenv("PATH", str(COMMAND.parent), prepend=":")
    script = 'echo $$; while read -r line; do n=$((n + 1)); echo "$WORD $n $PWD"; done'
    running = images.start(command=["sh", "-c", script], WORD="kept")
    assert running.ask("") == f"kept 1 {os.getcwd()}"
    images.save()
    unit = (ROOT / "packaging/vramp-restore@.service").read_text()
    command = unit.split("ExecStart=")[1].splitlines()[0].replace("/var/lib/vramp/%i", "image")
    options = {"cwd": images.folder.parent, "input": b"\n", "capture_output": True, "check": True}
    assert subprocess.run(command.split(), **options).stdout.startswith(b"kept 2 ")
    max(images.files(), key=os.path.getsize).write_bytes(b"")
    afresh = subprocess.run(command.split(), **options)
    assert afresh.stdout.decode().endswith(f"\nkept 1 {os.getcwd()}\n")
    assert b"is damaged" in afresh.stderr
    eventually(lambda: run("ls", "--json").stdout == b"[]\n")
