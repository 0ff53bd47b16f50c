"""A process that gives up only as much of its memory as another lacks."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import GIB, MIB, eventually, keepers, report, run, start
from suspension_harness import settled_gpu_bytes, states

BLOCK = 10 * MIB


class Gpu:
    """One with a budget that leaves `spare` beside the programs that are on it."""

    def __init__(self, fake, program):
        self.fake, self.program = fake, program
        self.growth = 0 if fake else 8 * MIB  # A real context grows a little in an eviction.
        if fake:
            fake.set_free(4 * GIB)  # So the driver's reserve plays no part.

    def start(self, name, *lines, idle="1h", options=()):
        return self.program(*lines, options=["--name", name, "--idle", idle, *options])

    def leave_spare(self, spare=0):
        used = settled_gpu_bytes(self.fake)
        run("budget", str(used + spare + self.growth))


@pytest.fixture
def full(driver, program):
    return Gpu(driver, program)


def blocks(count, verb="allocate"):
    return [f"{verb} {BLOCK}"] * count


def listed(name):
    [found] = [one for one in report("ls") if one["name"] == name]
    return found


def asleep(name):
    eventually(lambda: states()[name] == "asleep")
    return listed(name)


def test_it_gives_what_is_lacking_and_keeps_its_context(full):
    large, small = full.start("large", *blocks(6)), full.start("small", *blocks(1))
    full.leave_spare()
    before = listed("large")
    assert small.ask(f"allocate {2 * BLOCK}").isdigit()
    after = asleep("large")
    assert (after["state"], after["host_bytes"]) == ("parked", 2 * BLOCK)
    grown = after["bytes"] - before["bytes"]
    assert 0 <= grown <= full.growth
    assert after["gpu_bytes"] == before["gpu_bytes"] - 2 * BLOCK + grown
    assert large.ask("query") == "0 finished"
    assert states()["large"] == "asleep"
    assert large.ask("check") == small.ask("check") == "ok"
    assert not full.fake or "checkpoint" not in full.fake.steps()


def test_zeros_go_first_then_weights_and_changed_memory_last(full, tmp_path):
    weights = tmp_path / "weights"
    weights.write_bytes(random.randbytes(BLOCK))
    lines = [f"load-read {weights}", *blocks(2), *blocks(1, "zeros"), *blocks(1)]
    large, small = full.start("large", *lines), full.start("small", *blocks(1))
    full.leave_spare()
    seen = []
    for _ in range(3):
        assert small.ask(f"allocate {BLOCK}").isdigit()
        one = asleep("large")
        seen.append([one[f"{kind}_bytes"] // BLOCK for kind in ("zero", "file", "host")])
    assert seen == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert large.ask("check") == "ok"


def test_with_a_kept_copy_what_is_unchanged_goes_first(full):
    large = full.start("large", *blocks(3), options=["--keep-copy"])
    small = full.start("small", *blocks(1))
    large.cycle("--keep-copy")
    assert [large.ask(line) for line in ["free", "free"]] == ["ok", "ok"]
    for line in blocks(2):
        large.ask(line)
    full.leave_spare()
    assert small.ask(f"allocate {BLOCK}").isdigit()
    asleep("large")
    run("budget", "none")
    assert report("suspend", "large", "--keep-context")["copied_bytes"] == 2 * BLOCK
    run("resume", "large")
    assert large.ask("check") == "ok"


@pytest.fixture
def pair(full):
    """Of which `large` is partly parked."""

    def pair(**options):
        large, small = full.start("large", *blocks(6), **options), full.start("small", *blocks(1))
        full.leave_spare()
        assert small.ask(f"allocate {2 * BLOCK}").isdigit()
        assert asleep("large")["host_bytes"] == 2 * BLOCK
        return large, small

    return pair


def test_the_rest_follows_when_its_idle_time_has_passed(full, pair):
    large, _ = pair(idle="4s" if full.fake else "15s")
    eventually(lambda: large.state() == "checkpointed")
    assert listed("large")["gpu_bytes"] == 0
    assert large.ask("check") == "ok"


def test_the_context_goes_when_nothing_else_makes_the_room(full, pair):
    large, small = pair()
    assert small.ask(f"allocate {4 * BLOCK + 2 * MIB + full.growth}").isdigit()
    eventually(lambda: large.state() == "checkpointed")
    assert large.ask("check") == small.ask("check") == "ok"


@pytest.mark.parametrize("options", [[], ["--keep-context"], ["--to"]])
def test_a_command_suspends_the_rest(pair, tmp_path, options):
    large, _ = pair()
    to_disk = options == ["--to"]
    suspended = report("suspend", "large", *options, *[tmp_path] * to_disk)
    assert suspended["copied_bytes"] == 4 * BLOCK
    assert suspended["state"] == ("parked" if "--keep-context" in options else "checkpointed")
    assert listed("large")["disk_bytes"] == 4 * BLOCK * to_disk
    large.tell("check")
    assert not large.has_answered(0.5)
    run("resume", "large", "--wait", "30")
    assert large.answer() == "ok"


def test_a_command_resumes_it_with_room_for_the_parked_part_alone(pair):
    large, small = pair()
    run("resume", "large", "--wait", "30")
    assert asleep("small")["state"] == "parked"
    assert large.ask("check") == small.ask("check") == "ok"


def test_a_command_that_waits_for_room_leaves_its_memory_to_others(full, program):
    large, pinned = full.start("large", *blocks(6)), program(*blocks(1))
    full.leave_spare()
    assert pinned.ask(f"allocate {2 * BLOCK}").isdigit()
    asleep("large")
    with start("resume", "large", "--wait", "1000") as resume:
        time.sleep(0.5)
        assert pinned.ask(f"allocate {BLOCK}").isdigit()
        assert resume.poll() is None
        pinned.end()
        resume.communicate()
    assert (resume.returncode, large.ask("check")) == (0, "ok")


def test_later_parts_go_to_the_disk_when_the_hosts_budget_is_spent(pair, tmp_path):
    large, small = pair()
    run("budget", "--host", "30MiB", "--spill", tmp_path)
    assert small.ask(f"allocate {2 * BLOCK}").isdigit()
    one = asleep("large")
    assert (one["host_bytes"], one["disk_bytes"]) == (2 * BLOCK, 2 * BLOCK)
    assert large.ask("check") == "ok"


def test_a_part_that_cannot_be_saved_loses_none_of_the_earlier_ones(pair, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    large, small = pair()
    run("budget", "--host", "30MiB", "--spill", folder)
    folder.rmdir()
    assert small.ask(f"allocate {2 * BLOCK}") == "CUDA error 2"
    run("budget", "none")
    assert large.ask("check") == "ok"


def test_a_stopped_sleeper_is_passed_over(full, pair):
    large, small = pair()
    run("budget", "none")
    other = full.start("other", *blocks(2))
    full.leave_spare()
    large.process.send_signal(signal.SIGSTOP)
    assert small.ask(f"allocate {BLOCK}").isdigit()
    large.process.send_signal(signal.SIGCONT)
    assert large.ask("check") == other.ask("check") == "ok"


def test_a_new_keeper_takes_more_from_it(pair):
    large, small = pair()
    os.kill(*keepers(), signal.SIGKILL)
    time.sleep(0.5)
    assert small.ask(f"allocate {BLOCK}").isdigit()
    assert asleep("large")["host_bytes"] == 3 * BLOCK
    assert large.ask("check") == "ok"


def test_it_can_exit(pair):
    large, _ = pair()
    assert large.ask("exit") == "ok"
    large.tell("")
    assert large.process.wait(30) == 7


def test_weights_whose_file_changes_between_two_parts_are_not_left_to_it(fake, program, tmp_path):
    full, weights = Gpu(fake, program), tmp_path / "weights"
    weights.write_bytes(random.randbytes(BLOCK))
    time.sleep(2.1)  # Until its times can be relied on, so that it is compared only once.
    with weights.open("r+b", buffering=0) as writer:  # No lease can be had beside it.
        lines = [f"load-read {weights}", *blocks(1, "zeros")]
        large = full.start("large", *lines, options=["--trust-files"])
        run("suspend", "large")
        assert listed("large")["file_bytes"] == BLOCK
        run("resume", "large")
        small = full.start("small", *blocks(1))
        full.leave_spare()
        assert small.ask(f"allocate {BLOCK}").isdigit()
        assert asleep("large")["file_bytes"] == 0
        writer.write(b"other")
    assert small.ask(f"allocate {BLOCK}").isdigit()
    assert large.ask("check") == "ok"


def test_memory_that_only_the_driver_can_move_makes_it_leave_whole(full):
    large = full.start("large", f"map {BLOCK}", "map-again", *blocks(1))
    small = full.start("small", *blocks(1))
    full.leave_spare()
    assert small.ask(f"allocate {BLOCK + 2 * MIB + full.growth}").isdigit()
    eventually(lambda: large.state() == "checkpointed")
    assert large.ask("check") == "ok"


def test_sleepers_give_way_when_the_gpu_itself_is_nearly_full(fake, program):
    full = Gpu(fake, program)
    large, small = full.start("large", *blocks(6)), full.start("small", *blocks(1))
    full.leave_spare()
    assert small.ask(f"allocate {BLOCK}").isdigit()
    assert asleep("large")["state"] == "parked"
    fake.set_free(500 * MIB)
    eventually(lambda: large.state() == "checkpointed")
    assert large.ask("check") == "ok"


def test_three_that_each_need_most_of_the_gpu_take_turns(full):
    servers = [full.start(name, *blocks(4), options=["--keep-copy"]) for name in "abc"]
    full.leave_spare(-7 * BLOCK)

    def serve(one):
        for turn in range(3):
            assert [one.ask(f"flip {turn}"), one.ask("check")] == ["ok", "ok"]
            time.sleep(0.2)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, servers))
