"""Checkpoints that bitsandbytes has quantized to four bits."""

import pytest
import torch
import transformers

import vramp.torch
from harness import names
from torch_harness import shared_part, torch_device
from transformers_harness import SMALL


def quantize(folder, device, **options):
    # On a CPU with AVX-512's bfloat16, bitsandbytes needs each size to be a multiple of 32.
    sizes = transformers.LlamaConfig(**SMALL, intermediate_size=128)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(sizes).to(torch.bfloat16).save_pretrained(folder / "whole")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    transformers.AutoModelForCausalLM.from_pretrained(
        folder / "whole", quantization_config=config, device_map=torch_device(device)
    ).save_pretrained(folder / "m")
    return folder / "m"


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([[1, 2, 3]], device=model.device)).logits


@pytest.mark.usefixtures("either_schedule")
@pytest.mark.parametrize(
    "options", [{}, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}]
)
def test_a_checkpoint_of_four_bits_is_shared_and_answers_the_same(tmp_path, device, options):
    folder = quantize(tmp_path, device, **options)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=torch_device(device)
    )
    for _ in range(2):
        model = vramp.torch.from_pretrained(folder, device)
        assert shared_part(model) > 0.95
        assert torch.equal(logits_of(model), logits_of(stock))
    assert names() == ["m"]
