"""PyTorch and CuPy over the manager. Each test has a process, whose exit is part of it."""

import importlib.util

import pytest
import torch

import vramp.torch
from harness import python, write_model
from vramp._torch import peers

TORCH = """
import sys, pytest, torch, vramp, vramp.torch
MIB = 2**20
manager = vramp.Manager("cuda:0")
def live(tag):
    return manager.statistics().tags[tag].live
def new_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)
    return torch.nn.Sequential(*layers).cuda()
"""


def test_a_torch_pool_needs_a_gpu():
    with pytest.raises(vramp.Error, match="only on a GPU"), vramp.torch.pool("w", "cpu"):
        pass
    if not torch.cuda.is_available():
        with pytest.raises(vramp.Error, match="cannot use cuda"), vramp.torch.pool("w"):
            pass


def test_torch_tensors_park_and_wake(gpu, tmp_path):
    script = """
with vramp.torch.pool("weights"):
    model = new_model()
    loaded = vramp.torch.load_file(sys.argv[1])["w"]
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    with vramp.torch.pool("cache"):
        cache = torch.ones(8 * MIB, device="cuda")
    with pytest.raises(vramp.Error, match="inside vramp.torch.pool"):
        vramp.torch.empty_cache()
x = torch.randn(8, 1024, device="cuda")
expected = model(x).detach()
assert live("cache") == 32 * MIB and live("weights") > 132 * MIB
vramp.torch.empty_cache()
assert 32 * MIB < live("weights") < 40 * MIB

free = torch.cuda.mem_get_info()[0]
manager.park("weights"), manager.discard("cache")
assert torch.cuda.mem_get_info()[0] >= free + 64 * MIB
with pytest.raises(vramp.Error, match="is parked"), vramp.torch.pool("weights"):
    pass
manager.wake("weights"), manager.wake("cache")
assert torch.equal(model(x), expected) and not cache.any() and bytes(loaded.tolist()) == b"bytes"

del model, cache, loaded
vramp.torch.empty_cache()
assert manager.statistics().reserved == 0
with vramp.torch.pool():
    kept_until_exit = torch.ones(5, device="cuda")
assert manager.statistics().live == 2 * MIB
"""
    python(TORCH + script, write_model(tmp_path / "m.safetensors", {"w": b"bytes"}))


def test_torch_graphs_replay_after_a_wake(gpu):
    script = """
torch.set_grad_enabled(False)
with vramp.torch.pool("weights"):
    model = new_model()
    x = torch.randn(8, 1024, device="cuda")
expected = model(x)
with vramp.torch.pool("graphs") as graphs:
    pass
plain, pooled, inside = (torch.cuda.CUDAGraph() for _ in range(3))
with torch.cuda.graph(plain):
    first = model(x)
with torch.cuda.graph(pooled, pool=graphs.id):
    second = model(x)
with vramp.torch.pool("inside"), torch.cuda.graph(inside):
    third = model(x)
assert live("graphs") > 0
for tag in ("weights", "graphs"):
    manager.park(tag)
    manager.wake(tag)
plain.replay(), pooled.replay(), inside.replay()
assert all(torch.equal(result, expected) for result in (first, second, third))
del graphs
vramp.torch.empty_cache()
pooled.replay()
assert torch.equal(second, expected)
"""
    python(TORCH + script)


def test_torch_compile(gpu):
    script = """
with vramp.torch.pool("weights"):
    model = new_model()
x = torch.randn(8, 1024, device="cuda")
with vramp.torch.pool("activations"):
    result = torch.compile(model)(x)
    result.sum().backward()
assert live("activations") > 0
torch.testing.assert_close(result, model(x))
graphed = torch.compile(model, mode="reduce-overhead")
with torch.no_grad():
    for _ in range(4):
        torch.testing.assert_close(graphed(x), model(x))
        manager.park("weights"), manager.wake("weights")
"""
    python(TORCH + script)


def test_torch_raises_its_own_out_of_memory_error(gpu):
    script = """
vramp.install("cuda:0", vramp.ManagerOptions(hard_limit=128 * MIB))
side = torch.cuda.Stream()
with vramp.torch.pool("w"):
    kept = torch.ones(100 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(100 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.ones(MIB, device="cuda").sum() == MIB
    kept.record_stream(side)

buffer = vramp.Buffer(1000, "cuda:0", side)
assert torch.from_dlpack(buffer).fill_(2).sum() == 2000
"""
    python(TORCH + script)


def test_cupy(gpu):
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("needs CuPy")
    script = """
import cupy, pytest, vramp, vramp.cupy
MIB = 2**20
manager = vramp.Manager("cuda:0")
vramp.install("cuda:0", vramp.ManagerOptions(hard_limit=128 * MIB))
cupy.cuda.set_allocator(vramp.cupy.allocator())
with cupy.cuda.using_allocator(vramp.cupy.allocator("w")):
    weights = cupy.arange(MIB, dtype="int64")
assert manager.statistics().tags["w"].live == 8 * MIB and cupy.empty(0).size == 0
manager.park("w"), manager.wake("w")
for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.ptds):
    with stream:
        for _ in range(50):
            total = (weights + weights + weights).sum()
        assert total == 3 * MIB * (MIB - 1) // 2
del total
assert manager.statistics().live == 8 * MIB
with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as caught:
    cupy.empty(128 * MIB, "uint8")
assert "hard limit" in str(caught.value.__cause__)

with cupy.cuda.Stream(non_blocking=True) as stream:
    stream.begin_capture()
    result = weights + weights + weights
    graph = stream.end_capture()
    others = [cupy.zeros_like(weights) for _ in range(4)]
    graph.launch()
    assert (result == 3 * weights).all() and not any(other.any() for other in others)
"""
    python(script)


def test_pytorch_keeps_an_expandable_segment_and_its_settings(gpu, monkeypatch):
    """That segment is what makes it copy to a GPU without peer access in a way that works."""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    script = """
import torch
from vramp._torch.peers import expandable_byte
cached = torch.ones(1, device="cuda")
kept = expandable_byte(0)
later = torch.ones(2**24, device="cuda")
torch.cuda.empty_cache()
snapshot = torch.cuda.memory._snapshot()
print(sorted(one["is_expandable"] for one in snapshot["segments"]))
print(snapshot["allocator_settings"]["max_split_size"] // 2**20)
"""
    assert python(script) == "[False, False, True]\n128\n"


@pytest.mark.parametrize(
    ("are_peers", "backend", "expected"),
    [(False, "native", [1]), (True, "native", []), (False, "cudaMallocAsync", [])],
)
def test_only_gpus_that_are_not_peers_get_that_segment(monkeypatch, are_peers, backend, expected):
    made = []
    monkeypatch.setattr(peers, "_kept", {})
    monkeypatch.setattr(peers, "expandable_byte", made.append)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda gpu, _: are_peers or gpu == 0)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    for _ in range(2):
        peers.prepare_copies_from(1)
    assert made == expected
