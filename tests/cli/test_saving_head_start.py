"""The worker fills a saved program's GPU memory while CRIU restores the program."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import GIB, MIB, eventually, keepers, start
from saving_harness import pause_criu
from suspension_harness import TEST_PROGRAM, has_ended, has_handed_memory, holders, is_stopped

SIZE = 4 * MIB
CALL_UNDER_LOCK = 6  # The worker makes its context with this call of the fake driver.

pytestmark = pytest.mark.usefixtures("worker_for_any_size")


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(random.randbytes(SIZE))
    return path


def save(images, weights, *more, options=()):
    if images.fake:
        images.fake.set_free(4 * GIB)
    images.start(f"load-read {weights}", f"weights {SIZE}", f"allocate {SIZE}", *more)
    images.save(*options)


def is_filling(command):
    with contextlib.suppress(OSError):
        names = [path.read_text() for path in Path(f"/proc/{command}/task").glob("*/comm")]
        return "vramp-fill\n" in names
    return True  # Some thread has ended meanwhile, so the list has to be read again.


@pytest.fixture
def restore_after(images, tmp_path, monkeypatch):
    """Restores, and calls `deed` while CRIU is held back.

    `deed` gets a function that waits until the worker has filled all that it will."""
    ready = pause_criu("restore", tmp_path, monkeypatch)

    def restore_after(deed):
        with ThreadPoolExecutor() as threads:
            restoring = threads.submit(images.restore)
            eventually(lambda: ready.exists() or restoring.done())
            try:
                command = int(ready.read_text())
                deed(lambda: eventually(lambda: not is_filling(command)))
            finally:
                ready.unlink(missing_ok=True)
            return restoring.result()

    return restore_after


def invert(*paths):
    for path in paths:
        with path.open("r+b") as file:
            inverted = file.read().translate(bytes(reversed(range(256))))
            file.seek(0)
            file.write(inverted)


def copies_in(images):
    return [path for path in images.files() if "parked" in path.name]


def stopped_worker(fake):
    """Call it once `fault` has been set to stop the worker."""
    eventually(lambda: not (fake.folder / "fault").exists())
    worker = holders()["worker"]["pid"]
    eventually(lambda: is_stopped(worker))
    return worker


@pytest.mark.parametrize(("has_keeper", "options"), [(True, []), (False, ["--standalone"])])
def test_all_bytes_are_on_the_gpu_before_the_program_exists(
    driver, images, weights, restore_after, has_keeper, options
):
    save(images, weights, f"zeros {SIZE}", "capture", "end-capture", options=options)
    images.folder = images.folder.rename(images.folder.with_name("moved"))
    for keeper in [] if has_keeper else keepers():
        os.kill(keeper, signal.SIGKILL)
    eventually(lambda: bool(keepers()) == has_keeper)

    def spoil_the_sources(await_filling):
        await_filling()
        invert(weights, *copies_in(images))

    restored = restore_after(spoil_the_sources)
    assert (restored.has_handed_memory(), restored.ask("replay")) == (True, "ok")
    assert restored.is_well()
    eventually(lambda: "worker" not in holders())
    restored.cycle()
    images.save()
    assert restore_after(lambda await_filling: await_filling()).is_well()


def test_the_program_mends_what_the_worker_has_read_wrongly(fake, images, weights, restore_after):
    save(images, weights)
    (fake.folder / "fault").write_text(f"{signal.SIGSTOP:d} 1")

    def spoil_the_sources_for_a_while(await_filling):
        worker = stopped_worker(fake)
        invert(weights, *copies_in(images))
        os.kill(worker, signal.SIGCONT)
        await_filling()
        invert(weights, *copies_in(images))

    restored = restore_after(spoil_the_sources_for_a_while)
    assert (restored.has_handed_memory(), restored.is_well()) == (True, True)


def test_the_workers_death_at_any_time_loses_nothing(fake, images, weights, restore_after):
    save(images, weights)
    fault, handed = fake.folder / "fault", set()
    for call in range(1, 1000, 7):
        fault.write_text(f"{signal.SIGKILL:d} {call}")
        restored = restore_after(lambda await_filling: await_filling())
        assert restored.ask("check") == "ok"
        if fault.exists():
            break
        handed.add(restored.has_handed_memory())
        images.end()
    assert (fault.exists(), handed) == (True, {False, True})


@pytest.mark.parametrize("call", [1, 40], ids=["starting", "filling"])
def test_a_slow_worker_is_left_behind_and_not_killed(fake, images, weights, restore_after, call):
    save(images, weights)
    (fake.folder / "fault").write_text(f"{signal.SIGSTOP:d} {call}")
    workers = []
    restored = restore_after(lambda _: workers.append(stopped_worker(fake)))
    assert (restored.ask("check"), is_stopped(*workers)) == ("ok", True)
    os.kill(*workers, signal.SIGCONT)
    eventually(lambda: "worker" not in holders())
    assert restored.is_well()


def test_a_worker_that_stalls_with_the_gpus_lock_dies(fake, images, weights, restore_after):
    save(images, weights)
    (fake.folder / "fault").write_text(f"{signal.SIGSTOP:d} {CALL_UNDER_LOCK}")
    workers = []
    restored = restore_after(lambda _: workers.append(stopped_worker(fake)))
    eventually(lambda: has_ended(*workers))
    assert restored.is_well()


def test_a_restore_that_waits_for_that_lock_can_be_ended(
    fake, images, weights, tmp_path, monkeypatch
):
    save(images, weights)
    (fake.folder / "fault").write_text(f"{signal.SIGSTOP:d} {CALL_UNDER_LOCK}")
    ready = pause_criu("restore", tmp_path, monkeypatch)
    images.as_saved()
    with start("restore", images.folder, stdin=subprocess.PIPE) as restore:
        eventually(ready.exists)
        worker = stopped_worker(fake)
        ready.unlink()
        eventually(lambda: "chat" in holders())
        restore.terminate()
        assert b"it was interrupted" in restore.communicate()[1]
    assert is_stopped(worker)
    os.kill(worker, signal.SIGKILL)
    eventually(images.is_gone)


def test_by_default_it_fills_each_process_if_criu_will_be_slow(
    fake, images, restore_after, monkeypatch
):
    script = f"""import subprocess, sys
ballast = b"." * {1600 * MIB}
other = subprocess.Popen(sys.argv[1], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
other.stdin.write(b"allocate {SIZE}\\n")
other.stdout.readline(), other.stdout.readline()
subprocess.run(sys.argv[1])"""
    fake.set_free(4 * GIB)
    child = images.start(
        f"allocate {2 * SIZE}", command=[sys.executable, "-c", script, TEST_PROGRAM]
    )
    images.pid = root = str(os.getsid(int(child.pid)))
    images.save()
    monkeypatch.setenv("VRAMP_WORKER", "auto")
    assert restore_after(lambda await_filling: await_filling()).ask("check") == "ok"
    children = Path(f"/proc/{root}/task/{root}/children").read_text().split()
    assert [has_handed_memory(pid) for pid in children] == [True, True]
    images.end()
    shutil.rmtree(images.folder)


def test_a_neighbour_gets_the_room_that_is_left_meanwhile(
    fake, images, weights, restore_after, program
):
    save(images, weights)
    neighbour = program()

    def allocate_the_rest(await_filling):
        await_filling()
        eventually(lambda: "worker" not in holders())
        fake.set_free((8 + 8 + 100 + 6) * MIB)  # Two contexts, and less than what has been filled.
        neighbour.tell(f"reserve {100 * MIB}")
        assert neighbour.has_answered(10)
        assert neighbour.answer() == "ok"
        fake.set_free(4 * GIB)

    assert restore_after(allocate_the_rest).ask("check") == "ok"


def test_a_wrong_setting_is_named_and_starts_nothing_afresh(images, monkeypatch):
    images.start_python("", "'awake'")
    images.save()
    monkeypatch.setenv("VRAMP_WORKER", "0")
    assert "VRAMP_WORKER" in images.refusal("--or-start")


def test_what_is_filled_needs_no_room_a_second_time(fake, images, weights, restore_after):
    save(images, weights)

    def leave_room_for_the_context_alone(await_filling):
        await_filling()
        eventually(lambda: "worker" not in holders())
        fake.set_free((8 + 256 + 2) * MIB)

    assert restore_after(leave_room_for_the_context_alone).ask("check") == "ok"


def test_it_fills_another_gpu_of_the_same_model(fake, images, weights, restore_after):
    save(images, weights)
    (fake.folder / "another-machine").touch()
    restored = restore_after(lambda await_filling: await_filling())
    assert (restored.has_handed_memory(), restored.is_well()) == (True, True)


@pytest.mark.parametrize("obstacle", ["off", "auto", "room"])
def test_a_restore_does_without_it(fake, images, weights, restore_after, monkeypatch, obstacle):
    save(images, weights)
    if obstacle == "room":
        fake.set_free(400 * MIB)
    else:
        monkeypatch.setenv("VRAMP_WORKER", obstacle)
    restored = restore_after(lambda _: time.sleep(0.5))
    assert (restored.has_handed_memory(), restored.is_well()) == (False, True)
