"""diffusers builds each model on the meta device, and then calls one method to fill it.

A pipeline's text encoders are transformers' models.
"""

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from vramp._base.errors import Error
from vramp._libraries.session import Replacement, current_session
from vramp._torch.arrival import Weights
from vramp._torch.placement import one_device_of
from vramp._torch.sources import Source, settle

_FILL = "_load_pretrained_model"


def replacements(modeling_utils: Any) -> Iterator[Replacement]:
    original = vars(modeling_utils.ModelMixin)[_FILL].__func__
    signature, warm_up = inspect.signature(original), modeling_utils._caching_allocator_warmup

    @functools.wraps(original)
    def fill(*positional: Any, **named: Any) -> Any:
        if (session := current_session.get()) is None:
            return original(*positional, **named)
        call = signature.bind(*positional, **named)
        call.apply_defaults()
        given = call.arguments
        try:
            source = _source_for(given, session.device)
        except Error as error:
            session.note_refusal(error)
            return original(*positional, **named)
        weights = _weights_for(given, source)
        device = next(iter(weights.values())).device
        given.update(state_dict=weights, device_map={"": device})
        # The warm-up would allocate the model's size.
        modeling_utils._caching_allocator_warmup = lambda *_, **__: None
        try:
            result = original(*call.args, **call.kwargs)
        finally:
            modeling_utils._caching_allocator_warmup = warm_up
        settle(given["model"], device)
        session.note_model(given["model"])
        return result

    yield modeling_utils.ModelMixin, _FILL, classmethod(fill)


def _source_for(given: Mapping[str, Any], device: str) -> Source:
    files = [Path(file) for file in given["resolved_model_file"]]
    if given["hf_quantizer"] is not None or given.get("tp_shard_specs") is not None:
        raise Error("diffusers quantizes the model, or shards it.")
    if not given["low_cpu_mem_usage"]:
        raise Error("diffusers needs accelerate for that, and low_cpu_mem_usage.")
    if any(file.suffix != ".safetensors" for file in files):
        raise Error(f"{str(files[0])!r} is not a safetensors file.")
    path = files[0] if len(files) == 1 else _index_of(files)
    device = one_device_of(given["device_map"]) or device
    return Source(path, device, given["dtype"] or torch.get_default_dtype())


def _index_of(shards: list[Path]) -> Path:
    for index in sorted(shards[0].parent.glob("*.safetensors*index*.json")):
        if set(json.loads(index.read_bytes())["weight_map"].values()) == {s.name for s in shards}:
            return index
    raise Error(f"no index lists {str(shards[0])!r}.")


def _weights_for(given: Mapping[str, Any], source: Source) -> Weights:
    """Each in the type that diffusers will ask for, so that none is rounded twice."""
    model, weights = given["model"], source.weights()
    slots, in_float32 = model.state_dict(), set(given["keep_in_fp32_modules"] or ())
    for name in source.converted & slots.keys():
        dtype = torch.float32 if in_float32 & set(name.split(".")) else given["dtype"]
        weights[name] = source.in_type(name, weights[name], dtype or slots[name].dtype)
    model._fix_state_dict_keys_on_load(weights)
    return weights
