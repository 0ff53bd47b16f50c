"""transformers models, tensor-parallel slices and the weights iterator, from the page cache.

Each call is the first in a process of its own, with its imports done and its CUDA context up, and
its tensors are checked against the reference's.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from loaders import DEVICE, StateDict, shards_of
from timing import Result, checksum, fill_page_cache, in_fresh_process, time_link

import vramp.torch

RANKS = 8
TIMEOUT = 120


def with_config(model: Path, folder: Path) -> Path:
    """The generated model has no config. Only at its full size do the heads divide its widths."""
    folder.mkdir()
    for file in model.iterdir():
        (folder / file.name).symlink_to(file.resolve())
    with vramp.safe_open(model, "host") as opened:
        vocabulary, width = opened.get_slice("lm_head.weight").get_shape()
        inner = opened.get_slice("model.layers.0.mlp.up_proj.weight").get_shape()[0]
        keys = opened.get_slice("model.layers.0.self_attn.k_proj.weight").get_shape()[0]
    transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=32,
        num_key_value_heads=32 * keys // width,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


def by_transformers(folder: Path) -> Any:
    return transformers.LlamaForCausalLM.from_pretrained(folder, device_map=DEVICE)


def by_vramp(folder: Path) -> Any:
    return vramp.torch.from_pretrained(folder, DEVICE)


def one_ranks_slices(safe_open: Callable[..., Any], folder: Path) -> StateDict:
    """As Megatron splits Llama: two projections by columns, and the other matrices by rows."""
    tensors = {}
    for shard in shards_of(folder):
        with safe_open(shard, framework="pt", device=DEVICE) as opened:
            for name in opened.offset_keys():
                whole = opened.get_slice(name)
                shape = whole.get_shape()
                if "o_proj" in name or "down_proj" in name:
                    tensors[name] = whole[:, : shape[1] // RANKS].contiguous()
                else:
                    tensors[name] = whole[: shape[0] // (RANKS if len(shape) > 1 else 1)]
    return tensors


def iterated(folder: Path) -> StateDict:
    """Keeps both ends of each tensor, since all of it would pass the iterator's limit."""
    return {
        name: torch.cat([tensor.view(-1)[:4096], tensor.view(-1)[-4096:]])
        for name, tensor in vramp.torch.iter_weights(folder, DEVICE)
    }


def iterated_by_safetensors(folder: Path) -> StateDict:
    ends = {}
    for shard in shards_of(folder):
        with safetensors.safe_open(shard, framework="pt", device=DEVICE) as opened:
            for name in opened.offset_keys():
                flat = opened.get_tensor(name).view(-1)
                ends[name] = torch.cat([flat[:4096], flat[-4096:]])
    return ends


def time_call(call: Callable[[], Any]) -> Result:
    start = time.perf_counter()
    made = call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    tensors = made.state_dict() if isinstance(made, torch.nn.Module) else made
    return {"seconds": seconds, "checksum": checksum(tensors)}


def time_forward_passes(folder: Path) -> Result:
    """Of one token, so bound by Python and launches. The two models take turns."""
    models = {"transformers": by_transformers(folder), "vramp": by_vramp(folder)}
    token = torch.ones(1, 1, dtype=torch.long, device=DEVICE)
    times: dict[str, list[float]] = {name: [] for name in models}
    with torch.inference_mode():
        for _ in range(100):
            for name, model in models.items():
                start = time.perf_counter()
                model(token)
                torch.cuda.synchronize()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def checked(measure: Callable[[], Result]) -> Result:
    result = in_fresh_process(measure, TIMEOUT)
    if "error" in result:
        sys.exit(result["error"])
    return result


def compare(calls: Mapping[str, Callable[[], Any]], runs: int, after: Callable[[], None]) -> Result:
    """They take turns. The first is the reference."""
    results: dict[str, list[Result]] = {name: [] for name in calls}
    for _ in range(runs):
        for name, call in calls.items():
            results[name].append(checked(partial(time_call, call)))
        after()
    expected = next(iter(results.values()))[0]["checksum"]
    if any(one["checksum"] != expected for tries in results.values() for one in tries):
        sys.exit(f"the tensors differ among {list(calls)}")
    return {
        name: statistics.median(one["seconds"] for one in tries) for name, tries in results.items()
    }


def drop(name: str) -> Result:
    vramp.drop(name)
    return {}


def measure(folder: Path, runs: int) -> dict[str, Result]:
    def unload() -> None:
        checked(partial(drop, folder.name))

    whole = {
        "transformers": partial(by_transformers, folder),
        "page cache": partial(by_vramp, folder),
        "resident": partial(by_vramp, folder),
    }
    slices = {
        "safetensors": partial(one_ranks_slices, safetensors.safe_open, folder),
        "vramp": partial(one_ranks_slices, vramp.safe_open, folder),
    }
    iterators = {
        "safetensors": partial(iterated_by_safetensors, folder),
        "vramp": partial(iterated, folder),
    }
    figures = {
        "from_pretrained": compare(whole, runs, unload),
        "forward pass": checked(partial(time_forward_passes, folder)),
        "slices": compare(slices, runs, lambda: None),
        "iterator": compare(iterators, runs, lambda: None),
    }
    unload()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="as `vramp bench load --save` writes it")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    _ = transformers.LlamaForCausalLM, transformers.AutoConfig  # These import lazily.
    link = checked(time_link)
    fill_page_cache(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VRAMP_DIR"] = f"{scratch}/keeper"
        figures = measure(with_config(arguments.model, Path(scratch, "model")), arguments.runs)
    print(f"{link['device_model']}; link {link['bytes_per_second'] / 1e9:.1f} GB/s")
    for job, times in figures.items():
        for name, seconds in times.items():
            gain = next(iter(times.values())) / seconds
            print(f"{job:16}{name:14}{seconds * 1e3:9.1f} ms{gain:8.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps({"link": link, "seconds": figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
