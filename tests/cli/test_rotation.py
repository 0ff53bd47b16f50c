"""Processes that take turns on a GPU by themselves."""

import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    COMMAND,
    GIB,
    MIB,
    PEER,
    eventually,
    failure,
    keepers,
    report,
    run,
    start,
    write_model,
)
from suspension_harness import OUT_OF_MEMORY, TEST_PROGRAM, decisions, holders, states


@pytest.mark.parametrize("options", [[], ["--keep-context"], ["--keep-copy"]])
def test_an_idle_process_sleeps_until_a_real_call_whatever_it_asks(driver, server, options):
    one = server("one", 4 * MIB, *options, idle="300ms")
    for _ in range(2):
        # Counted between commands: a slow one can be idle for that long between two of its calls.
        resumes = decisions()["resume"]
        answers = set()
        eventually(lambda seen=answers: seen.add(one.ask("query")) or states()["one"] == "asleep")
        assert answers | {one.ask("query")} == {"0 finished"}
        assert int(one.ask("free-memory")) > 0
        assert one.state() == ("parked" if "--keep-context" in options else "checkpointed")
        assert decisions()["resume"] == resumes
        assert one.ask("check") == "ok"
        assert decisions()["resume"] > resumes


def test_work_in_flight_or_a_pin_or_a_capture_keeps_it_awake(driver, server, keeper_directory):
    # The driver ends a long kernel of a restored context when another process wants the GPU.
    servers = [
        server(name, MIB, "--keep-context", idle="100ms")
        for name in ("spinning", "capturing", "working")
    ]
    server("pinned", 40 * MIB, "--pin", idle="100ms")
    for one, line in zip(servers, ("spin 20000", "capture", "work"), strict=True):
        assert one.ask(line) == "ok"
    before = decisions()["suspend_idle"]
    time.sleep(1)
    log = (keeper_directory / "keeper.log").read_text()
    assert (set(states().values()), decisions()["suspend_idle"]) == ({"running"}, before), log


def test_a_manual_suspension_holds_until_the_resume(driver, server):
    one = server("one", idle="100ms")
    eventually(lambda: states()["one"] == "asleep")
    assert report("suspend", "one")["changed"]
    one.tell("check")
    assert not one.has_answered(1)
    assert states()["one"] == "suspended"
    run("resume", "one")
    assert one.answer() == "ok"
    eventually(lambda: states()["one"] == "asleep")
    assert one.ask("check") == "ok"


def test_the_least_recently_used_makes_room(room_for_two, server, keeper_directory):
    first, second = server("first", room_for_two), server("second", room_for_two)
    time.sleep(1)
    assert first.ask("check") == "ok"
    server("third", room_for_two)
    assert [name for name, state in states().items() if state in ("asleep", "suspending")] == [
        "second"
    ]
    assert second.ask("check") == first.ask("check") == "ok"
    log = (keeper_directory / "keeper.log").read_text()
    assert re.search(r"suspending 'second' \(\d+\): 'third' \(\d+\) needs the room", log)


@pytest.mark.parametrize("verb", ["allocate", "map", "allocate-async"])
def test_five_servers_share_room_for_two_while_the_keeper_and_one_die(
    fake, server, verb, keeper_directory
):
    run("budget", "40MiB")
    size = 8 * MIB
    all_have_allocated = threading.Barrier(5, timeout=120)  # So three of them are asleep.

    def serve(number):
        one = server(f"s{number}", size, "--keep-copy", verb=verb, CUDA_VISIBLE_DEVICES="0")
        all_have_allocated.wait()
        for turn in range(3):
            assert [one.ask(f"flip {turn}"), one.ask("check")] == ["ok", "ok"]
            if (number, turn) == (0, 1):
                os.kill(keepers()[0], signal.SIGKILL)
            if (number, turn) == (1, 1):
                return one.end()
            time.sleep(0.3)
        assert report("suspend", one.pid)["notes"] == []
        return None

    with ThreadPoolExecutor(5) as threads:
        list(threads.map(serve, range(5)))
    assert (keeper_directory / "keeper.log").read_text().count("has its room to resume") >= 3


def test_without_a_victim_an_allocation_fails_and_a_resume_waits(fake, server):
    run("budget", "110MiB")
    sleeper = server("sleeper", idle="100ms")
    pinned = server("pinned", 80 * MIB, idle=None)
    assert pinned.ask(f"allocate {30 * MIB}") == OUT_OF_MEMORY
    sleeper.tell("check")
    eventually(lambda: states()["sleeper"] == "waiting")
    assert pinned.ask(f"allocate {2 * MIB}").isdigit()
    fake.set_free(320 * MIB)  # However late the new keeper hears of the pinned one.
    os.kill(*keepers(), signal.SIGKILL)
    assert not sleeper.has_answered(1)
    pinned.end()
    assert sleeper.answer() == "ok"


def test_a_busy_process_is_waited_for_and_two_that_wait_do_not_deadlock(fake, server):
    run("budget", "110MiB")
    busy, other = server("busy"), server("other")
    busy.ask("work")
    other.tell(f"allocate {40 * MIB}")
    assert not other.has_answered(1.5)
    assert (states()["other"], decisions()["suspend_for_room"]) == ("waiting", 0)
    busy.ask("rest")
    busy.tell(f"allocate {40 * MIB}")
    assert busy.answer().isdigit()
    assert other.answer().isdigit()
    assert decisions()["suspend_for_room"] <= 5  # A thread that waits for room cancels none.
    assert busy.ask("check") == other.ask("check") == "ok"


def test_a_sleeper_is_never_restored_without_room_nor_stuck_without_a_keeper(
    fake, server, keeper_directory
):
    one = server("one", idle="100ms")
    eventually(lambda: states()["one"] == "asleep")
    restores = fake.steps().count("restore")
    fake.set_free(4 * MIB)
    keeper_directory.chmod(0o777)  # No keeper can start.
    os.kill(*keepers(), signal.SIGKILL)
    one.tell("check")
    assert not one.has_answered(1)
    assert fake.steps().count("restore") == restores
    fake.set_free(GIB)
    assert one.answer() == "ok"
    keeper_directory.chmod(0o700)


def test_a_stopped_victim_is_passed_over(fake, server):
    run("budget", "110MiB")
    stopped = server("stopped")
    eventually(lambda: states()["stopped"] == "idle")
    stopped.process.send_signal(signal.SIGSTOP)
    server("second")
    server("third")
    assert states()["second"] in ("suspending", "asleep")


def test_a_command_makes_room_for_its_resume(room_for_two, server):
    first = server("first", room_for_two, idle=None)
    run("suspend", "first")
    others = [server(name, room_for_two) for name in ("second", "third")]
    run("resume", "first", "--wait", "30")
    assert {one.ask("check") for one in (first, *others)} == {"ok"}


def test_trees_and_channel_peers_go_together(fake, program):
    options = {"command": (PEER, "cuda"), "options": ["--idle", "200ms"]}
    writer, reader = program("writer c queue", **options), program("reader c", **options)
    script = f"{TEST_PROGRAM} < <(echo allocate 100; sleep 600) > /dev/null & {TEST_PROGRAM}; true"
    tree = program(
        "allocate 100", "work", command=("bash", "-c", script), options=["--idle", "200ms"]
    )

    def all_states():
        return sorted(
            one["state"] for one in report("top")[0]["holders"] if one["kind"] == "process"
        )

    eventually(lambda: all_states() == ["asleep", "asleep", "idle", "running"])
    time.sleep(0.5)
    assert all_states() == ["asleep", "asleep", "idle", "running"]
    assert writer.ask("write") == "1"
    eventually(lambda: decisions()["resume"] >= 2)
    assert reader.ask("read") == "1"
    tree.ask("rest")
    eventually(lambda: all_states() == ["asleep"] * 4)


def test_need_makes_room_first_and_keeps_it(fake, server, program):
    run("budget", "110MiB")
    server("sleeper", 60 * MIB)
    assert "the keeper can make room for 110.0 MiB" in failure("run", "--need", "1GiB", "true")
    needy = program(options=["--need", "80MiB"])
    eventually(lambda: states()["sleeper"] == "asleep")
    assert program().ask(f"allocate {40 * MIB}") == OUT_OF_MEMORY
    assert needy.ask("free-memory") == str(94 * MIB)
    assert needy.ask(f"allocate {80 * MIB}").isdigit()


def test_past_the_hosts_budget_bytes_go_to_the_disk(fake, server, tmp_path):
    run("budget", "--host", "14MiB", "--spill", tmp_path)
    servers = []
    for name in ("first", "second"):
        servers.append(server(name, idle="100ms"))
        eventually(lambda name=name: states()[name] == "asleep")
    assert holders("host")["first"]["bytes"] == 12 * MIB
    assert {name: one["bytes"] for name, one in holders("disk").items()} == {"second": 4 * MIB}
    assert any(file.startswith(str(tmp_path)) for file in servers[1].open_files().values())
    assert servers[1].ask("check") == "ok"


def test_a_process_that_cannot_be_suspended_is_no_victim(fake, server, keeper_directory):
    run("budget", "110MiB")
    stubborn = server("stubborn", 80 * MIB)
    stubborn.ask("managed")
    eventually(lambda: "managed memory" in (keeper_directory / "keeper.log").read_text())
    assert server("other", 2).ask(f"allocate {40 * MIB}") == OUT_OF_MEMORY


def test_a_load_parks_unused_bundles_and_suspends_idle_processes(fake, server, program, tmp_path):
    run("budget", "100MiB")
    paths = {
        name: write_model(tmp_path / f"{name}.safetensors", {"w": bytes(40 * MIB)})
        for name in "wxy"
    }
    run("load", paths["w"])
    user = program("attach")
    assert f"process {user.pid} has it attached" in failure("park", "w")
    sleeper = server("sleeper")
    for name in "xy":
        run("load", paths[name])
    assert [states()[name] for name in ("w", "x", "y", "sleeper")] == [
        "in use",
        "parked",
        "unused",
        "asleep",
    ]
    assert sleeper.ask("check") == "ok"
    assert states()["y"] == "parked"


def test_processes_in_other_pid_namespaces_take_turns(fake, program, tmp_path):
    apart = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*apart, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs a PID namespace")
    run("budget", "70MiB")
    with start("keeper", "--foreground") as keeper:
        servers = []
        for name in "ab":  # Both are process 1, so the fake driver has to know each apart.
            (tmp_path / name).mkdir()
            (tmp_path / name / "free").write_text(str(GIB))
            command = (
                *apart,
                COMMAND,
                "run",
                "--name",
                name,
                "--idle",
                "1h",
                "--keep-context",
                TEST_PROGRAM,
            )
            servers.append(
                program(
                    f"allocate {40 * MIB}",
                    command=command,
                    preloaded=False,
                    FAKE_CUDA_PROCESSES=str(tmp_path / name),
                )
            )
        assert [one.ask("check") for one in servers] == ["ok", "ok"]
        assert ([one.pid for one in servers], decisions()["resume"]) == (["1", "1"], 2)
        keeper.terminate()
