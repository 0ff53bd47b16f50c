"""Suspensions that meet each other: the locks, the wake rule, and groups."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from harness import GIB, MIB, ROOT, SANITIZED, eventually, failure, report, run, start
from suspension_harness import (
    ENVELOPE,
    GPU_UUID,
    TEST_PROGRAM,
    Agent,
    decisions,
    encode,
    holders,
    holding_lock,
    states,
)

ALL_HOST_MEMORY = {"byte": 1 << 60, "length": 1 << 44}
EVERY_GPUS_LOCK = {"byte": 1 << 61, "length": 1 << 61}
TWO_PROGRAMS = f"{TEST_PROGRAM} < <(echo allocate 100; sleep 600) >&2 & {TEST_PROGRAM}; true"


def process_states():
    return sorted(one["state"] for one in report("top")[0]["holders"] if one["kind"] == "process")


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_sleep_waits_for_the_host_lock(fake, server, keeper_directory, tmp_path, to_disk):
    with holding_lock(keeper_directory, **ALL_HOST_MEMORY):
        one = server("one", 4 * MIB, *(["--to", tmp_path] if to_disk else []), idle="100ms")
        eventually(lambda: states()["one"] == "suspending")
        time.sleep(0.5)
        assert one.state() == ("parked" if to_disk else "locked")
        assert one.ask("check") == "ok"  # A call does not wait for the lock.
    eventually(lambda: one.state() == "checkpointed")
    assert one.ask("check") == "ok"


def test_claims_on_host_memory_that_fit_do_not_wait_for_each_other(fake, server, keeper_directory):
    with holding_lock(keeper_directory, ALL_HOST_MEMORY["byte"], 64 * MIB):
        sleeper = server("sleeper", idle="100ms")
        other = server("other", idle=None)
        run("suspend", "other")
        eventually(lambda: [sleeper.state(), other.state()] == ["checkpointed"] * 2)


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_sleep_outlasts_its_timeout_while_it_waits_for_host_memory(
    fake, server, keeper_directory, tmp_path, to_disk
):
    options = ["--timeout", "20ms", *(["--to", tmp_path] if to_disk else [])]
    with holding_lock(keeper_directory, **ALL_HOST_MEMORY):
        one = server("one", 4 * MIB, *options, idle="100ms")
        eventually(lambda: states()["one"] == "suspending")
        time.sleep(1)
    eventually(lambda: one.state() == "checkpointed")
    assert decisions()["suspend_idle"] == 1


def test_a_command_holds_the_host_lock_for_its_checkpoint(fake, server, keeper_directory, tmp_path):
    one = server("one", idle=None)
    with holding_lock(keeper_directory, **ALL_HOST_MEMORY):
        command = start("suspend", "one", "--to", tmp_path)
        with pytest.raises(subprocess.TimeoutExpired):
            command.wait(1)
        assert "checkpoint" not in fake.steps()
    command.communicate()
    assert one.state() == "checkpointed"


def test_sigterm_ends_a_process_that_a_command_holds(fake, program, keeper_directory):
    running = program("allocate 100", "handle-sigterm")
    with holding_lock(keeper_directory, **ALL_HOST_MEMORY):
        command = start("suspend", running.pid)
        eventually(lambda: running.state() == "locked")
        time.sleep(0.5)
        running.tell("check")
        running.process.terminate()
        assert running.process.wait(20) == -signal.SIGKILL
    command.communicate()


@pytest.mark.parametrize("line", ["create-context", "gpu 1"])
def test_no_context_starts_during_a_restore(fake, program, keeper_directory, line):
    running = program()
    with holding_lock(keeper_directory, **EVERY_GPUS_LOCK):
        running.tell(line)
        assert not running.has_answered(0.5)
    assert running.answer() == "ok"


def test_a_lock_that_cannot_be_taken_is_no_licence(fake, server, keeper_directory):
    sleeper = server("sleeper", idle="100ms")
    other = server("other", idle=None)
    eventually(lambda: sleeper.state() == "checkpointed")
    lock = keeper_directory / "turns"
    lock.unlink()
    lock.mkdir()
    assert other.ask("create-context").startswith("CUDA error")
    restores = fake.steps().count("restore")
    sleeper.tell("check")
    assert not sleeper.has_answered(1)
    assert fake.steps().count("restore") == restores
    lock.rmdir()
    assert sleeper.answer() == "ok"


def test_a_lock_still_counts_when_the_directory_has_become_unusable(fake, server, keeper_directory):
    sleeper = server("sleeper", idle="100ms")
    other = server("other", idle=None)
    eventually(lambda: sleeper.state() == "checkpointed")
    with holding_lock(keeper_directory, **EVERY_GPUS_LOCK):
        keeper_directory.chmod(0o755)
        other.tell("create-context")
        sleeper.tell("check")
        assert not sleeper.has_answered(1)
        assert not other.has_answered(0)
    assert sleeper.answer() == other.answer() == "ok"
    keeper_directory.chmod(0o700)


def test_a_sleeper_says_that_it_waits_for_a_stuck_command(fake, server, keeper_directory, capfd):
    sleeper = server("sleeper", idle="100ms")
    eventually(lambda: sleeper.state() == "checkpointed")
    with holding_lock(keeper_directory, **EVERY_GPUS_LOCK):
        sleeper.tell("check")
        eventually(lambda: re.search("cannot wake: .*another command on", capfd.readouterr().err))
    assert sleeper.answer() == "ok"


def test_a_failed_suspension_leaves_a_sleeper_able_to_wake(fake, program):
    options = ["--name", "tree", "--idle", "100ms", "--keep-context"]
    tree = program("allocate 100", command=("bash", "-c", TWO_PROGRAMS), options=options)
    eventually(lambda: process_states() == ["asleep", "asleep"])
    fake.add(max(report("ls")[0]["pids"]), trait="managed")
    assert "such as managed" in failure("suspend", "tree")
    assert fake.steps().count("restore") == 1
    eventually(lambda: process_states() == ["asleep", "asleep"])
    assert tree.ask("check") == "ok"


def test_a_sleeper_that_a_dying_command_has_checkpointed_wakes_when_there_is_room(fake, server):
    one = server("one", 40 * MIB, "--keep-context", idle="100ms")
    eventually(lambda: states()["one"] == "asleep")
    with (agent := Agent(one)).socket:
        agent.take("claim")
        agent.send("checkpoint", {5: {1: {1: GPU_UUID, 2: 8 * MIB}}})
        assert not agent.failed()
    fake.set_free(200 * MIB)  # That is enough for its memory, but not for a restore's margin.
    one.tell("check")
    assert not one.has_answered(0.7)
    fake.set_free(GIB)
    assert one.answer() == "ok"


def test_no_member_sleeps_unless_all_do(fake, program):
    run("budget", "110MiB")
    options = ["--idle", "1h"]
    tree = program(f"allocate {60 * MIB}", command=("bash", "-c", TWO_PROGRAMS), options=options)
    eventually(lambda: process_states() == ["idle", "idle"])
    # Stopped, it looks idle to the keeper. It finds its new work before it finds the order.
    os.kill(int(tree.pid), signal.SIGSTOP)
    tree.tell("work")
    newcomer = program()
    newcomer.tell(f"allocate {60 * MIB}")
    eventually(lambda: decisions()["suspend_for_room"] == 2)
    time.sleep(3)
    assert "asleep" not in process_states()
    os.kill(int(tree.pid), signal.SIGCONT)
    assert tree.answer() == "ok"
    assert "checkpoint" not in fake.steps()
    if not newcomer.has_answered(0):
        assert tree.ask("rest") == "ok"
        assert newcomer.answer().isdigit()
        eventually(lambda: process_states() == ["asleep", "asleep", "running"])


@pytest.mark.skipif(SANITIZED, reason="sanitizers take memory beyond what vramp counts")
@pytest.mark.parametrize("can_spill", [True, False])
def test_host_memory_that_runs_out_at_a_second_gpu(cgroup, fake, program, tmp_path, can_spill):
    folder, limit = cgroup
    spill = tmp_path / "spill"
    spill.mkdir()
    run("budget", "--spill", spill)
    if not can_spill:
        spill.rmdir()
    lines = [f"allocate {100 * MIB}", "gpu 1", f"allocate {100 * MIB}", "work"]
    one = program(*lines, options=["--name", "one", "--idle", "100ms", "--keep-context"])
    (folder / "cgroup.procs").write_text(one.pid)
    limit.write_text(str(440 * MIB))  # vramp leaves 256 MiB of it free.
    resumes = decisions()["resume"]  # It may have slept between its first calls.
    one.ask("rest")
    if can_spill:
        eventually(lambda: states()["one"] == "asleep")
        assert [holders(place)["one"]["bytes"] for place in ("host", "disk")] == [100 * MIB] * 2
    else:
        eventually(lambda: decisions()["resume"] > resumes and one.state() == "running")
    limit.write_text(str(8 * GIB))
    assert one.ask("check") == "ok"


OTHER_USERS_AGENT = """
import os, socket, sys
from suspension_harness import ENVELOPE, encode

marker = os.memfd_create(f"vramp-agent-{os.getpid()}")
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(f"\\0vramp-agent-{os.getpid()}".ljust(108, "\\0"))
listener.listen()
os.setuid(int(sys.argv[1]))
print(os.getpid(), flush=True)
command, lent = listener.accept()[0], 0
while (packet := socket.recv_fds(command, 4096, 8))[0]:
    lent += len(packet[1])
    command.send(ENVELOPE + encode({101: {1: {3: 1}}}))
print(lent, flush=True)
"""


@pytest.mark.parametrize(("user", "gets_locks"), [(0, True), (65534, False)])
def test_root_lends_its_locks_only_to_its_own(fake, program, user, gets_locks):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    command = (sys.executable, "-c", OTHER_USERS_AGENT, str(user))
    agent = program(command=command, preloaded=False, PYTHONPATH=str(ROOT / "tests"))
    run("suspend", fake.add(agent.pid), "--keep-context")
    assert (agent.answer() != "0") == gets_locks


def test_a_trees_settings_may_have_fields_of_a_later_version(fake, program):
    settings = ENVELOPE + encode({104: {1: 7, 2: "child", 3: 200, 99: "a later field"}})
    command = ("env", f"VRAMP_RUN={settings.hex()}", TEST_PROGRAM)
    child = program("allocate 100", command=command)
    eventually(lambda: states()["child"] == "asleep")
    assert child.ask("check") == "ok"
