"""Other libraries' own loaders, in a `resident()` block and outside one."""

import contextlib
import copy
import re
import sys
import threading

import diffusers
import pytest
import timm
import torch
import transformers

import vramp.torch
from harness import ROOT, names, python, report
from torch_harness import assert_identical, shared_part, torch_device
from transformers_harness import save

RECIPES = dict(
    re.findall(r"## (\S+)\n.*?```python\n(.*?)```", (ROOT / "docs/libraries.md").read_text(), re.S)
)


def save_pipeline(folder, **options):
    """Stable Diffusion in small, with random weights."""
    torch.manual_seed(0)
    folder.mkdir()
    words = ["<|startoftext|>", "<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {word: at for at, word in enumerate(words + [f"{one}</w>" for one in words[2:]])}
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    text |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    blocks = {"block_out_channels": (32, 32), "layers_per_block": 1, "sample_size": 8}
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**{**blocks, "block_out_channels": (32,)}),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        transformers.CLIPTokenizer(vocabulary, [], model_max_length=77),
        diffusers.UNet2DConditionModel(
            **blocks,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
        ),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder, **options)
    return folder


def follow(recipe):
    """The recipe's result, and its networks."""
    made = {}
    torch.manual_seed(0)
    try:
        exec(recipe, made)
    except OSError as error:
        pytest.skip(f"cannot download: {error}")
    if "pipeline" in made:
        parts = made["pipeline"].components.values()
        return made["result"], [one for one in parts if isinstance(one, torch.nn.Module)]
    return made["result"], [made["predict"].model if "predict" in made else made["model"]]


@pytest.mark.parametrize("library", ["sentence-transformers", "transformers", "diffusers", "timm"])
def test_a_recipe_gives_the_librarys_own_result(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if library == "diffusers":
        save_pipeline(tmp_path / "pipeline", max_shard_size="500KB")
    stock = RECIPES[library].replace("vramp.torch.resident()", "__import__('torch').no_grad()")
    if torch.cuda.is_available():
        stock = stock.replace(".eval()", ".eval().cuda()").replace("16)\n", "16).to('cuda')\n")
    expected, _ = follow(stock)
    assert names() == []
    for _ in range(2):
        result, networks = follow(RECIPES[library])
        assert result == expected if isinstance(result, list) else torch.equal(result, expected)
        assert min(map(shared_part, networks)) > 0.95
        assert [one["generation"] for one in report("ls")] == [1] * len(networks)


def test_a_published_diffusers_model_with_old_names_for_its_attention(device):
    def load():
        return diffusers.DiffusionPipeline.from_pretrained("google/ddpm-cifar10-32")

    def image_of(pipeline):
        generator = torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

    try:
        stock = copy.deepcopy(load()).to(torch_device(device))  # The copy's weights are aligned.
    except OSError as error:
        pytest.skip(f"cannot download: {error}")
    with vramp.torch.resident(device):
        pipeline = load()
    assert shared_part(pipeline.unet) == 1
    assert_identical(pipeline.unet.state_dict(), stock.unet.state_dict())
    assert (image_of(pipeline) == image_of(stock)).all()


def test_diffusers_keeps_some_modules_in_float32_without_rounding_them(
    tmp_path, device, monkeypatch
):
    folder = save_pipeline(tmp_path / "pipeline") / "unet"

    kind = diffusers.UNet2DConditionModel
    monkeypatch.setattr(kind, "_keep_in_fp32_modules", ["time_embedding"])
    with vramp.torch.resident(device):
        model = kind.from_pretrained(folder, dtype=torch.float16)
    stock = kind.from_pretrained(folder, dtype=torch.float16).to(torch_device(device))
    assert_identical(model.state_dict(), stock.state_dict())
    assert model.time_embedding.linear_1.weight.dtype == torch.float32
    assert names() == ["unet-float16"]


def test_fusing_a_lora_copies_only_its_layers(tmp_path, device):
    import peft

    folder, fused = save_pipeline(tmp_path / "pipeline") / "unet", []
    for block in vramp.torch.resident(device), contextlib.nullcontext():
        with block:
            unet = diffusers.UNet2DConditionModel.from_pretrained(folder).to(torch_device(device))
        torch.manual_seed(0)
        unet.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
        unet.fuse_lora()
        fused.append(unet)
    assert_identical(*(one.state_dict() for one in fused))
    assert 0.9 < shared_part(fused[0]) < 1


def test_a_timm_model_with_a_new_head(tmp_path, device):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    made = []
    for block in vramp.torch.resident(device), contextlib.nullcontext():
        torch.manual_seed(0)
        with block:
            made.append(timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=3))
    assert_identical(made[0].state_dict(), made[1].to(torch_device(device)).state_dict())
    assert 0.99 < shared_part(made[0]) < 1


@pytest.mark.parametrize("how", ["adapted", "checkpoint"])
def test_timms_other_ways_to_load(tmp_path, device, how):
    for folder in tmp_path, tmp_path / "tuned":
        timm.models.save_for_hf(timm.create_model("test_vit"), folder, safe_serialization=True)
    options = {"in_chans": 1, "img_size": 96, "dtype": torch.bfloat16}
    if how == "checkpoint":
        options = {"checkpoint_path": tmp_path / "tuned/model.safetensors"}
    made = []
    for block in vramp.torch.resident(device), contextlib.nullcontext():
        with block:
            made.append(timm.create_model(f"local-dir:{tmp_path}", pretrained=True, **options))
    assert_identical(made[0].state_dict(), made[1].to(torch_device(device)).state_dict())
    assert shared_part(made[0]) == 1 if how == "checkpoint" else 0.9 < shared_part(made[0]) < 1


@pytest.mark.parametrize("infers", [False, True])
def test_only_the_weights_that_timm_computes_are_private(tmp_path, device, infers):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    made = []
    for block in vramp.torch.resident(device), contextlib.nullcontext():
        with block, torch.inference_mode(infers):
            made.append(timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=96))
    # PyTorch cannot move a module of inference tensors outside that mode.
    stock = {name: one.to(torch_device(device)) for name, one in made[1].state_dict().items()}
    assert_identical(made[0].state_dict(), stock)
    assert 0.95 < shared_part(made[0]) < 1


@pytest.mark.parametrize("option", [{"drop_rate": 0.1}, {"img_size": 96}])
def test_timm_with_a_dtype_and_another_option(tmp_path, option):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path / "m", safe_serialization=True)
    name, options = f"local-dir:{tmp_path}/m", {"pretrained": True, "dtype": torch.bfloat16}
    with vramp.torch.resident("cpu"):
        model = timm.create_model(name, **options, **option)
    assert_identical(model.state_dict(), timm.create_model(name, **options, **option).state_dict())
    assert shared_part(model) > 0.95
    assert [name.endswith("-bfloat16") for name in names()] == [True]


def test_timm_draws_no_random_weights_first(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    before = torch.get_rng_state()
    with vramp.torch.resident("cpu"):
        model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert shared_part(model) == 1
    assert torch.equal(torch.get_rng_state(), before)


def test_the_block_undoes_its_changes_and_leaves_other_threads_alone(tmp_path):
    def loaders():
        owners = transformers.PreTrainedModel, diffusers.ModelMixin, timm.models._factory
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    folder, loaded = save(tmp_path / "m"), []
    vramp.torch.from_pretrained(folder, "cpu")
    before, load = loaders(), transformers.AutoModelForCausalLM.from_pretrained
    with contextlib.suppress(KeyError), vramp.torch.resident("cpu"):
        with vramp.torch.resident("cpu"):
            loaded.append(vramp.torch.from_pretrained(folder, "cpu"))
            loaded.append(load(folder))
        thread = threading.Thread(target=lambda: loaded.append(load(folder)))
        thread.start()
        thread.join()
        loaded.append(load(folder))
        raise KeyError
    assert loaders() == before
    assert list(map(shared_part, [*loaded, load(folder)])) == [1, 1, 0, 1, 0]


def test_a_library_that_is_imported_inside_the_block(tmp_path):
    script = """
import sys, vramp.torch
assert "transformers" not in sys.modules
with vramp.torch.resident("cpu"):
    from transformers import AutoModel
    AutoModel.from_pretrained(sys.argv[1])
"""
    python(script, save(tmp_path / "m"))
    assert names() == ["m"]


def test_it_says_once_why_nothing_is_shared(tmp_path):
    folder = save_pipeline(tmp_path / "pipeline", safe_serialization=False)
    with pytest.warns(UserWarning, match="vramp could") as told, vramp.torch.resident("cpu"):
        list(map(diffusers.AutoencoderKL.from_pretrained, [folder / "vae"] * 2))
    [warning] = [one for one in told if "vramp" in str(one.message)]
    assert ".bin' is not a safetensors file" in str(warning.message)
    assert warning.filename == __file__


def test_it_says_why_a_part_of_a_pipeline_is_not_shared(tmp_path):
    folder = save_pipeline(tmp_path / "pipeline")
    words = "could not share every model: diffusers needs accelerate"
    with pytest.warns(UserWarning, match=words), vramp.torch.resident("cpu"):
        diffusers.DiffusionPipeline.from_pretrained(folder, low_cpu_mem_usage=False)
    assert names() == ["text_encoder"]
