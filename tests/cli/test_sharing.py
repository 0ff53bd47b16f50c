"""Shared objects between processes: deaths at chosen moments, suspension, and the listing."""

import os
import signal
import socket
import struct

import pytest

from harness import PEER, eventually, failure, keepers, names, report, run


@pytest.fixture
def peer(program, command_device):
    return lambda *lines: program(*lines, command=(PEER, command_device), preloaded=False)


def kill(victim):
    victim.process.kill()
    victim.process.wait()


@pytest.mark.parametrize("mode", ["queue", "latest"])
def test_a_dead_writers_draft_is_never_seen_and_the_next_goes_on(peer, mode):
    writer, reader = peer(f"writer c {mode}", "write", "draft"), peer("reader c", "read")
    reader.tell("read")
    kill(writer)
    assert reader.answer() == "peer_died"
    reader.tell("read")
    assert peer(f"writer c {mode}").ask("write") == reader.answer() == "2"


@pytest.mark.parametrize("mode", ["queue-ordered", "latest-ordered"])
def test_a_message_that_its_dead_writer_never_finished_is_invalid(peer, mode):
    writer, reader, late = peer(f"writer c {mode}"), peer("reader c"), peer("reader c")
    assert [writer.ask("stall"), writer.ask("write")] == ["ok", "1"]
    reader.tell("read")
    assert not reader.has_answered(0.3)
    kill(writer)
    assert reader.answer() == late.ask("read") == "peer_died"
    peer(f"writer c {mode}", "write")
    assert reader.ask("read") == late.ask("read") == "2"


def test_a_dead_readers_slots_return(peer):
    writer, slow, fast = peer("writer c queue"), peer("reader c"), peer("reader c")
    for _ in range(4):
        assert writer.ask("write") == fast.ask("read")
    slow.ask("hold")
    writer.tell("write")
    assert not writer.has_answered(0.2)
    kill(slow)
    assert writer.answer() == "5"
    fast.ask("hold")
    kill(fast)
    assert [writer.ask("write") for _ in range(4)] == ["6", "7", "8", "peer_died"]
    assert peer("reader c").ask("read") == "5"


def test_no_stream_waits_for_ever_for_a_dead_recorder(peer):
    recorder, follower = peer("event e", "stall", "record"), peer("event e")
    polling = peer("event e")
    assert polling.ask("done") == "no"
    follower.tell("follow 1")
    assert not follower.has_answered(0.3)
    kill(recorder)
    assert follower.answer() == polling.ask("done") == "peer_died"
    again = peer("event e", "record")
    assert follower.ask("follow 2") == "ok"
    follower.tell("follow 3")
    kill(again)
    assert follower.answer() == "peer_died"


def test_a_barrier_tells_each_of_a_death_once(peer):
    victim, waiting, absent = (peer("barrier b 3") for _ in range(3))
    for party in (victim, waiting):
        party.tell("meet")
    assert not waiting.has_answered(0.2)
    kill(victim)
    assert waiting.answer() == absent.ask("meet") == "peer_died"
    for party in (waiting, absent):
        party.tell("meet")
    assert not waiting.has_answered(0.2)
    peer("barrier b 3", "meet")
    assert waiting.answer() == absent.answer() == "ok"


def test_a_stopped_party_is_not_taken_for_dead(peer):
    writer, reader = peer("writer c queue"), peer("reader c")
    writer.process.send_signal(signal.SIGSTOP)
    reader.tell("read")
    assert not reader.has_answered(0.5)
    writer.process.send_signal(signal.SIGCONT)
    assert writer.ask("write") == reader.answer() == "1"


@pytest.mark.parametrize("mode", ["queue", "queue-ordered"])
def test_channels_and_events_work_after_a_suspension(driver, program, mode):
    writer = program(f"writer c {mode}", "write", "event e", "record", command=(PEER, "cuda"))
    reader = program("reader c", "read", "event e", "follow 1", command=(PEER, "cuda"))
    run("suspend", reader.pid)
    assert [writer.ask(line) for line in ("write", "record")] == ["2", "2"]
    run("suspend", writer.pid)
    run("resume", reader.pid)
    assert [reader.ask(line) for line in ("read", "follow 2")] == ["2", "ok"]
    reader.tell("read")
    assert not reader.has_answered(0.5)
    run("resume", writer.pid)
    assert writer.ask("write") == reader.answer() == "3"
    assert [writer.ask("record"), reader.ask("follow 3")] == ["3", "ok"]
    plain = program("reader c", command=(PEER, "cuda"), preloaded=False)
    assert "Start it with `vramp run`" in failure("suspend", plain.pid)


@pytest.mark.parametrize("options", [[], ["--legacy-ipc"]])
def test_a_published_allocation_goes_with_its_owner_and_forbids_suspension(
    driver, program, options
):
    settings = {"command": (PEER, "cuda"), "options": options}
    owner, user = program("publish p", **settings), program("buffer p", **settings)
    assert user.ask("peek") == "42"
    os.kill(*keepers(), signal.SIGKILL)
    assert eventually(names).count("p") == 1
    owner.ask("close")
    assert "p" not in names()
    for end in (owner, user):
        assert "a published allocation" in failure("suspend", end.pid)
    user.ask("close")
    user.cycle()
    eventually(lambda: not any("legacy-ipc" in file for file in owner.open_files().values()))


def test_ls_shows_the_objects_and_their_users(peer, command_device):
    writer, reader = peer("writer c latest", "event e", "barrier b 2"), peer("reader c")
    barrier, channel, event = (one for one in report("ls") if one["kind"] != "process")
    assert [barrier["kind"], event["kind"], event["bytes"]] == ["barrier", "event", 0]
    assert channel == {
        "kind": "channel",
        "name": "c",
        "device": command_device,
        "bytes": 4 * 65536,
        "type": "latest of 4 x U8 [65536]",
        "lifetime": "last_user",
        "users": 2,
        "pids": sorted([int(writer.pid), int(reader.pid)]),
    }
    assert f"{channel['pids'][0]},{channel['pids'][1]}" in run("ls").stdout.decode()
    assert report("drop", "c") == channel
    assert writer.ask("write") == reader.ask("read") == "1"


def test_a_keeper_of_another_version_is_named(program, keeper_directory):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(keeper_directory / "keeper.sock"))
        listener.listen()
        client = program(command=(PEER, "host"), preloaded=False)
        client.tell("reader c")
        with listener.accept()[0] as connection:
            connection.send(connection.recv(100)[:4] + struct.pack("<I", 999))
            assert client.answer() == "keeper_failure"


def test_bench_ipc(command_device):
    result = report(
        "bench", "ipc", "--device", command_device, "--messages", "100", "--python", "false"
    )
    assert len(result["figures"]) == (4 if command_device == "host" else 10)
    assert all(0 < one["p50_seconds"] <= one["maximum_seconds"] for one in result["figures"])
    assert names() == []
