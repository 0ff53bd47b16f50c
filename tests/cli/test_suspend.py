"""suspend, resume and state, by the driver alone."""

import os
import signal
import subprocess
import sys

import pytest

from harness import (
    GIB,
    MIB,
    eventually,
    failure,
    needs_package,
    python,
    report,
    run,
    start,
    write_model,
)

WAITS = "import sys; print(flush=True); sys.stdin.read()"
HAS_CHILDREN = f"""
import subprocess, sys
options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
children = [subprocess.Popen([sys.executable, "-c", {WAITS!r}], **options) for _ in range(3)]
print(*(child.pid for child in children), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def launch():
    """Starts a script, and returns it with the numbers on its first line."""
    started = []

    def launch(script=WAITS):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", script], **options))
        return started[-1], [int(word) for word in started[-1].stdout.readline().split()]

    yield launch
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def family(fake, launch):
    """A parent without CUDA, and two of its three children with it. The third is stopped."""
    parent, children = launch(HAS_CHILDREN)
    first, second, bystander = sorted(children)
    os.kill(bystander, signal.SIGSTOP)
    yield str(parent.pid), fake.add(first), fake.add(second)
    os.kill(bystander, signal.SIGKILL)


def test_a_round_trip_and_repeating_it(fake, launch, keeper_directory):
    pid = fake.add(launch()[0].pid)
    first = run("suspend", pid)
    assert b"(100.0 MiB)" in first.stdout
    assert b"slow" in first.stderr
    assert run("state", pid).stdout == b"checkpointed\n"
    [listed] = report("ls")
    assert listed.items() >= {"name": pid, "gpu_bytes": 0, "host_bytes": 100 * MIB}.items()
    assert run("suspend", pid).stdout == f"{pid}: already checkpointed\n".encode()
    assert report("resume", pid).items() >= {"changed": True, "bytes": 100 * MIB}.items()
    assert not report("resume", pid)["changed"]
    assert fake.steps() == ["lock", "checkpoint", "restore", "unlock"]
    assert list(keeper_directory.glob("suspended-*/*")) == report("ls") == []


@pytest.mark.parametrize("option", ["--keep-copy", "--keep-context", "--to=/"])
def test_what_needs_an_agent_is_refused(fake, launch, option):
    assert "not under `vramp run`" in failure("suspend", fake.add(launch()[0].pid), option)
    assert fake.steps() == []


def test_a_process_that_uses_nccl_is_refused(fake, launch):
    listens = "s = socket.socket(socket.AF_UNIX); s.bind(f'\\0tmp/nccl-socket-0-{os.getpid()}')"
    pid = fake.add(launch(f"import os, socket; {listens}; {WAITS}")[0].pid)
    assert "uses NCCL" in failure("suspend", pid)
    run("suspend", fake.add(launch()[0].pid))
    assert fake.states(pid) == [0]


def test_a_full_gpu_never_gets_a_restore(fake, launch):
    pid = fake.add(launch()[0].pid)
    run("suspend", pid)
    fake.set_free(56 * MIB)
    message = failure("resume", pid, "--wait", "100ms")
    assert "it needs 356.0 MiB on cuda:0 and 56.0 MiB is free" in message
    assert "still suspended, and nothing is lost. Free 300.0 MiB" in message

    waiting = start("resume", pid, "--wait", "1m")
    with pytest.raises(subprocess.TimeoutExpired):
        waiting.wait(0.3)
    assert report("state", pid)["state"] == "checkpointed"
    fake.set_free(GIB)
    waiting.communicate()
    assert waiting.returncode == 0
    assert fake.steps() == ["lock", "checkpoint", "restore", "unlock"]


def test_a_process_that_others_suspended_is_judged_by_its_host_memory(fake, launch):
    pid = fake.add(launch("held = b'x' * (100 << 20); " + WAITS)[0].pid, state=2)
    fake.set_free(50 * MIB)
    assert "50.0 MiB is free" in failure("resume", pid)
    fake.set_free(GIB)
    run("resume", pid)
    assert fake.steps() == ["restore", "unlock"]


def test_a_family_goes_phase_by_phase(fake, family):
    parent, *children = family
    assert report("suspend", parent)["pids"] == list(map(int, children))
    fake.set_free(400 * MIB)  # Enough for either alone.
    assert "needs 456.0 MiB" in failure("resume", parent)
    fake.set_free(GIB)
    run("resume", parent)
    assert fake.steps() == [s for s in ("lock", "checkpoint", "restore", "unlock") for _ in "12"]


@pytest.mark.parametrize(
    ("trait", "size", "reason"),
    [
        ("busy", MIB, "outlasted the timeout"),
        ("managed", MIB, "such as managed"),
        ("none", 2**46, "of host memory and"),
    ],
)
def test_one_that_cannot_go_leaves_all_running(fake, family, trait, size, reason):
    parent, first, second = family
    fake.add(second, size, trait)
    assert reason in failure("suspend", parent, "--timeout", "0")
    assert fake.states(first, second) == [0, 0]


@pytest.mark.parametrize("killed", ["suspend", "resume"])
def test_a_kill_after_any_step_loses_nothing(fake, family, killed):
    parent, *children = family
    for steps in range(1, 5):
        if killed == "resume":
            run("suspend", parent)
        dying = {**os.environ, "FAKE_CUDA_KILL_AFTER": str(steps)}
        run(killed, parent, env=dying, status=-signal.SIGKILL)
        if steps % 2 == 0:
            run(killed, parent)
            assert fake.states(*children) == 2 * [2 if killed == "suspend" else 0]
        run("resume", parent)
        assert fake.states(*children) == [0, 0]


def test_commands_at_once_do_not_interleave(fake, family):
    racing = [start(command, family[0]) for command in ["suspend", "resume"] * 3]
    for command in racing:
        assert b"cannot suspend" not in command.communicate()[1]
        assert command.returncode == 0
    cycle = [step for step in ("lock", "checkpoint", "restore", "unlock") for _ in "12"]
    assert fake.steps() == (3 * cycle)[: len(fake.steps())]


@needs_package
def test_a_process_attached_to_a_gpu_bundle_is_refused(fake, launch, tmp_path):
    model = write_model(tmp_path / "m.safetensors", {"w": b"x"})
    pids = {}
    for device in ("host", "cuda"):
        run("load", model, "--name", device, "--device", device)
        attached, _ = launch(f"import vramp; w = vramp.attach({device!r}); {WAITS}")
        run("drop", device)
        pids[device] = fake.add(attached.pid)
    assert "has a resident bundle" in failure("suspend", pids["cuda"])
    run("suspend", pids["host"])
    assert fake.states(pids["cuda"], pids["host"]) == [0, 2]


@needs_package
def test_the_python_interface(fake, launch):
    pid = fake.add(launch()[0].pid)
    run("suspend", pid)
    script = """
import pytest, sys, vramp
pid, State = int(sys.argv[1]), vramp.ProcessState
size = 100 << 20
assert vramp.resume(pid) == vramp.SuspensionReport([pid], State.RUNNING, True, size, 0, size, [])
process = vramp.Process(pid)
with pytest.raises(vramp.Error, match="not in the state"):
    process.checkpoint()
process.lock(1), process.checkpoint()
assert process.state() is vramp.process_state(pid) is State.CHECKPOINTED
with pytest.raises(vramp.Error, match="not a GPU's UUID"):
    process.restore({"cuda:0": "cuda:1"})
process.restore({"GPU-" + "0" * 31 + "5": "GPU-" + "0" * 31 + "9"}), process.unlock()
assert process.restore_thread_id() == pid + 1 and vramp.suspend(pid, timeout=None).changed
assert f"{State.LOCKED} {State(7)}" == "locked unknown(7)" and len({State(7), State(7), 7}) == 1
assert [str(State.checked(value)) for value in (4, 5)] == ["checkpointing", "restoring"]
for foreign in (7, State.PARKED):
    with pytest.raises(ValueError):
        State.checked(foreign)
"""
    python(script, pid)
    assert "restore:5>9" in fake.steps()


def test_each_wrong_process_has_its_own_message(fake, launch, monkeypatch):
    process, _ = launch()
    pid = str(process.pid)
    assert "nor any descendant has started CUDA" in failure("suspend", pid)
    fake.add(pid, state=7)
    assert run("state", pid).stdout == b"unknown(7)\n"
    assert f"process {pid} as unknown(7)" in failure("resume", pid)

    fake.add(pid)
    with monkeypatch.context() as old:
        old.setenv("FAKE_CUDA_VERSION", "12040")
        assert "it is for CUDA 12.4, and suspending" in failure("suspend", pid)
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: os.waitpid(process.pid, os.WNOHANG | os.WUNTRACED)[0])
    assert f"kill -CONT {pid}" in failure("suspend", pid)
    process.kill()
    process.wait()
    assert f"there is no process {pid}" in failure("state", pid)
    for wrong in (["0"], [""], ["9" * 20], [pid, "--timeout", "soon"], [pid, "--timeout", "-1"]):
        run("suspend", *wrong, status=2)
    assert "no process is named 'name'" in failure("suspend", "name")
    assert fake.steps() == []


def test_a_real_process_keeps_its_memory(gpu, launch):
    script = """
import sys, torch
values = torch.arange(2**26, device="cuda")
print(int(values.sum()), flush=True)
sys.stdin.readline()
print(int(values.sum()), flush=True)
"""
    process, [before] = launch(script)
    assert report("suspend", str(process.pid))["bytes"] > 512 * MIB
    assert run("state", str(process.pid)).stdout == b"checkpointed\n"
    run("resume", str(process.pid))
    assert int(process.communicate(b"\n")[0]) == before
