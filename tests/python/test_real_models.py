"""Checkpoints that others wrote. The loader is a process that has exited before any attach."""

import os
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import vramp.torch
from harness import run
from torch_harness import assert_identical, torch_device


def snapshot(repository):
    """The model's folder in the Hugging Face cache, where its files are symbolic links."""
    try:
        for name in ("config.json", "model.safetensors"):
            file = huggingface_hub.hf_hub_download(repository, name)
    except OSError as error:
        give_up = pytest.fail if os.environ.get("VRAMP_REQUIRE_GPU") else pytest.skip
        give_up(f"cannot download {repository}: {error}")
    return Path(file).parent


def attach_checked(folder, device):
    run("load", folder, "--name", "model", "--device", device)
    weights = vramp.torch.attach("model")
    expected = {}
    for shard in folder.glob("*.safetensors"):
        expected.update(safetensors.torch.load_file(shard, torch_device(device)))
    assert_identical(weights, expected)
    return weights


def assert_same_logits(folder, weights, device):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device).eval()
    model = transformers.AutoModelForCausalLM.from_config(reference.config).to(device).eval()
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    attached = {tensor.data_ptr() for tensor in weights.values()}
    assert all(parameter.data_ptr() in attached for parameter in model.parameters())
    tokens = torch.tensor([[464, 262, 318, 257, 13, 290]], device=device)
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, reference(tokens).logits)


def test_gpt2(device):
    folder = snapshot("openai-community/gpt2")
    weights = {f"transformer.{name}": w for name, w in attach_checked(folder, device).items()}
    assert_same_logits(folder, weights, torch_device(device))


def test_a_sharded_checkpoint_written_by_transformers(tmp_path, device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=256,
        intermediate_size=700,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="3MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path, attach_checked(tmp_path, device), torch_device(device))


def test_resnet18(device):
    import timm

    folder = snapshot("timm/resnet18.a1_in1k")
    target = torch_device(device)
    model = timm.create_model("resnet18").to(target).eval()
    model.load_state_dict(attach_checked(folder, device), assign=True)
    reference = timm.create_model("resnet18", checkpoint_path=folder / "model.safetensors")
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(target)
    with torch.no_grad():
        assert torch.equal(model(images), reference.to(target).eval()(images))
