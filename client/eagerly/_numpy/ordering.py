"""Distinct values, sets, and orders other than a plain sort."""

import math
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import run
from eagerly._numpy.table import FUNCTIONS, along, array, cast, check, require, stands_for, vector
from eagerly._runtime.scope import SCOPE
from eagerly_core import dtypes


def _distinct(x: Any, details: bool, equal_nan: bool) -> list[Any]:
    """As `unique_all`, or only its first result. That keeps every NaN, and at the end."""
    found = list(eg.unique_all(x)) if details else [eg.unique_values(x)]
    if not equal_nan or x.dtype not in dtypes.INEXACT | dtypes.TIME:
        return found
    values = found[0]
    last = eg.count_nonzero(~eg.isnan(values))
    last = last if SCOPE.get().tracer else int(last)  # type: ignore[assignment]
    if not details:
        return [values[: last + 1]]
    inverse = eg.minimum(found[2], last)
    counts = cast(eg.bincount(eg.reshape(inverse, -1)), int)
    return [values[: last + 1], found[1][: last + 1], inverse, counts]


def _distinct_slices(x: Any, axis: int) -> list[Any]:
    require(x.size > 0 and SCOPE.get().tracer is None)
    rows = eg.reshape(eg.moveaxis(x, axis, 0), (x.shape[axis], -1))
    # Numbers the rows by their first column, then by the first two, and so on.
    numbers: Any = 0
    for column in eg.unstack(rows, axis=1):
        values, ranks = eg.unique_inverse(column)
        found = eg.unique_all(numbers * len(values) + ranks)
        numbers = found.inverse_indices
    return [eg.take(x, found.indices, axis=axis), *found[1:]]


@stands_for(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    wanted = (return_index, return_inverse, return_counts)
    if axis is None or (along(ar, axis)[0].ndim == 1):
        values, *details = _distinct(ar, any(wanted), equal_nan)
    else:
        values, *details = _distinct_slices(array(ar), axis)
    return (values, *(each for each, flag in zip(details, wanted, strict=True) if flag)) if any(wanted) else values


@stands_for(np.lexsort)
def _lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = map(array, keys)
    order = eg.argsort(first, axis=axis)
    for key in others:
        order = eg.take_along_axis(order, eg.argsort(eg.take_along_axis(key, order, axis=axis), axis=axis), axis=axis)
    return order


def _partitioning(sort: Any) -> Any:
    """A sorted array is partitioned at every position."""

    def partition(a: Any, kth: Any, axis: int | None = -1) -> Any:
        x, axis = along(array(a), axis)
        length = x.shape[axis]
        check(all(-length <= each < length for each in np.ravel(kth)), f"kth {kth} is outside an axis of {length}")
        return sort(x, axis=axis, stable=False)

    return partition


def _members(invert: bool) -> Any:
    def members(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
        values = vector(ar1) if assume_unique and invert else _unique(vector(ar1))
        kept = values[eg.isin(values, vector(ar2), invert=invert)]
        return kept if invert else cast(kept, np.result_type(values, vector(ar2)))

    return members


@stands_for(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    sizes = np.ravel(shape).tolist()
    wrong = (indices < 0) | (indices >= math.prod(sizes))
    flat = run("_Unless", cast(indices, int), wrong, message=f"an index is outside the shape {shape}")
    return tuple(flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


@stands_for(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    flat: Any = 0
    for index, size in zip(map(array, multi_index), dims, strict=True):
        wrong = (index < 0) | (index >= size)
        flat = flat * size + run("_Unless", cast(index, int), wrong, message=f"an index is outside the shape {dims}")
    return flat


FUNCTIONS |= {
    np.partition: _partitioning(eg.sort),
    np.argpartition: _partitioning(eg.argsort),
    np.unique_all: eg.unique_all,
    np.unique_counts: eg.unique_counts,
    np.unique_inverse: eg.unique_inverse,
    np.unique_values: eg.unique_values,
    np.union1d: lambda ar1, ar2: _unique(eg.concat([vector(ar1), vector(ar2)])),
    np.intersect1d: _members(False),
    np.setdiff1d: _members(True),
    np.argwhere: lambda a: eg.stack(np.nonzero(a), axis=1),
    np.flatnonzero: lambda a: np.nonzero(np.ravel(a))[0],
}
