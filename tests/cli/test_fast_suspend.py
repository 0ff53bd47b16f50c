"""suspend and resume through the agent: what they move, and what the program sees."""

import signal
import stat
import subprocess
import sys

import pytest

from harness import MIB, eventually, failure, needs_package, python, report, run, start, write_model
from suspension_harness import TEST_PROGRAM

HOLDS = (f"allocate {7 * MIB}", "allocate 1000")


def test_a_round_trip_with_a_graph(driver, program):
    running = program(*HOLDS, "capture", "end-capture", "replay")
    suspended = report("suspend", running.pid)
    assert (suspended["state"], suspended["notes"]) == ("checkpointed", [])
    assert suspended["bytes"] - suspended["driver_bytes"] == suspended["copied_bytes"] == 10 * MIB
    assert not report("suspend", running.pid)["changed"]

    running.tell("replay")
    assert not running.has_answered(0.1)
    assert report("resume", running.pid)["bytes"] == suspended["bytes"]
    assert running.answer() == "ok"
    assert not report("resume", running.pid)["changed"]
    assert running.is_well()


def test_zero_and_unchanged_chunks_are_not_copied(driver, program):
    running = program(f"allocate {4 * MIB}", f"zeros {6 * MIB}", VRAMP_COMPRESS="off")

    def copied(*options):
        chunks = running.cycle("--keep-context", *options)["copied_bytes"] / (2 * MIB)
        assert running.is_well()
        return chunks

    assert [copied(), copied("--keep-copy"), copied("--keep-copy")] == [2, 2, 0]
    for position, chunks in [(4 * MIB - 1, 1), (2 * MIB, 1), (2 * MIB, 1), (4 * MIB - 1, 0)]:
        running.ask(f"flip {position}")
        assert copied("--keep-copy") == chunks
    running.ask("free")
    running.ask(f"allocate {2 * MIB}")
    assert copied("--keep-copy") == 1
    assert report("ls")[0]["host_bytes"] == 6 * MIB
    assert [copied(), copied()] == [0, 3]
    eventually(lambda: report("ls")[0]["host_bytes"] == 0)


def test_without_the_kernel_everything_is_copied(fake, program):
    running = program(f"zeros {4 * MIB}", FAKE_CUDA_NO_KERNELS="1")
    assert [running.cycle("--keep-copy")["copied_bytes"] for _ in "12"] == [4 * MIB, 4 * MIB]
    assert running.is_well()


def test_keeping_the_context_and_then_giving_it_up(fake, program):
    running = program(*HOLDS)
    assert report("suspend", running.pid, "--keep-context")["state"] == running.state() == "parked"
    assert fake.steps() == []
    assert b"its bytes stay where they are" in run("suspend", running.pid, "--to", "/").stderr
    assert report("suspend", running.pid, "--keep-context")["state"] == "checkpointed"
    run("resume", running.pid)
    assert fake.steps() == ["lock", "checkpoint", "restore", "unlock"]
    assert running.is_well()


def test_parking_on_disk_and_a_damaged_file(driver, program, tmp_path):
    running = program(*HOLDS)

    def parked_files():
        return [path for path, file in running.open_files().items() if str(tmp_path) in file]

    assert "cannot find the folder" in failure("suspend", running.pid, "--to", tmp_path / "none")
    run("suspend", running.pid, "--to", ".", cwd=tmp_path)
    [parked] = parked_files()
    assert stat.S_IMODE(parked.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == []  # It has no name, so it goes with the process.

    def flip_a_bit():
        with parked.open("r+b") as file:
            file.seek(5 * MIB)
            byte = file.read(1)[0]
            file.seek(5 * MIB)
            file.write(bytes([byte ^ 1]))

    flip_a_bit()
    running.tell("check")
    assert f"are damaged at offset {5 * MIB}" in failure("resume", running.pid)
    assert running.state() == "parked"
    assert not running.has_answered(0.1)
    flip_a_bit()
    run("resume", running.pid)
    assert running.answer() == "ok"
    eventually(lambda: parked_files() == [])


def test_a_programs_own_mappings_are_parked_and_its_handles_stay_good(driver, program):
    running = program()
    for count in range(1, 6):
        running.ask(f"map {2 * MIB}")
        assert running.cycle("--keep-context")["copied_bytes"] == count * 2 * MIB
    for line in ["retain", "release", "release", "retain", "map-again"]:
        assert running.ask(line) == "ok"
        suspended = running.cycle()
        assert running.is_well()
    assert suspended["copied_bytes"] == 8 * MIB
    assert "not mapped exactly once" in suspended["notes"][0]
    assert [running.ask(line) for line in ("unmap", "unmap", "release")] == ["ok"] * 3
    assert running.cycle()["notes"] == []
    assert running.is_well()


def test_a_process_attached_to_a_bundle_keeps_it(driver, program, tmp_path):
    model = write_model(tmp_path / "m.safetensors", {"w": bytes(range(256)) * 9000})
    run("load", model, "--name", "w", "--device", "cuda")
    running = program(*HOLDS, "attach")
    assert running.cycle()["copied_bytes"] == 10 * MIB
    run("suspend", running.pid)
    assert report("drop", "w")["users"] == 1
    run("resume", running.pid)
    assert running.is_well()


def test_a_process_on_two_gpus(fake, program):
    running = program(*HOLDS, "gpu 1", f"allocate {4 * MIB}")
    assert running.cycle()["copied_bytes"] == 14 * MIB
    assert report("ls")[0]["device"] == "cuda:0,cuda:1"
    assert running.is_well()


def test_a_capture_is_let_finish(driver, program):
    running = program(*HOLDS, "capture")
    assert "a graph capture to end" in failure("suspend", running.pid, "--timeout", "50ms")
    command = start("suspend", running.pid)
    with pytest.raises(subprocess.TimeoutExpired):
        command.wait(0.3)
    running.tell("end-capture")
    assert command.communicate()[1] == b""
    run("resume", running.pid)
    assert running.answer() == "ok"
    running.ask("replay")
    assert running.is_well()


def test_a_family_under_a_shell_goes_as_one(driver, program):
    script = f'(echo "allocate {4 * MIB}"; exec sleep 1000) | "$0" >/dev/null & "$0"; true'
    running = program(*HOLDS, command=["sh", "-c", script, TEST_PROGRAM])
    shell = str(running.process.pid)
    eventually(lambda: report("ls")[0]["pids"][1:])
    eventually(
        lambda: report("suspend", shell)["copied_bytes"] == 14 * MIB or not run("resume", shell)
    )
    assert running.state() == "checkpointed"
    assert len(report("resume", shell)["pids"]) == 2
    assert running.is_well()


def test_a_program_suspends_itself_without_the_preload_library(driver, program):
    running = program(*HOLDS, f"region {4 * MIB}", preloaded=False)
    assert [running.ask(line) for line in ("suspend", "state", "resume")] == [
        str(4 * MIB),
        "checkpointed",
        "ok",
    ]
    assert running.is_well()
    running.ask("suspend")
    run("resume", running.pid)
    assert running.is_well()
    assert running.cycle()["copied_bytes"] == 0  # From outside there is no safe point.
    assert running.is_well()


def test_the_c_interface_passes_notes_on(fake, program):
    running = program(*HOLDS, preloaded=False)
    assert "stays on the GPU with its context" in running.ask("c-notes")
    assert running.ask("state") == "parked"


@needs_package
def test_python_suspends_itself_while_a_thread_has_the_gil_at_the_gate(fake, program):
    script = """
import ctypes, os, threading, vramp
buffer, driver = vramp.Buffer(8, "cuda"), ctypes.PyDLL("libcuda.so.1")
def ask():
    while True:
        driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
threading.Thread(target=ask, daemon=True).start()
print(os.getpid(), flush=True)
print(vramp.suspend(os.getpid()).state, flush=True)
input()
"""
    running = program(command=[sys.executable, "-c", script])
    eventually(lambda: running.state() == "checkpointed")
    run("resume", running.pid)
    assert running.answer() == "checkpointed"


@pytest.mark.parametrize("handler", [False, True])
def test_sigterm_ends_a_suspended_process(driver, program, handler):
    running = program(*HOLDS, *["handle-sigterm"][:handler])
    run("suspend", running.pid)
    running.tell("check")
    running.process.terminate()
    assert running.process.wait() == -(signal.SIGKILL if handler else signal.SIGTERM)
    assert running.process.stdout.read() == (b"term\n" if handler else b"")
    assert report("ls") == []


def test_a_suspended_process_can_exit(driver, program):
    running = program(*HOLDS, "exit")
    run("suspend", running.pid)
    running.tell("")
    assert running.process.wait(60) == 7


@needs_package
def test_the_python_interface_to_the_fast_path(fake, program, tmp_path):
    running = program(*HOLDS, options=["--name", "server"])
    script = """
import sys, vramp
done = vramp.suspend("server", to=sys.argv[1], keep_context=True, keep_copy=True)
assert done.state is vramp.process_state("server") is vramp.ProcessState.PARKED
assert done.copied_bytes == vramp.resume("server").copied_bytes == 10 << 20
assert vramp.suspend(str(vramp.Process("server").pid), None, to=sys.argv[1]).copied_bytes == 0
assert vramp.resume("server").state == 0
assert vramp.min_cuda_version(vramp.ptx_version("// x\\n.version 8.7\\n")) == 12080
stream, buffer = vramp.Stream("cuda"), vramp.Buffer(8, "cuda")
assert vramp.native_handle(stream) == stream.native_handle() != 0
assert vramp.native_handle(buffer) == buffer.data_ptr()
"""
    python(script, tmp_path)
    assert running.is_well()
