"""The hooks and the preload library, held against the newest cuda.h."""

import re
import subprocess

import pytest

from harness import BUILD, NEWEST_HEADERS, ROOT

SOURCES = "".join(path.read_text() for path in sorted(ROOT.glob("src/interpose/*.?pp")))
HOOKS = dict(re.findall(r'Hook\{"(cu\w+)",\s*(.*?)\},\n', SOURCES, re.S))
FIRST_WITH_64_BIT_ADDRESSES = 3020


def name_of(symbol):
    return symbol.split("_")[0]


@pytest.fixture(scope="module")
def functions():
    """The parameters of every version of every function."""
    command = [
        "c++",
        "-E",
        "-P",
        "-xc++",
        "-D__CUDA_API_VERSION_INTERNAL",
        NEWEST_HEADERS / "cuda.h",
    ]
    header = subprocess.check_output(command, text=True)
    found = re.findall(r"CUresult\s+(cu[A-Z]\w*)\s*\(([^;]*)\);", header)
    assert len(found) > 680
    return {symbol: [one.strip() for one in parameters.split(",")] for symbol, parameters in found}


@pytest.fixture(scope="module")
def versions(functions):
    """The same without the forms for a thread's default stream."""
    return {
        symbol: one for symbol, one in functions.items() if not symbol.endswith(("ptsz", "ptds"))
    }


def test_a_program_that_is_linked_with_the_driver_reaches_no_function_directly(functions):
    library = BUILD / "vramp/lib/vramp/libvramp-preload.so"
    defined = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    assert functions.keys() - set(defined) == set()


def test_each_hook_is_for_a_function_and_no_later_version_lacks_one(versions):
    assert {
        symbol for symbol in HOOKS.keys() - versions.keys() if "Graphics" not in symbol
    } == set()
    names = set(map(name_of, HOOKS))
    unhooked = {symbol for symbol in versions.keys() - HOOKS.keys() if name_of(symbol) in names}
    from_before_64_bits = re.findall(rf'"(cu\w+)_v2", {FIRST_WITH_64_BIT_ADDRESSES}', SOURCES)
    assert unhooked == set(from_before_64_bits)


def test_lookups_know_when_each_version_came():
    typedefs = (NEWEST_HEADERS / "cudaTypedefs.h").read_text()
    ours = re.findall(r'LaterVersion\{"(\w+)", (\d+)\}', SOURCES)
    assert {symbol for symbol, _ in ours} == {symbol for symbol in HOOKS if "_v" in symbol}
    for name in set(map(name_of, HOOKS)):
        theirs = sorted(set(map(int, re.findall(rf"\*PFN_{name}_v(\d+)\)", typedefs))))
        assert [int(since) for symbol, since in ours if name_of(symbol) == name] == theirs[1:], name
    newest = re.search(r"#define CUDA_VERSION (\d+)", (NEWEST_HEADERS / "cuda.h").read_text())[1]
    assert f"kNewestKnownCuda = {newest};" in SOURCES


def test_every_handle_that_a_suspension_replaces_is_translated(versions):
    by_hand = {"cuMemRelease": [0], "cuMemMap": [3], "cuMemExportToShareableHandle": [1]}
    by_hand |= {"cuMulticastBindAddr": [0], "cuMulticastBindAddr_v2": [0]}
    for symbol, parameters in versions.items():
        positions = [
            at
            for at, one in enumerate(parameters)
            if re.match(r"CUmemGenericAllocationHandle \w", one)
        ]
        translated = re.fullmatch(
            r"(?:with_handles<|hook_bind_memory<k\w+, )(.*)>", HOOKS.get(symbol, "")
        )
        found = list(map(int, translated[1].split(","))) if translated else by_hand.get(symbol, [])
        assert found == positions, symbol
        assert symbol in HOOKS or "CUarrayMapInfo" not in str(parameters)


def test_each_way_to_begin_a_capture_or_make_a_context_is_hooked(versions):
    pattern = r"cuStreamBegin\w*apture|cuCtxCreate_|cuMemSetMemPool|cuDeviceSetMemPool"
    assert {symbol for symbol in versions if re.match(pattern, symbol)} - HOOKS.keys() == set()


def test_each_use_of_an_event_is_hooked(versions):
    """The driver has only an ordinary event in place of a shared one, which is never timed."""
    pattern = r"CUevent \w|CUgraphNodeParams"
    users = {symbol for symbol, one in versions.items() if re.search(pattern, str(one))}
    assert set(map(name_of, users - HOOKS.keys())) == {"cuEventElapsedTime", "cuGraphNodeGetParams"}


def test_every_state_of_a_process_has_its_name():
    from vramp import ProcessState

    states = re.findall(
        r"^    CU_PROCESS_STATE_(\w+)", (NEWEST_HEADERS / "cuda.h").read_text(), re.M
    )
    assert [ProcessState.checked(value).name for value in range(len(states))] == states
