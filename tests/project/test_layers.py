"""A folder may use only those below it, through includes and callbacks alike."""

import ast
import re

from harness import ROOT

# From the bottom up. Folders on one level do not use each other.
LEVELS = [
    {"base"},
    {"device"},
    {"transfer"},
    {"snapshot", "io", "format", "remote"},
    {"memory", "protocol"},
    {"scheduler", "ipc"},
    {"model", "suspend", "program"},
    {"agent"},
    {"interpose"},
    {"keeper", "c", "compat", "saving"},
    {"bench", "doctor"},
    {"cli", "python", "preload", "launcher"},
]
LEVEL_OF = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
PYTHON_LEVELS = [
    {"_core"},
    {"_base"},
    {"_memory", "_io", "_model", "_ipc", "_process"},
    {"_torch"},
    {"_transformers"},
    {"_libraries"},
    {"torch"},
    {"_safe_open"},
    {"__init__"},
    {"cupy", "__main__"},
]
KNOW_THE_DRIVER = {"device", "program", "interpose"}

# A lower folder may be handed code from above only as an argument that serves one caller, and
# never keeps it for the whole process. These are the forms in which that happens.
HANDED_DOWN = {
    "HostBytes": "the bytes of one transfer",
    "ForeignMemory": "the memory behind one mapping of one suspension",
    "TensorMemory": "the owner of one tensor's bytes",
    "Resource": "a program's own allocator",
    "serve": "the body of a thread that the caller starts",
    "handler": "an exit handler that the caller registers",
}
UMBRELLA = "vramp/vramp.hpp"
OUTSIDE_THE_UMBRELLA = {
    "vramp/vramp.h": "c",
    "vramp/cccl.hpp": "memory",
    "vramp/compat/carma_ipcs.h": "compat",
}


def folder_of(path):
    """A public header belongs to the folder that implements it."""
    if path in OUTSIDE_THE_UMBRELLA:
        return OUTSIDE_THE_UMBRELLA[path]
    if path == "vramp/suspension.hpp":
        return "suspend"  # But for the start of the caller's own agent.
    top, _, rest = path.partition("/")
    if top != "vramp":
        return top
    [source] = ROOT.glob(f"src/*/{rest.removesuffix('.hpp')}.cpp")
    return source.parent.name


def violations(path, code):
    found = []
    for bracket, header in re.findall(r'^\s*#\s*include\s*([<"])([^>"]+)', code, re.M):
        if bracket == "<" and not header.startswith("vramp/"):
            allowed = not re.match(r"cuda|cufile|nvml", header) or path.startswith(
                ("device/cuda/", "vramp/cccl", "compat/", "bench/cufile")
            )
        elif path.startswith("vramp/") and not header.startswith("vramp/"):
            allowed = False
        else:
            user, used = folder_of(path), folder_of(header)
            allowed = user == used or LEVEL_OF[used] < LEVEL_OF[user]
            allowed &= not header.startswith("device/cuda/") or user in KNOW_THE_DRIVER
        if not allowed:
            found.append(f"{path} includes {header}")
    return found


def upward_calls(files):
    """Function pointers that a folder offers, and its interfaces that other folders implement."""
    found, home = [], {}
    for path, code in files.items():
        if not path.startswith("vramp/"):
            home |= dict.fromkeys(re.findall(r"^class (\w+)[^;]*?\{", code, re.M), folder_of(path))
    for path, code in files.items():
        if path.endswith(".hpp") and not path.startswith(("vramp/", "device/cuda/", "interpose/")):
            pointers = re.findall(r"\(\*(\w*)\)\(", code)
            found += [f"{path} takes {name}" for name in pointers if name not in HANDED_DOWN]
        if re.search(
            r"(process_local<|^(static )?)(std::atomic<)?std::function<[^;(]*\(.*\)>+( \w+;|\()",
            code,
            re.M,
        ):
            found.append(f"{path} keeps a function for the whole process")
        for base in re.findall(r"^\w+ \w+ (?:final )?: public (?:detail::)?(\w+)", code, re.M):
            if home.get(base, folder_of(path)) != folder_of(path) and base not in HANDED_DOWN:
                found.append(f"{path} implements {base}")
    return found


def test_the_tree_keeps_the_rule():
    files = {
        str(file.relative_to(ROOT / top)): file.read_text()
        for top in ("src", "include")
        for file in (ROOT / top).rglob("*.[ch]pp")
    }
    public = {path for path in files if path.startswith("vramp/")} - {UMBRELLA}
    assert set(re.findall(r'"(.+)"', files.pop(UMBRELLA))) == public - set(OUTSIDE_THE_UMBRELLA)
    assert {folder_of(path) for path in files} == LEVEL_OF.keys()
    assert [found for path, code in files.items() for found in violations(path, code)] == []
    assert upward_calls(files) == []


def test_each_kind_of_violation_is_caught():
    for path, include in [
        ("device/region.cpp", '"transfer/plan.hpp"'),
        ("transfer/plan.cpp", '"vramp/bundle.hpp"'),
        ("python/module.cpp", '"cli/terminal.hpp"'),
        ("vramp/region.hpp", '"base/text.hpp"'),
        ("vramp/stream.hpp", "<cuda.h>"),
        ("model/loader.cpp", '"device/cuda/driver.hpp"'),
    ]:
        assert len(violations(path, f"#include {include}\n")) == 1, include


def test_each_kind_of_upward_call_is_caught():
    for files in [
        {"device/gate.hpp": "void on_knock(void (*knock)());"},
        {"device/gate.cpp": "std::function<void()> on_knock;"},
        {"device/gate.cpp": "  process_local<std::function<void(int)>>() = knock;"},
        {
            "device/room.hpp": "class Room {",
            "agent/tenant.hpp": "class Tenant final : public Room {",
        },
    ]:
        assert len(upward_calls(files)) == 1, files


def test_every_mutex_is_one_that_clang_can_check():
    users = {
        str(file.relative_to(ROOT / "src"))
        for file in (ROOT / "src").rglob("*.[ch]pp")
        if re.search(r"std::\w*mutex", file.read_text())
    }
    # The locks of open files guard what is on the disk, and no member.
    assert users == {"base/mutex.hpp", "io/open_file.hpp", "io/open_file.cpp"}


def parts_imported_by(code):
    """The modules and subpackages of vramp, even those that only a function imports."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    paths = (f"{name}.__init__".split(".") for name in names)
    return {path[1] for path in paths if path[0] == "vramp"}


def test_the_python_package_keeps_the_rule_too():
    level_of = {part: level for level, parts in enumerate(PYTHON_LEVELS) for part in parts}
    package, found = ROOT / "src/python/vramp", set()
    for file in package.rglob("*.py"):
        user = file.relative_to(package).parts[0].removesuffix(".py")
        found |= {(user, used) for used in parts_imported_by(file.read_text()) if used != user}
    assert ("_safe_open", "torch") in found
    assert {(user, used) for user, used in found if level_of[used] >= level_of[user]} == set()
