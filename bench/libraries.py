"""How soon each library's model is ready, by its stock loader and in a `resident()` block.

    python bench/libraries.py FOLDER

It writes models with random weights into FOLDER, unless they are there. Each load is the first in
a process of its own, from the page cache, and ends when every weight has been read once.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import vramp.torch

DEVICE = "cuda" if torch.cuda.device_count() > 0 else "cpu"
BERT = {"hidden_size": 1536, "num_attention_heads": 16, "intermediate_size": 6144}


def save_models(folder: Path) -> None:
    diffusers, timm, transformers = map(
        importlib.import_module, ["diffusers", "timm", "transformers"]
    )
    settings = transformers.BertConfig(**BERT, num_hidden_layers=24)
    transformers.BertModel(settings).save_pretrained(folder / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    tokenizer.save_pretrained(folder / "bert")
    diffusers.UNet2DConditionModel(cross_attention_dim=768).save_pretrained(folder / "unet")
    vit = timm.create_model("vit_huge_patch14_224")
    timm.models.save_for_hf(vit, folder / "vit", safe_serialization=True)


def loader_of(library: str, folder: Path) -> Callable[[], Any]:
    """It imports all that the loader will need."""
    module = importlib.import_module(library)
    if library == "timm":
        return lambda: module.create_model(f"local-dir:{folder / 'vit'}", pretrained=True)
    if library == "diffusers":
        kind = module.UNet2DConditionModel
        return lambda: kind.from_pretrained(folder / "unet")
    importlib.import_module("transformers.models.bert.modeling_bert")
    if library == "sentence_transformers":
        return lambda: module.SentenceTransformer(str(folder / "bert"), device=DEVICE)
    automatic = module.AutoModel
    return lambda: automatic.from_pretrained(folder / "bert", device_map=DEVICE)


def measure(library: str, folder: Path, is_resident: bool) -> tuple[float, int, list[float]]:
    """The seconds, the weights' bytes, and their sums."""
    os.dup2(2, 1)  # Only the table goes to stdout.
    load = loader_of(library, folder)
    importlib.import_module("vramp._transformers.build")
    torch.stack([torch.zeros(2**20, device=DEVICE).sum()]).tolist()  # It loads the check's kernels.
    start = time.perf_counter()
    with vramp.torch.resident(DEVICE) if is_resident else contextlib.nullcontext():
        weights = list(load().to(DEVICE).parameters())
    # On the CPU a stock loader may only have mapped its file so far.
    sums = torch.stack([one.detach().sum() for one in weights]).tolist()
    return time.perf_counter() - start, sum(one.nbytes for one in weights), sums


def in_fresh_process(task: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(task, *arguments).result(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()  # A relative one would pass for a Hub id.
    os.environ["VRAMP_DIR"] = str(folder / "keeper")
    if not (folder / "vit").exists():
        in_fresh_process(save_models, folder)
    print(f"Seconds on {DEVICE}: until the model is ready (and for the whole process)")
    for library in "transformers", "sentence_transformers", "diffusers", "timm":
        in_fresh_process(measure, library, folder, True)
        (stock, size, expected), stock_whole = in_fresh_process(measure, library, folder, False)
        (seconds, _, sums), whole = in_fresh_process(measure, library, folder, True)
        for bundle in vramp.bundles():
            vramp.drop(bundle.name)
        if sums != expected:
            raise RuntimeError(f"{library}'s resident model has other weights")
        print(
            f"{library:22} {size / 1e9:.1f} GB  stock {stock:.2f} ({stock_whole:.1f})  "
            f"resident {seconds:.2f} ({whole:.1f})  {stock / seconds:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
