"""Which bytes of a tensor an index needs."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from vramp._base.errors import BadIndexError, BadValueError

_MOST_READS = 1024


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    nbytes: int

    def __str__(self) -> str:
        return f"tensor {self.name!r}, of shape {self.shape}"


class Selection(NamedTuple):
    ranges: list[tuple[int, int, int]]  # The start, count and step in each dimension.
    shape: list[int]  # Of the result.


def read_index(
    entry: Entry, index: Any, read: Callable[[Selection], Any], library: ModuleType | None
) -> Any:
    """What `index` gives of the tensor. `read` returns an array of `library`, if there is one."""
    parts = index if isinstance(index, tuple) else (index,)
    if (listed := next((part for part in parts if not _is_basic(part)), None)) is None:
        return read(_select(entry, _spelled_out(entry, parts)))
    if library is None:
        raise TypeError(
            f"{entry}, takes integers and slices, not {type(listed).__name__}. "
            "For lists and masks, open the file with the framework 'pt' or 'np'."
        )
    arrays = tuple(part if _is_basic(part) else _as_array(part, library) for part in parts)
    return _read_with_arrays(entry, _spelled_out(entry, arrays), read, library)


def _read_with_arrays(
    entry: Entry, parts: list[Any], read: Callable[[Selection], Any], library: ModuleType
) -> Any:
    """Reads what the index can reach, with every dimension kept, and lets the library index that.

    The first array of integers decides which rows are read. Other arrays need their whole axes.
    """
    reach: list[slice] = []
    rest: list[Any] = []
    rows: list[int] = []
    axis = None
    for part in parts:
        if isinstance(part, slice):
            reach.append(part)
            rest.append(slice(None))
        elif _is_integer(part):
            at = _position(entry, part, len(reach))
            reach.append(slice(at, at + 1))
            rest.append(0)
        elif part is None or _is_mask(part) or axis is not None:
            reach += [slice(None)] * _dimensions_taken(part)
            rest.append(part)
        else:
            axis = len(reach)
            wanted = [_position(entry, at, axis) for at in part.reshape(-1).tolist()]
            rows = _rows_to_read(wanted)
            place = {row: at for at, row in enumerate(rows)}
            reach.append(slice(None))
            rest.append(_as_array([place[row] for row in wanted], library).reshape(part.shape))
    if axis is None:
        return read(_select(entry, reach))[tuple(rest)]
    pieces = [read(_select(entry, [*reach[:axis], run, *reach[axis + 1 :]])) for run in _runs(rows)]
    return (pieces[0] if len(pieces) == 1 else library.concatenate(pieces, axis))[tuple(rest)]


def _rows_to_read(wanted: list[int]) -> list[int]:
    rows = sorted(set(wanted))
    return rows if len(_runs(rows)) <= _MOST_READS else list(range(rows[0], rows[-1] + 1))


def _runs(rows: list[int]) -> list[slice]:
    """There is at least one, even for no rows."""
    runs: list[slice] = []
    for row in rows:
        start = runs.pop().start if runs and runs[-1].stop == row else row
        runs.append(slice(start, row + 1))
    return runs or [slice(0, 0)]


def _spelled_out(entry: Entry, parts: tuple[Any, ...]) -> list[Any]:
    """With a part for every dimension, and no `...`."""
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    untouched = len(entry.shape) - sum(map(_dimensions_taken, parts))
    if untouched < 0 or len(ellipses) > 1:
        raise BadIndexError(f"too many indices for {entry}")
    at = ellipses[0] if ellipses else len(parts)
    return [*parts[:at], *[slice(None)] * untouched, *parts[at + 1 :]]


def _select(entry: Entry, parts: list[Any]) -> Selection:
    ranges: list[tuple[int, int, int]] = []
    shape = []
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            taken = range(entry.shape[len(ranges)])[part]
            if taken.step < 0:
                raise BadValueError(f"a slice's step must be positive, for {entry}")
            shape.append(len(taken))
            ranges.append((taken.start, len(taken), taken.step if len(taken) > 1 else 1))
        else:
            ranges.append((_position(entry, part, len(ranges)), 1, 1))
    return Selection(ranges, shape)


def _position(entry: Entry, part: Any, axis: int) -> int:
    extent = entry.shape[axis]
    if not _is_integer(part):
        raise BadIndexError(f"index {part!r} is no integer, for {entry}")
    if not -extent <= operator.index(part) < extent:
        raise BadIndexError(f"index {part} is outside dimension {axis} of {entry}")
    return operator.index(part) % extent


def _as_array(part: Any, library: ModuleType) -> Any:
    # An empty list would be taken for floats.
    is_empty = isinstance(part, list | tuple | range) and len(part) == 0
    return library.asarray(part, dtype=library.int64 if is_empty else None)


def _dimensions_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return int(part.ndim) if _is_mask(part) else 1


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or isinstance(part, slice) or _is_integer(part)


def _is_mask(part: Any) -> bool:
    return str(getattr(part, "dtype", "")).endswith("bool")


def _is_integer(part: Any) -> bool:
    is_array = getattr(part, "ndim", 0) > 0 or _is_mask(part)
    return hasattr(part, "__index__") and not is_array and not isinstance(part, bool)
