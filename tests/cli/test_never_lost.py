"""Whatever goes wrong in a suspension through the agent, the process runs on or can be resumed."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import (
    BUILD,
    GIB,
    MIB,
    SANITIZED,
    eventually,
    failure,
    report,
    run,
    start,
    thread_names,
    write_model,
)
from suspension_harness import STEPS, TEST_PROGRAM, Agent

HOLDS = (f"allocate {7 * MIB}", "allocate 1000")


@pytest.mark.parametrize("options", [[], ["--keep-context"]])
def test_a_full_gpu(driver, program, options):
    running = program(f"allocate {64 * MIB}")
    rival = program(preloaded=False)
    run("suspend", running.pid, *options)
    state = running.state()
    assert rival.ask(f"occupy {32 * MIB}") == "ok"
    message = failure("resume", running.pid, "--wait", "100ms")
    assert " MiB on cuda:0 and 3" in message
    assert "still suspended, and nothing is lost" in message
    assert running.state() == state

    waiting = start("resume", running.pid, "--wait", "1m")
    with pytest.raises(subprocess.TimeoutExpired):
        waiting.wait(0.3)
    rival.ask("free")
    waiting.communicate()
    assert waiting.returncode == 0
    assert running.is_well()


def test_a_process_that_filled_the_gpu_fits_again(driver, program):
    if driver:
        driver.set_free(160 * MIB)
    running = program(*HOLDS, f"occupy {128 * MIB}")
    running.cycle()
    assert running.is_well()


def test_a_wake_that_fails_stays_gated(fake, program):
    running = program(*HOLDS, "gpu 1", "allocate 1")
    run("suspend", running.pid, "--keep-context")
    running.tell("check")
    limits = resource.prlimit(int(running.pid), resource.RLIMIT_FSIZE)
    # The fake's memory is files, so its small region can be made and its large one cannot.
    resource.prlimit(int(running.pid), resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    assert "cannot allocate memory on cuda:0" in failure("resume", running.pid)
    assert not running.has_answered(0.1)
    resource.prlimit(int(running.pid), resource.RLIMIT_FSIZE, limits)
    run("resume", running.pid)
    assert running.answer() == "ok"


@pytest.mark.parametrize(
    ("lines", "obstacle", "cure"),
    [
        (["managed"], "managed memory", "free"),
        (["import"], "memory that it imported", "release"),
        ([f"map {2 * MIB}", "export"], "memory with an exported descriptor", None),
    ],
)
def test_what_would_not_survive_is_refused(driver, program, tmp_path, lines, obstacle, cure):
    run("load", write_model(tmp_path / "w.safetensors", {"w": b"x"}), "--device", "cuda")
    running = program(*HOLDS, *lines)
    assert f"uses {obstacle}" in failure("suspend", running.pid)
    assert driver is None or driver.steps() == []
    if cure:
        running.ask(cure)
        running.cycle()
    assert running.is_well()


def test_virtual_memory_on_the_host_survives(driver, program):
    running = program(*HOLDS, "create-on-host")
    running.cycle()
    assert running.ask("release") == "ok"
    assert running.is_well()


def test_what_another_tool_has_locked_is_refused_too(fake, program):
    running = program(f"map {2 * MIB}", "export")
    fake.add(running.pid, state=1)
    assert "an exported descriptor" in failure("suspend", running.pid)
    run("resume", running.pid)
    assert running.is_well()


def test_a_thread_that_waits_with_the_loaders_lock(driver, program):
    running = program(*HOLDS)
    agent = Agent(running)
    with agent.socket:
        agent.take("claim", "close", "drain")
        running.tell(f"open {BUILD}/libvramp-late-library.so")
        assert not running.has_answered(0.3)
        agent.take("save", "evacuate")
    run("suspend", running.pid, timeout=30)
    run("resume", running.pid, timeout=30)
    assert running.answer() == "ok"
    assert running.is_well()


def test_a_process_that_is_out_of_descriptors(driver, program):
    running = program(*HOLDS)
    run("suspend", running.pid)
    limits = resource.prlimit(int(running.pid), resource.RLIMIT_NOFILE)
    resource.prlimit(int(running.pid), resource.RLIMIT_NOFILE, (256, limits[1]))
    running.ask("use-up-descriptors")
    for spare in (10, 70):
        assert "too few file descriptors left" in failure("resume", running.pid)
        resource.prlimit(int(running.pid), resource.RLIMIT_NOFILE, (256 + spare, limits[1]))
    run("resume", running.pid)
    assert running.is_well()


def test_a_process_whose_first_thread_has_exited(fake, program):
    running = program(*HOLDS)
    run("suspend", running.pid)
    running.ask("leave-main")
    eventually(lambda: "zombie" in Path(f"/proc/{running.pid}/status").read_text())
    assert report("resume", running.pid)["copied_bytes"] == 10 * MIB
    assert running.is_well()


def test_a_suspended_child_stays_in_sight_when_its_parent_ends(fake, program):
    running = program(*HOLDS, command=["sh", "-c", '"$0"; true', TEST_PROGRAM])
    run("suspend", str(running.process.pid))
    assert [entry["pid"] for entry in report("ls")] == [running.process.pid]
    running.process.kill()
    running.process.wait()
    assert [entry["name"] for entry in report("ls")] == [running.pid]
    run("resume", running.pid)
    assert running.is_well()


def test_a_checkpoint_that_the_driver_refuses_is_rolled_back(fake, program):
    script = '(echo allocate 1; exec sleep 1000) | "$0" >&2 & "$0"; true'
    running = program(*HOLDS, command=["sh", "-c", script, TEST_PROGRAM])
    shell = str(running.process.pid)
    last = eventually(lambda: report("ls")[0]["pids"][1:])[0]
    eventually(lambda: report("ls")[0]["bytes"] == 28 * MIB)
    fake.add(last, trait="managed")  # As by a __managed__ variable, which the agent cannot see.
    assert "such as managed" in failure("suspend", shell)
    assert fake.steps().count("restore") == 1
    assert report("state", shell)["state"] == "running"
    assert running.is_well()


def test_a_kernel_that_outlasts_the_timeout(driver, program):
    running = program(*HOLDS, "spin 1000")
    message = failure("suspend", running.pid, "--timeout", "50ms")
    assert "its queued work.\nIt is still running" in message
    running.cycle()
    assert running.is_well()


def test_ctrl_c_leaves_it_running(fake, program):
    running = program(*HOLDS, "spin 600000")
    command = start("suspend", running.pid)
    running.waits_at_the_gate()
    command.send_signal(signal.SIGINT)
    assert b"interrupted" in command.communicate()[1]
    assert running.answer() == "CUDA error 1"
    assert running.is_well()


def test_more_than_the_host_can_hold(fake, program):
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + GIB
    fake.set_free(2 * size)
    settings = {"FAKE_CUDA_MEMORY_MIB": str(size // MIB), "FAKE_CUDA_NO_KERNELS": "1"}
    running = program(*HOLDS, "occupy 0", **settings)
    assert "GiB of host memory and" in failure("suspend", running.pid)
    assert running.is_well()


def test_a_cgroups_limit_counts(cgroup, driver, program):
    folder, limit = cgroup
    running = program(f"allocate {100 * MIB}")
    (folder / "cgroup.procs").write_text(running.pid)
    limit.write_text(str(300 * MIB))
    assert "it needs 100.0 MiB of host memory" in failure("suspend", running.pid)
    limit.write_text(str(8 * GIB))
    running.cycle()
    assert running.is_well()


def test_a_full_disk(driver, program, tmp_path):
    running = program(*HOLDS, VRAMP_COMPRESS="off")
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "none", tmp_path]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        pytest.skip("cannot mount a small file system")
    try:
        message = failure("suspend", running.pid, "--to", tmp_path)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
    assert f"it needs 10.0 MiB in '{tmp_path}' and 4.0 MiB is free" in message
    assert running.is_well()


def test_a_file_that_cannot_grow(driver, program, tmp_path):
    running = program(*HOLDS)
    resource.prlimit(int(running.pid), resource.RLIMIT_FSIZE, (MIB, MIB))
    assert "File too large" in failure("suspend", running.pid, "--to", tmp_path)
    assert running.is_well()


def test_a_command_that_vanishes_during_any_step(driver, program):
    running = program(*HOLDS)
    steps = [step for step in STEPS[1:] if step != "save_and_evacuate"]
    for last, step in enumerate(steps):
        agent = Agent(running)
        with agent.socket:
            agent.take(*steps[:last])
            agent.send(step)
        stays_suspended = step in ("evacuate", "checkpoint", "restore")
        assert report("resume", running.pid)["changed"] == stays_suspended, step
        assert running.is_well()


def test_kill_9_at_random_moments(driver, program):
    running = program(*HOLDS, "work")
    began = time.monotonic()
    run("suspend", running.pid)
    duration = time.monotonic() - began
    moments = random.Random(4)
    for verb in ["resume", "suspend"] * 6:
        with start(verb, running.pid) as command:
            time.sleep(moments.uniform(0, duration))
            command.kill()
        run(verb, running.pid)
    run("resume", running.pid)
    assert running.ask("rest") == "ok"
    assert running.is_well()


def test_commands_at_once_take_turns_even_from_different_directories(driver, program, tmp_path):
    running = program(*HOLDS)
    racing = [
        start(verb, running.pid, env={**os.environ, "VRAMP_DIR": str(tmp_path / str(index % 3))})
        for index, verb in enumerate(["suspend", "resume"] * 3)
    ]
    for command in racing:
        assert command.communicate()[1] == b""
    run("resume", running.pid)
    assert running.is_well()


def test_the_agent_refuses_what_makes_no_sense(fake, program):
    running = program(*HOLDS)
    agent = Agent(running)
    with agent.socket:
        agent.socket.send(b"nonsense")
        agent.send("close")
        agent.send("status", {99: "a field of a later version"})
        assert [agent.failed() for _ in "123"] == [True, True, False]
        agent.take("claim")
        agent.send("evacuate")
        assert agent.failed()
    assert running.is_well()


def test_the_agent_does_not_answer_another_user(fake, program):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    running = program()
    files = running.open_files()
    running.open_files = lambda: files
    os.seteuid(65534)
    try:
        agent = Agent(running)
    finally:
        os.seteuid(0)
    with agent.socket:
        assert agent.socket.recv(1) == b""


def test_100_cycles_under_four_threads(driver, program):
    running = program(*HOLDS, "work")

    def footprint():
        """While it is suspended, so that its threads stand still."""
        run("suspend", running.pid)
        # Each command's thread ends a moment after it, and only the agent's listener remains.
        eventually(lambda: thread_names(running.pid).count("vramp-agent") == 1)
        numbers = len(running.open_files()), running.counter("Threads"), running.counter("RssAnon")
        run("resume", running.pid)
        return numbers

    for cycle in range(15 if SANITIZED else 100):
        if cycle == 10:
            files, threads, kibibytes = footprint()
        launches = running.ask("launches")
        eventually(lambda launches=launches: running.ask("launches") != launches)
        running.cycle(*["--keep-copy"][: cycle % 2])
    later = footprint()
    assert later[:2] == (files, threads)
    assert SANITIZED or later[2] < kibibytes + 8 * 1024  # Sanitizers hoard.
    assert running.ask("rest") == "ok"
    assert running.is_well()
