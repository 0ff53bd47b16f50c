"""Small models with random weights, written by transformers."""

import contextlib
import gc
import json
import weakref

import pytest
import torch
import transformers

import vramp.torch
from harness import eventually, names, python, report, run
from torch_harness import assert_same_model, is_all_in, schedule_loads, torch_device

SMALL = {"vocab_size": 800, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL, intermediate_size=100),
    "tied": lambda: transformers.LlamaConfig(
        **SMALL, intermediate_size=100, tie_word_embeddings=True
    ),
    "gpt2": lambda: transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0),
    "experts": lambda: transformers.MixtralConfig(
        **SMALL, intermediate_size=96, num_key_value_heads=2, num_local_experts=4
    ),
}


@pytest.fixture(params=["early", "late"])
def either_schedule(request, monkeypatch):
    schedule_loads(monkeypatch, request.param == "late")


def save(folder, kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.bfloat16)
    model.save_pretrained(folder, **options)
    return folder


def own(folder, device="host", **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model.to(torch_device(device))


def logits(model):
    return model(torch.tensor([[464, 262, 318, 257]], device=model.device)).logits


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_is_the_model_that_transformers_builds(tmp_path, kind, device, either_schedule):
    folder = save(tmp_path / "m", kind, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    model, reference = vramp.torch.from_pretrained(folder, device), own(folder, device)
    assert_same_model(model, reference)
    assert torch.equal(logits(model), logits(reference))
    assert is_all_in(model, "m") == (kind != "experts")  # transformers stacks those.
    with pytest.raises(vramp.ReadOnlyError):
        model.get_input_embeddings().weight.data.zero_()


@pytest.mark.parametrize("copy", [False, True])
def test_a_requested_dtype(tmp_path, device, copy, recwarn, either_schedule):
    folder = save(tmp_path / "m", "tied")
    model = vramp.torch.from_pretrained(folder, device, dtype="float32", copy=copy)
    told = [one.filename for one in recwarn if "copy=True" in str(one.message)]
    assert told == [__file__] * (not copy)
    assert_same_model(model, own(folder, device, dtype=torch.float32))
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize(
    ("kind", "builds"), [("llama", 1), ("tied", 1), ("gpt2", 1), ("experts", 2)]
)
def test_only_a_model_that_needs_bytes_is_built_again(tmp_path, monkeypatch, kind, builds):
    folder, calls = save(tmp_path / "m", kind), []
    schedule_loads(monkeypatch, is_late=True)
    build = transformers.PreTrainedModel.from_pretrained.__func__
    counted = classmethod(lambda *given, **named: calls.append(1) or build(*given, **named))
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", counted)
    model = vramp.torch.from_pretrained(folder, "cpu")
    assert len(calls) == builds
    assert {(type(one), one.requires_grad) for one in model.parameters()} == {
        (torch.nn.Parameter, True)
    }
    assert torch.get_default_dtype() == torch.float32
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("change", ["values", "type", "removal"])
def test_files_that_change_before_they_are_read(tmp_path, monkeypatch, change):
    folder = save(tmp_path / "m")
    other = own(save(tmp_path / "other", seed=1), dtype="float32" if change == "type" else "auto")
    other.save_pretrained(tmp_path / "other")
    file = folder / "model.safetensors"
    replace = (tmp_path / "other/model.safetensors").replace
    schedule_loads(monkeypatch, True, file.unlink if change == "removal" else lambda: replace(file))
    if change == "removal":
        with pytest.raises(vramp.NotFoundError, match=r"model\.safetensors"):
            vramp.torch.from_pretrained(folder, "cpu", copy=True)
    else:
        assert_same_model(vramp.torch.from_pretrained(folder, "cpu", copy=True), own(folder))


def test_missing_weights_are_drawn_as_transformers_draws_them(tmp_path, either_schedule):
    transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=8)).save_pretrained(
        tmp_path
    )
    # The output layer is tied after the head was drawn, which takes the bytes of its bias.
    whole = transformers.BertForPreTraining.from_pretrained(tmp_path)
    kept = {name: one for name, one in whole.state_dict().items() if "relationship" not in name}
    whole.save_pretrained(tmp_path, state_dict=kept)
    torch.manual_seed(5)
    model = vramp.torch.from_pretrained(tmp_path, "cpu")
    torch.manual_seed(5)
    assert_same_model(model, transformers.BertForPreTraining.from_pretrained(tmp_path))


class Recurrent(transformers.PreTrainedModel):
    """An LSTM keeps a list of its weights."""

    config_class = transformers.LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.LSTM(4, 4)
        self.post_init()


def test_a_module_that_keeps_its_own_references_to_its_weights(tmp_path, either_schedule):
    (reference := Recurrent(CONFIGS["llama"]())).save_pretrained(tmp_path)
    model = vramp.torch.from_pretrained(tmp_path, "cpu", model_class=Recurrent)
    steps = torch.randn(3, 4)
    assert torch.equal(model.layer(steps)[0], reference.layer(steps)[0])


def alias(model):
    model.noted.data = model.layer.bias_hh_l0


def copy_or_nothing(model):
    with contextlib.suppress(BaseException):
        model.noted = model.layer.bias_hh_l0.detach().clone()


@pytest.mark.parametrize("note", [alias, copy_or_nothing])
def test_a_models_own_code_sees_the_real_weights(tmp_path, note, either_schedule):
    class Noting(Recurrent):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("noted", torch.zeros(16), persistent=False)

        def eval(self):
            note(self)
            return super().eval()

    reference = Recurrent(CONFIGS["llama"]())
    torch.nn.init.normal_(reference.layer.bias_hh_l0)
    reference.save_pretrained(tmp_path)
    model = vramp.torch.from_pretrained(tmp_path, "cpu", model_class=Noting, copy=True)
    assert model.noted.data_ptr() != 0
    assert torch.equal(model.noted, reference.layer.bias_hh_l0)


def test_the_second_builds_error_stands_alone(tmp_path, either_schedule):
    with pytest.raises(RuntimeError, match="mismatch") as raised:
        vramp.torch.from_pretrained(save(tmp_path), "cpu", intermediate_size=41, dtype="float32")
    assert raised.value.__context__ is None


def test_a_hook_that_watches_the_parameters(tmp_path, either_schedule):
    folder, watched = save(tmp_path / "m"), weakref.WeakValueDictionary()
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, parameter: (
            watched.__setitem__((id(module), name), parameter) if parameter is not None else None
        )
    ):
        model = vramp.torch.from_pretrained(folder, "cpu")
    assert watched[id(model.lm_head), "weight"] is model.lm_head.weight
    assert_same_model(model, own(folder))


@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_the_attachment_goes_with_the_model(tmp_path, kind, either_schedule):
    model = vramp.torch.from_pretrained(save(tmp_path / "m", kind), "cpu")
    assert report("ls")[0]["users"] == 1
    del model
    gc.collect()
    eventually(lambda: report("ls")[0]["users"] == 0)


def test_transformers_and_pytorch_are_left_as_they_were(tmp_path):
    folder, loading = save(tmp_path / "m"), transformers.core_model_loading
    before = loading.re, loading.ThreadPoolExecutor, torch.nn.Linear.reset_parameters
    vramp.torch.from_pretrained(folder, "cpu")
    assert before == (loading.re, loading.ThreadPoolExecutor, torch.nn.Linear.reset_parameters)


def test_it_takes_no_memory_of_pytorchs(tmp_path, gpu):
    folder = save(tmp_path / "m")
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    vramp.torch.from_pretrained(folder)
    assert torch.cuda.max_memory_allocated() - before < 4096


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
print(type(vramp.torch.from_pretrained(sys.argv[1], "cpu", trust_remote_code=True)).__name__)
"""
    assert python(script, folder) == "Own\n"


def test_bad_input_is_named_and_loads_nothing(tmp_path, either_schedule):
    def refusal(path, kind=vramp.Error, device="cpu", **options):
        with pytest.raises(kind) as raised:
            vramp.torch.from_pretrained(path, device, **options)
        return str(raised.value)

    assert "hf download" in refusal("nobody/nothing", vramp.NotFoundError)
    assert "neither a folder" in refusal(tmp_path / "a b/c/d", vramp.NotFoundError)
    assert "no config.json" in refusal(tmp_path, vramp.NotFoundError)
    folder = save(tmp_path / "m")
    assert "no device_map" in refusal(folder, device_map="auto")
    assert "cuda:99" in refusal(folder, device="cuda:99")
    assert "model.fp8.safetensors" in refusal(folder, vramp.NotFoundError, variant="fp8")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickle" in refusal(folder, vramp.InvalidFileError)
    edit_config(folder, transformers_weights="../other.safetensors")
    assert "outside" in refusal(folder)
    (folder / "adapter_config.json").write_text("{}")
    assert "load_adapter" in refusal(folder)
    assert names() == []
