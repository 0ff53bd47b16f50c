"""Which files a call of from_pretrained means.

transformers then gets the folder and no Hub id, so that it neither finds others nor asks the Hub.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from vramp._base.errors import Error, InvalidFileError, NotFoundError, about
from vramp._model.checkpoint import open_on_host
from vramp._transformers.hub import Repository


class ModelFiles(NamedTuple):
    folder: Path
    settings: dict[str, Any]  # Of the config, without its class, which may be the model's own code.
    source: Path  # The file of weights, or the index.
    shards: set[Path]  # Resolved.
    is_pickle: bool
    adapter: Path | None = None  # The folder of a PEFT adapter that goes over these weights.

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"


def find_files(path: str, options: dict[str, Any]) -> ModelFiles:
    """Raises unless they can be loaded. Leaves `options` as they have to be for the folder."""
    if "://" in path:
        raise Error("from_pretrained takes a folder or a Hub id, and no URL.")
    given = dict(options)
    repository = Repository(path, options, options.pop("subfolder", None) or "")
    of_others = {key: one for key, one in options.items() if key != "revision"}
    for option in "revision", "force_download":
        options.pop(option, None)

    config = options.get("config")
    marker = repository.first_of("config.json", "adapter_config.json")
    if marker is not None and marker.name == "adapter_config.json":
        return find_files(_base_of(marker), options)._replace(adapter=marker.parent)
    if marker is None and (config is None or not repository.is_local):
        raise about(path, NotFoundError(f"{path!r} has no config.json."))
    folder = marker.parent if marker else repository.local_folder
    if isinstance(config, transformers.PreTrainedConfig):
        settings = {**vars(config), "model_type": config.model_type}
    else:
        if config is not None and not os.path.isfile(config):
            if (found := Repository(os.fspath(config), of_others).first_of("config.json")) is None:
                raise about(str(config), NotFoundError(f"{str(config)!r} has no config.json."))
            options["config"] = config = str(found.parent)
        settings = transformers.PreTrainedConfig.get_config_dict(config or folder)[0]

    names = _names_of_weights(folder, settings, options)
    if marker and not repository.has_cached(*names) and repository.has_moved_on(marker):
        options.update(given)  # All files have to come from one commit.
        return find_files(path, options)
    source = _weights_in(repository, folder, names, settings, options)
    is_pickle = source.name.startswith("pytorch_model")
    if not is_pickle:
        open_on_host(source).close()
    options.update(local_files_only=True, use_safetensors=not is_pickle, weights_only=True)
    return ModelFiles(folder, settings, source, _shards_of(source), is_pickle)


def changed_settings(files: ModelFiles, config: object) -> dict[str, Any]:
    """Where the option `config` differs from the folder's own config."""
    if config is None:
        return {}
    if not isinstance(config, transformers.PreTrainedConfig) or not files.config_file.exists():
        return files.settings
    own = type(config).from_pretrained(files.folder).to_dict()
    given = config.to_dict()
    return {key: given.get(key) for key in {*own, *given} if own.get(key) != given.get(key)}


def task_of(adapter: Path) -> object:
    """PEFT's name for the head that the adapter was trained with."""
    return json.loads((adapter / "adapter_config.json").read_bytes()).get("task_type")


def _base_of(adapter_config: Path) -> str:
    try:
        base = json.loads(adapter_config.read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not isinstance(base, str) or Path(base).resolve() == adapter_config.parent.resolve():
        nameless = InvalidFileError(f"{str(adapter_config)!r} names no base model.")
        raise about(str(adapter_config), nameless)
    return base


def _names_of_weights(folder: Path, settings: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """In the order in which transformers looks for them."""
    named, variant = settings.get("transformers_weights"), options.get("variant")
    infix, wants_safetensors = f".{variant}" if variant else "", options.get("use_safetensors")
    safetensors = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    pickles = [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
    names = safetensors * (wants_safetensors is not False) + pickles * (not wants_safetensors)
    if named:
        if Path(named).is_absolute() or ".." in Path(named).parts:
            raise Error(f"the config names weights outside {str(folder)!r}: {named!r}.")
        names = [named]
    return names


def _weights_in(
    repository: Repository,
    folder: Path,
    names: list[str],
    settings: dict[str, Any],
    options: dict[str, Any],
) -> Path:
    """The first of `names` that there is, downloaded if need be."""
    if not repository.has_cached(*names):
        repository.first_of("generation_config.json")
        if options["trust_remote_code"] and settings.get("auto_map"):
            repository.fetch_code()
    source = repository.first_of(*names)
    if source is None and not (settings.get("transformers_weights") or options.get("variant")):
        open_on_host(folder).close()  # Its error tells of a missing shard.
        misnamed = (
            f"{str(folder)!r} has weights, but neither {names[0]} nor {names[1]}.\n"
            'Rename them, or give their name as "transformers_weights" in config.json.'
        )
        raise about(str(folder), NotFoundError(misnamed))
    if source is not None and source.suffix == ".json":
        repository.fetch_shards(source)
    return source or folder / names[0]


def _shards_of(source: Path) -> set[Path]:
    if source.suffix != ".json":
        return {source.resolve()}
    index = json.loads(source.read_bytes())
    if not isinstance(index.get("metadata"), dict):
        lacking = f'transformers needs a "metadata" object in {str(source)!r}, even an empty one.'
        raise about(str(source), InvalidFileError(lacking))
    return {(source.parent / shard).resolve() for shard in set(index["weight_map"].values())}
