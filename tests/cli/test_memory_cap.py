"""`vramp run --memory`, and what programs are told about a GPU's memory."""

import json
import os
import signal
import sys

import pytest

from harness import COMMAND, GIB, MIB, SANITIZED, eventually, failure, keepers, report, run
from suspension_harness import OUT_OF_MEMORY, TEST_PROGRAM, decisions, states

CONTEXT = 512 * MIB
needs_plain_nvml = pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized NVML")

# It prints [free, total] by each of NVML's two calls, and with an argument by CUDA's too.
ASK_SIZES = """
import ctypes, json, sys
from ctypes import byref, c_uint64
nvml, gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
assert nvml.nvmlInit_v2() == 0 and nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(gpu)) == 0
told = {}
if sys.argv[1:]:
    cuda = ctypes.CDLL("libcuda.so.1")
    context, free, total, size = (c_uint64() for _ in range(4))
    assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_uint64(int(sys.argv[1]))) == 0
    assert cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
    assert cuda.cuDeviceTotalMem_v2(byref(size), 0) == 0 and size.value == total.value
    told["cuda"] = [free.value, total.value]
first, second = (c_uint64 * 3)(), (c_uint64 * 5)(2 << 24 | 40)
assert nvml.nvmlDeviceGetMemoryInfo(gpu, first) == 0 and first[0] == sum(first[1:])
assert nvml.nvmlDeviceGetMemoryInfo_v2(gpu, second) == 0 and second[1] == sum(second[2:])
print(json.dumps({**told, "nvml": [first[1], first[0]], "nvml 2": [second[3], second[1]]}))
"""


def cap(room):
    """The option that leaves one process that much beside its context."""
    return ["--memory", str(CONTEXT + room)]


def told(*options, allocating=None, **settings):
    command = [sys.executable, "-c", ASK_SIZES, *([str(allocating)] if allocating else [])]
    environment = {**os.environ, "FAKE_CUDA_JOINS": "1", **settings}
    return json.loads(run("run", *options, "--", *command, env=environment).stdout)


def tree_of(member):
    """The variables that make another process one of that program's tree."""
    with open(f"/proc/{member.pid}/environ") as file:
        variables = dict(one.split("=", 1) for one in file.read().split("\0") if one)
    return {name: variables[name] for name in ("VRAMP_RUN", "LD_PRELOAD")}


@pytest.mark.parametrize(
    ("allocate", "free", "options"),
    [
        ("allocate", ["free"], []),
        ("allocate", ["free"], ["--legacy-ipc"]),
        ("map", ["unmap", "release"], []),
    ],
)
def test_a_program_gets_its_cap_and_no_more(driver, program, allocate, free, options):
    capped = program(f"reserve {8 * MIB}", options=[*cap(24 * MIB), *options])
    for _ in range(2):
        assert capped.ask("free-memory") == str(16 * MIB)
        assert capped.ask(f"{allocate} {18 * MIB}") == OUT_OF_MEMORY
        assert capped.ask(f"{allocate} {16 * MIB}").isdigit()
        assert capped.ask("free-memory") == "0"
        assert capped.ask("reserve 1") == OUT_OF_MEMORY
        assert [capped.ask(line) for line in free] == ["ok"] * len(free)


@pytest.mark.parametrize("gpus", ["0", "0,1"], ids=["vramp's pool", "the driver's pool"])
def test_async_allocations_count(fake, program, gpus):
    capped = program(options=cap(24 * MIB), CUDA_VISIBLE_DEVICES=gpus)
    assert capped.ask(f"allocate-async {16 * MIB}").isdigit()
    assert capped.ask(f"allocate-async {16 * MIB}") == OUT_OF_MEMORY
    assert capped.ask("free") == "ok"
    assert capped.ask(f"allocate {24 * MIB}").isdigit()


def test_the_library_s_own_memory_counts(driver, program):
    capped = program(f"region {6 * MIB}", options=cap(8 * MIB))
    assert capped.ask("free-memory") == str(2 * MIB)
    assert "needs 4.0 MiB on cuda:0 and 2.0 MiB is free" in capped.ask(f"region {4 * MIB}")


def test_each_gpu_has_the_cap(fake, program):
    capped = program(f"allocate {8 * MIB}", "gpu 1", options=cap(8 * MIB))
    assert capped.ask(f"allocate {8 * MIB}").isdigit()
    assert capped.ask("reserve 1") == OUT_OF_MEMORY


def test_a_tree_shares_its_cap_and_other_trees_have_their_own(driver, program):
    first = program(f"allocate {10 * MIB}", options=cap(CONTEXT + 16 * MIB))
    program(f"allocate {10 * MIB}", options=cap(16 * MIB))
    second = program("gpu 0", preloaded=False, **tree_of(first))
    for _ in range(5):
        assert second.ask(f"allocate {8 * MIB}") == OUT_OF_MEMORY
        assert first.ask("free") == "ok"
        assert second.ask(f"allocate {8 * MIB}").isdigit()
        assert second.ask("free") == "ok"
        assert first.ask(f"allocate {10 * MIB}").isdigit()
    first.end()
    assert second.ask("free-memory") == str(CONTEXT + 16 * MIB)


def test_of_two_that_race_for_the_last_room_one_gets_it(fake, program):
    first = program("gpu 0", options=cap(CONTEXT + 6 * MIB))
    pair = [first, program("gpu 0", preloaded=False, **tree_of(first))]
    for _ in range(30):
        for one in pair:
            one.tell(f"reserve {4 * MIB}")
        answers = [one.answer() for one in pair]
        assert sorted(answers) == [OUT_OF_MEMORY, "ok"]
        assert pair[answers.index("ok")].ask("free") == "ok"


def test_a_context_that_does_not_fit_is_refused(fake, program):
    capped = program("gpu 0", options=cap(100 * MIB))
    assert capped.ask("create-context") == OUT_OF_MEMORY


def test_a_run_inside_the_tree_stays_under_its_cap(fake, program):
    inner = program(command=[COMMAND, "run", "--", TEST_PROGRAM], options=cap(4 * MIB))
    assert inner.ask(f"allocate {6 * MIB}") == OUT_OF_MEMORY
    assert inner.ask(f"allocate {4 * MIB}").isdigit()


def test_the_cap_holds_while_the_keeper_is_stopped(fake, program):
    capped = program(f"allocate {4 * MIB}", options=cap(6 * MIB))
    [keeper] = keepers()
    os.kill(keeper, signal.SIGSTOP)
    try:
        assert capped.ask(f"allocate {4 * MIB}") == OUT_OF_MEMORY
    finally:
        os.kill(keeper, signal.SIGCONT)


def test_nobody_is_evicted_for_what_the_cap_forbids(fake, server):
    run("budget", "60MiB")
    server("neighbour", 30 * MIB)
    capped = server("capped", 2 * MIB, *cap(20 * MIB))
    assert capped.ask(f"allocate {30 * MIB}") == OUT_OF_MEMORY
    assert decisions()["suspend_for_room"] == 0


def test_a_full_program_sleeps_and_wakes_and_is_still_full(driver, server):
    capped = server("capped", 8 * MIB, *cap(8 * MIB), idle="100ms")
    eventually(lambda: states().get("capped") == "asleep")
    assert capped.ask("free-memory") == "0"
    assert capped.ask("check") == "ok"
    assert capped.ask("reserve 1") == OUT_OF_MEMORY


@needs_plain_nvml
def test_nvml_and_cuda_agree_on_the_cap(driver):
    figures = [12 * MIB, CONTEXT + 16 * MIB]
    answers = told(*cap(16 * MIB), allocating=4 * MIB)
    assert answers == {"cuda": figures, "nvml": figures, "nvml 2": figures}


@needs_plain_nvml
def test_nvml_and_cuda_agree_on_the_budget(fake, server):
    run("budget", "100MiB")
    server("pinned", 22 * MIB, idle=None)
    server("evictable", 12 * MIB)
    figures = [58 * MIB, 100 * MIB]  # The fake's contexts have 8 MiB.
    assert told(allocating=4 * MIB) == {"cuda": figures, "nvml": figures, "nvml 2": figures}
    figures = [70 * MIB, 100 * MIB]
    eventually(lambda: told() == {"nvml": figures, "nvml 2": figures})


@needs_plain_nvml
def test_a_process_that_only_uses_nvml_sees_what_its_tree_has(driver, program):
    engine = program(f"allocate {4 * MIB}", options=cap(16 * MIB))
    assert told(**tree_of(engine))["nvml"] == [12 * MIB, CONTEXT + 16 * MIB]


def test_vramp_reads_the_true_figures_inside_a_capped_tree(fake, program):
    sleeper = program(f"allocate {4 * MIB}")
    inside = ["run", *cap(2 * MIB), "--", COMMAND]
    [gpu] = [one for one in report("top") if one["device"] == "cuda:0"]
    assert gpu in json.loads(run(*inside, "top", "--json").stdout)
    run("suspend", sleeper.pid)
    fake.set_free(4 * MIB)
    assert "4.0 MiB is free" in failure(*inside, "resume", sleeper.pid)
    fake.set_free(GIB)
    run(*inside, "resume", sleeper.pid)
    assert sleeper.is_well()


def test_a_cap_that_cannot_work_is_refused(fake):
    for size in "0", "512MiB":
        assert "no room beside a CUDA context" in failure("run", "--memory", size, "--", "true")
    message = failure("run", "--memory", "1GiB", "--need", "2GiB", "--", "true")
    assert "--need 2.0 GiB is more than the 1.0 GiB that --memory allows" in message
