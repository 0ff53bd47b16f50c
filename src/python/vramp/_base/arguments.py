"""What users may pass, as the native module wants it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from vramp._base.errors import Error

_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")


def device_name(device: str | int) -> str:
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    return "host" if name in ("cpu", "cpu:0") else name


def unsigned(value: int, what: str) -> int:
    number = operator.index(value)
    if not 0 <= number < 2**64:
        raise Error(f"{what} must be from 0 to 2**64 - 1, and {number} is not.")
    return number


def is_second(word: str, first: str, second: str) -> bool:
    if word not in (first, second):
        raise Error(f"{word!r} is neither {first!r} nor {second!r}.")
    return word == second


def check_backend(backend: str) -> None:
    """safetensors has two ways to read a file. vramp takes both names, and reads in its own way."""
    is_second(backend, "mmap", "pread")


def with_safetensors_keywords(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """Lets `path` and `tensors` also be given by the names that safetensors has for them."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> _Result:
        for theirs, ours in (("filename", "path"), ("tensor_dict", "tensors")):
            if theirs in options and ours not in options:
                options[ours] = options.pop(theirs)
        return function(*arguments, **options)

    return call
