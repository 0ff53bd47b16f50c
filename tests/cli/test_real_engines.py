"""Each option on installed vLLM and llama-server. Two variables name models, which may be tiny."""

import os

import pytest
from engine_servers import LlamaCpp, Vllm

from harness import COMMAND, eventually, report, run
from suspension_harness import states

ENGINES = {
    "VRAMP_TEST_VLLM_MODEL": (Vllm, ["--enforce-eager", "--kv-cache-memory-bytes", str(2**30)]),
    "VRAMP_TEST_GGUF": (LlamaCpp, []),
}


@pytest.mark.parametrize("variable", ENGINES)
@pytest.mark.parametrize(
    "options", ["--to .", "--keep-context", "--keep-copy --need 4GiB", "--legacy-ipc --cufile"]
)
def test_an_engine_sleeps_and_is_suspended(gpu, tmp_path, monkeypatch, variable, options):
    if variable not in os.environ:
        pytest.skip(f"needs {variable}")
    monkeypatch.chdir(tmp_path)
    engine, small = ENGINES[variable]
    prefix = [COMMAND, "run", "--name", "engine", "--idle", "3s", *options.split(), "--"]
    server = engine(os.environ[variable], tmp_path / "log", prefix, small)
    try:
        server.wait_until_ready()
        server.answer()
        cached = server.answer()
        eventually(lambda: states()["engine"] == "asleep", pause=0.2)
        assert server.answer() == cached
        for way in [], ["--keep-copy"], ["--keep-context"], ["--to", tmp_path]:
            notes = report("suspend", "engine", *way)["notes"]
            assert notes == [] or "--legacy-ipc" in options
            run("resume", "engine")
            assert server.answer() == cached
    finally:
        server.stop()


@pytest.mark.parametrize("variable", ENGINES)
def test_an_engine_is_saved_and_restored_twice(gpu, images, tmp_path, variable):
    if variable not in os.environ:
        pytest.skip(f"needs {variable}")
    engine, small = ENGINES[variable]
    prefix = [COMMAND, "run", "--savable", "--name", "engine", "--"]
    server = engine(os.environ[variable], tmp_path / "log", prefix, small)
    try:
        server.wait_until_ready()
        server.answer()
        cached = server.answer()
        images.pid = str(report("ls")[0]["pid"])
        run("save", "engine", images.folder)
    finally:
        server.stop()
    for options in [], ["--asleep"]:
        images.restore(*options)
        assert server.answer() == cached
        images.end()
