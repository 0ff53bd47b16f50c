"""A transformers model over given tensors.

The model's own from_pretrained runs on its folder and the user's options, so that every
architecture comes out as it always does. Only its reading of the weights is replaced.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from vramp._base.errors import Error
from vramp._torch.arrival import Loaded
from vramp._torch.guard import guard_module, is_read_only
from vramp._transformers.files import find_files
from vramp._transformers.haste import in_haste
from vramp._transformers.reading import read_as
from vramp._transformers.weights import build_while_loading

_PLACEMENTS = ("device_map", "distributed_config", "tp_plan", "tp_size", "state_dict", "gguf_file")


def build_model(
    path: str | os.PathLike[str],
    load: Callable[[Path], Loaded],
    model_class: Any,
    options: dict[str, Any],
) -> Any:
    if int(transformers.__version__.split(".")[0]) < 5:
        raise Error(
            f"from_pretrained needs transformers 5, and this is {transformers.__version__}."
        )
    if given := [option for option in _PLACEMENTS if options.pop(option, None) is not None]:
        raise Error(f"from_pretrained puts all weights on `device`, and takes no {given[0]}.")
    # None would ask on the terminal.
    trusts = options["trust_remote_code"] = bool(options.get("trust_remote_code"))
    files = find_files(os.fspath(path), options)
    model_class = model_class or _class_named_by(files.settings, trusts)
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    if is_auto and isinstance(options.get("config"), str | os.PathLike):
        raise Error(f"{model_class.__name__} would ignore a path as `config`. Pass an object.")

    def build(weights: Mapping[str, torch.Tensor]) -> Any:
        with in_haste(), _without_default_device(), read_as(files, weights):
            return model_class.from_pretrained(str(files.folder), **options)

    built, weights = build_while_loading(files.source, load, build)
    model = built[0] if options.get("output_loading_info") else built
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    _settle(model, weights)
    return built


def _without_default_device() -> Any:
    """transformers would take it for a device_map, and allocate the model's size there."""
    is_set = torch.get_default_device().type != "cpu"
    return torch.device("cpu") if is_set else contextlib.nullcontext()


def _settle(model: torch.nn.Module, weights: list[torch.Tensor]) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors if weights else ():
        if tensor.device != weights[0].device:  # It was not in the checkpoint.
            tensor.data = tensor.data.to(weights[0].device)
    guard_module(model)
    private = sum(tensor.nbytes for tensor in tensors if not is_read_only(tensor))
    if any(map(is_read_only, weights)) and private > sum(one.nbytes for one in tensors) / 2:
        warnings.warn(
            "most of this model is a private copy beside the resident weights, since transformers "
            "converted their type or layout. copy=True keeps nothing resident.",
            stacklevel=4,
        )


def _class_named_by(settings: Mapping[str, Any], trusts: bool) -> Any:
    architecture = (settings.get("architectures") or ["AutoModel"])[0]
    for auto_class, reference in (settings.get("auto_map") or {}).items() if trusts else ():
        is_named = architecture in (auto_class, str(reference).rpartition(".")[2])
        if is_named and hasattr(transformers, auto_class):
            return getattr(transformers, auto_class)
    # A model's own class may have the name of one of transformers'.
    if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        unknown = f"model_type {model_type!r}"
    elif not hasattr(transformers, architecture):
        unknown = repr(architecture)
    else:
        return getattr(transformers, architecture)
    raise Error(
        f"transformers {transformers.__version__} has no {unknown}, which the model's config "
        "names.\nPass model_class, or trust_remote_code=True if the model has its own."
    )
