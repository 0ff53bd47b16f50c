"""What users may pass, as the native module wants it."""

import operator

from vramp._errors import Error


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
