"""Compare vramp with other loaders on a GPU, from the page cache, in one run.

Every setting runs in a process of its own, with its imports done and its CUDA context up. It is
timed from the call until the device is idle, and its tensors are checked against the reference
library's. A loader that does not run is reported with the reason.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from loaders import DEVICE, Setting, StateDict, all_settings
from timing import Result, checksum, fill_page_cache, in_fresh_process, time_link


def time_calls(call: Callable[[], StateDict], runs: int) -> Result:
    seconds = []
    tensors: StateDict = {}
    for _ in range(1 + runs):
        tensors.clear()
        torch.cuda.synchronize()
        start = time.perf_counter()
        tensors = call()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "first_seconds": seconds[0],
        "later_seconds": statistics.median(seconds[1:]),
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "checksum": checksum(tensors),
    }


def time_setting(setting: Setting, model: Path, runs: int) -> Result:
    os.environ.update(setting.environment)
    importlib.import_module(setting.module)
    return time_calls(partial(setting.load, model, **setting.options), runs)


def time_attach(name: str, runs: int) -> Result:
    import vramp.torch

    return time_calls(partial(vramp.torch.attach, name), runs)


def measure_attach(model: Path, runs: int, timeout: float) -> Result:
    name = f"peers-{os.getpid()}"
    command = [sys.executable, "-m", "vramp"]
    subprocess.run(
        [*command, "load", model, "--name", name, "--device", DEVICE], stdout=2, check=True
    )
    try:
        return in_fresh_process(partial(time_attach, name, runs), timeout)
    finally:
        subprocess.run([*command, "drop", name], stdout=2, check=True)


def measure_all(model: Path, runs: int, timeout: float) -> list[Result]:
    results = []
    for setting in all_settings():
        result = in_fresh_process(partial(time_setting, setting, model, runs), timeout)
        results.append({"loader": setting.loader, "setting": str(setting), **result})
        outcome = result.get("error") or f"{result['later_seconds']:.3f} s"
        print(f"{setting.loader} ({setting}): {outcome}", file=sys.stderr)
        if "error" in results[0]:
            sys.exit("nothing can be checked without the reference library's tensors")
    results.append({"loader": "attach", "setting": "", **measure_attach(model, runs, timeout)})

    expected = results[0]["checksum"]
    for result in results:
        if result.pop("checksum", expected) != expected:
            result["error"] = "its tensors differ from the reference library's"
    return results


def print_table(link: Result, results: list[Result]) -> None:
    rate = link["bytes_per_second"]
    size = results[0]["bytes"]
    print(f"{size / 1e9:.2f} GB onto {link['device_model']}; link {rate / 1e9:.1f} GB/s")
    print(
        f"{'':16}{'first':>11}{'later':>11}{'GB/s':>7}{'of link':>9}{'speed-up':>10}  best setting"
    )
    for loader in dict.fromkeys(result["loader"] for result in results):
        tried = [result for result in results if result["loader"] == loader]
        worked = [result for result in tried if "error" not in result]
        if not worked:
            print(f"{loader:16}did not run: {tried[0]['error']}")
            continue
        first = min(result["first_seconds"] for result in worked)
        best = min(worked, key=lambda result: result["later_seconds"])
        later = best["later_seconds"]
        line = f"{loader:16}{first * 1e3:8.1f} ms{later * 1e3:8.1f} ms"
        if loader != "attach":
            speed = best["bytes"] / later
            line += (
                f"{speed / 1e9:7.1f}{speed / rate:9.2f}{results[0]['later_seconds'] / later:9.1f}x"
            )
        print(f"{line}  {best['setting']}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="as `vramp bench load --save` writes it")
    parser.add_argument("--runs", type=int, default=3, help="calls timed after the first")
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds for all calls of a setting"
    )
    parser.add_argument("--json", type=Path, help="also write every setting's result here")
    arguments = parser.parse_args()

    link = in_fresh_process(time_link, arguments.timeout)
    if "error" in link:
        sys.exit(f"this benchmark needs a GPU: {link['error']}")
    fill_page_cache(arguments.model)
    results = measure_all(arguments.model, arguments.runs, arguments.timeout)
    print_table(link, results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"link": link, "results": results}, indent=2) + "\n")
    if any("error" in result for result in results if result["loader"] in ("vramp", "attach")):
        sys.exit(1)


if __name__ == "__main__":
    main()
