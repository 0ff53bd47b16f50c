"""Weights that stay in their files while a process is off the GPU."""

import contextlib
import fcntl
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import MIB, SANITIZED, eventually, failure, keepers, report, run
from suspension_harness import TEST_PROGRAM, Agent, decisions, states

SIZE = 11 * MIB + 202
BLOCK = 12 * MIB  # What the test program's block takes on the GPU.


def content(seed=1):
    return random.Random(seed).randbytes(SIZE)


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "modèle 1.bin"
    path.write_bytes(content())
    return path


@pytest.fixture
def engine(program, weights):
    def engine(*options, **settings):
        return program(f"load-mapped {weights}", options=options, **settings)

    return engine


def listed(process):
    [entry] = [one for one in report("ls") if one.get("pid") == int(process.pid)]
    return entry


def leases_on(path):
    locks = Path("/proc/locks").read_text().splitlines()
    return [line for line in locks if "LEASE" in line and f":{path.stat().st_ino} " in line]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(content(2))


def rename_over(path):
    other = path.with_name("other")
    other.write_bytes(content(2))
    other.replace(path)


def start_writer(path):
    return subprocess.Popen(["sh", "-c", 'echo other > "$0"', path])


CHANGES = [Path.unlink, rename_over, overwrite, lambda path: os.truncate(path, 5)]


def test_a_program_keeps_its_lock_on_the_file(driver, engine, weights):
    running = engine()
    assert running.ask(f"lock {weights}") == "ok"
    assert "could lose its lock" in str(running.cycle("--keep-context")["notes"])
    with weights.open("r+b") as file, pytest.raises(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert running.is_well()


@pytest.mark.parametrize("verb", ["load-read", "load-direct"])
def test_weights_that_were_read_into_a_buffer_stay_in_the_file(driver, program, weights, verb):
    with weights.open("r+b") as file:  # So one upload ends, and the next begins, among equal bytes.
        file.seek(SIZE // 2 - 20_000)
        file.write(bytes(40_000))
    running = program(f"{verb} {weights}")
    run("suspend", running.pid, "--keep-context")
    assert listed(running)["file_bytes"] == SIZE
    run("resume", running.pid)
    assert running.is_well()


def test_only_what_is_not_in_the_file_is_copied(driver, engine, weights):
    running = engine()
    running.ask(f"zeros {4 * MIB}")
    assert report("suspend", running.pid, "--keep-context")["copied_bytes"] == BLOCK - SIZE
    entry = listed(running)
    assert [entry[key] for key in ("host_bytes", "file_bytes", "zero_bytes", "why_copied")] == [
        BLOCK - SIZE,
        SIZE,
        4 * MIB,
        None,
    ]
    run("resume", running.pid)
    assert running.is_well()
    assert listed(running)["file_bytes"] == 0
    eventually(lambda: not keepers(weights) and not leases_on(weights))


def test_top_and_metrics_show_the_kinds_apart(fake, engine):
    running = engine("--name", "chat", "--idle", "100ms", "--keep-context")
    eventually(lambda: states().get("chat") == "asleep")
    [host] = [place for place in report("top") if place["device"] == "host"]
    assert host["used_bytes"] == BLOCK - SIZE
    assert [(one["name"], one["file_bytes"]) for one in host["parked"]] == [("chat", SIZE)]
    assert "11.0 MiB" in run("top").stdout.decode().splitlines()[-1]
    sample = f'vramp_parked_bytes{{name="chat",pid="{running.pid}",where="files"}} {SIZE}\n'
    assert sample in run("metrics").stdout.decode()


def test_the_host_budget_counts_only_the_private_bytes(fake, engine):
    run("budget", "--host", "4MiB")
    running = engine("--name", "chat", "--idle", "100ms", "--keep-context")
    eventually(lambda: states().get("chat") == "asleep")
    assert decisions()["spill"] == 0
    assert running.ask("check") == "ok"


@pytest.mark.parametrize("options", [[], ["--keep-copy"], ["--keep-copy", "--to", "."]])
def test_weights_that_have_changed_on_the_gpu_are_copied(driver, engine, options, tmp_path):
    running = engine()
    run("suspend", running.pid, *options, cwd=tmp_path)
    run("resume", running.pid)
    assert running.ask(f"flip-one {3 * MIB}") == "ok"
    run("suspend", running.pid, *options, cwd=tmp_path)
    assert listed(running)["file_bytes"] == SIZE - 2 * MIB
    assert "now differs from it" in run("ls").stdout.decode()
    run("resume", running.pid)
    assert running.is_well()


def test_a_later_suspension_reads_the_file_only_if_it_has_changed(fake, engine, weights):
    if subprocess.check_output(["stat", "-f", "-c", "%T", weights]) == b"tmpfs\n":
        pytest.skip("the times of a file on tmpfs are not relied on")
    running = engine()
    time.sleep(2.1)  # The times of a newer file are not relied on.

    def bytes_read_by_a_suspension():
        def bytes_read():
            return int(Path(f"/proc/{running.pid}/io").read_text().split()[1])

        before = bytes_read()
        run("suspend", running.pid, "--keep-context")
        count, in_file = bytes_read() - before, listed(running)["file_bytes"]
        run("resume", running.pid)
        return count // MIB, in_file

    # The fake's downloads count as reads too: first the whole block, and then its last MiB.
    assert bytes_read_by_a_suspension() == (11 + 12, SIZE)
    assert bytes_read_by_a_suspension() in [(0, SIZE), (1, SIZE)]
    overwrite(weights)
    assert bytes_read_by_a_suspension()[1] == 0
    assert running.is_well()


@pytest.mark.parametrize("change", CHANGES)
def test_the_file_may_change_at_any_step(driver, engine, weights, change):
    steps = ["claim", "close", "drain", "save", "evacuate", "wake", "release"]
    for first in range(3, 6):
        weights.write_bytes(content())
        running = engine()
        agent = Agent(running)
        with agent.socket:
            agent.take(*steps[:first])
            change(weights)
            agent.take(*steps[first:])
        assert running.is_well()
        running.end()


def test_a_writer_may_race_with_the_way_out_and_the_way_in(driver, engine, weights):
    running = engine()
    for delay in range(12):
        writer = subprocess.Popen(["sh", "-c", f'sleep {delay * 0.004}; : > "$0"', weights])
        running.cycle("--keep-context")
        assert writer.wait() == 0
        assert running.ask("check") == "ok"
        weights.write_bytes(content(delay))
        assert [running.ask("free"), running.ask(f"load-mapped {weights}")] == ["ok", "ok"]


def test_sleepers_share_one_copy_even_if_one_is_stopped(driver, engine, weights):
    sleepers = [engine(), engine()]
    for one in sleepers:
        run("suspend", one.pid)
    assert len(keepers(weights)) == 1
    os.kill(int(sleepers[0].pid), signal.SIGSTOP)
    overwrite(weights)
    os.kill(int(sleepers[0].pid), signal.SIGCONT)

    def copies_of(process):
        unnamed = [path for path, name in process.open_files().items() if "(deleted)" in name]
        return {path.stat().st_ino for path in unnamed if path.stat().st_size == SIZE}

    for one in sleepers:
        eventually(lambda one=one: str(weights) not in one.open_files().values())
    assert copies_of(sleepers[0]) == copies_of(sleepers[1]) != set()
    for one in sleepers:
        run("resume", one.pid)
        assert one.is_well()
        assert not copies_of(one)


def test_a_killed_guard_is_replaced(fake, engine, weights):
    running = engine()
    run("suspend", running.pid)
    [first] = keepers(weights)
    os.kill(first, signal.SIGKILL)

    def has_client(guard):
        with contextlib.suppress(OSError):
            files = [os.readlink(path) for path in Path(f"/proc/{guard}/fd").iterdir()]
            return sum(file.startswith("socket:") for file in files) == 2

    eventually(lambda: any(has_client(one) for one in keepers(weights) if one != first))
    overwrite(weights)
    run("resume", running.pid)
    assert running.is_well()


def test_a_guard_that_is_killed_while_a_writer_waits_loses_nothing(fake, engine, weights):
    sleepers = [engine(), engine()]
    for one in sleepers:
        run("suspend", one.pid)
    [guard] = keepers(weights)
    os.kill(guard, signal.SIGSTOP)
    writer = start_writer(weights)
    eventually(lambda: any("BREAKING" in line for line in leases_on(weights)))
    os.kill(guard, signal.SIGKILL)
    assert (writer.wait(30), weights.read_text()) == (0, "other\n")
    for one in sleepers:
        run("resume", one.pid)
        assert one.is_well()


def test_files_are_copied_before_they_take_the_descriptors_of_a_wake(fake, program, tmp_path):
    files = [tmp_path / str(number) for number in range(20)]
    for file in files:
        file.write_bytes(random.randbytes(2 * MIB))
    running = program(*[f"load-mapped {file}" for file in files])
    resource.prlimit(
        int(running.pid), resource.RLIMIT_NOFILE, (len(running.open_files()) + 150,) * 2
    )
    run("suspend", running.pid)
    entry = listed(running)
    assert 0 < entry["file_bytes"] < 40 * MIB
    assert "near its limit on open files" in entry["why_copied"]
    run("resume", running.pid)
    assert running.is_well()


def test_a_file_system_that_is_not_known_to_be_local_gets_no_lease(fake, program, tmp_path):
    if subprocess.run(["mount", "-t", "ramfs", "none", tmp_path], check=False).returncode != 0:
        pytest.skip("cannot mount a file system")
    try:
        (tmp_path / "weights").write_bytes(content())
        running = program(f"load-mapped {tmp_path}/weights")
        run("suspend", running.pid)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
    assert "it is not on a local file system" in listed(running)["why_copied"]
    run("resume", running.pid)
    assert running.is_well()


@pytest.mark.parametrize("way_out", ["room appears", "the process resumes"])
def test_a_writer_waits_while_there_is_no_room_for_the_copy(fake, engine, weights, way_out):
    running = engine()
    run("suspend", running.pid)
    [guard] = keepers(weights)
    limits = resource.prlimit(guard, resource.RLIMIT_FSIZE)
    resource.prlimit(guard, resource.RLIMIT_FSIZE, (MIB, limits[1]))
    writer = start_writer(weights)
    with pytest.raises(subprocess.TimeoutExpired):
        writer.wait(0.7)
    if way_out == "room appears":
        resource.prlimit(guard, resource.RLIMIT_FSIZE, limits)
        assert writer.wait(30) == 0
    run("resume", running.pid)
    assert writer.wait(30) == 0
    assert running.is_well()


@pytest.mark.skipif(SANITIZED, reason="it only waits for the kernel, which takes 45 s")
def test_a_lease_that_the_kernel_breaks_leaves_the_process_parked(fake, program, tmp_path):
    """One guard is stopped, and the other has no room for its copy."""
    files = [tmp_path / "stopped", tmp_path / "no-room"]
    sleepers = []
    for file in files:
        file.write_bytes(content())
        sleepers.append(program(f"load-mapped {file}"))
        run("suspend", sleepers[-1].pid)
    [stopped], [without_room] = map(keepers, files)
    os.kill(stopped, signal.SIGSTOP)
    resource.prlimit(without_room, resource.RLIMIT_FSIZE, (MIB, MIB))
    assert [writer.wait(120) for writer in list(map(start_writer, files))] == [0, 0]
    os.kill(stopped, signal.SIGCONT)
    for file, sleeper in zip(files, sleepers, strict=True):
        assert f"{file}' no longer has the parked bytes" in failure("resume", sleeper.pid)
        assert sleeper.state() == "parked"
        file.write_bytes(content())
        run("resume", sleeper.pid)
        assert sleeper.is_well()


def test_a_file_that_is_open_for_writing_is_copied_for_as_long(driver, engine, weights):
    running = engine()
    with weights.open("r+b"):
        for copied in BLOCK, 0:
            suspended = running.cycle("--keep-copy")
            [note] = suspended["notes"]
            assert "it is open for writing. `vramp run --trust-files` would rely on it" in note
            assert suspended["copied_bytes"] == copied
    assert report("suspend", running.pid, "--keep-copy")["notes"] == []
    assert listed(running)["file_bytes"] == SIZE
    run("resume", running.pid)
    assert running.is_well()


def test_a_process_that_cannot_wake_by_itself_says_why(fake, engine, weights, capfd):
    with weights.open("r+b"):
        running = engine("--trust-files", "--name", "chat", "--idle", "100ms")
        eventually(lambda: states().get("chat") == "asleep")
    overwrite(weights)
    running.tell("check")
    eventually(lambda: f"cannot wake: '{weights}' no longer has" in capfd.readouterr().err)
    weights.write_bytes(content())
    run("resume", running.pid)
    assert running.answer() == "ok"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("options", [[], ["--trust-files"]])
def test_another_users_file_is_relied_on_only_if_it_is_trusted(driver, engine, weights, options):
    os.chown(weights, 1, 1)
    running = engine(*options, command=["setpriv", "--bounding-set", "-lease", TEST_PROGRAM])
    run("suspend", running.pid)
    entry = listed(running)
    assert entry["file_bytes"] == (SIZE if options else 0)
    assert ("it belongs to another user" in (entry["why_copied"] or "")) == (not options)
    run("resume", running.pid)
    assert running.is_well()


@pytest.mark.parametrize("change", CHANGES[2:])
def test_a_trusted_file_that_changes_leaves_the_process_parked(driver, engine, weights, change):
    running = engine("--trust-files")
    with weights.open("r+b"):
        run("suspend", running.pid)
    change(weights)
    assert f"{weights}' no longer has the parked bytes" in failure("resume", running.pid)
    assert running.state() == "parked"
    weights.unlink()
    weights.write_bytes(content())
    run("resume", running.pid)
    assert running.is_well()
