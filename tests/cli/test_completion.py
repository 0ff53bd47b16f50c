import os
import shutil
import subprocess

import pytest

from harness import COMMAND, run, write_model

ODD = "a b$(touch ran)"

# Each prints what its shell would offer for the line in $LINE.
ASK = {
    "bash": """source <(vramp completion bash)
        read -ra COMP_WORDS <<<"$LINE"; [[ $LINE == *" " ]] && COMP_WORDS+=("")
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _vramp
        for word in "${COMPREPLY[@]}"; do eval "echo $word"; done""",
    "zsh": """compdef() { : }; compadd() { shift; print -rl -- "$@" }
        source <(vramp completion zsh)
        words=("${(@s: :)LINE}"); CURRENT=$#words; _vramp""",
    "fish": 'vramp completion fish | source; complete -C "$LINE"',
}


def offered(*words, status=0):
    return run("__complete", *words, status=status).stdout.decode().splitlines()


def test_commands_options_and_values():
    assert offered("s") == ["suspend", "state", "save"]
    assert offered("bench", "i") == ["io", "ipc"]
    assert offered("run", "--name", "x", "--k") == ["--keep-context", "--keep-copy"]
    assert offered("bench", "ipc", "--p") == ["--python", "--peers"]
    assert offered("load", "m", "--device", "") == ["auto", "cuda", "host"]
    assert offered("load", "--device=h") == ["--device=host"]
    assert offered("run", "--idle", "") == offered("ls", "--x=") == []
    for words in (["load"], ["suspend", "1", "--to"], ["run", "--"], ["run", "python", "-x"]):
        assert offered(*words, "", status=1) == []


def test_names(tmp_path):
    assert offered("drop", "") == offered("resume", "") == []
    model = write_model(tmp_path / "m.safetensors", {"w": b"x", "line\nbreak": b"y"})
    run("load", model, "--device", "host")
    assert offered("park", "--json", "") == ["m"]
    assert offered("cat", "m", "") == ["w"]
    script = [COMMAND, "__complete", "suspend", ""]
    assert run("run", "--name", "server", "--", *script).stdout == b"server\n"


@pytest.mark.parametrize("shell", ASK)
def test_each_shell_keeps_a_name_as_text(tmp_path, shell):
    if shutil.which(shell) is None:
        pytest.skip(f"needs {shell}")
    model = write_model(tmp_path / "m.safetensors", {"w": b"x"})
    run("load", model, "--name", ODD, "--device", "host")
    path = f"{COMMAND.parent}:{os.environ['PATH']}"
    joined = ("vramp load --device=h", "--device=host")
    if shell == "bash":  # As it splits the line.
        joined = ("vramp load --name a : b --device = h", "host")
    for line, expected in [("vramp su", "suspend"), ("vramp drop ", ODD), joined]:
        environment = {**os.environ, "PATH": path, "LINE": line, "HOME": str(tmp_path)}
        printed = subprocess.check_output([shell, "-c", ASK[shell]], env=environment, cwd=tmp_path)
        assert printed.decode().splitlines() == [expected]
    assert not (tmp_path / "ran").exists()
