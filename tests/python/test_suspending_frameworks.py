"""Unmodified programs of real frameworks under `vramp run`, on a GPU."""

import importlib.util
import random
import shutil
import subprocess
import sys
import time

import pytest

from harness import COMMAND, MIB, ROOT, eventually, report, run, write_model
from suspension_harness import SERVE, decisions, in_python

TORCH = """
import torch
torch.manual_seed(0)
weights, values = torch.randn(8192, 8192, device="cuda"), torch.randn(8192, 8, device="cuda")
weights @ values
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = weights @ values
graph.replay()
def answer():
    result.zero_(), graph.replay()
    return weights.data_ptr(), result.double().sum().item()
"""

CUPY = """
import cupy
weights = cupy.random.default_rng(0).random(2**25)
answer = lambda: (weights.data.ptr, float((weights * weights).sum()))
"""

JAX = """
import jax
weights = jax.random.normal(jax.random.key(0), (8192, 8192))
answer = jax.jit(lambda weights: (weights @ weights[0]).sum())
answer = lambda compiled=answer: float(compiled(weights))
"""

TRAINING = """
import hashlib, os, select, sys, torch
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4).cuda()
optimizer = torch.optim.AdamW(model.parameters())
print(os.getpid(), flush=True)
losses = []
for step in range(int(os.environ.get("STEPS", 60))):
    if select.select([sys.stdin], [], [], 0)[0]:  # It is told to stop.
        print(step, flush=True)
        break
    values = torch.randn(32, 64, 256).pin_memory().cuda(non_blocking=True)
    optimizer.zero_grad()
    loss = (model(values) - values.roll(1, 1)).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach())
    if step % 20 == 0:
        torch.cuda.empty_cache()
results = torch.stack(losses), *model.state_dict().values()
digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in results))
print(digest.hexdigest(), flush=True)
sys.stdin.read()
"""

STATIC_RUNTIME = r"""
#include <cstdio>
#include <unistd.h>
__global__ void step(int* words, float by, double and_by) { words[threadIdx.x] += by * and_by; }
int main() {
  int* words;
  cudaMalloc(&words, 8);
  cudaDeviceReset();
  cudaMalloc(&words, 256 << 20);
  cudaMemset(words, 1, 256 << 20);
  std::printf("%d\n", getpid());
  for (int last = 0; std::fflush(stdout), getchar() != EOF; std::printf("%d\n", last)) {
    step<<<1, 8>>>(words, 2, 3);
    step<<<1, 8>>>(words, -1, 6);
    if (cudaMemcpy(&last, words, 4, cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
  }
}
"""


def survives_a_cycle(running):
    """Returns the suspension's report."""
    before = running.ask("")
    suspended = report("suspend", running.pid)
    listed = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    assert running.pid not in subprocess.check_output(listed, text=True).split()
    running.tell("")
    run("resume", running.pid)
    assert running.answer() == before
    return suspended


@pytest.mark.parametrize("package", ["torch", "cupy", "jax"])
def test_a_framework_takes_the_fast_path(gpu, program, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    script = {"torch": TORCH, "cupy": CUPY, "jax": JAX}[package]
    running = program(command=in_python(script + SERVE), XLA_PYTHON_CLIENT_MEM_FRACTION="0.05")
    suspended = survives_a_cycle(running)
    assert suspended["copied_bytes"] >= 256 * MIB, suspended


def test_a_statically_linked_runtime_takes_the_fast_path(gpu, program, tmp_path):
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    (tmp_path / "a.cu").write_text(STATIC_RUNTIME)
    subprocess.run(["nvcc", "-cudart", "static", "a.cu"], cwd=tmp_path, check=True)
    assert survives_a_cycle(program(command=[tmp_path / "a.out"]))["copied_bytes"] == 256 * MIB


def test_expandable_segments_take_the_fast_path(gpu, program):
    frees = "answer = lambda real=answer: (real(), len(weights.clone()), torch.cuda.empty_cache())"
    command = in_python(TORCH + frees + SERVE)
    running = program(command=command, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert survives_a_cycle(running)["copied_bytes"] >= 256 * MIB


def test_the_async_pool_takes_the_fast_path(gpu, program):
    setting = "backend:cudaMallocAsync"
    running = program(command=in_python(TORCH + SERVE), PYTORCH_CUDA_ALLOC_CONF=setting)
    assert survives_a_cycle(running)["copied_bytes"] >= 256 * MIB


def test_vramps_own_memory_under_torch(gpu, program, tmp_path):
    model = write_model(tmp_path / "m.safetensors", {"w": random.randbytes(8 * MIB)})
    run("load", model, "--name", "m")
    script = f"""
import vramp.torch
both = vramp.torch.attach("m")["w"], vramp.torch.load_file({str(model)!r})["w"]
answer = lambda: [tensor.sum().item() for tensor in both]
"""
    assert survives_a_cycle(program(command=in_python(script + SERVE)))["notes"] == []


def test_one_rank_with_nccl(gpu, program):
    script = """
import torch, torch.distributed as group
group.init_process_group("nccl", store=group.HashStore(), rank=0, world_size=1)
ones = torch.ones(8, device="cuda")
answer = lambda: (group.all_reduce(ones), ones.sum().item())[1]
"""
    running = program(command=in_python(script + SERVE))
    assert running.ask("") == "8.0"
    running.cycle()
    assert running.ask("") == "8.0"


@pytest.mark.parametrize("by_virtual_memory", ["0", "1"])
def test_the_self_test_of_groups(gpu, monkeypatch, by_virtual_memory):
    monkeypatch.setenv("PATH", str(COMMAND.parent), prepend=":")
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "0")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", by_virtual_memory)
    printed = subprocess.check_output([sys.executable, ROOT / "examples/group_self_test.py"])
    assert printed.count(b"ok  ") == 2


def test_training_suspended_at_random_moments_is_bit_identical(gpu, program):
    options = {"command": in_python(TRAINING), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    undisturbed = program(preloaded=False, **options)
    running = program(**options)
    moments = random.Random(1)
    cycles = 0
    while not running.has_answered(0):
        running.cycle(
            *moments.choice([[], ["--keep-copy"], ["--keep-context"], ["--keep-context"]])
        )
        time.sleep(moments.uniform(0, 0.5))
        cycles += 1
    assert cycles >= 5
    assert running.answer() == undisturbed.answer()


def test_training_that_is_saved_and_restored_is_bit_identical(gpu, program, images):
    options = {"command": in_python(TRAINING), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    undisturbed = program(preloaded=False, **options)
    running = images.start(**options)
    time.sleep(1)
    assert not running.has_answered(0), "it has ended too soon"
    images.save()
    assert images.restore().answer() == undisturbed.answer()


@pytest.mark.timeout(600)
def test_training_that_is_preempted_fifty_times_is_bit_identical(gpu, program):
    options = {"command": in_python(TRAINING), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    urgent = program(f"allocate {512 * MIB}", options=["--idle", "1h", "--priority", "1"])
    job = program(options=["--idle", "1h"], STEPS=str(10**9), **options)
    time.sleep(5)  # Until its memory has stopped growing.
    run("budget", str(sum(one["bytes"] for one in report("ls")) - 256 * MIB))
    while decisions()["preempt"] < 50:
        assert urgent.ask("check") == "ok"
        time.sleep(1.5)
    steps = job.ask("stop")
    assert job.answer() == program(preloaded=False, STEPS=steps, **options).answer()


MULTIPROCESSING = """
import torch, torch.multiprocessing as multiprocessing

def double(requests, replies):
    for tensor in iter(requests.get, None):
        replies.put(tensor.mul_(2).sum().item())

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    requests, replies = context.Queue(), context.Queue()
    child = context.Process(target=double, args=(requests, replies), daemon=True)
    child.start()
    for tensor in [torch.ones(count, device="cuda")[5:] for count in (105, 205, 2**23 + 5)]:
        requests.put(tensor)
        print(replies.get(timeout=100), tensor.sum().item())
    requests.put(None), child.join()
    assert child.exitcode == 0
"""


def test_tensors_go_through_torch_multiprocessing(gpu, tmp_path):
    (tmp_path / "send.py").write_text(MULTIPROCESSING)
    sums = run("run", sys.executable, tmp_path / "send.py").stdout.split()
    assert list(map(float, sums)) == [200, 200, 400, 400, 2**24, 2**24]


SHARED_TENSORS = """
import os, sys, torch, torch.multiprocessing as multiprocessing

def add_to_first(requests, replies):
    kept = requests.get()
    for step in iter(requests.get, None):
        replies.put(kept.add_(step).sum().item())

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    requests, replies = context.Queue(), context.Queue()
    context.Process(target=add_to_first, args=(requests, replies), daemon=True).start()
    shared = torch.zeros(2**20, device="cuda")
    requests.put(shared)
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        requests.put(torch.ones_like(shared))
        print(int(replies.get(timeout=100)), int(shared.sum()), flush=True)
"""


@pytest.mark.parametrize("options", [[], ["--idle", "500ms"]])
def test_shared_tensors_survive_a_suspension(gpu, program, tmp_path, options):
    (tmp_path / "share.py").write_text(SHARED_TENSORS)
    running = program(command=(sys.executable, tmp_path / "share.py"), options=options)
    for step in 1, 2, 3:
        assert running.ask("") == f"{step * 2**20} {step * 2**20}"
        if options:
            eventually(lambda: report("state", running.pid)["state"] == "checkpointed", pause=0.2)
        else:
            running.cycle()
