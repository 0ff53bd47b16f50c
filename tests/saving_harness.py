"""What the tests of saved images share."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from harness import COMMAND, eventually, report
from suspension_harness import TEST_PROGRAM, Program


def can_save():
    doctor = subprocess.run([COMMAND, "doctor", "--json"], capture_output=True, check=False)
    checks = {check["name"]: check for check in json.loads(doctor.stdout)["checks"]}
    return checks["save"]["status"] == "ok"


def pause_criu(action, folder, monkeypatch):
    """Returns a path. Before that action, CRIU writes its parent's pid there, and waits for the
    file to go."""
    ready, script = folder / "ready", folder / "bin/criu"
    script.parent.mkdir()
    pause = f'echo $PPID >"{ready}.new"; mv "{ready}.new" "{ready}"; '
    pause += f'while [ -e "{ready}" ]; do sleep 0.01; done'
    script.write_text(
        f'#!/bin/sh\nif [ $1 = {action} ]; then {pause}; fi\nexec "{shutil.which("criu")}" "$@"\n'
    )
    script.chmod(0o700)
    monkeypatch.setenv("PATH", str(script.parent), prepend=":")
    return ready


class Restored(Program):
    """The process of `vramp restore`, once that has said that the program is back."""

    def __init__(self, folder, *options, pid, command=COMMAND):
        self.pid = pid
        self.process = subprocess.Popen(
            [command, "restore", folder, *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.said = self.process.stderr.readline().decode()


class Images:
    """Starts, saves and restores one savable tree. `fake` is the FakeGpu, or None."""

    def __init__(self, folder, fake):
        self.folder, self.fake = folder, fake
        self.programs, self.pid, self.driver_state = [], None, {}

    def start(self, *lines, options=(), command=(TEST_PROGRAM,), **settings):
        options = ["--savable", "--name", "chat", *options]
        self.programs.append(Program(*lines, command=command, options=options, **settings))
        self.pid = self.programs[-1].pid
        return self.programs[-1]

    def start_python(self, preparation, answer):
        """The program runs `preparation`, and then prints `answer` for each line of its input."""
        script = f"import os, socket, sys\n{preparation}\nprint(os.getpid())\n"
        script += f"for _ in sys.stdin: print({answer})"
        return self.start(command=[sys.executable, "-u", "-c", script])

    def save(self, *options, name="chat"):
        saved = report("save", name, self.folder, *options)
        if "--keep-running" not in options:
            assert self.programs[-1].process.wait(30) == 0
        return saved

    def end(self):
        """Ends the tree, as a crash of the machine would."""
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(self.pid), signal.SIGKILL)
        for one in self.programs:
            one.end()
        eventually(self.is_gone)

    def is_gone(self):
        try:
            os.killpg(int(self.pid or 2**30), 0)
        except ProcessLookupError:
            return True
        return False

    def as_saved(self):
        """The real driver keeps a process's state inside it, and the fake keeps it in a file."""
        for path in self.fake.folder.glob("[0-9]*") if self.fake else []:
            if not Path("/proc", path.name).exists():
                path.write_text("2 " + path.read_text().partition(" ")[2])
                path.with_name(f"own-{path.name}").write_text(f"{8 * 2**20} none")

    def restore(self, *options, **more):
        self.as_saved()
        self.programs.append(Restored(self.folder, *options, pid=self.pid, **more))
        restored = self.programs[-1]
        assert f"as process {self.pid} in" in restored.said, restored.said
        return restored

    def refusal(self, *options):
        """What a restore says that must fail before anything runs."""
        steps = self.fake and self.fake.steps()
        result = subprocess.run(
            [COMMAND, "restore", self.folder, *options], input=b"", capture_output=True, check=False
        )
        assert (result.returncode, result.stdout) == (1, b""), result.stderr
        assert steps == (self.fake and self.fake.steps())
        return result.stderr.decode()

    def files(self):
        return sorted(path for path in self.folder.rglob("*") if path.is_file())
