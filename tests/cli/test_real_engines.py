"""Each option on installed vLLM and llama-server. Two variables name models, which may be tiny."""

import contextlib
import os

import pytest
from engine_servers import LlamaCpp, Vllm

from harness import COMMAND, GIB, eventually, report, run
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
            assert report("ls")[0]["file_bytes"] > 0 or "--legacy-ipc" in options
            run("resume", "engine")
            assert server.answer() == cached
    finally:
        server.stop()


class DefaultVllm(Vllm):
    def command(self, model):
        return ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(self.port)]


def test_two_vllms_that_size_themselves_run_side_by_side_under_a_cap(gpu, tmp_path):
    model = os.environ.get("VRAMP_TEST_VLLM_MODEL") or pytest.skip("needs VRAMP_TEST_VLLM_MODEL")
    prefix = [COMMAND, "run", "--memory", "35GiB", "--"]
    with contextlib.ExitStack() as stack:
        servers = [DefaultVllm(model, tmp_path / name, prefix) for name in "ab"]
        for server in servers:
            stack.callback(server.stop)
        for server in servers:
            server.wait_until_ready()
            assert server.generate(0, 8) == 8
        held = [one["gpu_bytes"] for one in report("ls")]
        assert [30 * GIB < size <= 35 * GIB for size in held] == [True, True], held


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
