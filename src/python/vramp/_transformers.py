"""A transformers model over given tensors.

The model's own from_pretrained runs on the user's path and options, so that every architecture
comes out as it always does. Only its reading of the weights is replaced.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from vramp._checkpoint import safe_open
from vramp._errors import Error, NotFoundError, about
from vramp._torch_arrival import Loaded
from vramp._torch_guard import guard_module, is_read_only
from vramp._transformers_haste import in_haste
from vramp._transformers_reading import read_as
from vramp._transformers_weights import build_while_loading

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
    trusts = bool(options.get("trust_remote_code"))  # None would ask on the terminal.
    options.update(local_files_only=True, use_safetensors=True, trust_remote_code=trusts)
    folder = _find_folder(os.fspath(path), options)
    settings = _settings_of(options.get("config") or folder)
    model_class = model_class or _class_named_by(settings, trusts)
    source = _weights_in(folder, settings, options.get("variant"))

    def build(weights: Mapping[str, torch.Tensor]) -> Any:
        with in_haste(), _without_default_device(), read_as(source, weights):
            return model_class.from_pretrained(os.fspath(path), **options)

    built, weights = build_while_loading(source, load, build)
    _settle(built[0] if options.get("output_loading_info") else built, weights)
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


def _find_folder(path: str, options: dict[str, Any]) -> Path:
    place = {key: options.get(key) for key in ("cache_dir", "revision")}
    subfolder = options.get("subfolder") or ""
    config = None
    with contextlib.suppress(OSError, ValueError):
        config = transformers.utils.cached_file(
            path, "config.json", subfolder=subfolder, local_files_only=True, **place
        )
    if config is None and options.get("config") is not None and os.path.isdir(path):
        return Path(path, subfolder)
    if config is None:
        missing = (
            f"{path!r} has no config.json."
            if os.path.isdir(path)
            else f"{path!r} is neither a folder nor a model in the Hugging Face cache.\n"
            "A resident model too goes by its folder or id. To fetch one, use `hf download`."
        )
        raise about(path, NotFoundError(missing))
    folder = Path(config).parent
    if (folder / "adapter_config.json").exists():
        raise Error(
            f"{path!r} has a PEFT adapter, which would be left out.\n"
            "Load its base model, then call that model's load_adapter."
        )
    return folder


def _settings_of(config: Any) -> Mapping[str, Any]:
    """Of a config or its path, without its class, which may be the model's own code."""
    if isinstance(config, transformers.PreTrainedConfig):
        return dict(vars(config))
    return dict(transformers.PreTrainedConfig.get_config_dict(config, local_files_only=True)[0])


def _class_named_by(settings: Mapping[str, Any], trusts: bool) -> Any:
    architecture = (settings.get("architectures") or ["AutoModel"])[0]
    for auto_class, reference in (settings.get("auto_map") or {}).items() if trusts else ():
        if architecture == str(reference).rpartition(".")[2] and hasattr(transformers, auto_class):
            return getattr(transformers, auto_class)
    if not hasattr(transformers, architecture):
        raise Error(
            f"transformers {transformers.__version__} has no {architecture!r}, which the model's "
            "config names.\nPass model_class, or trust_remote_code=True if the model has its own."
        )
    return getattr(transformers, architecture)


def _weights_in(folder: Path, settings: Mapping[str, Any], variant: str | None) -> Path:
    """The file or index that transformers will choose. Raises if it could not be loaded."""
    infix = f".{variant}" if variant else ""
    files = [folder / f"model{infix}.safetensors", folder / f"model.safetensors.index{infix}.json"]
    if named := settings.get("transformers_weights"):
        if Path(named).is_absolute() or ".." in Path(named).parts:
            raise Error(f"the config names weights outside {str(folder)!r}: {named!r}.")
        files = [folder / named]
    source = next((file for file in files if file.exists()), files[0])
    if not (source.exists() or named or variant):
        safe_open(folder, "host").close()  # Its error tells a pickle from a missing index.
    safe_open(source, "host").close()
    return source
