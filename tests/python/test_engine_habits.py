"""The habits of real engines, in small programs of PyTorch under `vramp run --idle`, on a GPU."""

import sys
import time

import pytest

from harness import GIB, eventually, report, run

LINES = """
import os, sys, threading, torch
print(os.getpid(), flush=True)
for line in sys.stdin:
    exec(line)
    print(globals().pop("answer", "ok"), flush=True)
"""
ALLOCATORS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def state_of(name):
    return {one["name"]: one["state"] for one in report("top")[0]["holders"]}.get(name)


@pytest.fixture
def engine(gpu, program):
    def engine(name, *lines, options=("--idle", "300ms"), allocator="", script=LINES):
        command, options = (sys.executable, "-c", script), ["--name", name, *options]
        return program(*lines, command=command, options=options, PYTORCH_CUDA_ALLOC_CONF=allocator)

    return engine


@pytest.mark.parametrize("options", [[], ["--keep-context"]])
def test_any_first_call_wakes_it(engine, options):
    one = engine(
        "one",
        "x = torch.randn(4, 4, 256, 256, device='cuda'); out = x @ x; f = torch.nn.functional",
        "graph = torch.cuda.CUDAGraph()",
        "with torch.cuda.graph(graph): doubled = x * 2",
        options=["--idle", "200ms", *options],
    )
    calls = [
        "torch.matmul(x, x, out=out)",
        "f.conv2d(x, x[:, :, :3, :3])",
        "f.scaled_dot_product_attention(x, x, x)",
        "graph.replay() or doubled",
        "x.cpu()",
        "torch.fft.fft(x).abs()",
    ]
    for call in calls:
        expected = one.ask(f"answer = ({call}).sum().item()")
        eventually(lambda: state_of("one") == "asleep")
        assert one.ask(f"answer = ({call}).sum().item()") == expected
    eventually(lambda: state_of("one") == "asleep")
    one.ask("t = threading.Thread(target=lambda: globals().update(answer=x.erf().numel()))")
    assert one.ask("t.start(); t.join()") == str(2**20)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_comfyui_polls_its_statistics_while_it_sleeps(engine, allocator):
    one = engine(
        "one",
        "x = torch.ones(2**28, device='cuda'); done = torch.cuda.Event(); done.record()",
        allocator=allocator,
    )
    poll = (
        "answer = (torch.cuda.mem_get_info()[0] > 0, torch.cuda.memory_allocated(), done.query(), "
        "torch.cuda.current_stream().query(), torch.cuda.current_device())"
    )
    eventually(lambda: one.ask(poll) and state_of("one") == "asleep")
    assert one.ask(poll) == f"(True, {GIB}, True, True, 0)"
    time.sleep(0.3)
    assert state_of("one") == "asleep"
    assert one.ask("answer = x.sum().item()") == f"{2.0**28}"
    suspended = report("suspend", "one")
    assert (suspended["notes"], suspended["copied_bytes"] >= GIB) == ([], True)


def test_vllm_checks_profiles_and_fills_from_a_child_while_a_neighbour_goes(engine):
    run("budget", "8GiB")
    neighbour = engine(
        "neighbour", "x = torch.ones(2**30, device='cuda')", options=["--idle", "1h"]
    )
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {LINES!r}])"
    vllm = engine(
        "vllm", "free, total = torch.cuda.mem_get_info()", script=parent, options=["--idle", "1h"]
    )
    assert vllm.ask("answer = total, free > 0.9 * total") == f"({8 * GIB}, True)"
    vllm.ask("weights = torch.ones(2**30, device='cuda')")
    eventually(lambda: state_of("neighbour") == "asleep")
    assert vllm.ask(f"answer = torch.cuda.mem_get_info()[0] <= free - {4 * GIB}") == "True"
    vllm.ask("cache = torch.zeros(int(0.9 * torch.cuda.mem_get_info()[0]) // 4, device='cuda')")
    assert neighbour.ask("answer = x.sum().item()") == vllm.ask("answer = weights.sum().item()")


def test_llama_cpp_sizes_itself_and_pytorch_flushes_its_cache_on_a_refusal(engine):
    run("budget", "4GiB")
    take = "torch.empty(torch.cuda.mem_get_info()[0] - 2**27, dtype=torch.uint8, device='cuda')"
    one = engine("one", f"size = {take}.numel()")
    assert 3 * GIB < int(one.ask("answer = size")) < 4 * GIB
    assert one.ask("x = torch.empty(size + 2**25, dtype=torch.uint8, device='cuda')") == "ok"
