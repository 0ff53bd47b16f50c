"""An upgrade strands nothing. `make test-upgrade` builds the first release and runs these."""

import json
import shutil
import subprocess

import pytest

from harness import COMMAND, MIB, ROOT, eventually, failure, keepers, report, run, write_model
from suspension_harness import TEST_PROGRAM, states

OLD = ROOT / "build/first-release"
OLD_COMMAND = OLD / "vramp/bin/vramp"


def run_old(*arguments):
    return subprocess.run([OLD_COMMAND, *arguments], capture_output=True, check=True).stdout


@pytest.fixture
def old_program(driver, program):
    def old_program(*options):
        command = (OLD_COMMAND, "run", "--name", "old", *options, "--", OLD / "vramp-test-program")
        return program(f"allocate {40 * MIB}", command=command, preloaded=False)

    return old_program


@pytest.mark.parametrize("option", ["--timeout=30s", "--keep-context", "--keep-copy", "--to={}"])
def test_what_it_suspended_is_resumed(old_program, tmp_path, option):
    old = old_program()
    suspended = json.loads(run_old("suspend", "old", option.format(tmp_path), "--json"))
    run("keeper", "--stop")
    resumed = report("resume", "old")
    assert (resumed["bytes"], resumed["driver_bytes"]) == (
        suspended["bytes"],
        suspended["driver_bytes"],
    )
    assert old.is_well()


def test_it_is_resumed_while_its_own_keeper_runs(old_program):
    old = old_program()
    run_old("suspend", "old")
    assert keepers()
    [note] = report("resume", "old")["notes"]
    assert "the keeper could not be used" in note
    assert old.is_well()


def test_its_sleeper_is_resumed_and_suspended_again(old_program):
    old = old_program("--idle", "100ms")
    eventually(lambda: old.state() == "checkpointed")
    run("resume", "old")
    assert old.ask("check") == "ok"
    run("suspend", "old")
    old.tell("check")
    assert not old.has_answered(0.5)
    run("resume", "old")
    assert old.answer() == "ok"


def test_its_sleeper_wakes_on_a_call_after_an_upgrade_in_place(driver, program, tmp_path):
    installed = shutil.copytree(OLD / "vramp", tmp_path / "vramp", symlinks=True)
    executable = shutil.copy(OLD / "vramp-test-program", tmp_path)
    command = (installed / "bin/vramp", "run", "--idle", "100ms", "--", executable)
    old = program(f"allocate {40 * MIB}", command=command, preloaded=False)
    eventually(lambda: old.state() == "checkpointed")
    shutil.rmtree(installed)
    shutil.copytree(COMMAND.parent.parent, installed, symlinks=True)
    run("keeper", "--stop")
    assert old.ask("check") == "ok"


def test_its_keeper_is_replaced_and_its_budget_stays(tmp_path):
    model = write_model(tmp_path / "m.safetensors", {"w": b"abcd"})
    run_old("budget", "--host", "3GiB")
    run_old("load", model, "--device", "host")
    assert "vramp keeper --stop" in failure("load", model, "--device", "host")
    run("keeper", "--stop")
    run("load", model, "--device", "host")
    assert run("cat", "m", "w").stdout == b"abcd"
    assert report("budget")["host_bytes"] == 3 * 2**30


def test_a_tree_that_it_started_keeps_its_options_for_new_children(driver, program):
    # As after an upgrade in place, the variable is the old release's and the library the new one's.
    preload = COMMAND.parent.parent / "lib/vramp/libvramp-preload.so"
    start = (OLD_COMMAND, "run", "--name", "tree", "--idle", "100ms", "--")
    child = program(
        "allocate 100",
        command=(*start, "env", f"LD_PRELOAD={preload}", TEST_PROGRAM),
        preloaded=False,
    )
    eventually(lambda: states().get("tree") == "asleep")
    assert child.ask("check") == "ok"
