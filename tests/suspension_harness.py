"""What the tests of suspension share."""

import contextlib
import fcntl
import operator
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from harness import BUILD, COMMAND, GIB, MIB, eventually, report, run

TEST_PROGRAM = BUILD / "vramp-test-program"
OUT_OF_MEMORY = "CUDA error 2"

# Appended to a Python script that defines answer(), it makes that script a Program.
SERVE = """
import os, sys
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(answer(), flush=True)
"""


def in_python(script):
    return [sys.executable, "-c", script]


class FakeGpu:
    """The files that tests/doubles/fake_processes.cpp describes."""

    def __init__(self, folder):
        self.folder = folder
        self.set_free(GIB)
        (folder / "steps").touch()

    def set_free(self, size):
        (self.folder / ".next").write_text(str(size))
        (self.folder / ".next").replace(self.folder / "free")

    def add(self, pid, size=100 * MIB, trait="none", state=0):
        (self.folder / str(pid)).write_text(f"{state} {size} {trait}")
        return str(pid)

    def states(self, *pids):
        return [int((self.folder / str(pid)).read_text().split()[0]) for pid in pids]

    def steps(self):
        return [line.split()[0] for line in (self.folder / "steps").read_text().splitlines()]


def open_files_of(pid):
    files = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files[path] = os.readlink(path)
    return files


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().split()[2] == "T"


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def has_handed_memory(pid):
    """Whether it maps memory that the worker has made."""
    return any("vramp-handed-memory" in file for file in open_files_of(pid).values())


class Program:
    """tests/suspend/program, or another `command` that prints its pid and then answers lines."""

    def __init__(self, *lines, command=(TEST_PROGRAM,), options=(), preloaded=True, **settings):
        joins = {"FAKE_CUDA_JOINS": "1"} if "FAKE_CUDA_PROCESSES" in os.environ else {}
        self.process = subprocess.Popen(
            [COMMAND, "run", *options, "--", *command] if preloaded else command,
            env={**os.environ, **joins, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self.answer()
        for line in lines:
            answer = self.ask(line)
            assert answer == "ok" or answer.isdigit(), f"{line}: {answer}"

    def tell(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    def has_answered(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self):
        assert self.has_answered(120), "the program does not answer"
        line = self.process.stdout.readline()
        assert line, f"the program has ended with {self.process.wait()}"
        return line.decode().strip()

    def ask(self, line):
        self.tell(line)
        return self.answer()

    def state(self):
        return report("state", self.pid)["state"]

    def waits_at_the_gate(self):
        """Asks until no answer comes. One that is "CUDA error 1" is then due."""

        def is_silent():
            self.tell("reserve 0")
            return not self.has_answered(0.3) or not self.answer()

        return eventually(is_silent)

    def is_well(self):
        return self.state() == "running" and self.ask("check") == "ok"

    def cycle(self, *options):
        """Returns the suspension's report."""
        suspended = report("suspend", self.pid, *options)
        run("resume", self.pid)
        return suspended

    def open_files(self):
        return open_files_of(self.pid)

    def has_handed_memory(self):
        return has_handed_memory(self.pid)

    def counter(self, name):
        words = Path(f"/proc/{self.pid}/status").read_text().split()
        return int(words[words.index(f"{name}:") + 1])

    def end(self):
        with self.process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


STEPS = [
    "status",
    "claim",
    "close",
    "drain",
    "save",
    "evacuate",
    "save_and_evacuate",
    "checkpoint",
    "restore",
    "wake",
    "release",
]
GPU_UUID = "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"
ENVELOPE = b"vrmp\2\0\0\0"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(fields):
    """A record as src/base/record.hpp has it, from its fields by number."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            body = encode(value) if isinstance(value, dict) else value.encode()
            encoded += varint(number << 3 | 2) + varint(len(body)) + body
    return encoded


@contextlib.contextmanager
def holding_lock(directory, byte, length=1):
    """As src/suspend/locks.cpp takes them."""
    with (directory / "turns").open("ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, length, byte)
        yield


class Agent:
    """A connection to a program's agent, as src/suspend/agent_protocol.hpp has it."""

    def __init__(self, program):
        [marker] = [file for file in program.open_files().values() if "vramp-agent-" in file]
        self.address = ("\0" + marker.split()[0].removeprefix("/memfd:")).ljust(108, "\0")
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(self.address)
        self.socket.settimeout(30)

    def send(self, step, more=None):
        self.socket.send(ENVELOPE + encode({100: {1: STEPS.index(step), 2: 60000, **(more or {})}}))

    def failed(self):
        no_error = encode({2: {1: 0, 2: "", 3: "", 4: 0, 5: 0}})
        return not self.socket.recv(16384).endswith(no_error)

    def take(self, *steps):
        for step in steps:
            self.send(step)
            assert not self.failed(), step


def holders(device="cuda:0"):
    places = {place["device"]: place for place in report("top")}
    return {one["name"]: one for one in places.get(device, {"holders": []})["holders"]}


def settled_gpu_bytes(fake, *names):
    """What the processes use, once none has room left from its last grant.

    A real context hides that room, so there it first waits for as long as a grant lasts."""

    def figures():
        used = sum(one["gpu_bytes"] for one in report("ls"))
        counted = [one for name, one in holders().items() if not names or name in names]
        return sum(one["bytes"] for one in counted), used

    time.sleep(0 if fake else 0.8)
    with contextlib.suppress(AssertionError):  # The assertion below shows the holders.
        eventually(lambda: operator.le(*figures()))
    counted, used = figures()
    assert counted <= used, (holders(), report("ls"))
    return used


def states():
    return {name: holder["state"] for name, holder in holders().items()}


def decisions():
    found = re.findall(r'decision="(\w+)"} (\d+)', run("metrics").stdout.decode())
    return {kind: int(count) for kind, count in found}
