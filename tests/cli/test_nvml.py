"""Programs that use NVML, GPUs that it may not read, and machines without persistence mode."""

import sys

import pytest

from harness import MIB, SANITIZED, failure, report, run
from suspension_harness import TEST_PROGRAM

# As vLLM's API server does, it asks NVML, and leaves the GPU to a child.
PARENT = """
import ctypes, subprocess, sys
assert ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
subprocess.run(sys.argv[1:])
"""


@pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized NVML")
@pytest.mark.parametrize("options", [[], ["--keep-copy"], ["--keep-context"]])
def test_a_parent_that_only_uses_nvml_is_left_running(driver, program, options):
    child = program("allocate 4096", command=[sys.executable, "-c", PARENT, TEST_PROGRAM])
    suspended = report("suspend", str(child.process.pid), *options)
    assert (suspended["pids"], suspended["notes"]) == ([int(child.pid)], [])
    run("resume", str(child.process.pid))
    assert child.is_well()


def test_a_process_with_nvml_and_a_context_is_not_left_out(driver, program):
    running = program("allocate 4096", preloaded=False, LD_PRELOAD="libnvidia-ml.so.1")
    [note] = running.cycle()["notes"]
    assert "is not under `vramp run`, so it took the driver's own path" in note
    assert running.is_well()


def test_a_process_that_got_past_the_gate_is_not_said_to_be_outside(fake, program):
    running = program(command=["sh", "-c", "echo $$; exec sleep 1000"])
    message = failure("suspend", fake.add(running.pid), "--keep-copy")
    assert "has reached the driver in a way that `vramp run` cannot see" in message


def test_an_unreadable_gpu_does_not_hinder_the_others(fake, program, monkeypatch):
    monkeypatch.setenv("FAKE_NVML_UNREADABLE", "1")
    running = program(f"allocate {4 * MIB}")
    assert running.cycle()["state"] == "checkpointed"
    assert running.is_well()
    assert b'vramp_free_bytes{device="GPU-a0' in run("metrics").stdout


def test_a_process_on_an_unreadable_gpu_is_only_parked(fake, program, monkeypatch):
    monkeypatch.setenv("FAKE_NVML_UNREADABLE", "0")
    running = program(f"allocate {4 * MIB}")
    assert "NVML may not read the free memory of cuda:0" in failure("suspend", running.pid)
    assert running.cycle("--keep-context")["state"] == "parked"
    assert running.is_well()


@pytest.mark.parametrize("start", [{"preloaded": False}, {"options": ["--legacy-ipc"]}])
def test_a_process_that_may_be_on_an_unreadable_gpu_is_neither_checkpointed_nor_restored(
    fake, program, monkeypatch, start
):
    running = program(f"allocate {4 * MIB}", **start)
    monkeypatch.setenv("FAKE_NVML_UNREADABLE", "0")
    assert "may be on a GPU whose free memory" in failure("suspend", running.pid)
    assert running.is_well()
    fake.add(running.pid, state=2)  # As by another tool.
    assert "still suspended, and nothing is lost" in failure("resume", running.pid)
    assert not {"checkpoint", "restore"} & set(fake.steps())


@pytest.mark.parametrize("preloaded", [True, False])
def test_a_restore_without_persistence_mode(fake, program, monkeypatch, preloaded):
    monkeypatch.setenv("FAKE_NVML_NOT_PERSISTENT", "1")
    running = program("allocate 4096", preloaded=preloaded)
    running.cycle()
    assert running.is_well()


def test_without_persistence_mode_a_command_that_cannot_start_cuda_does_not_restore(
    fake, program, monkeypatch
):
    running = program("allocate 4096", preloaded=False)
    run("suspend", running.pid)
    monkeypatch.setenv("FAKE_NVML_NOT_PERSISTENT", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "still suspended, and nothing is lost" in failure("resume", running.pid)
    assert "restore" not in fake.steps()
