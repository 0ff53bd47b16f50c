"""Weights that stock transformers and diffusers have loaded stay in their files when parked."""

import os
import sys

import diffusers
import pytest
import transformers

from harness import MIB, report, run
from suspension_harness import SERVE, in_python

LOAD = """
import sys, diffusers, transformers
def load(**options):
    kinds = transformers.AutoModel, diffusers.UNet2DModel
    return [kind.from_pretrained(folder, **options) for kind, folder in zip(kinds, sys.argv[1:])]
"""

ANSWER = """
answer = lambda: [one.sum().item() for model in models for one in model.parameters()]
"""

# PyTorch cannot run on the fake driver, so this makes the copies that `to("cuda")` would.
UPLOAD = """
import copies, ctypes, zlib
from ctypes import byref, c_size_t, c_uint64
weights = [one for model in load() for one in model.parameters()]
call = copies.Cuda().call
block, size = c_uint64(), sum(one.nbytes for one in weights)
call("cuMemAlloc_v2", byref(block), c_size_t(size))
at = block.value
for one in weights:
    call("cuMemcpyHtoDAsync_v2", c_uint64(at), c_uint64(one.data_ptr()), c_size_t(one.nbytes), None)
    at += one.nbytes
def answer():
    back = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH_v2", back, block, c_size_t(size))
    return zlib.crc32(back)
"""


@pytest.mark.parametrize(
    ("kind_of_driver", "script"),
    [
        ("fake", UPLOAD),
        ("gpu", "models = [one.to('cuda') for one in load()]" + ANSWER),
        ("gpu", "models = load(device_map='cuda')" + ANSWER),
    ],
    ids=["fake", "gpu-to", "gpu-device_map"],
)
def test_the_stock_loaders_weights_stay_in_their_files(
    request, program, tmp_path, kind_of_driver, script
):
    request.getfixturevalue(kind_of_driver)
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 1024}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    models = {
        tmp_path / "llama": transformers.LlamaModel(
            transformers.LlamaConfig(**sizes, num_hidden_layers=1)
        ),
        tmp_path / "unet": diffusers.UNet2DModel(
            **blocks, block_out_channels=[256], layers_per_block=1
        ),
    }
    for folder, model in models.items():
        model.save_pretrained(folder)
    # Smaller tensors are always copied.
    large = sum(
        one.nbytes for model in models.values() for one in model.parameters() if one.nbytes >= MIB
    )
    command = [*in_python(LOAD + script + SERVE), *models]
    running = program(command=command, PYTHONPATH=os.pathsep.join(sys.path))
    before = running.ask("")
    assert report("suspend", running.pid)["notes"] == []
    assert report("ls")[0]["file_bytes"] >= 0.95 * large > 50 * MIB
    run("resume", running.pid)
    assert running.ask("") == before
