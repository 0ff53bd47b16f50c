import fcntl
import functools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, COMMAND, MIB, ROOT, SANITIZED, eventually, run
from saving_harness import Images, can_save
from suspension_harness import FakeGpu, Program


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, which their children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    doctor = subprocess.run([COMMAND, "doctor", "--json"], capture_output=True, check=False)
    return any(check["name"] == "cuda:0" for check in json.loads(doctor.stdout)["checks"])


@pytest.fixture(autouse=True)
def keeper_directory(tmp_path_factory, monkeypatch):
    """Each test has its own keeper, which exits when this is removed.

    No later test gets the same path, or it could take an ending keeper for its own."""
    directory = Path(tempfile.mkdtemp(prefix="keeper", dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("VRAMP_DIR", str(directory))
    monkeypatch.setenv("XDG_STATE_HOME", f"{directory}-state")
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def gpu():
    if not has_gpu():
        assert not os.environ.get("VRAMP_REQUIRE_GPU"), "there is no GPU"
        pytest.skip("needs a GPU")


@pytest.fixture
def fake_gpus(monkeypatch):
    """Processes started from now on get the fake driver."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "fake-driver"), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


@pytest.fixture(params=["host", "gpu"])
def device(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return "host" if request.param == "host" else "cuda:0"


@pytest.fixture(params=["host", "fake_gpus", "gpu"])
def command_device(request):
    """For tests in which only other processes touch the device."""
    if request.param == "host":
        return "host"
    request.getfixturevalue(request.param)
    return "cuda:0"


@pytest.fixture
def fake(fake_gpus, tmp_path_factory, monkeypatch):
    """The fake driver, with what it knows of processes."""
    folder = tmp_path_factory.mktemp("processes")
    monkeypatch.setenv("FAKE_CUDA_PROCESSES", str(folder))
    return FakeGpu(folder)


@pytest.fixture(params=["fake", "gpu"])
def driver(request):
    """The FakeGpu, or None for the real one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def worker_for_any_size(monkeypatch):
    """By default, the tests' programs are too small for the worker."""
    monkeypatch.setenv("VRAMP_WORKER", "on")
    monkeypatch.setenv("VRAMP_COMPRESS", "auto")


@pytest.fixture(params=["early", "late"])
def either_schedule(request, monkeypatch):
    from transformers_harness import schedule_loads  # Not for all tests: it takes seconds.

    schedule_loads(monkeypatch, request.param == "late")


@pytest.fixture
def program():
    """Starts a Program, which ends with the test."""
    started = []

    def program(*arguments, **options):
        started.append(Program(*arguments, **options))
        return started[-1]

    yield program
    for one in started:
        one.end()


@pytest.fixture
def cgroup():
    """A new one of the test's own."""
    old_kind = Path("/sys/fs/cgroup/memory").is_dir()
    folder = Path("/sys/fs/cgroup", "memory" if old_kind else "", f"vramp-test-{os.getpid()}")
    limit = folder / ("memory.limit_in_bytes" if old_kind else "memory.max")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("cannot make a cgroup")
    try:
        if not limit.exists():
            pytest.skip("a new cgroup has no memory controller")
        yield folder, limit
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.fixture
def server(program):
    """Most tests are about room, so by default little of its memory has to be copied."""

    def server(name, size=40 * MIB, *options, idle="1h", verb="sparse", **settings):
        options = ["--name", name, *(["--idle", idle] if idle else []), *options]
        return program(f"{verb} {size}", options=options, **settings)

    return server


@pytest.fixture(params=["budget", "gpu"])
def room_for_two(request, fake):
    """Of 40 MiB with a context of 8; a resume wants 256 MiB more to be free."""
    if request.param == "budget":
        run("budget", "110MiB")
        return 40 * MIB
    fake.set_free(440 * MIB)
    return 140 * MIB


@pytest.fixture
def criu(monkeypatch, tmp_path_factory):
    """One test at a time, since each moves the kernel on to other process ids."""
    monkeypatch.setenv("PATH", str(ROOT / "build/criu"), prepend=":")
    if SANITIZED or not can_save():
        assert SANITIZED or not os.environ.get("CI"), "CI has to save and restore; see vramp doctor"
        pytest.skip("needs root, a kernel for CRIU, and a build without a sanitizer's mappings")
    with (tmp_path_factory.getbasetemp().parent / "saving.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def images(criu, request, tmp_path):
    """On the driver of the test's other fixtures, if any."""
    used = [name for name in ("driver", "fake") if name in request.fixturenames]
    made = Images(tmp_path / "image", request.getfixturevalue(used[0]) if used else None)
    yield made
    made.end()
