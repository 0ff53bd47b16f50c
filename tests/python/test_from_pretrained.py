"""Small models with random weights, written by transformers."""

import gc
import json
import socket
from functools import partial

import pytest
import torch
import transformers

import vramp.torch
from harness import eventually, names, python, report, run
from torch_harness import assert_identical, assert_same_model, is_all_in
from transformers_harness import CONFIGS, edit_config, own, save


def logits(model):
    return model(torch.tensor([[464, 262, 318, 257]], device=model.device)).logits


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_is_the_model_that_transformers_builds(tmp_path, kind, device, either_schedule):
    folder = save(tmp_path / "m", kind, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    model, reference = vramp.torch.from_pretrained(folder, device), own(folder, device)
    assert_same_model(model, reference)
    assert torch.equal(logits(model), logits(reference))
    assert is_all_in(model, "m-converted" if kind == "experts" else "m")  # It stacks those.
    with pytest.raises(vramp.ReadOnlyError):
        model.get_input_embeddings().weight.data.zero_()


@pytest.mark.parametrize("copy", [False, True])
def test_a_requested_dtype(tmp_path, device, copy, either_schedule):
    folder = save(tmp_path / "m", "tied")
    model = vramp.torch.from_pretrained(folder, device, dtype="float32", copy=copy)
    assert names() == ["m-float32"] * (not copy)
    assert copy or is_all_in(model, "m-float32")
    assert_same_model(model, own(folder, device, dtype=torch.float32))
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}


def test_a_model_that_is_mostly_new_is_worth_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="copy=True") as told:
        vramp.torch.from_pretrained(save(tmp_path / "m"), "cpu", num_hidden_layers=12)
    assert told[-1].filename == __file__


@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_the_attachment_goes_with_the_model(tmp_path, kind, either_schedule):
    model = vramp.torch.from_pretrained(save(tmp_path / "m", kind), "cpu")
    assert report("ls")[0]["users"] == 1
    del model
    gc.collect()
    eventually(lambda: report("ls")[0]["users"] == 0)


def test_transformers_and_pytorch_are_left_as_they_were(tmp_path):
    folder, loading = save(tmp_path / "m"), transformers.core_model_loading
    owners = loading, transformers.PreTrainedModel, torch.nn.Linear
    before = [dict(vars(owner)) for owner in owners]
    vramp.torch.from_pretrained(folder, "cpu")
    assert before == [dict(vars(owner)) for owner in owners]


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
def test_it_takes_no_memory_of_pytorchs(tmp_path, gpu, default_device, either_schedule):
    folder = save(tmp_path / "m")
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.device(default_device):
        vramp.torch.from_pretrained(folder)
    assert torch.cuda.max_memory_allocated() - before < 4096


def test_pytorchs_default_device_is_not_used(tmp_path, either_schedule):
    folder = save(tmp_path / "m")
    torch.set_default_device("meta")
    try:
        model = vramp.torch.from_pretrained(folder, "cpu")
        assert torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)
    assert_same_model(model, own(folder))


def test_the_weights_outlive_the_process_and_are_found_again(tmp_path):
    folder = save(tmp_path / "m")
    python("import sys, vramp.torch; vramp.torch.from_pretrained(sys.argv[1], 'cpu')", folder)
    [before] = report("ls")
    assert (before["name"], before["users"]) == ("m", 0)
    model = vramp.torch.from_pretrained(folder, "cpu")
    assert report("ls") == [{**before, "users": 1}]
    assert is_all_in(model, "m")


def test_it_uses_the_name_that_the_files_have_and_wakes_them(tmp_path):
    folder = save(tmp_path / "m")
    assert vramp.load(folder, "host", name="mine") == "mine"
    run("park", "mine")
    assert_same_model(vramp.torch.from_pretrained(folder, "cpu"), own(folder))
    assert names() == ["mine"]


def test_a_namesake_is_left_alone_and_an_older_version_is_replaced(tmp_path):
    first, second = save(tmp_path / "a/m"), save(tmp_path / "b/m", seed=1)
    for folder in (first, second):
        assert_same_model(vramp.torch.from_pretrained(folder, "cpu"), own(folder))
    save(second, seed=2)
    assert_same_model(vramp.torch.from_pretrained(second, "cpu"), own(second))
    assert [(one["name"], one["generation"]) for one in report("ls")] == [("m", 1), ("m-2", 2)]


@pytest.mark.parametrize("resident", [False, True])
def test_a_copy_trains(tmp_path, device, resident, either_schedule):
    folder = save(tmp_path / "m", "tied")
    if resident:
        vramp.load(folder, device)
    model, reference = vramp.torch.from_pretrained(folder, device, copy=True), own(folder, device)
    assert [one["users"] for one in report("ls")] == [0] * resident
    for one in (model, reference):
        logits(one).sum().backward()
        torch.optim.SGD(one.parameters(), lr=0.1).step()
    assert_same_model(model, reference)
    assert_same_model(vramp.torch.from_pretrained(folder, device), own(folder, device))


def test_it_saves_as_any_model_does(tmp_path, device):
    folder = save(tmp_path / "m", "tied")
    vramp.torch.from_pretrained(folder, device).save_pretrained(tmp_path / "again")
    assert_same_model(own(tmp_path / "again"), own(folder))


@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_options_reach_transformers(tmp_path, shard_size):
    save(tmp_path / "sub")
    save(tmp_path / "sub", seed=1, variant="other", max_shard_size=shard_size)
    options = {"subfolder": "sub", "variant": "other", "rms_norm_eps": 0.5}
    options["attn_implementation"] = "eager"
    model = vramp.torch.from_pretrained(tmp_path, "cpu", **options)
    assert_same_model(model, own(tmp_path, **options))
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    base = vramp.torch.from_pretrained(tmp_path / "sub", "cpu", model_class=transformers.AutoModel)
    assert type(base) is transformers.LlamaModel


def test_a_config_from_elsewhere(tmp_path):
    save(tmp_path / "m/sub")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "m/sub", rms_norm_eps=0.5)
    config.save_pretrained(tmp_path / "other")
    build = partial(vramp.torch.from_pretrained, tmp_path / "m", "cpu", subfolder="sub")
    for given in (tmp_path / "other", tmp_path / "other/config.json", config):
        assert build(config=given).config.rms_norm_eps == 0.5
    with pytest.raises(vramp.Error, match="would ignore a path"):
        build(config=tmp_path / "other", model_class=transformers.AutoModel)
    with pytest.raises(vramp.NotFoundError, match=r"no config\.json"):
        build(config=tmp_path)


def test_a_revision_in_a_cache_without_asking_the_hub(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "v2"]):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        folder = save(repository / "snapshots" / (str(seed) * 40), seed=seed)
    of_main = transformers.AutoConfig.from_pretrained(repository / "snapshots" / ("0" * 40))
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **_: asked.append(given) or 1 / 0)
    # With peft, an Auto class looks for an adapter whatever local_files_only says.
    monkeypatch.setattr("transformers.models.auto.auto_factory.is_peft_available", lambda: True)
    options = {"cache_dir": tmp_path, "revision": "v2", "subfolder": None}
    for more in ({"model_class": transformers.AutoModelForCausalLM}, {"config": of_main}):
        model = vramp.torch.from_pretrained("some/model", "cpu", **options, **more)
        assert_identical(model.state_dict(), own(folder).state_dict())
    assert asked == []


def test_a_models_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save(tmp_path / "m")
    edit_config(folder, architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    with pytest.raises(vramp.Error, match=r"has no 'Own'[\s\S]*trust_remote_code=True"):
        vramp.torch.from_pretrained(folder, "cpu")
    script = """
import sys, vramp.torch
model = vramp.torch.from_pretrained(sys.argv[1], "cpu", trust_remote_code=True)
model.save_pretrained(sys.argv[2])
print(type(model).__name__)
"""
    assert python(script, folder, tmp_path / "again") == "Own\n"
    assert (tmp_path / "again/own.py").exists()


def test_bad_input_is_named_and_loads_nothing(tmp_path, either_schedule):
    def refusal(path, kind=vramp.Error, device="cpu", **options):
        with pytest.raises(kind) as raised:
            vramp.torch.from_pretrained(path, device, **options)
        return str(raised.value)

    assert "hf download" in refusal("nobody/nothing", vramp.NotFoundError, local_files_only=True)
    assert "neither a folder" in refusal(tmp_path / "a b/c/d", vramp.NotFoundError)
    assert "no config.json" in refusal(tmp_path, vramp.NotFoundError)
    folder = save(tmp_path / "m")
    assert "names cuda:0" in refusal(folder, device_map={"model": "cpu", "lm_head": 0})
    assert "names 'disk'" in refusal(folder, device_map={"model": "cpu", "lm_head": "disk"})
    part = {"model.layers": "cpu", "lm_head": "cpu:0"}
    assert "gives 'model.embed_tokens.weight' no device" in refusal(folder, device_map=part)
    assert "names cuda:1" in refusal(folder, device_map=1)
    edit_config(folder, model_type="own")
    assert "no model_type 'own'" in refusal(folder)
    edit_config(folder, model_type="llama")
    assert "cuda:99" in refusal(folder, device="cuda:99")
    assert "model.fp8.safetensors" in refusal(folder, vramp.NotFoundError, variant="fp8")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    assert "transformers_weights" in refusal(folder, vramp.NotFoundError)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "other.safetensors"}}))
    assert '"metadata"' in refusal(folder, vramp.InvalidFileError)
    index.unlink()
    (folder / "other.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickle" in refusal(folder, vramp.InvalidFileError, use_safetensors=True)
    edit_config(folder, transformers_weights="../other.safetensors")
    assert "outside" in refusal(folder)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "config.json").unlink()
    assert "names no base model" in refusal(folder)
    assert names() == []
