"""The Ray example, on a real cluster of two nodes that each have a fake GPU and a keeper."""

import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import COMMAND, GIB, MIB, ROOT, run
from suspension_harness import FakeGpu

RAY = Path(sys.executable).with_name("ray")

CLIENT = """
import ctypes, os, sys, zlib, ray, take_turns

class Model:
    def __init__(self, size):
        self.cuda, self.size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(size)
        self.context, self.block = ctypes.c_void_p(), ctypes.c_uint64()
        assert not any([
            self.cuda.cuInit(0),
            self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), 0),
            self.cuda.cuCtxSetCurrent(self.context),
            self.cuda.cuMemAlloc_v2(ctypes.byref(self.block), self.size),
            self.cuda.cuMemcpyHtoD_v2(self.block, os.urandom(size), self.size),
        ])

    def answer(self):
        assert self.cuda.cuCtxSetCurrent(self.context) == 0  # Serve calls from another thread.
        back = ctypes.create_string_buffer(self.size.value)
        assert self.cuda.cuMemcpyDtoH_v2(back, self.block, self.size) == 0
        return zlib.crc32(back)

ray.init(address=sys.argv[1], _node_ip_address="127.0.0.1")
take_turns.take_turns(getattr(take_turns, sys.argv[3]), Model, int(sys.argv[2]), 2)
"""


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@pytest.fixture
def short_path():
    """A folder for Ray's sockets, whose paths may not be long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield folder


@pytest.fixture
def start_node(fake_gpus, tmp_path_factory, monkeypatch, short_path):
    """Starts nodes, and ends them before the folder that they write to is removed."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or other tests would starve its workers.
    nodes = []

    def start_node(*options):
        gpu = FakeGpu(tmp_path_factory.mktemp("processes"))
        gpu.set_free(4 * GIB)
        settings = {"FAKE_CUDA_PROCESSES": str(gpu.folder), "CUDA_VISIBLE_DEVICES": "0"}
        env = os.environ | settings | {"VRAMP_DIR": str(tmp_path_factory.mktemp("keeper"))}
        run("budget", "46MiB", env=env)  # For two contexts, and one and a half actors.
        sizes = ["--num-cpus=0", "--num-gpus=1", f"--object-store-memory={80 * MIB}"]
        ray_start = [RAY, "start", "--block", "--node-ip-address=127.0.0.1", *sizes, *options]
        node = subprocess.Popen(
            [COMMAND, "run", "--each", "--idle", "1h", "--", *ray_start],
            env=env | {"FAKE_CUDA_JOINS": "1", "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        nodes.append(node)
        assert any("--block" in line for line in node.stdout)
        return env

    yield start_node
    for node in reversed(nodes):
        node.terminate()
        node.communicate()


def test_replicas_and_then_actors_take_turns_on_each_node(start_node, short_path):
    port = unused_port()
    head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short_path}"]
    nodes = [start_node(*head), start_node(f"--address=127.0.0.1:{port}")]
    for runs, start in enumerate(["replicas", "actors"], 1):
        printed = subprocess.check_output(
            [sys.executable, "-c", CLIENT, f"127.0.0.1:{port}", str(20 * MIB), start],
            cwd=ROOT / "examples/ray",
            text=True,
        )
        assert re.findall(r"model (\d) answered", printed) == list("0123")
        for env in nodes:
            log = Path(env["VRAMP_DIR"], "keeper.log").read_text()
            assert len(set(re.findall(r"suspending '[^']*' \((\d+)\)", log))) == 2 * runs, log
