"""An operator's commands: budget, park, wake, top, metrics, keeper and doctor."""

import json
import os
import re
import signal
import time

import pytest

from harness import (
    GIB,
    MIB,
    eventually,
    failure,
    keepers,
    report,
    run,
    start,
    write_model,
)


def test_the_budget_persists_and_refuses_nonsense(fake, keeper_directory, tmp_path):
    run("budget", "1GiB", "--host", "2GiB", "--spill", tmp_path)
    shown = report("budget")
    assert (shown["devices"][0]["bytes"], shown["host_bytes"], shown["spill"]) == (
        GIB,
        2 * GIB,
        str(tmp_path),
    )
    assert report("budget", "none", "--host", "none")["devices"] == []
    run("budget", "lots", status=2)
    assert "cannot find the folder" in failure("budget", "--spill", tmp_path / "absent")
    stored = json.loads((keeper_directory / "budget.json").read_text())
    for damage in ({"version": 2}, {"host": -1}, {"gpus": []}, {"gpus": {"x": 1.5}}, {"spill": 1}):
        (keeper_directory / "budget.json").write_text(json.dumps(stored | damage))
        assert "is no budget" in failure("budget")


def test_a_bundle_is_parked_and_woken_only_from_the_same_files(command_device, tmp_path):
    path = write_model(tmp_path / "m.safetensors", {"w": b"weights"})
    for name in ("m", "alias"):
        run("load", path, "--name", name, "--device", command_device)
    assert report("park", "m")["state"] == report("ls")[0]["state"] == "parked"
    os.kill(*keepers(), signal.SIGKILL)
    assert run("cat", "alias", "w").stdout == b"weights"
    assert [(one["state"], one["generation"]) for one in report("ls")] == [("resident", 1)] * 2
    run("park", "m")
    assert report("wake", "m") == report("ls")[1]
    run("park", "m")
    write_model(path, {"w": b"changed"})
    assert "has changed since it was loaded" in failure("cat", "m", "w")
    run("load", path, "--name", "m", "--device", command_device)
    path.unlink()
    assert "could not be woken" in failure("park", "m")
    assert run("cat", "m", "w").stdout == b"changed"


def test_top_and_metrics_show_names_as_text(fake, server):
    run("budget", "100MiB")
    server('a "b"\\\x1b', 42 * MIB, idle=None)
    eventually(
        lambda: re.search(r"\[#{15} {15}\] +50.0 MiB +process +running", run("top").stdout.decode())
    )
    printed = run("metrics").stdout.decode()
    assert 'name="a \\"b\\"\\\\\\\\x1b"' in printed
    sample = r'vramp_\w+(\{(\w+="([^"\\]|\\.)*",?)+\})? [\d.]+'
    assert all(re.fullmatch(rf"# (HELP|TYPE) .+|{sample}", line) for line in printed.splitlines())


def test_top_says_what_its_figure_for_the_host_counts(tmp_path):
    run("load", write_model(tmp_path / "m.safetensors", {"w": b"weights"}), "--device", "host")
    assert re.search(
        rb"host: copies of GPU memory take 0 B.*\n.*no budget limits\n.* 7 B +bundle",
        run("top").stdout,
    )


def test_the_keeper_in_the_foreground_stays_and_logs():
    with start("keeper", "--foreground") as keeper:
        assert b"the keeper starts" in keeper.stderr.readline()
        assert "is running in" in failure("keeper", "--foreground")
        time.sleep(0.7)
        assert keepers() == [keeper.pid]
        keeper.terminate()


def test_doctor_explains_another_users_directory(keeper_directory):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    os.chown(keeper_directory, 1234, 1234)
    assert "docker run --user 1234" in run("doctor", status=1).stdout.decode()
