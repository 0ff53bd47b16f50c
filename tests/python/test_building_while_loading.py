"""What from_pretrained gives does not depend on when its weights arrive."""

import contextlib
import logging.handlers
import threading
import weakref
from functools import partial

import pytest
import torch
import transformers

import vramp.torch
from harness import eventually, report
from torch_harness import assert_same_model
from transformers_harness import CONFIGS, SMALL, own, save, schedule_loads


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


def copy_an_alias(model):
    alias(model)
    model.noted = model.noted.clone()


def copy_by_dlpack(model):
    model.noted = torch.from_dlpack(torch.utils.dlpack.to_dlpack(model.layer.bias_hh_l0)).clone()


def copy_or_nothing(model):
    with contextlib.suppress(BaseException):
        model.noted = model.layer.bias_hh_l0.detach().clone()


def copy_or_complain(model):
    try:
        model.noted = model.layer.bias_hh_l0.detach().clone()
    except BaseException as failure:
        raise ValueError("bad weights") from failure


@pytest.mark.parametrize(
    "note", [alias, copy_an_alias, copy_by_dlpack, copy_or_nothing, copy_or_complain]
)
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


def test_a_debugger_can_show_a_placeholder(tmp_path, monkeypatch):
    shown = []

    class Shown(Recurrent):
        def eval(self):
            shown.append(repr(self.layer.bias_hh_l0))
            return super().eval()

    Recurrent(CONFIGS["llama"]()).save_pretrained(tmp_path)
    schedule_loads(monkeypatch, is_late=True)
    vramp.torch.from_pretrained(tmp_path, "cpu", model_class=Shown)
    assert shown == ["<a weight that is being loaded: torch.float32 [16]>"]


def test_a_parameter_made_of_a_buffer_leaves_it_a_buffer(tmp_path, either_schedule):
    class Scaled(Recurrent):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("scale", torch.ones(4))

        def eval(self):
            self.learned = torch.nn.Parameter(self.scale)
            return super().eval()

    Scaled(CONFIGS["llama"]()).save_pretrained(tmp_path)
    model = vramp.torch.from_pretrained(tmp_path, "cpu", model_class=Scaled, copy=True)
    assert (type(model.scale), model.scale.requires_grad) == (torch.Tensor, False)
    assert (type(model.learned), model.learned.requires_grad) == (torch.nn.Parameter, True)


@pytest.mark.parametrize(
    ("kind", "options", "reports"),
    [
        (transformers.BertForMaskedLM, {}, 0),
        (transformers.BertForPreTraining, {}, 1),
        (transformers.BertForSequenceClassification, {}, 1),
        (transformers.BertModel, {"intermediate_size": 9}, 1),
    ],
    ids=["whole", "built-twice", "built-once", "refused"],
)
def test_it_reports_what_transformers_reports(
    tmp_path, monkeypatch, kind, options, reports, either_schedule
):
    config = transformers.BertConfig(**SMALL, intermediate_size=8)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)

    def logged_by(build):
        log = logging.handlers.BufferingHandler(100)
        monkeypatch.setattr(transformers.logging.get_logger(), "handlers", [log])
        with pytest.raises(RuntimeError, match="mismatch") if options else contextlib.nullcontext():
            build(tmp_path, **options)
        return [sorted(record.getMessage().splitlines()) for record in log.buffer]

    expected = logged_by(kind.from_pretrained)
    assert len(expected) == reports
    assert (
        logged_by(partial(vramp.torch.from_pretrained, device="cpu", model_class=kind)) == expected
    )


def test_the_second_builds_error_stands_alone(tmp_path, either_schedule):
    with pytest.raises(RuntimeError, match="mismatch") as raised:
        vramp.torch.from_pretrained(save(tmp_path), "cpu", intermediate_size=41, dtype="float32")
    assert raised.value.__context__ is None


def test_a_copy_that_was_made_in_inference_mode_can_be_trained(tmp_path, either_schedule):
    folder = save(tmp_path / "m")
    with torch.inference_mode():
        model = vramp.torch.from_pretrained(folder, "cpu", copy=True)
    assert not any(parameter.is_inference() for parameter in model.parameters())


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


def test_an_interrupted_call_keeps_no_weights_in_its_traceback(tmp_path, monkeypatch):
    class Interrupted(Recurrent):
        def eval(self):
            raise KeyboardInterrupt

    Recurrent(CONFIGS["llama"]()).save_pretrained(tmp_path)
    interrupted, load = threading.Event(), vramp._core.load_and_attach
    monkeypatch.setattr(
        vramp._core, "load_and_attach", lambda *given: interrupted.wait(60) and load(*given)
    )
    with pytest.raises(KeyboardInterrupt) as raised:
        vramp.torch.from_pretrained(tmp_path, "cpu", model_class=Interrupted)
    [loading] = [one for one in threading.enumerate() if one.name == "vramp-load"]
    interrupted.set()
    loading.join()
    eventually(lambda: [one["users"] for one in report("ls")] == [0])
    assert raised.tb is not None


def test_only_the_callers_thread_runs_pytorch(tmp_path, monkeypatch, either_schedule):
    """In another, it would abort a process that exits meanwhile, as after Ctrl-C."""
    vramp.load(save(tmp_path), "host")
    threads, clone = set(), torch.Tensor.clone
    monkeypatch.setattr(
        torch.Tensor, "clone", lambda self: threads.add(threading.current_thread()) or clone(self)
    )
    vramp.torch.from_pretrained(tmp_path, "cpu", copy=True)
    assert threads == {threading.current_thread()}
