"""A program gets the same answers from the driver with and without `vramp run`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sequences import SEQUENCES

from harness import COMMAND

HERE = Path(__file__).parent

# What driver 580 gave on an H200, without vramp.
RECORDED = json.loads((HERE / "h200_answers.json").read_text())

# The questions whose answers differ. docs/compatibility.md explains each.
DIFFERENCES = {
    "neighbours": r"(past the end|freed between others): (?!all at once)",
    "overruns": r".",
    "small_pools": r"reserved",
    "global_captures": r"allocate plain$|free \w+( beside)?$",
    "last_release": r".",
    "reset_after_a_fault": r"allocate$",
}

# These need parts of the driver that vramp leaves to it, and that the fake does not have.
ONLY_ON_A_GPU = {
    "bad_arguments",
    "global_captures",
    "graph_memory",
    "last_release",
    "own_contexts",
    "reset_after_a_fault",
}


def answers(name, *prefix):
    command = [*prefix, sys.executable, HERE / "sequences.py", name]
    return json.loads(subprocess.check_output(command, timeout=120))


def assert_same(name, ours, drivers):
    assert ours.keys() == drivers.keys()
    differing = {key: (ours[key], drivers[key]) for key in ours if ours[key] != drivers[key]}
    documented = {key for key in ours if name in DIFFERENCES and re.match(DIFFERENCES[name], key)}
    assert {key: pair for key, pair in differing.items() if key not in documented} == {}
    assert bool(differing) == bool(documented), "a documented difference has gone"


@pytest.mark.parametrize("name", SEQUENCES)
def test_on_the_real_driver(gpu, name):
    assert_same(name, answers(name, COMMAND, "run", "--"), answers(name))


@pytest.mark.parametrize("name", sorted(SEQUENCES.keys() - ONLY_ON_A_GPU))
def test_over_the_fake_driver_against_the_real_ones_record(fake, monkeypatch, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("FAKE_CUDA_MEMORY_MIB", "8192")
    fake.set_free(2**33)
    assert_same(name, answers(name, COMMAND, "run", "--"), RECORDED[name])
