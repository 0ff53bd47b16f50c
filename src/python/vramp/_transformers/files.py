"""Which files a call of from_pretrained means.

transformers then gets the folder and no Hub id, so that it neither finds others nor asks the Hub.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import transformers

from vramp._base.errors import Error, InvalidFileError, NotFoundError, about
from vramp._model.checkpoint import open_on_host


class ModelFiles(NamedTuple):
    folder: Path
    settings: dict[str, Any]  # Of the config, without its class, which may be the model's own code.
    source: Path  # The file of weights, or the index.
    shards: set[Path]  # Resolved.


def find_files(path: str, options: dict[str, Any]) -> ModelFiles:
    """Raises unless they can be loaded. Leaves `options` as they have to be for the folder."""
    if options.pop("force_download", False):
        raise Error("from_pretrained downloads nothing.\nUse `hf download --force-download`.")
    cache = options.get("cache_dir")
    revision, subfolder = options.pop("revision", None), options.pop("subfolder", None) or ""
    options.update(local_files_only=True, use_safetensors=True)

    config = options.get("config")
    if config is not None and os.path.isdir(path):
        folder = Path(path, subfolder)
    else:
        folder = _folder_of(path, cache, revision, subfolder)
    if (folder / "adapter_config.json").exists():
        raise Error(
            f"{path!r} has a PEFT adapter, which would be left out.\n"
            "Load its base model, then call that model's load_adapter."
        )
    if isinstance(config, transformers.PreTrainedConfig):
        settings = {**vars(config), "model_type": config.model_type}
    else:
        if config is not None and not os.path.isfile(config):
            options["config"] = config = str(_folder_of(os.fspath(config), cache))
        settings = transformers.PreTrainedConfig.get_config_dict(config or folder)[0]
    source = _weights_in(folder, settings.get("transformers_weights"), options.get("variant"))
    return ModelFiles(folder, settings, source, _shards_of(source))


def _folder_of(path: str, cache: Any, revision: str | None = None, subfolder: str = "") -> Path:
    name = os.path.join(subfolder, "config.json")
    config: object = os.path.join(path, name)
    if not os.path.isdir(path):
        with contextlib.suppress(OSError, ValueError):
            # transformers' cached_file can reach the network even with local_files_only.
            config = huggingface_hub.try_to_load_from_cache(path, name, cache, revision)
    if isinstance(config, str) and os.path.isfile(config):
        return Path(config).parent
    missing = (
        f"{path!r} has no config.json."
        if os.path.isdir(path)
        else f"{path!r} is neither a folder nor a model in the Hugging Face cache.\n"
        "A resident model too goes by its folder or id. To fetch one, use `hf download`."
    )
    raise about(path, NotFoundError(missing))


def _weights_in(folder: Path, named: str | None, variant: str | None) -> Path:
    """What transformers will choose."""
    infix = f".{variant}" if variant else ""
    files = [folder / f"model{infix}.safetensors", folder / f"model.safetensors.index{infix}.json"]
    if named:
        if Path(named).is_absolute() or ".." in Path(named).parts:
            raise Error(f"the config names weights outside {str(folder)!r}: {named!r}.")
        files = [folder / named]
    source = next((file for file in files if file.exists()), files[0])
    if not (source.exists() or named or variant):
        open_on_host(folder).close()  # Its error tells a pickle from a missing shard.
        misnamed = (
            f"{str(folder)!r} has weights, but neither {files[0].name} nor {files[1].name}.\n"
            'Rename them, or give their name as "transformers_weights" in config.json.'
        )
        raise about(str(folder), NotFoundError(misnamed))
    open_on_host(source).close()
    return source


def _shards_of(source: Path) -> set[Path]:
    if source.suffix != ".json":
        return {source.resolve()}
    index = json.loads(source.read_bytes())
    if not isinstance(index.get("metadata"), dict):
        lacking = f'transformers needs a "metadata" object in {str(source)!r}, even an empty one.'
        raise about(str(source), InvalidFileError(lacking))
    return {(source.parent / shard).resolve() for shard in set(index["weight_map"].values())}
