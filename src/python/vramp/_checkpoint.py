"""Parts of a model: single tensors, slices, and a few at a time."""

import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from vramp import _core
from vramp._arguments import device_name, unsigned
from vramp._core import Tensor
from vramp._errors import Error, NotFoundError, about

T = TypeVar("T")
_Self = TypeVar("_Self", bound="Checkpoint[Any]")

_TORCH = ("pt", "torch", "pytorch")
_NUMPY = ("np", "numpy")
_OTHER_FRAMEWORKS = ("tf", "tensorflow", "flax", "jax", "mlx", "paddle")
_ALIGNMENT = 256
_DEFAULT_WINDOW = 2**30


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    nbytes: int


class Checkpoint(Generic[T]):
    """What `safe_open` returns. Its tensors outlive it. Thread-safe."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | int,
        convert: Callable[[dict[str, Tensor]], dict[str, T]],
        tag: str | None,
    ) -> None:
        reader = _core.CheckpointReader.open(os.fsencode(path), device_name(device))
        self._reader: _core.CheckpointReader | None = reader
        self._path = os.fsdecode(path)
        self._convert = convert
        self._tag = tag or ""
        self._entries = list(map(Entry._make, reader.tensors()))
        self._positions = {entry.name: at for at, entry in enumerate(self._entries)}

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader = None

    def keys(self) -> list[str]:
        """Sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """In the order of the files."""
        self._open_reader()
        return list(self._positions)

    def metadata(self) -> dict[str, str] | None:
        """None if there is none. Where files differ on a key, the first counts."""
        by_file = self._open_reader().metadata()
        return {key: text for one in reversed(by_file) for key, text in one.items()} or None

    def get_tensor(self, name: str) -> T:
        position = self._position(name)
        return self._read(position, position + 1)[name]

    def get_tensors(self) -> dict[str, T]:
        return self._read(0, len(self._entries))

    def get_slice(self, name: str) -> "Slice[T]":
        """Reads nothing until it is indexed."""
        return Slice(self, self._position(name))

    def _open_reader(self) -> _core.CheckpointReader:
        if (reader := self._reader) is None:
            raise Error(f"{self._path!r} is closed.")
        return reader

    def _position(self, name: str) -> int:
        if name not in self._positions:
            raise about(name, NotFoundError(f"{self._path!r} has no tensor named {name!r}."))
        return self._positions[name]

    def _read(self, first: int, end: int) -> dict[str, T]:
        return self._convert(self._open_reader().read(first, end, self._tag))


class Slice(Generic[T]):
    """Indexed with integers, slices, `...` and None, it reads just that part of its tensor."""

    def __init__(self, checkpoint: Checkpoint[T], position: int) -> None:
        self._checkpoint = checkpoint
        self._reader = checkpoint._open_reader()  # As in safetensors, it outlasts the `with`.
        self._position = position
        self._entry = checkpoint._entries[position]

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: Any) -> T:
        ranges, shape = _select(self._entry, index if isinstance(index, tuple) else (index,))
        read = self._reader.read_slice(self._position, ranges, shape, self._checkpoint._tag)
        return self._checkpoint._convert(read)[self._entry.name]


def _select(entry: Entry, index: tuple[Any, ...]) -> tuple[list[tuple[int, int, int]], list[int]]:
    """The start, count and step in each dimension, and the result's shape."""
    where = f"tensor {entry.name!r}, of shape {entry.shape}"
    ellipses = [at for at, part in enumerate(index) if part is ...]
    untouched = len(entry.shape) - sum(part is not None and part is not ... for part in index)
    if untouched < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for {where}")
    at = ellipses[0] if ellipses else len(index)
    ranges: list[tuple[int, int, int]] = []
    shape = []
    for part in (*index[:at], *[slice(None)] * untouched, *index[at + 1 :]):
        if part is None:
            shape.append(1)
            continue
        whole = range(entry.shape[len(ranges)])
        if isinstance(part, slice):
            taken = whole[part]
            if taken.step < 0:
                raise ValueError(f"a slice's step must be positive, for {where}")
            shape.append(len(taken))
            ranges.append((taken.start, len(taken), taken.step if len(taken) > 1 else 1))
        elif not _is_integer(part):
            raise TypeError(f"{where}, takes integers and slices, not {type(part).__name__}")
        elif -len(whole) <= operator.index(part) < len(whole):
            ranges.append((whole[part], 1, 1))
        else:
            raise IndexError(f"index {part} is outside dimension {len(ranges)} of {where}")
    return ranges, shape


def _is_integer(part: Any) -> bool:
    is_array = getattr(part, "ndim", 0) > 0
    return hasattr(part, "__index__") and not is_array and not isinstance(part, bool)


def framework_and_device(framework: Any, device: Any) -> tuple[str | None, Any]:
    """safetensors has the framework second, and vramp's other functions the device."""
    if framework in _TORCH:
        return "pt", device
    if framework in _NUMPY:
        return "np", device
    if framework is None:
        return None, device
    if device == "auto" and framework not in _OTHER_FRAMEWORKS:
        return None, framework
    raise Error(
        f"the framework must be 'pt' or 'np', and {framework!r} is not.\n"
        "Without one, the tensors go to any library by its from_dlpack."
    )


def safe_open(
    path: str | os.PathLike[str],
    framework: str | int | None = None,
    device: str | int = "auto",
    *,
    tag: str | None = None,
) -> Checkpoint[Any]:
    """As `safetensors.safe_open`, but it also takes an index or a model folder.

    The tensors are vramp's, or with the framework "pt" or "np" PyTorch's or NumPy's. Without a
    framework the device may come second.
    """
    framework, device = framework_and_device(framework, device)
    if framework == "pt":
        import vramp.torch

        return vramp.torch.safe_open(path, device=device, tag=tag)
    if framework == "np":
        if device_name(device) not in ("auto", "host"):
            raise Error(f"NumPy's arrays are on the host, and cannot be on {device}.")
        return Checkpoint(path, "host", _to_numpy, tag)
    return Checkpoint(path, device, dict, tag)


def _to_numpy(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.__array__() for name, tensor in tensors.items()}


def iter_weights(
    path: str | os.PathLike[str], device: str | int = "auto", *, max_bytes: int | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Each name and tensor of a model, in the order of its files, read a few at a time.

    No more than `max_bytes` are on the device, beside the tensors that the caller keeps, which stay
    valid. That includes the one which a loop's variable still holds as the next is read, so any two
    neighbours must fit. By default it is 1 GiB, or what they need.
    """
    return in_batches(Checkpoint(path, device, dict, None), max_bytes)


def in_batches(checkpoint: Checkpoint[T], max_bytes: int | None) -> Iterator[tuple[str, T]]:
    sizes = [-(-entry.nbytes // _ALIGNMENT) * _ALIGNMENT for entry in checkpoint._entries]
    with_next = [size + following for size, following in zip(sizes, [*sizes[1:], 0], strict=False)]
    least = max(with_next, default=0)
    limit = max(_DEFAULT_WINDOW, least) if max_bytes is None else unsigned(max_bytes, "max_bytes")
    if least > limit:
        name = checkpoint._entries[with_next.index(least)].name
        raise Error(
            f"tensor {name!r} and the next take {least} bytes, and max_bytes is {limit}.\n"
            "Allow more, or read them in parts with safe_open and get_slice."
        )

    def batches() -> Iterator[tuple[str, T]]:
        first = size = 0
        while first < len(sizes):
            # Each batch fits beside the one before, and leaves room for a tensor of the next.
            room = min(limit // 2, limit - size)
            end, size = first + 1, sizes[first]
            while end < len(sizes) and size + sizes[end] <= room and size + with_next[end] <= limit:
                end, size = end + 1, size + sizes[end]
            batch = checkpoint._read(first, end)
            for entry in checkpoint._entries[first:end]:
                yield entry.name, batch.pop(entry.name)
            first = end

    return batches()
