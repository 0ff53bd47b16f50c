"""A transformers model over given tensors.

The model's own from_pretrained runs on its folder and the user's options, so that every
architecture comes out as it always does. Only its reading of the weights is replaced.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from vramp._base.arguments import device_name
from vramp._base.errors import Error
from vramp._torch.arrival import Weights
from vramp._torch.guard import guard_module, is_read_only
from vramp._torch.placement import place_of, places_in
from vramp._torch.sources import Derivation, PrivateSource, Source, settle
from vramp._torch.tensors import torch_device
from vramp._transformers.files import changed_settings, find_files, task_of
from vramp._transformers.haste import in_haste
from vramp._transformers.reading import read_as
from vramp._transformers.weights import StateDict, build_while_loading

_PLACEMENTS = ("distributed_config", "tp_plan", "tp_size", "state_dict", "gguf_file", "max_memory")

# Options that have no say in what the weights become.
_INCIDENTAL = """
    adapter_kwargs adapter_name attn_implementation cache_dir config
    experts_implementation local_files_only low_cpu_mem_usage output_attentions output_hidden_states
    output_loading_info output_router_logits return_dict token trust_remote_code use_cache
    bos_token_id eos_token_id pad_token_id
"""

# PEFT's tasks that put a new head on the base model.
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")

# A model with more of its loaded bytes private than this is kept as transformers has made it.
_MOST_PRIVATE = 0.05

_BuiltWithWeights = tuple[Any, list[torch.Tensor]]


class Build:
    """One call of from_pretrained. Making it raises Error, and loads nothing, if vramp cannot."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str,
        model_class: Any,
        options: dict[str, Any],
        *,
        device_is_default: bool,
    ) -> None:
        if int(transformers.__version__.split(".")[0]) < 5:
            raise Error(
                f"from_pretrained needs transformers 5, and this is {transformers.__version__}."
            )
        if given := [option for option in _PLACEMENTS if options.pop(option, None) is not None]:
            raise Error(f"from_pretrained puts all weights on `device`, and takes no {given[0]}.")
        self._device_map = options.pop("device_map", None)
        places = places_in(self._device_map)
        mapped = sorted(map(device_name, {*places.values()}))
        if (others := {*mapped} - {"auto", device}) and not device_is_default:
            raise Error(f"`device` is {device}, and the device_map names {min(others)}.")
        self._device = mapped[0] if mapped and device_is_default else device
        self._split = places if len(mapped) > 1 else {}  # For a model on several devices.
        # None would ask on the terminal.
        trusts = options["trust_remote_code"] = bool(options.get("trust_remote_code"))
        self._path, self._options = os.fspath(path), options
        self._files = find_files(self._path, options)
        adapter = self._files.adapter
        if model_class is None and adapter and task_of(adapter) in _TASKS_WITH_A_HEAD:
            raise Error(
                f"{self._path!r} is an adapter with a head of its own, which transformers does not "
                "load.\nUse peft's AutoPeftModel class for its task, in a resident() block."
            )
        self._class = model_class or _class_named_by(self._files.settings, trusts)
        is_auto = not issubclass(self._class, transformers.PreTrainedModel)
        if is_auto and isinstance(options.get("config"), str | os.PathLike):
            raise Error(f"{self._class.__name__} would ignore a path as `config`. Pass an object.")
        self._is_quantized = any(
            one.get("quantization_config") for one in (options, self._files.settings)
        )
        self._unread: set[str] = set()  # The model's tensors that the last build did not read.
        self._derivation_by_place = {
            place: self._derivation_of_part(place) for place in sorted({*self._split.values()})
        }
        if self._split and not transformers.utils.is_accelerate_available():
            raise Error(
                "a device_map of several devices needs accelerate (pip install accelerate)."
            )

    def run(self, from_pretrained: Callable[..., Any] | None = None) -> Any:
        """Gives what `from_pretrained` does, which by default is the class's."""
        call, files = from_pretrained or self._class.from_pretrained, self._files
        if self._split:
            return self._finish(*self._build_split(call))
        derivation = self._derivation(self._device)
        if derivation and (kept := derivation.attach()) is not None:
            return self._finish(*self._build_over_kept(call, kept))
        if files.is_pickle:
            built = self._build(call, None)
            weights = _keep(self._loaded_tensors(built), derivation) if derivation else []
            return self._finish(built, weights)
        source = Source(files.source, self._device, self._dtype())
        built, weights = build_while_loading(source, lambda given: self._build(call, given))
        # A weight that the build has written to would be written to once more by the next build.
        if derivation and all(map(is_read_only, weights)) and self._has_much_private(built):
            weights = _keep(self._loaded_tensors(built), derivation)
            source.drop_if_own()
        return self._finish(built, weights)

    def run_privately(self, tag: str | None) -> Any:
        call = self._class.from_pretrained
        if self._files.is_pickle or self._split:
            return self._finish(self._build(call, None), [])
        source = PrivateSource(self._files.source, self._device, tag)
        return self._finish(*build_while_loading(source, lambda given: self._build(call, given)))

    def _build_over_kept(self, call: Callable[..., Any], kept: Weights) -> _BuiltWithWeights:
        built = self._build(call, StateDict(lambda: kept), is_converted=True)
        weights = list(kept.values())
        kept.clear()  # transformers' cycles could keep the state dict for long.
        return built, weights

    def _build_split(self, call: Callable[..., Any]) -> _BuiltWithWeights:
        """The map has the model's names, and not the files'. So the first call builds the model on
        the host, and makes each device's bundle from that."""
        parts = {place: one.attach() for place, one in self._derivation_by_place.items()}
        kept = {name: weight for part in parts.values() for name, weight in (part or {}).items()}
        if None not in parts.values():
            return self._build_over_kept(call, kept)
        built = self._build(call, None)
        tensors = self._loaded_tensors(built)
        places = {name: place_of(name, self._split) for name in tensors}
        for place, derivation in self._derivation_by_place.items():
            if parts[place] is None:
                kept |= derivation.keep({n: tensors[n] for n in tensors if places[n] == place})
        return built, _swap_in(kept, tensors)

    def _build(
        self,
        call: Callable[..., Any],
        weights: Mapping[str, torch.Tensor] | None,
        is_converted: bool = False,
    ) -> Any:
        reading = read_as(self._files, weights, is_converted)
        with in_haste(), _without_default_device(), reading as self._unread:
            return call(str(self._files.folder), **self._options)

    def _dtype(self) -> torch.dtype | None:
        """The one that transformers will probably give most weights."""
        for one in (self._options, self._files.settings) if not self._is_quantized else ():
            asked = one.get("dtype") or one.get("torch_dtype")
            dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
            if isinstance(dtype, torch.dtype):
                return dtype
        return None

    def _derivation(self, device: str, *part: object) -> Derivation | None:
        """None if the weights could not be told from those of another call, or given back."""
        incidental, files = _INCIDENTAL.split(), self._files
        changes = changed_settings(files, self._options.get("config")) | self._options
        # The many ways to ask for one type all give the same weights.
        is_by_module = any(isinstance(changes.get(key), dict) for key in ("dtype", "torch_dtype"))
        if (dtype := self._dtype()) and not is_by_module:
            changes |= {"dtype": dtype, "torch_dtype": None}
        deciding = [key for key in sorted(changes) if key[0] != "_" and key not in incidental]
        facts = transformers.__version__, self._class, [(k, changes[k]) for k in deciding], *part
        recipe = json.dumps(facts, default=repr, skipkeys=True)
        if self._is_quantized or " at 0x" in recipe:
            return None
        read = files.shards | ({files.config_file} if files.config_file.exists() else set())
        return Derivation(files.folder, read, recipe, device)

    def _derivation_of_part(self, place: str) -> Derivation:
        """For the modules that a split model has on that device."""
        derivation = self._derivation(device_name(place), sorted(self._split.items()), place)
        if derivation is None:
            raise Error(
                "a resident model cannot be split between devices if it is quantized, or if one of "
                "its options is an object that differs in each process."
            )
        return derivation

    def _model_in(self, built: Any) -> Any:
        return built[0] if self._options.get("output_loading_info") else built

    def _loaded_tensors(self, built: Any) -> Weights:
        """Each under one name, without what was drawn at random or is never saved."""
        model = self._model_in(built)
        if getattr(model, "_hf_peft_config_loaded", False):
            return {}  # An adapter has renamed them.
        by_id: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name not in self._unread and isinstance(tensor, torch.Tensor):
                by_id.setdefault(id(tensor), (name, tensor))
        return dict(by_id.values())

    def _has_much_private(self, built: Any) -> bool:
        tensors = self._loaded_tensors(built).values()
        private = sum(tensor.nbytes for tensor in tensors if not is_read_only(tensor))
        return private > _MOST_PRIVATE * sum(tensor.nbytes for tensor in tensors)

    def _finish(self, built: Any, weights: list[torch.Tensor]) -> Any:
        model = self._model_in(built)
        model.name_or_path = model.config.name_or_path = self._path
        if self._split:
            guard_module(model)
        else:
            settle(model, weights[0].device if weights else torch_device(self._device))
        tensors = [*model.parameters(), *model.buffers()]
        private = sum(tensor.nbytes for tensor in tensors if not is_read_only(tensor))
        if any(map(is_read_only, weights)) and private > sum(one.nbytes for one in tensors) / 2:
            warnings.warn(
                "most of this model is a private copy beside the resident weights, since "
                "transformers changed them or made new ones. copy=True keeps nothing resident.",
                stacklevel=4,
            )
        if self._split:
            from transformers.integrations.accelerate import accelerate_dispatch

            accelerate_dispatch(model, None, dict(self._device_map), None, None, False)
        if self._files.adapter is not None:
            model.load_adapter(str(self._files.adapter), self._options.get("adapter_name"))
        return built


def _keep(tensors: Weights, derivation: Derivation) -> list[torch.Tensor]:
    return _swap_in(derivation.keep(tensors) if tensors else {}, tensors)


def _swap_in(kept: Weights, tensors: Weights) -> list[torch.Tensor]:
    """Gives the model's `tensors` the memory of the resident ones, and returns those."""
    for name, weight in kept.items():
        tensors[name].data = weight
    return list(kept.values())


def _without_default_device() -> Any:
    """transformers would take it for a device_map, and allocate the model's size there."""
    is_set = torch.get_default_device().type != "cpu"
    return torch.device("cpu") if is_set else contextlib.nullcontext()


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
