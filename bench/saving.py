"""Saving a warm server and restoring it, beside a restart and beside CRIU with the driver alone.

python bench/saving.py (--vllm MODEL | --llama GGUF) [--folder DIR] [--methods vramp criu]

It needs root, and `vramp`, `criu` and the engine on PATH. The folder needs room for all of the
server's memory. Start vLLM once beforehand, or the restart includes compiling its kernels. The
exit status is 1 if an answer differed.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from disk import bytes_in, bytes_read_from_disks, drop_from_page_cache, files_in, seconds_to_read
from engine_servers import LlamaCpp, Server, Vllm, processes_in
from engines import Subject, seconds_for, stop_cleanly_on_sigterm, vramp

ENGINES: dict[str, tuple[type[Server], list[str]]] = {
    "vllm": (Vllm, ["--kv-cache-memory-bytes", str(5 * 2**30)]),
    "llama": (LlamaCpp, ["-c", "20000", "-np", "1"]),
}
CRIU_OPTIONS = ["--tcp-established", "--network-lock=skip", "--ext-unix-sk", "--file-locks"]

Figures = dict[str, float]
"""The seconds of a method's `start`, `save` and `restore`."""


def ask_driver(session: int, *steps: str) -> None:
    """Has it take those steps with each of the session's processes that it knows."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    state, no_options = ctypes.c_int(), ctypes.create_string_buffer(64)
    pids = processes_in(session)
    pids = [
        pid for pid in pids if driver.cuCheckpointProcessGetState(pid, ctypes.byref(state)) == 0
    ]
    for step, pid in itertools.product(steps, pids):
        if result := getattr(driver, f"cuCheckpointProcess{step}")(pid, no_options):
            raise RuntimeError(f"{step} of process {pid} answers {result}")


def seconds_to_answer(subject: Subject, began: float, has_failed: Callable[[], object]) -> float:
    """From `began` until a restored server has answered as it did before."""
    while True:
        with contextlib.suppress(OSError):
            answer = subject.server.answer()
            break
        if has_failed() or time.perf_counter() > began + 60:
            raise RuntimeError("the restored server does not answer")
        time.sleep(0.01)
    if answer != subject.expected:
        sys.exit("The restored server's answer differs.")
    return time.perf_counter() - began


def end_session(root: int) -> None:
    """Returns once its process ids are free."""
    deadline = time.monotonic() + 30
    with contextlib.suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.killpg(root, signal.SIGKILL)
            time.sleep(0.05)
        raise RuntimeError(f"nobody reaps the processes of session {root}")


@contextlib.contextmanager
def warm(
    engine: str, model: str, folder: Path, prefix: list[str], figures: Figures
) -> Iterator[tuple[Subject, int]]:
    """Also gives the id of the server's first process, which leads a session of its own."""
    kind, options = ENGINES[engine]
    began = time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        server = kind(model, folder / "log", prefix, options)
        cleanup.callback(server.stop)
        server.wait_until_ready()
        subject = Subject(server)
        figures["start"] = time.perf_counter() - began
        report(f"a start takes {figures['start']:.1f} s to the first answer")
        [listed] = vramp("ls")
        cleanup.callback(end_session, listed["pid"])
        subject.cache_prompt()
        yield subject, listed["pid"]


def report(figure: str) -> None:
    print(f"  {figure}", flush=True)


def report_image(image: Path, seconds: float) -> None:
    report(
        f"an image of {bytes_in(files_in(image)) / 1e9:.1f} GB, saved and synced in {seconds:.1f} s"
    )


def restore_by_vramp(subject: Subject, image: Path, root: int, worker: str = "auto") -> float:
    command, settings = ["vramp", "restore", str(image)], os.environ | {"VRAMP_WORKER": worker}
    time.sleep(1)  # The driver takes a moment to free what the last server had.
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=settings) as restore:
        try:
            return seconds_to_answer(subject, began, restore.poll)
        finally:
            restore.kill()
            restore.wait()
            end_session(root)


def measure_vramp(engine: str, model: str, folder: Path, figures: Figures) -> None:
    image = folder / "image"
    prefix = ["vramp", "run", "--savable", "--"]
    with warm(engine, model, folder, prefix, figures) as (subject, root):
        figures["save"] = seconds_for(lambda: vramp("save", subject.server.pid, str(image)))
        report_image(image, figures["save"])
    restore_by_vramp(subject, image, root)  # It brings all of the image into the page cache.
    rounds = [
        [restore_by_vramp(subject, image, root, worker) for worker in ("auto", "off")]
        for _ in range(3)
    ]
    figures["restore"], without = map(statistics.median, zip(*rounds, strict=True))
    report(
        f"a restore: {figures['restore']:.2f} s to the answer, "
        f"{figures['start'] / figures['restore']:.1f} times as fast as that start"
    )
    report(f"without the worker: {without:.2f} s")

    files = files_in(image) + files_in(Path(model))
    drop_from_page_cache(files)
    disk_rate = bytes_in(files) / seconds_to_read(files)
    before = bytes_read_from_disks()
    cold = restore_by_vramp(subject, image, root)
    read = bytes_read_from_disks() - before
    report(
        f"from a cold disk: {cold:.1f} s, {cold * disk_rate / read:.2f}x the time that the disk "
        f"needs for those {read / 1e9:.1f} GB"
    )
    shutil.rmtree(image)


def measure_criu(engine: str, model: str, folder: Path, figures: Figures) -> None:
    """`--savable` only turns io_uring off for it, since the server drops vramp's library."""
    image = folder / "criu"
    image.mkdir()
    common = ["-D", str(image), "--libdir", str(image), *CRIU_OPTIONS]
    plain = ["vramp", "run", "--savable", "--", "env", "-u", "LD_PRELOAD"]
    quiet = ["sh", "-c", 'exec "$@" </dev/null >/dev/null 2>&1', "sh"]
    with warm(engine, model, folder, plain + quiet, figures) as (subject, root):
        began = time.perf_counter()
        ask_driver(root, "Lock", "Checkpoint")
        subprocess.run(["criu", "dump", "-t", str(root), "--link-remap", *common], check=True)
        subprocess.run(["sync", *files_in(image)], check=True)
        figures["save"] = time.perf_counter() - began
        report_image(image, figures["save"])
    try:
        began = time.perf_counter()
        subprocess.run(["criu", "restore", "-d", "-S", *common], check=True)
        ask_driver(root, "Restore", "Unlock")
        figures["restore"] = seconds_to_answer(subject, began, lambda: False)
        report(f"a restore: {figures['restore']:.2f} s to the answer")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(root, signal.SIGKILL)


def main() -> None:
    methods = {"vramp": measure_vramp, "criu": measure_criu}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    choice = parser.add_mutually_exclusive_group(required=True)
    for engine in ENGINES:
        choice.add_argument(f"--{engine}", metavar="MODEL")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--methods", nargs="+", choices=list(methods), default=list(methods))
    options = parser.parse_args()
    [(engine, model)] = [(one, path) for one in ENGINES if (path := getattr(options, one))]
    stop_cleanly_on_sigterm()
    figures: dict[str, Figures] = {method: {} for method in options.methods}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.environ["VRAMP_DIR"] = f"{folder}/keeper"
        for method in options.methods:
            print(f"{method}:", flush=True)
            methods[method](engine, model, Path(folder), figures[method])
    for step in ["save", "restore"] if figures.keys() == methods.keys() else []:
        ratio = figures["criu"][step] / figures["vramp"][step]
        print(f"vramp's {step} is {ratio:.1f} times as fast as that of CRIU and the driver.")


if __name__ == "__main__":
    main()
