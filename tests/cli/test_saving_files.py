"""What becomes of the files that a saved program has open."""

import os
import shutil
import subprocess

import pytest

from harness import MIB, ROOT, eventually, run
from suspension_harness import states

WRITER = 'exec 3<>"$1" 4>>"$2" 5<"$3"; echo $$\n'
WRITER += 'while read -r line; do echo "$line" >&3; echo "$line" >&4; echo ok; done'


@pytest.fixture
def lasting():
    """A folder that is not a temporary one."""
    folder = ROOT / f"build/lasting-{os.getpid()}"
    folder.mkdir()
    (folder / "read").write_text("as saved")
    yield folder
    shutil.rmtree(folder)


def start_writer(images, written, lasting):
    return images.start(
        command=["sh", "-c", WRITER, "sh", written, lasting / "log", lasting / "read"]
    )


def test_no_restore_loses_what_was_written_after_the_save(images, tmp_path, lasting):
    data = tmp_path / "data"
    running = start_writer(images, data, lasting)
    assert running.ask("a") == "ok"
    images.save("--keep-running")
    assert running.ask("b") == "ok"
    images.end()
    (lasting / "read").write_text("changed")
    assert "which has changed" in images.refusal()
    assert [path.read_text() for path in tmp_path.glob("data*")] == ["a\nb\n"]
    (lasting / "read").write_text("as saved")
    for line in "cd":
        restored = images.restore()
        assert b"Its newer contents are in" in restored.process.stderr.readline()
        assert restored.ask(line) == "ok"
        images.end()
    assert {path.name: path.read_text() for path in tmp_path.glob("data*")} == {
        "data": "a\nd\n",
        "data.before-restore-1": "a\nb\n",
        "data.before-restore-2": "a\nc\n",
    }


def test_a_save_names_a_lasting_file_that_is_written_and_a_log_may_be_rotated(images, lasting):
    assert start_writer(images, lasting / "data", lasting).ask("a") == "ok"
    said = run("save", "chat", images.folder).stderr.decode()
    assert (f"'{lasting}/data' open for writing" in said, "log" in said) == (True, False)
    images.end()
    (lasting / "log").unlink()
    assert images.restore().ask("b") == "ok"
    assert (lasting / "log").read_text() == "b\n"


def test_a_temporary_named_pipe_comes_back_with_its_contents(images, tmp_path):
    pipe = tmp_path / "scratch/pipe"
    pipe.parent.mkdir()
    os.mkfifo(pipe, 0o640)
    opening = f"pipe = os.open({str(pipe)!r}, os.O_RDWR)\nos.write(pipe, b'kept')"
    images.start_python(opening, "os.read(pipe, 9)")
    mode = pipe.stat().st_mode
    images.save()
    shutil.rmtree(pipe.parent)
    assert (images.restore().ask(""), pipe.stat().st_mode) == ("b'kept'", mode)


def test_a_child_that_has_ended_can_be_waited_for_after_a_restore(images):
    forking = (
        "child = os.fork() or os._exit(7)\nos.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)"
    )
    images.start_python(forking, "os.waitstatus_to_exitcode(os.wait()[1])")
    images.save()
    assert images.restore().ask("") == "7"


def test_files_of_the_kernels_are_empty_once_their_subject_has_gone(images, cgroup):
    group = cgroup[0] / "passing"
    group.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        paths = [
            "/proc/self/comm",
            str(cgroup[1]),
            f"/proc/{other.pid}/comm",
            str(group / "cgroup.procs"),
        ]
        images.start_python(
            f"files = list(map(open, {paths}))", "[one.read() != '' for one in files]"
        )
        try:
            images.save()
        finally:
            group.rmdir()
    assert images.restore().ask("") == "[True, True, False, False]"


def test_a_log_that_it_also_reads_may_grow(images, lasting):
    opening = f"log, reader = open('{lasting}/log', 'a'), open('{lasting}/log')"
    images.start_python(opening, "reader.read()")
    images.save()
    (lasting / "log").write_text("later")
    assert images.restore().ask("") == "later"


def test_a_temporary_folder_to_park_in_is_made_again(fake, images, tmp_path):
    folder = tmp_path / "some/where"
    folder.mkdir(parents=True)
    images.start(f"allocate {2 * MIB}", options=["--idle", "100ms", "--to", folder])
    for _ in range(2):
        images.save()
        shutil.rmtree(folder.parent)
        restored = images.restore()
        eventually(lambda: states()["chat"] == "asleep")
        assert any(file.startswith(str(folder)) for file in restored.open_files().values())
        assert restored.ask("check") == "ok"


def test_a_lasting_folder_to_park_in_that_has_gone_is_named(fake, images, lasting):
    folder = lasting / "parked"
    folder.mkdir()
    images.start(f"allocate {2 * MIB}", options=["--idle", "1h", "--to", folder])
    images.save()
    folder.rmdir()
    assert f"find the folder '{folder}'" in images.refusal()
