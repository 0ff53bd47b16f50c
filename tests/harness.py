"""What the Python tests share: running the command, and writing models without vramp."""

import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("VRAMP_BUILD", ROOT / "build/release")).resolve()
COMMAND = BUILD / "vramp/bin/vramp"
PEER = BUILD / "vramp-test-peer"
NVIDIAS_WHEELS = next(
    (path for folder in sys.path if (path := Path(folder, "nvidia/cu13")).is_dir()),
    Path("/usr/local/cuda"),
)
CUFILE_HEADER = NVIDIAS_WHEELS / "include/cufile.h"
NEWEST_HEADERS = ROOT / "build/headers/nvidia/cu13/include"  # See requirements/headers.txt.
SANITIZED = BUILD.name in ("asan", "tsan")
MIB = 2**20
GIB = 2**30

needs_package = pytest.mark.skipif(
    not (BUILD / "vramp/__init__.py").exists(), reason="this build has no Python package"
)


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([COMMAND, *arguments], **options)


def run(*arguments, status=0, **options):
    result = subprocess.run([COMMAND, *arguments], capture_output=True, check=False, **options)
    assert result.returncode == status, result.stderr.decode()
    return result


def report(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def failure(*arguments, **options):
    """The message of a command that must fail, and print no result."""
    result = run(*arguments, status=1, **options)
    assert result.stdout == b""
    return result.stderr.decode()


def names():
    return [bundle["name"] for bundle in report("ls") if bundle["kind"] != "dropped"]


def python(script, *arguments, status=0):
    """Run a script in a new interpreter, and return what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False
    )
    assert result.returncode == status, result.stderr
    return result.stdout


def over_tmpfs(folder, *command):
    """What the command prints when, for it alone, `folder` is an empty file system of 1 MiB."""
    script = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs a mount namespace")
    return subprocess.run(
        [*prefix, *command], stdout=subprocess.PIPE, text=True, check=False
    ).stdout


def file_bytes(header, data=b""):
    encoded = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + data


def write_model(path, tensors, metadata=None):
    """`tensors` maps a name to its bytes, or to (dtype, shape, bytes)."""
    header = {"__metadata__": metadata} if metadata else {}
    data = bytearray()
    for name, tensor in tensors.items():
        dtype, shape, content = (
            tensor if isinstance(tensor, tuple) else ("U8", [len(tensor)], tensor)
        )
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file_bytes(header, data))
    return path


def write_sparse_model(path, size):
    path.write_bytes(file_bytes({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}))
    os.truncate(path, path.stat().st_size + size)
    return path


def eventually(condition, pause=0.005):
    """Most conditions start a command, so it asks less often the longer it has waited."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < 60, "the condition never came true"
        time.sleep(pause * min(1 + 100 * waited, 40))
    return value


def keepers(path=None):
    """The processes that serve this test's VRAMP_DIR, or that guard the file at `path`."""
    served = bytes(path) if path else os.environb[b"VRAMP_DIR"]
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            program, *arguments = (process / "cmdline").read_bytes().split(b"\0")
        except OSError:
            continue
        if program.endswith(b"/vramp-keeper") and served in arguments:
            found.append(int(process.name))
    return found


def thread_names(pid):
    """Empty if the process, or one of its threads, ends meanwhile."""
    try:
        return [(one / "comm").read_text().strip() for one in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return []


def is_transferring(pid):
    return "vramp-transfer" in thread_names(pid)


def gpu_memory_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) * MIB
