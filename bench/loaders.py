"""The loaders that peers.py compares, and the settings at which it tries each."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

StateDict = dict[str, torch.Tensor]
DEVICE = "cuda:0"
MIB = 2**20


def shards_of(model: Path) -> list[str]:
    return sorted(map(str, model.glob("*.safetensors"))) if model.is_dir() else [str(model)]


def load_vramp(model: Path) -> StateDict:
    import vramp.torch

    return vramp.torch.load_file(model, DEVICE)


def load_safetensors(model: Path) -> StateDict:
    import safetensors.torch

    tensors: StateDict = {}
    for shard in shards_of(model):
        tensors.update(safetensors.torch.load_file(shard, DEVICE))
    return tensors


def load_fastsafetensors(model: Path, **options: Any) -> StateDict:
    import fastsafetensors

    loader = fastsafetensors.SafeTensorsFileLoader(None, DEVICE, **options)
    loader.add_filenames({0: shards_of(model)})
    buffers = loader.copy_files_to_device()
    tensors = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    buffers.close()
    loader.close()
    return tensors


def load_instanttensor(model: Path, backend: str | None = None, **options: Any) -> StateDict:
    import instanttensor

    chosen = instanttensor.Backend[backend] if backend else None
    with instanttensor.safe_open(shards_of(model), "pt", DEVICE, backend=chosen, **options) as file:
        return dict(file.tensors())


def load_runai(model: Path) -> StateDict:
    import runai_model_streamer

    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_files(shards_of(model), device=DEVICE)
        return {name: tensor.to(DEVICE) for name, tensor in streamer.get_tensors()}


@dataclass(frozen=True)
class Setting:
    loader: str
    module: str
    load: Callable[..., StateDict]
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        chosen = {**self.options, **self.environment}
        return ", ".join(f"{key}={value}" for key, value in chosen.items()) or "defaults"


def all_settings() -> list[Setting]:
    """The reference library is first: what it loads is what the others are checked against."""
    cpus = len(os.sched_getaffinity(0))
    settings = [
        Setting("safetensors", "safetensors.torch", load_safetensors),
        Setting("vramp", "vramp.torch", load_vramp),
    ]

    fast: list[dict[str, Any]] = [{}, {"nogds": True}]
    fast += [
        {"nogds": True, "max_threads": threads, "bbuf_size_kb": threads * slot * 1024}
        for threads in (cpus * 3 // 4 or 1, cpus)
        for slot in (2, 4, 6)
    ]
    buffered = {"FASTSAFETENSORS_ODIRECT": "0"}
    settings += [
        Setting("fastsafetensors", "fastsafetensors", load_fastsafetensors, options, buffered)
        for options in fast
    ]

    instant: list[dict[str, Any]] = [{"backend": "URING_BUFFERED"}, {"backend": "MMAP"}]
    instant += [
        {"backend": "MMAP", "concurrency": threads, "chunk_size": chunk * MIB}
        for threads in (cpus * 3 // 4 or 1, cpus)
        for chunk in (1, 2, 4)
    ]
    instant += [
        {"backend": "URING_BUFFERED", "io_depth": depth, "chunk_size": chunk * MIB}
        for depth in (cpus, 2 * cpus)
        for chunk in (1, 2)
    ]
    settings += [Setting("InstantTensor", "instanttensor", load_instanttensor, o) for o in instant]

    runai: list[dict[str, str]] = [{}]
    runai += [
        {
            "RUNAI_STREAMER_FS_STRATEGY": strategy,
            "RUNAI_STREAMER_CONCURRENCY": str(threads),
            "RUNAI_STREAMER_MEMORY_LIMIT": "-1",
        }
        for strategy in ("sync_buffered", "io_uring_buffered")
        for threads in (cpus // 2 or 1, cpus * 3 // 4 or 1, cpus)
    ]
    settings += [Setting("Run:ai", "runai_model_streamer", load_runai, {}, e) for e in runai]
    return settings
