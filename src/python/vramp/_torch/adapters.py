"""Lets PEFT merge an adapter into resident weights, by copying just the layers that it changes.

diffusers' fuse_lora() and PEFT's merge_and_unload() both end in a layer's merge(). OLoRA's
initialization changes the layer too.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vramp._base.after_import import ImportWatcher


def copy_weights_before_merges(is_read_only: Callable[[torch.Tensor], bool]) -> None:
    def copying_first(merge: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(merge)
        def method(layer: Any, *arguments: Any, **options: Any) -> Any:
            for weight in layer.get_base_layer().parameters():
                if is_read_only(weight):
                    weight.data = weight.data.clone()
            return merge(layer, *arguments, **options)

        return method

    def wrap_merges(peft: ModuleType) -> None:
        kinds = [peft.tuners.tuners_utils.BaseTunerLayer]
        seen: set[Any] = set()
        while kinds:
            for kind in set(kinds.pop().__subclasses__()) - seen:
                seen.add(kind)
                kinds.append(kind)
                for name in vars(kind).keys() & {"merge", "olora_init"}:
                    setattr(kind, name, copying_first(getattr(kind, name)))

    ImportWatcher({"peft": wrap_merges}).start()
