"""Models whose from_pretrained does more than read a config and weights."""

import threading

import pytest
import safetensors.torch
import torch
import transformers

import vramp.torch
from torch_harness import assert_same_model, is_all_in, torch_device
from transformers_harness import CONFIGS, SMALL, edit_config, own, save

TOWER = {**SMALL, "intermediate_size": 8}


def same_as_transformers(folder, kind, device="host", **options):
    model = vramp.torch.from_pretrained(folder, device, model_class=kind, **options)
    reference = kind.from_pretrained(folder, **options)
    assert_same_model(model, reference.to(torch_device(device)))
    assert model.name_or_path == reference.name_or_path
    return model


def test_one_tower_of_two(tmp_path, either_schedule):
    config = transformers.CLIPConfig(text_config=TOWER, vision_config=TOWER)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "m")
    for kind in (transformers.CLIPVisionModel, transformers.CLIPTextModel):
        assert is_all_in(same_as_transformers(tmp_path / "m", kind), "m")


def test_the_text_of_a_quantized_multimodal_model_is_known_to_be_quantized(tmp_path):
    config = transformers.Qwen3_5Config(
        text_config={**TOWER, "layer_types": ["full_attention"] * 2},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 8, "num_heads": 2},
    )
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "unheard-of"})
    model = same_as_transformers(tmp_path, transformers.AutoModelForCausalLM)
    assert model.config.quantization_config == {"quant_method": "unheard-of"}


def test_a_model_with_two_text_configs(tmp_path):
    config = transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(**SMALL, d_ff=8).to_dict(),
        audio_encoder=transformers.EncodecConfig(hidden_size=8, num_filters=2).to_dict(),
        decoder=transformers.MusicgenDecoderConfig(**SMALL, ffn_dim=8).to_dict(),
    )
    transformers.MusicgenForConditionalGeneration(config).save_pretrained(tmp_path)
    same_as_transformers(tmp_path, transformers.MusicgenForConditionalGeneration)


def test_a_type_that_only_the_weights_tell(tmp_path, either_schedule):
    mixed = own(save(tmp_path))
    mixed.model.norm.float()
    mixed.save_pretrained(tmp_path / "m")
    edit_config(tmp_path / "m", dtype=None)
    assert same_as_transformers(tmp_path / "m", type(mixed)).dtype == torch.bfloat16


def test_settings_reach_the_generation_config(tmp_path):
    model = same_as_transformers(save(tmp_path), transformers.LlamaForCausalLM, eos_token_id=7)
    assert model.generation_config.eos_token_id == 7


def test_a_language_adapter_beside_the_weights(tmp_path, device, either_schedule):
    config = transformers.Wav2Vec2Config(
        **TOWER, adapter_attn_dim=4, do_stable_layer_norm=True, conv_dim=[8] * 7
    )
    (base := transformers.Wav2Vec2ForCTC(config)).save_pretrained(tmp_path)
    french = {name: one.detach() + 1 for name, one in base._get_adapters().items()}
    safetensors.torch.save_file(french, tmp_path / "adapter.fra.safetensors")
    model = same_as_transformers(tmp_path, type(base), device, target_lang="fra")
    assert torch.equal(model.lm_head.bias.cpu(), french["lm_head.bias"])


def test_only_the_weights_that_a_model_writes_to_are_copied(tmp_path, device, either_schedule):
    """It clears a row of the embeddings that it loaded."""
    config = transformers.ChineseCLIPConfig(text_config=TOWER, vision_config=TOWER)
    saved = transformers.ChineseCLIPModel(config)
    torch.nn.init.ones_(saved.text_model.embeddings.word_embeddings.weight)
    saved.save_pretrained(tmp_path / "m")
    model = same_as_transformers(tmp_path / "m", type(saved), device)
    assert is_all_in(model.text_model.encoder, "m")
    assert vramp.torch.attach("m")["text_model.embeddings.word_embeddings.weight"].all()


class Plain(transformers.PreTrainedModel):
    class config_class(transformers.PreTrainedConfig):
        model_type = "unregistered"

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(4, 4)
        self.post_init()


@pytest.fixture
def plain(tmp_path):
    Plain(Plain.config_class()).save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


def test_a_class_that_transformers_does_not_know(plain):
    assert is_all_in(same_as_transformers(plain, Plain), "plain")


def test_a_write_to_another_bundle_is_still_refused(plain, tmp_path, either_schedule):
    other = vramp.torch.attach(vramp.load(save(tmp_path / "other"), "host"))

    class Meddling(Plain):
        def eval(self):
            other["lm_head.weight"].zero_()

    with pytest.raises(vramp.ReadOnlyError):
        vramp.torch.from_pretrained(plain, "cpu", model_class=Meddling)


def test_other_checkpoints_and_threads_are_read_as_ever(plain, tmp_path):
    other, read = save(tmp_path / "other"), {}

    class Reading(Plain):
        @classmethod
        def from_pretrained(cls, path, **options):
            thread = threading.Thread(target=lambda: read.update(same=Plain.from_pretrained(path)))
            thread.start()
            thread.join()
            read["other"] = own(other)
            return super().from_pretrained(path, **options)

    assert is_all_in(vramp.torch.from_pretrained(plain, "cpu", model_class=Reading), "plain")
    assert not is_all_in(read["same"], "plain")
    assert_same_model(read["other"], own(other))


def test_a_model_that_loads_others_shares_nothing_with_them(plain, tmp_path):
    other = save(tmp_path / "other")

    class Teaching(Plain):
        @classmethod
        def from_pretrained(cls, path, **options):
            model = super().from_pretrained(path, **options)
            model.twin = Plain.from_pretrained(path)
            model.pupil = vramp.torch.from_pretrained(other, "cpu")
            return model

    model = vramp.torch.from_pretrained(plain, "cpu", model_class=Teaching, copy=True)
    assert model.layer.weight.data_ptr() != model.twin.layer.weight.data_ptr()
    assert is_all_in(model.pupil, "other")


def test_a_class_that_reads_no_weights_is_refused(plain):
    class Wilful(Plain):
        @classmethod
        def from_pretrained(cls, *_, **__):
            return cls(CONFIGS["llama"]())

    with pytest.raises(vramp.Error, match=r"way of its own[\s\S]*assign"):
        vramp.torch.from_pretrained(plain, "cpu", model_class=Wilful)
