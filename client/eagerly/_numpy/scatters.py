"""A ufunc's `at` and `reduceat`: sums and extremes by key."""

from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._indexing import parse_key
from eagerly._math.arguments import run
from eagerly._numpy.table import along, array, cast, counting, require, vector
from eagerly._operands import assignable
from eagerly._tensor import Tensor
from eagerly_core.library.indexing.advanced_indexing import format_key


def _combined(ufunc: np.ufunc, x: Any, key: Any, values: Any) -> Any:
    """`x` after the ufunc has combined each value with the element that the key names."""
    items, found = parse_key(key)
    indices = list(map(Tensor, found))
    if not indices:
        x = eg.asarray(x, copy=True)
        x[key] = ufunc(x[key], values)
        return x
    if ufunc in (np.add, np.subtract):
        return ufunc(x, run("_IndexGrad", x.shape, values, indices, key=format_key(items)))
    is_flat = x.ndim == len(items) == 1 and indices[0].dtype.kind in "iu"
    places = array(indices[0] if is_flat else eg.reshape(counting(x.size, x), x.shape)[key])
    inputs = vector(x), cast(vector(places), int), vector(eg.broadcast_to(values, places.shape))
    return eg.reshape(run("_ExtremesAt", *inputs, largest=ufunc is np.maximum), x.shape)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    x = array(a)
    values = Tensor(assignable(b, x.dtype))

    a[...] = _combined(ufunc, x, indices, values)


def reduceat(ufunc: np.ufunc, a: Any, indices: Any, axis: int = 0) -> Any:
    x, axis = along(array(a), axis)
    require(ufunc is not np.subtract and np.ndim(indices) == 1 and len(indices) > 0)
    starts = cast(array(indices), int)
    require(bool(eg.all(starts[:-1] <= starts[1:]) & (starts[0] >= 0)))
    x = eg.moveaxis(cast(x, ufunc.reduce(np.zeros(1, x.dtype)).dtype), axis, 0)
    firsts, rest = eg.take(x, starts, axis=0), x[int(starts[0]) :]
    groups = eg.searchsorted(starts - starts[0], counting(len(rest), x), side="right") - 1
    if ufunc is np.add:  # A group with no elements gets the one at its start.
        is_empty = eg.reshape(np.pad(starts[:-1] == starts[1:], (0, 1)), (-1, *[1] * (x.ndim - 1)))
        firsts = eg.where(is_empty, firsts, 0)
    return eg.moveaxis(_combined(ufunc, firsts, groups, rest), 0, axis)
