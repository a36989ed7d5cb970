"""Which rows and columns of an array were asked for, and reading just those."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import DataLossError, InvalidArgumentError, NotFoundError
from eagerly_core.formats.source import Source
from eagerly_core.runtime import Runtime

_NAMES_SHOWN = 20


class Selection(NamedTuple):
    rows: range
    columns: list[int] | None
    shape: tuple[int, ...]
    dtype: DType
    # A range of each axis, if that says it all and the source can read one.
    box: list[range] | None


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.80}" for name in names[:_NAMES_SHOWN]) + more


def select(path: str, source: Source, rows: Any, columns: Any, dtype: str | None, part: Any = None) -> Selection:
    """A range is `{"slice": [start, stop, step]}`. One column that is not in a list drops its axis.

    `part` is an axis, a start and a stop within the result. Unless the selection has a `box`, the axis must be 0.
    """
    shape = source.shape
    if len(shape) < (2 if columns is not None else rows is not None):
        raise InvalidArgumentError(f"{path} has the shape {list(shape)}, so it has no {'columns' if shape else 'rows'}")
    taken = range(shape[0] if shape else 1)[slice(*rows["slice"]) if rows else slice(None)]
    chosen = None
    if isinstance(columns, dict):
        chosen = list(range(shape[1])[slice(*columns["slice"])])
    elif columns is not None:
        chosen = [
            position(path, source.names, shape[1], each)
            for each in (columns if isinstance(columns, list) else [columns])
        ]
    if chosen is not None:
        shape = (shape[0], *[len(chosen)] * isinstance(columns, list | dict), *shape[2:])
    found = source.dtype(chosen)
    shape = (len(taken), *shape[1:]) if shape else ()
    is_box = source.cuts_any_axis and taken.step == 1 and chosen is None
    box = [taken, *map(range, shape[1:])][: len(shape)]
    if part:
        axis, start, stop = part
        box[axis] = box[axis][start:stop]
        taken, shape = box[0], tuple(map(len, box))
    return Selection(taken, chosen, shape, found if dtype is None else dtypes.as_dtype(dtype), box if is_box else None)


def position(path: str, names: Sequence[str] | None, count: int, column: str | int) -> int:
    if isinstance(column, int):
        if not -count <= column < count:
            raise InvalidArgumentError(f"{path} has {count} columns, counted from 0, so it has no column {column}")
        return column % count
    if names is None:
        raise NotFoundError(f"{path} has no names for its columns, so none is {column!r}; give columns= by position")
    found = [at for at, name in enumerate(names) if name == column]
    found = found or [at for at, name in enumerate(names) if name.casefold() == column.casefold()]
    if not found:
        raise NotFoundError(f"{path} has no column {column!r}; its columns are {listed(names)}")
    if len(found) > 1:
        raise InvalidArgumentError(f"{path} has several columns named {column!r}; give columns= by position")
    return found[0]


def read(path: str, source: Source, selection: Selection, runtime: Runtime) -> Array:
    rows, columns, shape, dtype, box = selection
    runtime.host.reserve(math.prod(shape) * dtype.itemsize)
    # What is loaded mostly stays and is read often. Shared memory has no huge pages, and a variable cannot own it.
    out = np.empty(shape, dtype)
    if not out.size:
        return out
    if box is not None:
        source.fill_box(box, out, runtime)
        return out
    target, done, first = out.reshape(len(rows), -1), 0, rows.start
    for block in source.blocks(rows.start, rows[-1] + 1, columns, dtype, runtime):
        kept = block[(rows.start - first) % rows.step :: rows.step]
        target[done : done + len(kept)] = kept.reshape(len(kept), target.shape[1])
        done, first = done + len(kept), first + len(block)
    if done != len(rows):
        raise DataLossError(f"{path} should have {source.shape[0]} rows, but they end at {first}")
    return out
