"""The keeper when it is stopped, when its files are damaged, and when its disk is full."""

import fcntl
import json
import os
import resource
import signal
import socket
import time
from pathlib import Path

import pytest

from harness import MIB, eventually, failure, keepers, names, report, run, start, write_model

BUDGET = '{"version": 1, "gpus": {}, "spill": "", "host": %s}'


def load(folder, name, weights=b"weights"):
    run("load", write_model(folder / f"{name}.safetensors", {"w": weights}))


def kill_keeper():
    [keeper] = keepers()
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: keeper not in keepers())


def test_stopping_the_keeper_keeps_what_is_parked(tmp_path):
    assert run("keeper", "--stop").stdout == b"no keeper is running\n"
    load(tmp_path, "parked")
    load(tmp_path, "resident")
    run("park", "parked")
    [keeper] = keepers()
    os.kill(keeper, signal.SIGSTOP)
    assert str(keeper).encode() in run("keeper", "--stop").stdout
    assert names() == ["parked"]


def test_a_program_goes_on_without_a_stopped_keeper_and_returns_to_it(fake, server, capfd):
    run("budget", "100MiB")
    one = server("one", 20 * MIB, idle=None)
    [keeper] = keepers()
    os.kill(keeper, signal.SIGSTOP)
    try:
        for _ in range(3):
            one.ask(f"allocate {20 * MIB}")
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert capfd.readouterr().err.count(f"the keeper, process {keeper}, has not answered") == 1
    eventually(lambda: report("top")[0]["used_bytes"] >= 80 * MIB)


def test_a_keeper_that_stalls_while_it_serves_keeps_its_bundles(keeper_directory, tmp_path):
    load(tmp_path, "m")
    [keeper] = keepers()
    [address] = [path for path in keeper_directory.iterdir() if path.is_socket()]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(str(address))
        # The kernel stops the keeper at the moment when it closes its end of this connection.
        fcntl.fcntl(client, fcntl.F_SETOWN, keeper)
        fcntl.fcntl(client, fcntl.F_SETSIG, signal.SIGSTOP)
        fcntl.fcntl(client, fcntl.F_SETFL, os.O_ASYNC)
        client.shutdown(socket.SHUT_WR)
        eventually(lambda: "T (stopped)" in Path(f"/proc/{keeper}/status").read_text())
    time.sleep(0.6)  # This is longer than an idle keeper stays.
    os.kill(keeper, signal.SIGCONT)
    assert (names(), keepers()) == (["m"], [keeper])


def test_clients_of_a_stopped_keeper_say_so_and_give_up(tmp_path):
    load(tmp_path, "m")
    [keeper] = keepers()
    os.kill(keeper, signal.SIGSTOP)
    try:
        clients = [start(*words.split()) for words in ("ls", "top", "drop m", "cat m w", "park m")]
        for client in clients:
            notice, cause, advice = client.communicate()[1].decode().splitlines()
            assert notice == f"vramp: waiting for the keeper, process {keeper}"
            assert ("timed out" in cause, "kill -CONT" in advice) == (True, True)
            assert client.returncode == 1
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert [(row["name"], row["state"]) for row in report("ls")] == [("m", "resident")]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (BUDGET % ("[" * 200_000 + "]" * 200_000), "nested too deeply"),
        (BUDGET % ("1" + " " * 2**20), "too large"),
        ((BUDGET % 1)[:-3], "parse error"),
        (None, "not a regular file"),
    ],
    ids=["nested", "large", "cut", "pipe"],
)
def test_a_damaged_budget_is_reported_and_harms_nothing(
    keeper_directory, tmp_path, contents, cause
):
    load(tmp_path, "m")
    budget = keeper_directory / "budget.json"
    budget.write_text(contents) if contents else os.mkfifo(budget)
    assert cause in failure("budget")
    for view in ("top", "metrics"):
        shown = run(view)
        assert (cause in shown.stderr.decode(), b"unused" in shown.stdout) == (True, True)
    checks = json.loads(run("doctor", "--json", status=1).stdout)["checks"]
    [fault] = [check for check in checks if check["status"] == "failed"]
    assert (fault["name"], cause in fault["detail"]) == ("budget", True)
    assert names() == ["m"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_budget_as_editors_save_it(keeper_directory, encoding):
    (keeper_directory / "budget.json").write_text(BUDGET % "4096\r\n", encoding)
    assert report("budget")["host_bytes"] == 4096


@pytest.mark.parametrize("room_comes_back", [False, True])
def test_a_ledger_that_cannot_grow_keeps_what_it_has(keeper_directory, tmp_path, room_comes_back):
    for name in ("kept", "dropped", "replaced"):
        load(tmp_path, name)
        run("park", name)
    [keeper] = keepers()
    limits = resource.prlimit(keeper, resource.RLIMIT_FSIZE)
    resource.prlimit(keeper, resource.RLIMIT_FSIZE, (0, limits[1]))
    run("drop", "dropped")
    for name in ("replaced", "added"):
        load(tmp_path, name, b"newer")
        run("park", name)
    if room_comes_back:
        resource.prlimit(keeper, resource.RLIMIT_FSIZE, limits)
        eventually(lambda: len(list(keeper_directory.glob("ledger/name-*"))) == 3)
    kill_keeper()
    assert names() == (["added", "kept", "replaced"] if room_comes_back else ["kept"])
    assert run("cat", "kept", "w").stdout == b"weights"
