"""The process that fills a waking process's memory for it."""

import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import COMMAND, GIB, MIB, ROOT, eventually, failure, keepers, report, run, start
from suspension_harness import (
    TEST_PROGRAM,
    has_ended,
    holders,
    is_stopped,
    settled_gpu_bytes,
    states,
)

SIZE = 4 * MIB

pytestmark = pytest.mark.usefixtures("worker_for_any_size")


@pytest.fixture
def roomy(driver):
    if driver:
        driver.set_free(4 * GIB)
    return driver


@pytest.fixture
def roomy_fake(fake):
    fake.set_free(4 * GIB)
    return fake


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(random.randbytes(SIZE))
    return path


def await_pinned(size=None):
    """Returns the worker's pid."""

    def worker():
        one = holders("host").get("worker")
        return one if one and size in (None, one["bytes"]) else None

    return eventually(worker)["pid"]


def wake_by_worker(running, size=None):
    run("suspend", running.pid, "--keep-copy")
    worker = await_pinned(size)
    run("resume", running.pid)
    assert running.has_handed_memory()
    return worker


def test_it_fills_copies_packed_copies_and_weights_again_and_again(roomy, program, weights):
    lines = [f"{verb} {SIZE}" for verb in ("weights", "zeros", "map", "allocate")]
    running = program(f"load-mapped {weights}", *lines)
    for turn in range(3):
        wake_by_worker(running, SIZE + 14 * MIB)
        assert running.is_well()
        assert running.ask(f"flip {turn}") == "ok"
    worker = holders()["worker"]
    assert (worker["kind"], worker["state"]) == ("worker", "running")
    assert (
        report("top")[0]["used_bytes"] >= worker["bytes"] + holders()["vramp-test-program"]["bytes"]
    )


def test_a_plain_suspension_leaves_nothing_on_the_gpu(roomy, program):
    running = program(f"allocate {SIZE}")
    worker = wake_by_worker(running)
    run("suspend", running.pid)
    eventually(lambda: has_ended(worker))
    assert report("top")[0]["used_bytes"] == 0
    run("resume", running.pid)
    assert running.is_well()
    assert not running.has_handed_memory()


def test_nor_does_that_of_a_sleeper(roomy, program, weights):
    running = program(f"load-read {weights}", options=["--idle", "100ms"])
    worker = await_pinned(SIZE)
    run("suspend", running.pid)
    eventually(lambda: has_ended(worker))
    run("resume", running.pid)
    assert running.ask("check") == "ok"


def test_sleepers_share_one_pinned_file_until_the_last_has_gone(roomy, program, weights):
    sleepers = [program(f"load-read {weights}", options=["--idle", "1s"]) for _ in "ab"]
    eventually(lambda: all(one.state() == "checkpointed" for one in sleepers))
    worker = await_pinned(SIZE)
    for one in sleepers:
        assert not has_ended(worker)
        assert one.ask("check") == "ok"
        assert one.has_handed_memory()
        one.end()
    eventually(lambda: has_ended(worker))


@pytest.mark.parametrize("setting", ["auto", "off"])
def test_it_is_not_started_for_little_or_against_the_setting(roomy_fake, program, setting):
    running = program(f"allocate {SIZE}", VRAMP_WORKER=setting)
    run("suspend", running.pid, "--keep-copy")
    assert not any("kept-copy" in file for file in running.open_files().values())
    time.sleep(0.3)
    assert "worker" not in holders()


def gpu_descriptors(running):
    return sum("fake-gpu" in file for file in running.open_files().values())


def test_it_copies_while_the_driver_restores(roomy_fake, program):
    running = program(f"allocate {SIZE}", f"allocate {SIZE}")
    run("suspend", running.pid, "--keep-copy")
    await_pinned()
    (roomy_fake.folder / "hold").touch()
    with start("resume", running.pid) as resume:
        eventually(lambda: gpu_descriptors(running) == 2)
        assert roomy_fake.states(running.pid) == [2]
        (roomy_fake.folder / "hold").unlink()
        resume.communicate()
    assert (resume.returncode, running.is_well()) == (0, True)


def test_it_leaves_the_contexts_room_alone_until_the_restore_returns(roomy_fake, program):
    running = program(f"allocate {SIZE}")
    run("suspend", running.pid, "--keep-copy")
    worker = await_pinned()
    (roomy_fake.folder / "hold").touch()
    (roomy_fake.folder / "fault").write_text(f"{signal.SIGSTOP:d} 1")
    with start("resume", running.pid) as resume:
        eventually(lambda: not (roomy_fake.folder / "fault").exists())
        [keeper] = keepers()
        os.kill(keeper, signal.SIGSTOP)  # Or it would end the worker, on so full a GPU.
        # Another program takes all but the worker's context, and the client's with its margin.
        roomy_fake.set_free((8 + 8 + 256 + 2) * MIB)
        eventually(lambda: is_stopped(worker))
        os.kill(worker, signal.SIGCONT)
        time.sleep(0.3)
        assert gpu_descriptors(running) == 0
        (roomy_fake.folder / "hold").unlink()
        resume.communicate()
        os.kill(keeper, signal.SIGCONT)
    assert (resume.returncode, running.is_well(), running.has_handed_memory()) == (0, True, True)


def test_its_death_at_any_call_loses_nothing(roomy_fake, program):
    running, fault = (
        program(f"allocate {2 * MIB}", f"allocate {2 * MIB}"),
        roomy_fake.folder / "fault",
    )
    for call in range(1, 100):
        run("suspend", running.pid, "--keep-copy")
        worker = await_pinned()
        fault.write_text(f"{signal.SIGKILL:d} {call}")
        run("resume", running.pid)
        assert running.ask("check") == "ok"
        if fault.exists():
            break
        eventually(lambda worker=worker: has_ended(worker) and "worker" not in holders())
    assert 15 < call < 99


def test_fifty_deaths_at_random_moments_lose_nothing(gpu, program):
    running, chance = program(*[f"weights {128 * MIB}"] * 8), random.Random(1)
    for _ in range(50):
        run("suspend", running.pid, "--keep-copy")
        worker = await_pinned()
        with start("resume", running.pid) as resume:
            time.sleep(chance.uniform(0, 0.08))
            os.kill(worker, signal.SIGKILL)
            resume.communicate()
        assert (resume.returncode, running.is_well()) == (0, True)
        eventually(lambda worker=worker: has_ended(worker) and "worker" not in holders())


def test_a_stopped_one_is_ended_and_done_without(roomy, program):
    running = program(f"allocate {SIZE}")
    run("suspend", running.pid, "--keep-copy")
    worker = await_pinned()
    os.kill(worker, signal.SIGSTOP)
    run("resume", running.pid)
    assert running.is_well()
    eventually(lambda: has_ended(worker))


def test_the_restore_does_not_wait_for_a_stopped_one(roomy_fake, program):
    running = program(f"allocate {SIZE}")
    run("suspend", running.pid, "--keep-copy")
    worker = await_pinned()
    os.kill(worker, signal.SIGSTOP)
    with start("resume", running.pid) as resume:
        eventually(lambda: "restore" in roomy_fake.steps())
        assert not has_ended(worker)
        resume.communicate()


def test_its_death_while_it_starts_and_pins_loses_nothing(roomy_fake, program):
    running, fault = program(f"allocate {2 * MIB}"), roomy_fake.folder / "fault"
    for call in range(1, 100):
        fault.write_text(f"{signal.SIGKILL:d} {call}")
        run("suspend", running.pid, "--keep-copy")
        eventually(lambda: not fault.exists() or "worker" in holders("host"))
        if fault.exists():
            break
        run("resume", running.pid)
        assert running.ask("check") == "ok"
    assert 2 < call < 99


def test_one_that_is_still_starting_gives_way_too(roomy_fake, program, keeper_directory):
    sleeper, other = program(f"allocate {SIZE}"), program()
    run("budget", "600MiB")
    (roomy_fake.folder / "fault").write_text(f"{signal.SIGSTOP:d} 1")
    run("suspend", sleeper.pid, "--keep-copy")
    eventually(lambda: not (roomy_fake.folder / "fault").exists())
    worker = holders()["worker"]["pid"]
    other.tell(f"reserve {100 * MIB}")
    eventually(lambda: "ending 'worker'" in (keeper_directory / "keeper.log").read_text())
    os.kill(worker, signal.SIGKILL)
    assert other.answer() == "ok"


def test_an_abandoned_resume_gives_back_what_was_filled(roomy_fake, program):
    running = program(f"allocate {SIZE}")
    run("suspend", running.pid, "--keep-copy")
    await_pinned()
    (roomy_fake.folder / "hold").touch()
    with start("resume", running.pid) as resume:
        eventually(lambda: gpu_descriptors(running) == 1)
        resume.kill()
    (roomy_fake.folder / "hold").unlink()
    eventually(lambda: gpu_descriptors(running) == 0)
    run("resume", running.pid)
    assert running.is_well()


@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_file_that_changes_after_it_was_pinned_does_no_harm(roomy, program, weights, change):
    running = program(f"load-read {weights}")
    run("suspend", running.pid, "--keep-copy")
    await_pinned(SIZE)
    with weights.open("r+b") as file:
        file.write(b"other") if change == "overwrite" else file.truncate(5)
    run("resume", running.pid)
    assert running.is_well()


def test_it_gives_way_to_an_allocation_and_to_a_resume(roomy, program):
    running = program(f"allocate {SIZE}", options=["--name", "one"])
    worker = wake_by_worker(running)
    used = settled_gpu_bytes(roomy, "one")
    run("budget", str(used + holders()["worker"]["bytes"]))
    assert running.ask(f"allocate {SIZE}").isdigit()
    eventually(lambda: has_ended(worker))
    assert running.is_well()

    run("budget", "none")
    run("suspend", running.pid, "--keep-copy")
    worker = await_pinned()
    run("budget", str(used + SIZE + (0 if roomy else 16 * MIB)))  # A real context grows.
    run("resume", running.pid)
    assert (has_ended(worker) or "worker" not in holders(), running.is_well()) == (True, True)


def test_it_ends_with_the_keeper_and_comes_back(roomy, program):
    running = program(f"allocate {SIZE}")
    worker = wake_by_worker(running)
    os.kill(*keepers(), signal.SIGKILL)
    eventually(lambda: has_ended(worker))
    assert running.is_well()
    assert wake_by_worker(running) != worker


def test_a_process_with_few_descriptors_left_keeps_them(roomy_fake, program):
    running = program(f"allocate {SIZE}")
    run("suspend", running.pid, "--keep-copy")
    await_pinned()
    limit = len(running.open_files()) + 100
    resource.prlimit(int(running.pid), resource.RLIMIT_NOFILE, (limit, limit))
    run("resume", running.pid)
    assert (running.is_well(), running.has_handed_memory()) == (True, False)


def test_a_process_that_another_tool_has_locked_is_not_left_to_the_driver(roomy_fake, program):
    running = program(f"allocate {SIZE}")
    wake_by_worker(running)
    roomy_fake.add(running.pid, state=1)
    assert "memory from vramp's worker" in failure("suspend", running.pid)
    assert roomy_fake.steps().count("checkpoint") == 1


def test_the_benchmark_runs(roomy_fake, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_JOINS", "1")
    monkeypatch.setenv("PATH", str(COMMAND.parent), prepend=os.pathsep)
    sizes = ["--gib", "0.002", "--large-gb", "0.001", "--program", TEST_PROGRAM]
    printed = subprocess.check_output([sys.executable, ROOT / "bench/waking.py", *sizes], text=True)
    assert re.findall(r"is (\S+) times smaller", printed) == ["1.45", "1.00"]
    assert re.search(r"answers in [\d.]+ s the first time", printed)


def two_woken_by_worker(program):
    options = ["--idle", "1h", "--keep-copy"]
    servers = [
        program(*[f"allocate {SIZE}"] * 4, options=["--name", name, *options]) for name in "ab"
    ]
    for one in servers:
        wake_by_worker(one)
    return servers


def test_servers_take_turns_through_it(roomy_fake, program):
    servers = two_woken_by_worker(program)
    await_pinned(8 * SIZE)
    run("budget", str(3 * 8 * MIB + 5 * SIZE))

    def serve(one):
        for turn in range(3):
            assert [one.ask(f"flip {turn}"), one.ask("check")] == ["ok", "ok"]
            time.sleep(0.3)

    eventually(lambda: "asleep" in states().values())
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(serve, servers))
    assert "worker" in holders()
    assert any(one.has_handed_memory() for one in servers)


@pytest.mark.parametrize("one_has_left", [False, True])
def test_it_gives_way_if_every_context_fits_without_it(
    roomy_fake, program, keeper_directory, one_has_left
):
    servers = two_woken_by_worker(program)
    if one_has_left:
        run("suspend", "b", "--keep-copy")
        eventually(lambda: holders()["b"]["bytes"] == 0)  # Its report can come after the command.
    checkpoints = roomy_fake.steps().count("checkpoint")
    run("budget", str(2 * 8 * MIB + 4 * SIZE + 4 * MIB))  # A context takes 8 MiB.
    if one_has_left:
        run("resume", "b")
    eventually(lambda: "asleep" in states().values())
    for one in servers * 3:
        assert one.ask("check") == "ok"
    assert "asleep" in states().values()
    log = (keeper_directory / "keeper.log").read_text()
    assert roomy_fake.steps().count("checkpoint") == checkpoints, log


def test_it_is_no_part_of_a_savable_tree(roomy_fake, images):
    running = images.start(f"allocate {SIZE}")
    wake_by_worker(running)
    run("suspend", str(running.process.pid), "--keep-copy")
    run("resume", str(running.process.pid))
    assert running.is_well()
