"""A transformers model over given tensors.

transformers does the renaming, tying and converting, so that every architecture comes out as from
its own from_pretrained. It is handed the tensors as a state dict.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from vramp._errors import Error, NotFoundError, about
from vramp._torch_arrival import Loaded
from vramp._torch_guard import guard_module, is_read_only
from vramp._transformers_haste import in_haste
from vramp._transformers_weights import build_while_loading

_PLACEMENTS = ("device_map", "distributed_config", "tp_plan", "state_dict", "gguf_file")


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
    folder = _find_folder(os.fspath(path), options)
    trusts = bool(options.pop("trust_remote_code", False))
    config = _read_config(folder, trusts, options)
    model_class = _choose_class(model_class, config, folder, trusts)
    source = _weights_in(folder, config, options.pop("variant", None))
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()  # Of a multimodal model, only that part is asked for.

    def build(weights: Mapping[str, torch.Tensor]) -> tuple[Any, Any]:
        with in_haste():
            built = model_class.from_pretrained(None, config=config, state_dict=weights, **options)
        model = built[0] if options.get("output_loading_info") else built
        model.name_or_path = model.config.name_or_path = os.fspath(path)
        if model.can_generate() and options.get("generation_config") is None:
            model.generation_config = _read_generation_config(folder)
        return model, built

    (model, built), weights = build_while_loading(source, load, build)
    _settle(model, weights)
    return built


def _settle(model: torch.nn.Module, weights: list[torch.Tensor]) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors if weights else ():
        if tensor.device != weights[0].device:  # It was not in the checkpoint.
            tensor.data = tensor.data.to(weights[0].device)
    guard_module(model)
    private = sum(tensor.nbytes for tensor in tensors if not is_read_only(tensor))
    if weights and is_read_only(weights[0]) and private > sum(one.nbytes for one in tensors) / 2:
        warnings.warn(
            "most of this model is a private copy beside the resident weights, since transformers "
            "converted their type or layout. copy=True keeps nothing resident.",
            stacklevel=4,
        )


def _find_folder(path: str, options: dict[str, Any]) -> Path:
    place = {key: options.pop(key, None) for key in ("cache_dir", "revision")}
    subfolder = options.pop("subfolder", "")
    for for_downloads in ("local_files_only", "token", "use_safetensors"):
        options.pop(for_downloads, None)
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


def _read_config(folder: Path, trusts: bool, options: dict[str, Any]) -> Any:
    """Takes from `options` those that are settings of the config."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    for_the_model = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    config, unused = transformers.AutoConfig.from_pretrained(
        config or folder, return_unused_kwargs=True, trust_remote_code=trusts, **options
    )
    kept = {key: value for key, value in options.items() if key in unused}
    options.clear()
    options.update(kept, **for_the_model)
    return config


def _choose_class(asked: Any, config: Any, folder: Path, trusts: bool) -> Any:
    if asked is not None and issubclass(asked, transformers.PreTrainedModel):
        return asked
    architecture = (config.architectures or ["AutoModel"])[0]
    for auto_class, reference in getattr(config, "auto_map", {}).items() if trusts else ():
        wanted = asked.__name__ if asked is not None else architecture
        if wanted in (auto_class, str(reference).rpartition(".")[2]):
            return get_class_from_dynamic_module(reference, folder)
    if asked is None and not hasattr(transformers, architecture):
        raise Error(
            f"transformers {transformers.__version__} has no {architecture!r}, which the model's "
            "config names.\nPass model_class, or trust_remote_code=True if the model has its own."
        )
    chosen = asked or getattr(transformers, architecture)
    if issubclass(chosen, transformers.PreTrainedModel):
        return chosen
    # An Auto class's from_pretrained insists on a path, which excludes a state dict.
    if (found := chosen._model_mapping.get(type(config), None)) is None:
        raise Error(f"{chosen.__name__} has no class for a {type(config).__name__}.")
    candidates = found if isinstance(found, tuple) else (found,)
    return next((one for one in candidates if one.__name__ == architecture), candidates[0])


def _weights_in(folder: Path, config: Any, variant: str | None) -> Path:
    """What transformers would choose, else the folder, whose load then says what is amiss."""
    if named := getattr(config, "transformers_weights", None):
        if Path(named).is_absolute() or ".." in Path(named).parts:
            raise Error(f"the config names weights outside {str(folder)!r}: {named!r}.")
        return folder / str(named)
    infix = f".{variant}" if variant else ""
    files = [folder / f"model{infix}.safetensors", folder / f"model.safetensors.index{infix}.json"]
    return next((file for file in files if file.exists()), files[0] if variant else folder)


def _read_generation_config(folder: Path) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    if (folder / "generation_config.json").exists():
        return read(folder)
    return read(folder, config_file_name="config.json", _from_model_config=True)
