"""A folder may use only those below it, and only device/cuda knows the driver."""

import ast
import re

from harness import ROOT

# From the bottom up. Folders on one level do not use each other.
LEVELS = [
    {"base"},
    {"device"},
    {"transfer"},
    {"snapshot", "io", "format"},
    {"memory", "protocol"},
    {"scheduler", "ipc"},
    {"model"},
    {"process"},
    {"keeper", "c", "compat"},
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
    {"torch"},
    {"_safe_open"},
    {"__init__"},
    {"cupy", "__main__"},
]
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
            allowed &= not header.startswith("device/cuda/") or user == "device"
        if not allowed:
            found.append(f"{path} includes {header}")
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
