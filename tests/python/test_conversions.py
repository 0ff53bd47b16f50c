"""Weights that are not resident as their files have them: converted, kept, merged or unpickled."""

import argparse
import copy
import json
import re
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

import vramp.torch
from harness import failure, names, report, run
from torch_harness import assert_identical, assert_same_model, shared_part, torch_device
from transformers_harness import own, save

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def telling_values():
    """Every 16-bit pattern, and every float that lies on or beside a tie in rounding."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    steps = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    floats = torch.cat([steps - 1, steps, steps + 1]).view(torch.float32)
    return {"f16": halves.view(torch.float16), "bf16": halves.clone().view(torch.bfloat16)} | {
        "f32": floats,
        "odd": torch.randn(3, 7),
        "empty": torch.zeros(0, 4),
        "integers": torch.arange(5),
        "doubles": torch.randn(2, dtype=torch.float64),
    }


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_load_rounds_as_pytorch_does_and_can_be_parked(tmp_path, device, dtype):
    stored = telling_values()
    safetensors.torch.save_file(stored, tmp_path / "w.safetensors")
    name = vramp.load(tmp_path / "w.safetensors", device, dtype=dtype)
    assert name == f"w-{str(dtype).removeprefix('torch.')}"
    vramp.park(name)
    found = {key: one.cpu() for key, one in vramp.torch.attach(name).items()}
    expected = {key: one.to(dtype) if one.dtype in FLOATS else one for key, one in stored.items()}
    assert all(torch.equal(found[key].isnan(), one.isnan()) for key, one in expected.items())
    assert_identical(
        *({key: one[~one.isnan()] for key, one in each.items()} for each in (found, expected))
    )
    assert vramp.bundles()[0].bytes == sum(one.nbytes for one in expected.values())


def test_from_pretrained_uses_what_the_command_has_converted(tmp_path, device, either_schedule):
    folder = save(tmp_path / "m")
    run("load", folder, "--dtype", "float16", "--name", "half", "--device", device)
    model = vramp.torch.from_pretrained(folder, device, dtype=torch.float16)
    assert (names(), shared_part(model)) == (["half"], 1)
    vramp.torch.from_pretrained(folder, device)
    assert names() == ["half", "m"]


def test_modules_that_stay_in_float32_are_not_rounded(tmp_path, device, either_schedule):
    class Careful(transformers.LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ("q_proj",)

    model = own(save(tmp_path / "m"), dtype=torch.float32)
    torch.nn.init.normal_(model.model.layers[0].self_attn.q_proj.weight)
    model.save_pretrained(tmp_path / "m")
    stock = Careful.from_pretrained(tmp_path / "m", dtype="bfloat16").to(torch_device(device))
    assert stock.model.layers[0].self_attn.q_proj.weight.dtype == torch.float32
    for _ in range(2):
        built = vramp.torch.from_pretrained(
            tmp_path / "m", device, dtype="bfloat16", model_class=Careful
        )
        assert_same_model(built, stock)


def test_stacked_experts_are_kept_once_and_follow_their_files(tmp_path, device):
    folder = save(tmp_path / "m", "experts")
    for seed, generation in (0, 1), (None, 1), (1, 2):
        if seed:
            save(folder, "experts", seed)
        model = vramp.torch.from_pretrained(folder, device)
        assert_same_model(model, own(folder, device))
        assert shared_part(model) == 1
        assert [(one.name, one.generation) for one in vramp.bundles()] == [
            ("m-converted", generation)
        ]
    vramp.torch.from_pretrained(folder, device, use_cache=False).save_pretrained(tmp_path / "again")
    assert names() == ["m-converted"]
    assert_identical(
        *(
            safetensors.torch.load_file(tmp_path / one / "model.safetensors")
            for one in ("again", "m")
        )
    )


@pytest.mark.parametrize("is_pickle", [False, True])
def test_all_ways_to_ask_for_the_same_weights_share_one_bundle(tmp_path, is_pickle):
    folder = save(tmp_path / "m", "experts")
    if is_pickle:
        stored = folder / "model.safetensors"
        torch.save(safetensors.torch.load_file(stored), folder / "pytorch_model.bin")
        stored.unlink()
    stock = own(folder)
    for options in {}, {"dtype": "auto"}, {"dtype": stock.dtype}, {"pad_token_id": 1}:
        assert_identical(
            vramp.torch.from_pretrained(folder, "cpu", **options).state_dict(), stock.state_dict()
        )
        with vramp.torch.resident("cpu"):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        assert (shared_part(model), len(names())) == (1, 1), options

    vramp.drop(*names())
    with vramp.torch.resident("cpu"):  # A model that lacks a layer must not stand for the whole.
        transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1)
    assert_same_model(vramp.torch.from_pretrained(folder, "cpu"), stock)


@pytest.mark.parametrize("option", ["dtype", "torch_dtype"])
def test_types_by_module_are_not_taken_for_the_configs_type(tmp_path, option):
    folder = save(tmp_path / "m", "experts")
    vramp.torch.from_pretrained(folder, "cpu", **{option: {"": torch.float16}})
    assert_same_model(vramp.torch.from_pretrained(folder, "cpu"), own(folder))


def test_a_bundle_that_the_user_loaded_stays_and_a_new_head_is_not_kept(tmp_path):
    folder = save(tmp_path / "m", "experts")
    vramp.load(folder, "cpu")
    kind = transformers.AutoModelForSequenceClassification
    first, second = (vramp.torch.from_pretrained(folder, "cpu", model_class=kind) for _ in "12")
    assert names() == ["m", "m-converted"]
    assert not torch.equal(first.score.weight, second.score.weight)
    assert shared_part(first.model) == shared_part(second.model) == 1


def test_keep_makes_any_tensors_a_bundle(device):
    tensors = {"t": torch.randn(5, 3).T, "flag": torch.tensor(True), "none": torch.zeros(0)}
    tensors["there"] = torch.randn(2**20, device=torch_device(device)).bfloat16()
    for _ in range(2):
        vramp.torch.keep("mine", tensors, device)
    expected = {name: one.to(torch_device(device)).contiguous() for name, one in tensors.items()}
    assert_identical(vramp.torch.attach("mine"), expected)
    [listed] = report("ls")
    assert (listed["generation"], listed["source"], listed["files"]) == (2, "", "none")
    assert "no local file could give it back" in failure("park", "mine")
    for wrong, cause in ({"w": [1]}, "is a list"), ({"w": torch.zeros(1, device="meta")}, "meta"):
        with pytest.raises(vramp.Error, match=cause):
            vramp.torch.keep("mine", wrong, device)
    assert vramp.bundles()[0].generation == 2


def lora_over(model):
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, settings)


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_merge_copies_only_the_weights_that_it_changes(tmp_path, device, is_safe):
    folder = save(tmp_path / "m")
    model = lora_over(vramp.torch.from_pretrained(folder, device))
    merged = model.merge_and_unload(safe_merge=is_safe)
    stock = lora_over(own(folder, device)).merge_and_unload(safe_merge=is_safe)
    assert_identical(merged.state_dict(), stock.state_dict())
    private = {name for name, one in merged.named_modules() if shared_part(one) == 0}
    assert private == {f"model.layers.{at}.self_attn.q_proj" for at in range(2)}
    assert_same_model(vramp.torch.from_pretrained(folder, device), own(folder, device))


def test_an_adapters_folder_is_loaded_over_its_resident_base(tmp_path, device):
    lora_over(own(save(tmp_path / "m"))).save_pretrained(tmp_path / "adapter")
    expected = own(tmp_path / "adapter", device).state_dict()
    with vramp.torch.resident(device):
        in_block = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for model in vramp.torch.from_pretrained(tmp_path / "adapter", device), in_block:
        assert_identical(model.state_dict(), expected)
        assert 0.95 < shared_part(model) < 1
    assert names() == ["m"]


def test_an_adapter_with_a_head_of_its_own_is_left_to_peft(tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(save(tmp_path / "m"))
    trained = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    trained.save_pretrained(tmp_path / "a")
    with pytest.raises(vramp.Error, match="AutoPeftModel"):
        vramp.torch.from_pretrained(tmp_path / "a", "cpu")
    with vramp.torch.resident("cpu"):
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "a")
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(model(tokens).logits, trained.eval()(tokens).logits)
    assert shared_part(model) > 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "init_lora_weights": "olora"},
    ],
)
def test_adapters_that_change_their_base_layer(tmp_path, settings):
    folder = save(tmp_path / "m")
    peft.get_peft_model(own(folder), peft.LoraConfig(**settings)).save_pretrained(tmp_path / "a")
    found, expected = (
        peft.PeftModel.from_pretrained(base, tmp_path / "a")
        for base in (vramp.torch.from_pretrained(folder, "cpu"), own(folder))
    )
    assert_identical(found.state_dict(), expected.state_dict())
    assert 0.5 < shared_part(found) < 1


def test_ddp_trains_an_adapter_over_a_frozen_resident_base(tmp_path):
    script = """
import sys, peft, torch, vramp.torch
folder, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(rank)
base = vramp.torch.from_pretrained(folder, "cpu")
lora = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
model = torch.nn.parallel.DistributedDataParallel(lora)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
tokens = torch.randint(800, (2, 8))
model(tokens, labels=tokens).loss.backward()
optimizer.step()
print([one.abs().sum().item() for one in model.parameters() if one.requires_grad])
"""
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-c", script, save(tmp_path / "m")]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    first, second = (json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks)
    assert first == second
    assert len(first) == 4
    assert all(first)


def test_a_folder_with_a_pickle_is_read_once(tmp_path, device, monkeypatch):
    folder = save(tmp_path / "m", "tied")
    stock = own(folder, device)
    torch.save(copy.deepcopy(stock).cpu().state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_model(vramp.torch.from_pretrained(folder, device, copy=True), stock)
    assert names() == []
    for _ in range(2):
        model = vramp.torch.from_pretrained(folder, device)
        assert_same_model(model, stock)
        assert (names(), shared_part(model)) == (["m-converted"], 1)
        monkeypatch.setattr(torch, "load", None)


@pytest.mark.parametrize("is_zip", [True, False])
def test_the_commands_advice_converts_a_training_checkpoint(tmp_path, is_zip):
    weight = torch.randn(4, 2)
    weights, path = {"a": weight, "tied": weight, "t": weight.T}, tmp_path / "last.pt"
    saved = {"epoch": 3, "model": weights, "optimizer": {"state": {0: {"step": torch.ones(1)}}}}
    torch.save(saved, path, _use_new_zipfile_serialization=is_zip)
    [script] = re.findall(r'python -c "(.*)" CHECKPOINT', failure("load", path))
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "w.safetensors"], check=True)
    assert_identical(safetensors.torch.load_file(tmp_path / "w.safetensors"), weights)


def test_a_pickle_that_could_run_code_or_has_no_weights_is_refused(tmp_path):
    for content, cause in (argparse.Namespace(), "weights-only"), ({"step": 1}, "no state dict"):
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(vramp.InvalidFileError, match=cause):
            vramp.torch.load_file(tmp_path / "w.pt", "cpu")
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "w.bin")
    assert vramp.torch.load_file(tmp_path / "w.bin", "cpu").keys() == {"w"}
