"""Large copies between host memory and the GPU give the same results under `vramp run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from host_copies import CASES, SIZE

from harness import COMMAND

# The copies of the other cases are the driver's.
THROUGH_THE_PIPELINE = {"each_function", "file_mapping", "stream_order", "suspension", "threads"}


def outcome(case, *prefix):
    command = [*prefix, sys.executable, Path(__file__).with_name("host_copies.py"), case]
    return json.loads(subprocess.check_output(command, timeout=120))


@pytest.mark.parametrize("case", CASES)
def test_the_results_are_the_drivers(driver, monkeypatch, case):
    if driver:
        monkeypatch.setenv("FAKE_CUDA_JOINS", "1")
    plain, ours = outcome(case), outcome(case, COMMAND, "run", "--")
    assert ours["answers"] == plain["answers"]
    assert all(plain["answers"].values())
    if driver and case in THROUGH_THE_PIPELINE:
        assert ours["pageable bytes"] < 100 < SIZE <= plain["pageable bytes"]
    elif driver:
        assert ours["pageable bytes"] == plain["pageable bytes"]
