"""Checkpoints that others wrote."""

import os
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import vramp.torch
from harness import names, run
from torch_harness import assert_identical, assert_same_model, is_all_in, shared_part, torch_device
from transformers_harness import schedule_loads

MODELS = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
}


def snapshot(repository):
    """The model's folder in the Hugging Face cache, where its files are symbolic links."""
    generates = repository in MODELS and "bert" not in repository
    try:
        for name in ["config.json", "model.safetensors"] + ["generation_config.json"] * generates:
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


def inputs_of(repository, device):
    tokens = torch.tensor([[464, 262, 318, 257, 13, 290]], device=device)
    if "whisper" in repository:
        sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
        return {"input_features": sound.to(device), "decoder_input_ids": tokens}
    return {"input_ids": tokens, **({"decoder_input_ids": tokens} if "t5" in repository else {})}


@pytest.mark.parametrize(
    ("dtype", "is_late"),
    [(None, False), (None, True), (torch.float16, True)],
    ids=["stored", "stored-late", "float16-late"],
)
@pytest.mark.parametrize("repository", MODELS)
def test_from_pretrained_matches_transformers(repository, dtype, is_late, device, monkeypatch):
    folder = snapshot(repository)
    schedule_loads(monkeypatch, is_late)
    target = torch_device(device)
    model = vramp.torch.from_pretrained(repository, device, dtype=dtype)
    reference = getattr(transformers, MODELS[repository]).from_pretrained(folder, dtype=dtype)
    assert_same_model(model, reference.to(target))
    [name] = names()
    assert name.startswith(repository.partition("/")[2])
    assert shared_part(model) > 0.95
    assert model.name_or_path == repository
    if dtype is not None:
        return

    # transformers makes a new bias for a tied output layer.
    assert is_all_in(model.bert if "bert" in repository else model, name)
    inputs = inputs_of(repository, target)
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, reference(**inputs).logits)
    if model.can_generate():
        inputs.pop("decoder_input_ids", None)
        said = [one.generate(**inputs, max_new_tokens=4) for one in (model, reference)]
        assert torch.equal(*said)


def test_a_hub_id_with_another_head_and_a_copy(device):
    snapshot("google-bert/bert-base-uncased")
    model, report = vramp.torch.from_pretrained(
        "google-bert/bert-base-uncased",
        device,
        copy=True,
        model_class=transformers.AutoModelForSequenceClassification,
        num_labels=3,
        output_loading_info=True,
    )
    assert set(report["missing_keys"]) == {"classifier.weight", "classifier.bias"}
    assert model(**inputs_of("bert", torch_device(device))).logits.shape == (1, 3)
    assert names() == []


def test_what_is_not_cached_is_downloaded_once(tmp_path, monkeypatch):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    snapshot(repository)  # It skips the test where there is no Hub.
    # Only the config is in the cache, and from an older commit.
    cached = Path(huggingface_hub.hf_hub_download(repository, "config.json", cache_dir=tmp_path))
    cached.parent.rename(cached.parent.with_name("a" * 40))
    (cached.parents[2] / "refs/main").write_text("a" * 40)
    for _ in range(2):
        assert shared_part(vramp.torch.from_pretrained(repository, cache_dir=tmp_path)) == 1
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    files = {one.name for one in tmp_path.glob("*/snapshots/*/*")}
    assert files == {"config.json", "model.safetensors"}


def test_gpt2_by_assign(device):
    folder = snapshot("openai-community/gpt2")
    attach_checked(folder, device)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).to(torch_device(device))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(reference.config).eval()
    vramp.torch.assign(model, "model", rename="transformer.{}".format, strict=False)
    assert is_all_in(model, "model")
    assert model.lm_head.weight is model.transformer.wte.weight
    inputs = inputs_of("gpt2", torch_device(device))
    assert torch.equal(model(**inputs).logits, reference(**inputs).logits)


def test_resnet18(device):
    import timm

    folder = snapshot("timm/resnet18.a1_in1k")
    target = torch_device(device)
    attach_checked(folder, device)
    model = vramp.torch.assign(timm.create_model("resnet18").eval(), "model")
    assert is_all_in(model, "model")
    reference = timm.create_model("resnet18", checkpoint_path=folder / "model.safetensors")
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(target)
    with torch.no_grad():
        assert torch.equal(model(images), reference.to(target).eval()(images))
