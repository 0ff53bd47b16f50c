"""from_pretrained with a device_map."""

import pytest
import torch
import transformers
import transformers.integrations.accelerate

import vramp.torch
from harness import names
from torch_harness import assert_same_model, shared_part
from transformers_harness import own, save


def split_between(first, second):
    outer = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"]
    return dict.fromkeys(outer, first) | dict.fromkeys(["model.layers.1", "model.norm"], second)


@pytest.fixture
def dispatched(monkeypatch):
    """The maps that accelerate was given. It cannot dispatch to "cpu" and "cpu:0", which are the
    only two devices that a machine without a GPU has."""
    maps = []
    monkeypatch.setattr(
        transformers.integrations.accelerate,
        "dispatch_model",
        lambda _, device_map, **__: maps.append(device_map),
    )
    return maps


@pytest.mark.parametrize("device_map", ["cpu", {"": "cpu"}, {"model": "cpu", "lm_head": "cpu"}])
def test_one_device(tmp_path, device_map):
    model = vramp.torch.from_pretrained(save(tmp_path / "m"), device_map=device_map)
    assert (str(model.device), shared_part(model)) == ("cpu", 1)


@pytest.mark.parametrize("kind", ["llama", "tied", "experts"])
def test_each_device_has_a_bundle_of_its_own_modules(tmp_path, kind, dispatched, monkeypatch):
    folder, device_map = save(tmp_path / "m", kind), split_between("cpu", "cpu:0")
    stock = own(folder)

    def shared_part_of_a_load(**options):
        model = vramp.torch.from_pretrained(folder, device_map=device_map, **options)
        assert_same_model(model, stock)
        assert dispatched.pop() == device_map
        return shared_part(model)

    assert (shared_part_of_a_load(copy=True), names()) == (0, [])
    assert shared_part_of_a_load() == 1
    weights = {name for name, _ in stock.named_parameters()}
    second = {name for name in weights if name.startswith(("model.layers.1.", "model.norm."))}
    assert [set(vramp.attach(name)) for name in names()] == [weights - second, second]
    vramp.drop(names()[1])
    assert (shared_part_of_a_load(), len(names())) == (1, 2)
    monkeypatch.setattr(transformers.modeling_utils, "safe_open", None)
    assert shared_part_of_a_load() == 1


def test_a_device_with_only_tied_weights_needs_no_second_read(tmp_path, dispatched, monkeypatch):
    folder = save(tmp_path / "m", "tied")
    stock = own(folder)
    for _ in range(2):
        model = vramp.torch.from_pretrained(folder, device_map={"": "cpu", "lm_head": "cpu:0"})
        assert_same_model(model, stock)
        monkeypatch.setattr(transformers.modeling_utils, "safe_open", None)


def test_another_map_has_other_bundles(tmp_path, dispatched):
    folder = save(tmp_path / "m")
    for device_map in split_between("cpu", "cpu:0"), {"": "cpu", "lm_head": "cpu:0"}:
        with vramp.torch.resident("cpu"):
            model = own(folder, device_map=device_map)
        assert_same_model(model, own(folder))
    assert len(names()) == 4


@pytest.mark.parametrize("second", ["cpu", 1])
def test_a_split_model_answers_as_the_stock_one(tmp_path, gpu, second):
    if second == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, device_map = save(tmp_path / "m"), split_between(0, second)
    tokens = torch.arange(8, device="cuda:0")[None]
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
    for _ in range(2):
        model = vramp.torch.from_pretrained(folder, device_map=device_map)
        assert model.hf_device_map == stock.hf_device_map
        assert torch.equal(model(tokens).logits, stock(tokens).logits)
        assert shared_part(model.lm_head) == 1
    devices = sorted(bundle.device for bundle in vramp.bundles())
    assert devices == ["cuda:0", "host" if second == "cpu" else "cuda:1"]
