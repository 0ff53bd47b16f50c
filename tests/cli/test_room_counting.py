"""How much room the keeper counts while neighbours change what they hold."""

import os
import signal
import time

import pytest

from harness import (
    GIB,
    MIB,
    eventually,
    failure,
    keepers,
    run,
    start,
    write_model,
)
from suspension_harness import OUT_OF_MEMORY, Agent, decisions, states


@pytest.mark.parametrize("idle", [None, "1h"])
def test_what_a_neighbour_has_just_freed_can_be_had_and_nobody_goes_for_it(fake, server, idle):
    run("budget", "50MiB")
    server("bystander", 2 * MIB, idle=idle)
    pair = [server(name, 2 * MIB, idle=None) for name in ("first", "second")]
    time.sleep(1)  # From now on the bystander may be evicted.
    for one in pair * 10:
        assert one.ask(f"allocate {18 * MIB}").isdigit()
        assert one.ask("free") == "ok"
    assert decisions()["suspend_for_room"] == 0


def test_free_memory_shows_what_a_neighbour_has_just_freed(fake, server):
    run("budget", "50MiB")
    freeing, asking = (server(name, 2 * MIB, idle=None) for name in ("freeing", "asking"))
    for _ in range(10):
        assert freeing.ask(f"allocate {14 * MIB}").isdigit()
        assert freeing.ask("free") == "ok"
        assert asking.ask("free-memory") == str(30 * MIB)


def test_a_bundle_that_a_neighbour_has_just_attached_counts_once(fake, program, tmp_path):
    run("budget", "46MiB")
    run("load", write_model(tmp_path / "w.safetensors", {"w": bytes(2 * MIB)}))
    asking = program()
    for _ in range(5):
        user = program("attach")
        assert asking.ask(f"allocate {28 * MIB}").isdigit()
        assert asking.ask("free") == "ok"
        user.end()


def test_an_attachment_costs_no_waiting_allocation_its_chance(fake, server, program, tmp_path):
    run("budget", "100MiB")
    run("load", write_model(tmp_path / "w.safetensors", {"w": bytes(40 * MIB)}))
    program("attach")
    user, busy, waiting = program(), server("busy", 20 * MIB), server("waiting", 2, idle=None)
    busy.ask("work")
    waiting.tell(f"allocate {20 * MIB}")
    eventually(lambda: states()["waiting"] == "waiting")
    assert user.ask("free-memory").isdigit()
    assert user.ask("attach") == "ok"
    assert not waiting.has_answered(0.3)
    busy.ask("rest")
    assert waiting.answer().isdigit()


def test_room_that_a_neighbour_was_granted_to_spare_is_taken_back(fake, server):
    run("budget", "3GiB")
    fake.set_free(4 * GIB)
    spender, asking = (
        server(name, 2 * MIB, idle=None, FAKE_CUDA_MEMORY_MIB="4096") for name in ("a", "b")
    )
    assert spender.ask(f"allocate {2 * MIB}").isdigit()
    assert asking.ask("free-memory") == str(3 * GIB - 22 * MIB)


def test_a_suspended_process_keeps_no_room_to_spare(fake, server):
    run("budget", "3GiB")
    fake.set_free(4 * GIB)
    spender, asking = (
        server(name, 2 * MIB, idle=None, FAKE_CUDA_MEMORY_MIB="4096") for name in ("a", "b")
    )
    assert spender.ask(f"allocate {2 * MIB}").isdigit()
    run("suspend", "a", "--keep-context")
    eventually(lambda: states()["a"] == "suspended")
    # It has its context of 8 MiB, and a right to its 4 MiB.
    assert asking.ask("free-memory") == str(3 * GIB - 22 * MIB)


def test_a_resume_that_the_budget_forbids_says_that_nothing_is_lost(fake, server):
    run("budget", "80MiB")
    resumed = server("resumed", idle=None)
    run("suspend", "resumed")
    run("budget", "30MiB")
    message = failure("resume", "resumed")
    assert "it needs 48.0 MiB on cuda:0, and the keeper can make room for 30.0 MiB" in message
    assert "It is still suspended, and nothing is lost. `vramp top` shows" in message
    run("budget", "80MiB")
    run("resume", "resumed")
    assert resumed.is_well()


def test_a_commands_resume_costs_no_neighbour_an_allocation(fake, server):
    run("budget", "80MiB")
    resumed, asking = server("resumed", idle=None), server("asking", 2 * MIB, idle=None)
    for _ in range(3):
        run("suspend", "resumed")
        with start("resume", "resumed", "--wait", "30") as resuming:
            while resuming.poll() is None:
                assert asking.ask(f"allocate {20 * MIB}").isdigit()
                assert asking.ask("free") == "ok"
        assert resumed.is_well()


def test_a_query_that_waits_for_the_keeper_is_no_work_in_flight(fake, server):
    asking = server("asking", 2 * MIB)
    os.kill(keeper := keepers()[0], signal.SIGSTOP)
    try:
        asking.tell("free-memory")
        assert not asking.has_answered(0.2)
        with (agent := Agent(asking)).socket:
            agent.take("claim", "close", "drain", "release")
        assert not asking.has_answered(0)
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert asking.answer().isdigit()


def test_a_stopped_neighbour_counts_as_it_last_reported(fake, server):
    run("budget", "50MiB")
    stopped, asking = (server(name, 2 * MIB, idle=None) for name in ("stopped", "asking"))
    stopped.process.send_signal(signal.SIGSTOP)
    assert asking.ask("free-memory") == str(30 * MIB)
    assert asking.ask(f"allocate {32 * MIB}") == OUT_OF_MEMORY
    stopped.process.send_signal(signal.SIGCONT)
    assert stopped.ask("free") == "ok"
    eventually(lambda: asking.ask(f"allocate {32 * MIB}").isdigit())


def test_free_memory_counts_what_could_be_had_and_never_rises_with_a_suspension(
    room_for_two, server
):
    server("sleeper", room_for_two)
    server("fixed", 20 * MIB, idle=None)
    asking = server("asking", 2 * MIB, idle=None)
    before = int(asking.ask("free-memory"))
    assert before == (110 if room_for_two == 40 * MIB else 440) * MIB - 38 * MIB
    for name in ("sleeper", "fixed"):
        with start("suspend", name) as suspending:
            while suspending.poll() is None:
                assert int(asking.ask("free-memory")) <= before
        assert before - 16 * MIB <= int(asking.ask("free-memory")) <= before
