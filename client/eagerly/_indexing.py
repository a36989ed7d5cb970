"""NumPy's index expressions as ops."""

import functools
import operator
from typing import Any

import numpy as np

from eagerly._operands import HasValue, cast_value, static_ints, storable, value_of
from eagerly._runtime.backend import REMOTE_PULL, Value
from eagerly._runtime.dispatch import execute
from eagerly._runtime.literals import Constant, literal
from eagerly._runtime.local import LITERALS
from eagerly._runtime.scope import SCOPE
from eagerly_core import dtypes
from eagerly_core.library.arranging import slicing
from eagerly_core.library.arranging.joining import pack
from eagerly_core.library.arranging.shapes import shape_, squeeze
from eagerly_core.library.indexing import advanced_indexing
from eagerly_core.library.indexing.advanced_indexing import TENSOR, format_key
from eagerly_core.library.indexing.gather import gather
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.shape_rules import BadIndexError
from eagerly_core.specs import Spec

_EVERYTHING = slice(None)
_PLAIN_BOUNDS = {int, type(None)}
_FARTHEST = 2**62
_ONE = static_ints((1,))
_DROP_FIRST_AXIS = (("shrink_axis_mask", 1),)


def get_item(x: Value, key: Any) -> Value:
    # Loops walk along the first axis. There the position is kept from the shape rule, so that every step is the
    # same op on the same specs, and is checked and described to the worker only once.
    shape: Any = x.spec.shape
    if shape and (length := shape[0]) is not None:
        if type(key) is int and -length <= key < length:
            return execute(slicing.strided_slice, (x, _position(key, 1), _ONE, _ONE), _DROP_FIRST_AXIS)[0]
        if type(key) is slice and key.step is None and type(key.start) is type(key.stop) is int and None not in shape:
            start, stop, _ = key.indices(length)
            sizes = static_ints((max(stop - start, 0), *shape[1:]))
            return execute(slicing.slice_, (x, _position(start, len(shape)), sizes))[0]
    basic = encoded_basic(key)
    if basic is not None:
        return execute(slicing.strided_slice, (x, *basic[0]), basic[1])[0]
    if computed := _encoded_on_device(key):
        return sized(execute(slicing.strided_slice, (x, *computed[0]), computed[1])[0])
    items, indices = parse_key(key)
    if not indices:
        return get_item(x, tuple(items))
    if len(indices) == 1 and indices[0].spec.dtype in dtypes.INTEGER and len(items) <= (x.spec.rank or 0):
        axis = items.index(TENSOR)
        if items.count(_EVERYTHING) == len(items) - 1:
            return sized(execute(gather, (x, indices[0], static_ints(axis)))[0])
    return sized(execute(advanced_indexing.index, (x, *indices), (("key", format_key(items)),))[0])


@functools.lru_cache(maxsize=1024)
def _position(first: int, rank: int) -> Value:
    coordinates = np.zeros(rank, dtypes.int64)
    coordinates[0] = first
    return Constant(Spec(dtypes.int64, (rank,)), LITERALS, coordinates)


def sized(value: Value) -> Value:
    """Waits for the sizes, but not the elements, of a remote result whose shape depends on data.

    Code that is written for the array API, as scikit-learn is, computes with the shape of such a result at once.
    """
    backend = value.backend
    if value.spec.size is None and backend.pull == REMOTE_PULL and SCOPE.get().tracer is None:
        (sizes,) = backend.execute(shape_, (value,), (("out_type", dtypes.int64),))
        value.spec = value.spec._replace(shape=tuple(backend.download(sizes).tolist()))
    return value


def set_item(x: Value, key: Any, new: Any) -> Value:
    """A copy of `x` in which `x[key]` is `new`."""
    value = without_leading_ones(storable(new, x.spec.dtype))
    if basic := encoded_basic(key) or _encoded_on_device(key):
        return execute(slicing.strided_slice_update, (x, *basic[0], value), basic[1])[0]
    items, indices = parse_key(key)
    if not indices:
        return set_item(x, tuple(items), new)
    return execute(advanced_indexing.index_update, (x, value, *indices), (("key", format_key(items)),))[0]


def without_leading_ones(value: Value) -> Value:
    """NumPy lets the new value have more axes than its place, if they are of size 1. Broadcasting restores the rest."""
    shape = value.spec.shape or ()
    count = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    if not count:
        return value
    if not value.backend.pull:
        return literal(value.data.reshape(shape[count:]))
    return execute(squeeze, (value,), (("squeeze_dims", tuple(range(count))),))[0]


def encoded_basic(key: Any) -> tuple[tuple[Value, ...], Attrs] | None:
    """The inputs and attrs of a strided slice, for a key made of plain ints, slices, None and Ellipsis."""
    hashable = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            item = (item.start, item.stop, item.step)
            if not _PLAIN_BOUNDS.issuperset(map(type, item)):
                return None
        elif type(item) is not int and item is not None and item is not ...:
            return None
        hashable.append(item)
    return _encoded(*hashable)


@functools.lru_cache(maxsize=4096)
def _encoded(*items: Any) -> tuple[tuple[Value, ...], Attrs]:
    *bounds, masks = slicing.encode_key([slice(*item) if type(item) is tuple else item for item in items])
    clamped = [tuple(max(-_FARTHEST, min(bound, _FARTHEST)) for bound in each) for each in bounds]
    return tuple(static_ints(each) for each in clamped), tuple(masks.items())


def _encoded_on_device(key: Any) -> tuple[tuple[Value, ...], Attrs] | None:
    """`encoded_basic` for a key of scalars in which some bound of a slice is a tensor. That is not fetched."""
    items = key if isinstance(key, tuple) else (key,)
    ends = [end for item in items if isinstance(item, slice) for end in (item.start, item.stop, item.step)]
    if not any(isinstance(end, HasValue) for end in ends):
        return None
    *bounds, masks = slicing.encode_key(items)
    rows = [list(map(_plain, row)) for row in bounds]
    arrays = [each.spec for row in rows for each in row if isinstance(each, Value)]
    if any(spec.dtype not in dtypes.INTEGER or spec.rank for spec in arrays):
        return None
    return tuple(map(_vector, rows)), tuple(masks.items())


def _vector(bounds: list[Any]) -> Value:
    if all(type(bound) is int for bound in bounds):
        return static_ints(tuple(bounds))
    return execute(
        pack, [cast_value(each, dtypes.int64) if isinstance(each, Value) else literal(each) for each in bounds]
    )[0]


def parse_key(key: Any) -> tuple[list[Any], list[Value]]:
    """The items of a key, with TENSOR in place of each array, and those arrays. Beside one, an int is an array too."""
    items = [_plain(item) for item in (key if isinstance(key, tuple) else (key,))]
    if not any(isinstance(item, Value) for item in items):
        return items, []
    items = [literal(item) if type(item) is int else item for item in items]
    return [TENSOR if isinstance(item, Value) else item for item in items], [i for i in items if isinstance(i, Value)]


def _plain(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, list | tuple | range) and not item:
        return literal(np.empty(0, dtypes.int64))
    if isinstance(item, HasValue | np.ndarray | list | tuple | range | bool | np.bool_):
        return value_of(item)
    try:
        if isinstance(item, slice):
            return slice(*(None if end is None else operator.index(end) for end in (item.start, item.stop, item.step)))
        return operator.index(item)
    except TypeError:
        raise BadIndexError(
            f"an index is an int, a slice of ints, None, Ellipsis, or an integer or bool array, not {item!r:.80}"
        ) from None
