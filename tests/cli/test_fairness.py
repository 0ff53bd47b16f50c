"""Priorities, time slices, and trees whose processes rotate one by one."""

import os
import re
import signal
import time

import pytest

from harness import GIB, MIB, eventually, report, run
from suspension_harness import TEST_PROGRAM, decisions, settled_gpu_bytes, states

SIZE = 8 * MIB


@pytest.fixture
def room_for_one(driver, server):
    """Starts servers, and then leaves room for their contexts and the memory of one and a half."""
    if driver:
        driver.set_free(4 * GIB)
    size = SIZE if driver else 512 * MIB  # The keeper lets an excess of a sixteenth pass.

    def room_for_one(**options):
        servers = [server(name, size, *more) for name, more in options.items()]
        used = settled_gpu_bytes(driver)
        run("budget", str(used - (len(servers) - 1) * size + size // 2))
        return servers

    return room_for_one


def keep_busy(running):
    """Its threads check their own results, and abort the process if one is wrong."""
    assert running.ask("check") == running.ask("work") == "ok"


def makes_progress(running):
    before = running.ask("launches")
    return eventually(lambda: running.ask("launches") != before)


def test_a_higher_priority_preempts_and_the_other_goes_on_where_it_stopped(driver, room_for_one):
    urgent, job = room_for_one(urgent=["--priority", "1"], job=[])
    keep_busy(job)
    for turn in range(1, 4):
        eventually(lambda: states()["urgent"] == "asleep")
        assert makes_progress(job)
        assert urgent.ask("check") == "ok"
        assert decisions()["preempt"] == turn
    assert makes_progress(job)
    assert job.ask("rest") == job.ask("check") == "ok"
    assert not driver or "checkpoint" not in driver.steps()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ([], "which is busy"),
        (["--slice", "none"], "which is busy"),
        (["--slice", "100ms", "--priority", "1"], "which is in use and has a higher priority"),
        (["--slice", "100ms", "--priority", "-1", "--pin"], "which cannot be evicted"),
    ],
)
def test_who_is_not_preempted_and_what_top_says_of_it(room_for_one, options, why):
    other, busy = room_for_one(other=["--keep-context"], busy=options)
    keep_busy(busy)
    eventually(lambda: states()["other"] == "asleep")
    other.tell("check")
    line = f"'other' ({other.pid}) waits for 'busy' ({busy.pid}), {why}"
    eventually(lambda: line in run("top").stdout.decode())
    assert not other.has_answered(0.5)
    [wait] = report("top")[0]["waiting"]
    assert (wait["pid"], wait["waits_for"]) == (int(other.pid), int(busy.pid))
    assert decisions()["preempt"] == 0
    busy.end()
    assert other.answer() == "ok"


def test_two_that_are_never_idle_take_turns_by_their_slices(room_for_one):
    servers = room_for_one(a=["--slice", "1s"], b=["--slice", "1s"])
    for one in servers:
        keep_busy(one)
    eventually(lambda: decisions()["preempt"] >= 3)
    assert all(makes_progress(one) for one in servers)
    for one in servers:
        assert one.ask("rest") == one.ask("check") == "ok"

    # A server answers before it has told the keeper how long its last wake took.
    def wakes_counted():
        return int(re.search(rb"vramp_wake_seconds_count (\d+)", run("metrics").stdout)[1])

    resumes = decisions()["resume"]
    eventually(lambda: wakes_counted() >= resumes > 0)
    printed = run("metrics").stdout.decode()
    for name in "wake", "wait":
        buckets = re.findall(rf'vramp_{name}_seconds_bucket{{le="(\S+)"}} (\d+)', printed)
        counts = [int(found) for _, found in buckets]
        assert (counts == sorted(counts), buckets[-1][0]) == (True, "+Inf")
        assert f"vramp_{name}_seconds_count {counts[-1]}\n" in printed
        assert counts[-1] > 0


def test_room_that_is_granted_to_a_slow_sleeper_is_not_granted_again(room_for_one):
    slow, other = room_for_one(slow=[], other=[])
    keep_busy(other)
    eventually(lambda: states()["slow"] == "asleep")
    slow.tell("check")
    eventually(lambda: states()["slow"] == "waiting")
    os.kill(int(slow.pid), signal.SIGSTOP)
    assert other.ask("rest") == "ok"
    eventually(lambda: states()["other"] == "asleep")
    other.tell("check")
    assert not other.has_answered(1)
    os.kill(int(slow.pid), signal.SIGCONT)
    assert slow.answer() == other.answer() == "ok"


def test_a_preemption_waits_for_a_long_kernel(room_for_one):
    urgent, job = room_for_one(urgent=["--priority", "1"], job=["--keep-context"])
    assert job.ask("reserve 4096") == "ok"
    eventually(lambda: states()["urgent"] == "asleep")
    assert job.ask("spin 3500") == "ok"  # Longer than the keeper waits for any quick step.
    assert urgent.ask("check") == "ok"
    assert (decisions()["preempt"], job.ask("check")) == (1, "ok")


def test_a_capture_is_let_finish_and_gets_the_room_that_it_needs(room_for_one):
    urgent, job = room_for_one(urgent=["--priority", "1"], job=["--timeout", "1h"])
    assert job.ask("reserve 4096") == "ok"
    eventually(lambda: states()["urgent"] == "asleep")
    assert job.ask("capture") == "ok"
    urgent.tell("check")
    assert not urgent.has_answered(1.5)
    assert job.ask(f"reserve {2 * MIB}") == job.ask("end-capture") == "ok"
    assert urgent.answer() == job.ask("replay") == job.ask("check") == "ok"


def test_a_preemption_that_times_out_lets_the_process_run_on(room_for_one):
    urgent, job = room_for_one(
        urgent=["--priority", "1"], job=["--timeout", "100ms", "--keep-context"]
    )
    assert job.ask("reserve 4096") == "ok"
    eventually(lambda: states()["urgent"] == "asleep")
    assert job.ask("spin 3000") == "ok"
    assert urgent.ask("check") == job.ask("check") == "ok"
    assert 1 <= decisions()["preempt"] <= 4


@pytest.mark.parametrize("each", [False, True])
def test_with_each_a_trees_processes_sleep_one_by_one(fake, program, each):
    script = f"{TEST_PROGRAM} < <(echo allocate 100; sleep 600) > /dev/null & {TEST_PROGRAM}; true"
    options = ["--idle", "200ms", *["--each"] * each]
    program("allocate 100", "work", command=("bash", "-c", script), options=options)

    def all_states():
        return sorted(one["state"] for one in report("top")[0]["holders"])

    expected = ["asleep" if each else "idle", "running"]
    eventually(lambda: all_states() == expected)
    time.sleep(0.5)
    assert all_states() == expected

    root, *workers = report("ls")
    assert len(root["pids"]) == (0 if each else 2)
    assert sorted((one["state"], one["command"]) for one in workers) == each * [
        ("checkpointed", str(TEST_PROGRAM)),
        ("running", str(TEST_PROGRAM)),
    ]
    for one in workers:  # One that a command suspends is still listed once.
        run("suspend", str(one["pid"]))
    assert [one["pid"] for one in report("ls")] == [one["pid"] for one in [root, *workers]]


@pytest.mark.parametrize(
    "option",
    [
        ["--slice", "soon"],
        ["--slice", "-1s"],
        ["--priority", "high"],
        ["--slice", "5s"],
        ["--each", "--need", "1GiB"],
    ],
)
def test_a_wrong_value_is_named(option):
    assert option[0] in run("run", *option, "--", "true", status=2).stderr.decode()
