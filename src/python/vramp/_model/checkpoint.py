"""Parts of a model: single tensors, slices, and a few at a time."""

import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Generic, TypeVar

from vramp import _core
from vramp._base.arguments import device_name, unsigned
from vramp._base.errors import Error, NotFoundError, about
from vramp._core import Tensor
from vramp._model.slicing import Entry, Selection, read_index

T = TypeVar("T")
_Self = TypeVar("_Self", bound="Checkpoint[Any]")

_TORCH = ("pt", "torch", "pytorch")
_NUMPY = ("np", "numpy")
_OTHER_FRAMEWORKS = ("tf", "tensorflow", "flax", "jax", "mlx", "paddle")
_ALIGNMENT = 256
_DEFAULT_WINDOW = 2**30


class Checkpoint(Generic[T]):
    """What `safe_open` returns. Its tensors outlive it. Thread-safe."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | int,
        convert: Callable[[dict[str, Tensor]], dict[str, T]],
        tag: str | None,
        library: ModuleType | None = None,
    ) -> None:
        """`convert` gives the arrays of `library`, which is NumPy, PyTorch or none."""
        reader = _core.CheckpointReader.open(os.fsencode(path), device_name(device))
        self._reader: _core.CheckpointReader | None = reader
        self._path = os.fsdecode(path)
        self._convert = convert
        self._library = library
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
    """Indexed as its framework's arrays are, it reads just that part of its tensor."""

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
        result: T = read_index(self._entry, index, self._read, self._checkpoint._library)
        return result

    def _read(self, selection: Selection) -> T:
        read = self._reader.read_slice(self._position, *selection, self._checkpoint._tag)
        return self._checkpoint._convert(read)[self._entry.name]


def framework_and_device(framework: Any, device: Any) -> tuple[str | None, Any]:
    """safetensors has the framework second, and vramp's other functions the device."""
    if device is None:
        device = "auto"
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


def open_on_host(path: str | os.PathLike[str]) -> Checkpoint[Tensor]:
    """For reading headers, which needs no GPU."""
    return Checkpoint(path, "host", dict, None)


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
