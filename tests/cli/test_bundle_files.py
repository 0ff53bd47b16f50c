"""A bundle and its files: when they move, change, block or cannot be read."""

import contextlib
import fcntl
import os
import resource
import signal

import pytest

from harness import MIB, SANITIZED, eventually, failure, keepers, report, run, start, write_model


def model_in(folder, weights=b"weights"):
    return write_model(folder / "model.safetensors", {"w": weights}).parent


def listed(key):
    return {row["name"]: row.get(key) for row in report("ls")}


def comes_back(name, weights=b"weights"):
    assert report("park", name)["state"] == "parked"
    assert run("cat", name, "w").stdout == weights


@contextlib.contextmanager
def blocking_opens(path):
    """As a file system that hangs does."""
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(path, "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    signal.signal(signal.SIGIO, before)


@pytest.mark.parametrize("parked", [False, True])
def test_a_moved_model_is_known_at_its_new_place_under_every_name(tmp_path, parked):
    run("load", model_in(tmp_path / "first"), "--name", "m")
    run("load", tmp_path / "first", "--name", "alias")
    if parked:
        run("park", "m")
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert listed("files") == {"m": "changed", "alias": "changed"}
    assert report("load", moved, "--name", "m")["generation"] == 1
    assert listed("source")["m"] == str(moved)
    assert listed("files") == {"m": None, "alias": None}
    comes_back("alias")


def test_however_its_path_was_spelled_a_bundle_knows_its_real_files(tmp_path):
    real = model_in(tmp_path / "store/v1")
    (tmp_path / "latest").symlink_to(real)
    run("load", tmp_path / "latest", "--name", "link")
    run("load", "latest/../v1", "--name", "dots", cwd=tmp_path)
    with open(write_model(tmp_path / "file", {"w": b"opened"}), "rb") as file:
        run("load", f"/dev/fd/{file.fileno()}", "--name", "descriptor", pass_fds=[file.fileno()])
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to(model_in(tmp_path / "store/v2", b"other"))
    assert listed("source")["dots"] == str(real)
    comes_back("link")
    comes_back("descriptor", b"opened")


def test_a_snapshot_stays_its_bundles_after_the_branch_has_moved(tmp_path):
    repository = tmp_path / "models--org--m"
    model_in(repository / "snapshots/aaa")
    model_in(repository / "snapshots/bbb", b"newer")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("aaa")
    run("load", repository)
    (repository / "refs/main").write_text("bbb")
    assert listed("files") == {"m": "changed"}
    comes_back("m")


def test_ls_marks_files_that_have_changed(tmp_path):
    run("load", model_in(tmp_path / "kept"))
    run("load", model_in(tmp_path / "saved"))
    model_in(tmp_path / "saved", b"again")
    assert listed("files") == {"kept": None, "saved": "changed"}
    _, kept, saved = run("ls").stdout.decode().splitlines()
    assert (kept.endswith("/kept"), saved.endswith("/saved (files changed)")) == (True, True)


def test_a_file_that_blocks_holds_up_only_its_own_park(tmp_path):
    run("load", model_in(tmp_path / "stuck"))
    run("load", model_in(tmp_path / "fine"))
    with blocking_opens(tmp_path / "stuck/model.safetensors"):
        parking = start("park", "stuck")
        assert parking.stderr.readline() == b"vramp: waiting for the files of 'stuck' to open\n"
        comes_back("fine")
        assert listed("files") == {"fine": None, "stuck": "unchecked"}
        assert b"have not opened in 10 s" in parking.communicate()[1]
    comes_back("stuck")


@pytest.mark.skipif(SANITIZED, reason="UBSan needs spare descriptors to check an object's type")
def test_an_error_that_passes_is_named_and_does_not_end_eviction(fake, keeper_directory, tmp_path):
    run("load", model_in(tmp_path / "m", bytes(8 * MIB)))
    [keeper] = keepers()
    limits = resource.prlimit(keeper, resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir(f"/proc/{keeper}/fd")))
    free = set(range(highest + 3)) - set(map(int, os.listdir(f"/proc/{keeper}/fd")))
    # There is one descriptor left for the command's connection, and none for the file.
    resource.prlimit(keeper, resource.RLIMIT_NOFILE, (min(free) + 1, limits[1]))
    assert "open files" in failure("park", "m")
    resource.prlimit(keeper, resource.RLIMIT_NOFILE, limits)

    away = (tmp_path / "m").rename(tmp_path / "away")
    run("budget", "2MiB")
    eventually(lambda: "stays for now" in (keeper_directory / "keeper.log").read_text())
    away.rename(tmp_path / "m")
    eventually(lambda: listed("state") == {"m": "parked"})
