"""The README's commands run as they are written, and the docs agree with the product."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness import COMMAND, ROOT, names, python, run
from suspension_harness import TEST_PROGRAM

README = (ROOT / "README.md").read_text()
ENGINES, INSTALL, SUSPEND, LOAD, MODEL = re.findall(r"```\w+\n(.*?)```", README, re.S)
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def commands_in(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


@pytest.fixture
def as_installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{COMMAND.parent}:{Path(sys.executable).parent}", prepend=":")


def test_ci_runs_the_readmes_ways_to_set_up():
    _, pip, *makes = commands_in(INSTALL)
    assert pip == ["pip", "install", ".[transformers]"]  # As test_packaging.py checks.
    assert makes
    for command in makes:
        assert shlex.join(command) in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.usefixtures("as_installed")
def test_the_readme_loads_a_model():
    download, *rest = commands_in(LOAD)
    if status := subprocess.run(download, check=False).returncode:
        assert status != 2, "the command is wrong"
        pytest.skip("cannot download the model")
    for command in rest:
        subprocess.run(command, check=True)
    assert python(MODEL) == "torch.Size([1, 3, 50257])\n"
    assert names() == ["gpt2"]


@pytest.mark.usefixtures("as_installed", "fake")
def test_the_readme_suspends_a_server(program):
    Path("serve.py").write_text(f"import os\nos.execv({str(TEST_PROGRAM)!r}, ['serve'])")
    start, *rest = commands_in(SUSPEND)
    assert start.pop() == "&"
    server = program("allocate 4096", command=start, preloaded=False)
    states = []
    for command in rest:
        subprocess.run(command, check=True)
        states.append(server.state())
    assert states == ["checkpointed", "running"]


def test_the_readme_shows_the_run_that_the_guide_records():
    guide = (ROOT / "docs/serving.md").read_text().replace("localhost:$1", "localhost:8001")
    assert [line for line in ENGINES.splitlines() if line.removeprefix("$ ") not in guide] == []


def test_the_table_of_transitions_is_the_coordinators():
    source = (ROOT / "src/suspend/coordinator.cpp").read_text()
    row = r"\{Op::(\w+), +(\w+), +Step::(\w+), +Stage::(\w+), +Stage::(\w+)(?:, +(\w+))?\}"
    locks = {"": "", "kHostLock": "host", "kGpuLocks": "GPUs", "kBothLocks": "host, GPUs"}
    coded = [[*cells, locks[lock]] for *cells, lock in re.findall(row, source)]
    page = (ROOT / "docs/architecture.md").read_text()
    lines = re.findall(r"^\| (\w+ \| (?:advance|commit|undo) \|.*)\|$", page, re.M)
    assert coded
    assert [[cell.strip() for cell in line.split("|")] for line in lines] == coded


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README] == []


def test_the_references_name_every_command_option_and_function():
    import vramp.torch

    def offered(*words):
        return run("__complete", *words).stdout.decode().split()

    reference = (ROOT / "docs/commands.md").read_text()
    commands = [[name] for name in offered("")] + [["bench", name] for name in offered("bench", "")]
    for command in commands:
        common = {"--help", "--json", *["--device"] * (len(command) > 1)}
        rows = re.findall(rf"`vramp {' '.join(command)}\b[^`]*`", reference)
        assert rows, command
        for option in set(offered(*command, "-")) - common:
            assert option in " ".join(rows), (command, option)
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert {*vramp.__all__, *vramp.torch.__all__} - words == set()


def test_the_chart_is_that_of_the_results(tmp_path):
    drawn = tmp_path / "chart.svg"
    script = [sys.executable, ROOT / "bench/chart.py", ROOT / "bench/results", drawn]
    subprocess.run(script, check=True, env={**os.environ, "MPLCONFIGDIR": str(tmp_path)})
    fresh, kept = (
        re.findall(r">([^<]+)</text>", chart.read_text())
        for chart in (drawn, ROOT / "docs/headlines.svg")
    )
    assert "from_pretrained, resident  (vs transformers)" in fresh
    assert fresh == kept
