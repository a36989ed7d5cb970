"""Adding, dropping and turning the parts of an array."""

from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._numpy.table import (
    FUNCTIONS,
    along,
    array,
    axes_of,
    cast,
    check,
    counting,
    part,
    require,
    stands_for,
    vector,
)
from eagerly._operands import holds_tensors
from eagerly_core import dtypes
from eagerly_core.errors import BadIndexError


@stands_for(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    x, axis = along(array(arr), axis)
    if isinstance(obj, int | np.integer):
        at = int(_within(obj, x.shape[axis], x.shape[axis]))
        return eg.concat([part(x, axis, 0, at), part(x, axis, at + 1)], axis=axis)
    kept = eg.ones(x.shape[axis], dtype=bool, device=(x if x._value.backend.pull else array(obj)).device)
    kept[obj] = False
    return x[(slice(None),) * axis + (kept,)]


def _within(positions: Any, length: int, limit: int) -> Any:
    positions = np.asarray(positions)
    if (wrong := (positions < -length) | (positions >= limit)).any():
        raise BadIndexError(f"index {positions[wrong][0]} is out of range for an axis of size {length}")
    return np.where(positions < 0, positions + length, positions)


@stands_for(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    require(not holds_tensors(obj) and np.asarray(obj).dtype.kind in "iu" and np.ndim(obj) <= 1)
    x, axis = along(array(arr), axis)
    length, new = x.shape[axis], cast(array(values), x.dtype)
    places = np.ravel(_within(obj, length, length + 1))
    new = eg.expand_dims(new, range(x.ndim - new.ndim))
    new = new if np.ndim(obj) else eg.moveaxis(new, 0, axis)
    count = new.shape[axis] if len(places) == 1 else len(places)
    new = eg.broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if len(places) == 1:
        return eg.concat([part(x, axis, 0, int(places[0])), new, part(x, axis, int(places[0]))], axis=axis)
    order = eg.argsort(eg.concat([places, counting(length, x)]))
    return eg.take(eg.concat([new, x], axis=axis), order, axis=axis)


@stands_for(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    x, axis = along(array(a), axis)
    check(np.ndim(condition) == 1, "the condition must be a vector")
    return eg.take(x, np.nonzero(array(condition))[0], axis=axis)


@stands_for(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(m, axes)
    for _ in range(k % 4):
        m = np.swapaxes(eg.flip(m, axis=second), first, second)
    return m[...]


@stands_for(np.atleast_3d)
def _atleast_3d(a: Any) -> Any:
    x = array(a)
    return x if x.ndim > 2 else np.atleast_2d(x)[..., None]


@stands_for(np.block)
def _block(arrays: Any) -> Any:
    def joined(nest: Any) -> tuple[Any, int]:
        if not isinstance(nest, list):
            return array(nest), 0
        blocks, depths = zip(*map(joined, nest), strict=True)
        check(len(set(depths)) == 1, "the lists must be nested equally deep")
        rank = max(depths[0] + 1, *(each.ndim for each in blocks))
        return eg.concat([eg.expand_dims(x, range(rank - x.ndim)) for x in blocks], axis=-depths[0] - 1), depths[0] + 1

    return joined(arrays)[0]


@stands_for(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    require(a.ndim == 2 and np.shape(val) in ((), (min(a.shape),)))
    a[(np.arange(min(a.shape)),) * 2] = cast(array(val), a.dtype)


FUNCTIONS |= {
    np.extract: lambda condition, arr: vector(arr)[cast(vector(condition), dtypes.bool_)],
    np.dstack: lambda tup: eg.concat(list(map(_atleast_3d, tup)), axis=2),
}
