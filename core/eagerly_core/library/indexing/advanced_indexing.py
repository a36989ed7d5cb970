"""NumPy's advanced indexing, where integer and boolean tensors stand among slices.

The attr `key` is the index as Python would write it, with `*` for each tensor in `indices`: "1:,*,...,None".
"""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.library.arranging.slicing import axes_left, sliced_size, writable
from eagerly_core.library.indexing.gather import add_at, as_positions, indexed_part
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import integer_zeros, shape_of, unbroadcast, where_kept, with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.room import room
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import BadIndexError, require_broadcast_to, require_rank, shape_in
from eagerly_core.specs import LARGE, Shape, Spec, broadcast_shapes, compatible, format_shape, spec_of

TENSOR = "*"
_MASKED_AT_ONCE = 1 << 15
_WORDS = {TENSOR: TENSOR, "...": ..., "None": None}
_ATTRS = "Tindices: list(type); key: string"


def format_key(key: Sequence[Any]) -> str:
    def word(item: Any) -> str:
        if isinstance(item, slice):
            return ":".join("" if bound is None else str(bound) for bound in (item.start, item.stop, item.step))
        return "..." if item is ... else str(item)

    return ",".join(map(word, key))


@functools.lru_cache(maxsize=256)
def _parse_key(text: str) -> tuple[Any, ...]:
    try:
        key = tuple(
            _WORDS[word] if ":" not in word else slice(*(int(bound) if bound else None for bound in word.split(":")))
            for word in text.split(",")
        )
    except (KeyError, ValueError, TypeError):
        raise BadIndexError(f"{text!r:.80} is not a list of slices, None, ... and {TENSOR}") from None
    return key if ... in key else (*key, ...)


def filled_key(text: str, indices: Sequence[Any]) -> tuple[Any, ...]:
    key = list(_parse_key(text))
    if key.count(TENSOR) != len(indices):
        raise BadIndexError(f"the key {text!r:.80} does not have a place for each of {len(indices)} tensors")
    place = -1
    for index in indices:
        key[place := key.index(TENSOR, place + 1)] = index
    return tuple(key)


def numpy_key(text: str, indices: list[Array]) -> tuple[Any, ...]:
    if text == TENSOR and len(indices) == 1 and indices[0].dtype == dtypes.bool_:
        return (np.asarray(indices[0]),)  # Followed by `...`, a mask would be turned into positions.
    return filled_key(text, [np.asarray(as_positions(index)) for index in indices])


def _is_one_row(indices: list[Array], key: str) -> bool:
    """As in `ys[i]`, which a loop reads or writes in each turn."""
    return key == TENSOR and len(indices) == 1 and not indices[0].shape and indices[0].dtype.kind == "i"


def _axes_taken(item: Any) -> int:
    if isinstance(item, Spec):
        return item.rank or 0 if item.dtype == dtypes.bool_ else 1
    return int(isinstance(item, slice))


def _indexed_shape(shape: Shape, indices: list[Spec], text: str) -> Shape:
    key = filled_key(text, indices)
    for index in indices:
        if index.dtype.kind not in "iub":
            raise BadIndexError(f"a tensor that is an index holds integers or bools, not {dtypes.name(index.dtype)}")
    if shape is None or any(index.shape is None for index in indices):
        return None
    spare = axes_left(shape, key, sum(map(_axes_taken, key)))
    sizes: list[int | None] = []
    picked: Any = ()
    axis = start = 0
    for item in key:
        covered = shape[axis : axis + (spare if item is ... else _axes_taken(item))]
        axis += len(covered)
        if not isinstance(item, Spec):
            sizes += [1] if item is None else covered if item is ... else [sliced_size(covered[0], item)]
            continue
        is_mask = item.dtype == dtypes.bool_
        if is_mask and not compatible(item.shape, covered):
            raise BadIndexError(f"a mask of shape {format_shape(item.shape)} cannot index {format_shape(covered)}")
        picked, start = broadcast_shapes(picked, (None,) if is_mask else item.shape), len(sizes)
    # The picked axes stand where the tensors stood, or first if something stands between those.
    places = [place for place, item in enumerate(key) if isinstance(item, Spec)]
    if places and places[-1] - places[0] >= len(places):
        start = 0
    return (*sizes[:start], *picked, *sizes[start:])


def room_to_index(x: Array, indices: list[Array], key: str, copies: float) -> AbstractContextManager[None]:
    """For so many copies of the part that the key picks, and for the positions that NumPy makes of masks."""
    if x.nbytes < LARGE and all(8 * each.size < LARGE for each in indices):
        return room(0)
    if not copies and all(each.dtype != dtypes.bool_ for each in indices):
        return room(0)
    specs = list(map(spec_of, indices))
    sizes = _indexed_shape(x.shape, specs, key) or ()
    masks = [(each, np.count_nonzero(each)) for each in indices if each.dtype == dtypes.bool_]
    picked = max((count for _, count in masks), default=1)
    is_direct = len(indices) == len(masks) == 1 and key == TENSOR and indices[0].shape == x.shape
    positions = 0 if is_direct else sum(8 * mask.ndim * count for mask, count in masks)
    return room(int(copies * x.itemsize * math.prod(picked if size is None else size for size in sizes) + positions))


_PAIRS = [np.array([1, 0, 1]), np.array([[0], [2]])]
_MASK = np.array([True, False, True])


@op(
    "_Index",
    "input: T, indices: Tindices -> output: T",
    _ATTRS,
    scratch=scratch.arrays(widens=False),
    shape=lambda x, indices, *, key: _indexed_shape(x.shape, indices, key),
    samples=lambda: [
        Sample(floats(2, 2, 3), _PAIRS, key="*,::-1,*", expect=floats(2, 2, 3)[_PAIRS[0], ::-1, _PAIRS[1]]),
        Sample(floats(2, 3), [_MASK], key="None,:,*", expect=floats(2, 3)[None, :, ::2]),
    ],
)
def index(x: Array, indices: list[Array], *, key: str) -> Any:
    if _is_one_row(indices, key):
        return x[int(indices[0]), ...].copy()
    if not any(each.dtype == dtypes.bool_ for each in indices):
        return x[numpy_key(key, indices)]
    with room_to_index(x, indices, key, copies=1):
        if key == TENSOR and x.flags.c_contiguous and indices[0].size >= _MASKED_AT_ONCE:
            return _masked(x, indices[0])
        return x[numpy_key(key, indices)]


def _masked(x: Array, mask: Array) -> Array:
    """`x[mask]`. NumPy's own loop stumbles at each change in the mask, and takes three times as long."""
    rows, mask = x.reshape(mask.size, *x.shape[mask.ndim :]), mask.ravel()
    result, filled = np.empty((np.count_nonzero(mask), *rows.shape[1:]), x.dtype), 0
    for start in range(0, mask.size, _MASKED_AT_ONCE):
        chosen = np.flatnonzero(mask[start : start + _MASKED_AT_ONCE])
        rows[start:].take(chosen, 0, result[filled : filled + len(chosen)], "clip")
        filled += len(chosen)
    return result


@index.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    (x, *indices), key = node.inputs, node.attrs["key"]

    def whole() -> Any:
        return with_shape(f, f._IndexGrad(shape_of(f, x), dy, indices, key=key), x.shape)

    return [indexed_part(f, x, dy, whole, indices, key)]


def placed_shape(shape: Shape, value: Spec, indices: list[Spec], key: str) -> Shape:
    require_broadcast_to(value.shape, _indexed_shape(shape, indices, key))
    return shape


@op(
    "_IndexGrad",
    "shape: int64, dy: T, indices: Tindices -> output: T",
    f"T: {{numeric}}; {_ATTRS}",
    shape=lambda shape, dy, indices, *, key: placed_shape(shape_in(shape), dy, indices, key),
    static=["shape"],
    samples=lambda: [Sample((2,), floats(3), _PAIRS[:1], key="*", expect=lambda _, dy, i: [dy[1], dy[0] + dy[2]])],
)
def index_grad(shape: Array, dy: Array, indices: list[Array], *, key: str) -> Array:
    result = np.zeros(shape.tolist(), dy.dtype)
    with room_to_index(result, indices, key, copies=0):
        return add_at(result, numpy_key(key, indices), dy)


@index_grad.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    _, value, *indices = node.inputs
    return [None, unbroadcast(f, f._Index(dy, indices, key=node.attrs["key"]), value)]


@op(
    "_IndexUpdate",
    "input: T, value: T, indices: Tindices -> output: T",
    _ATTRS,
    shape=lambda x, value, indices, *, key: placed_shape(x.shape, value, indices, key),
    in_place=True,
    fresh=True,
    samples=lambda: [
        Sample(floats(3), np.float64(7), [_MASK], key="*", expect=lambda x, *_: [7, x[1], 7]),
        Sample(floats(3), floats(3, seed=1), _PAIRS[:1], key="*", expect=lambda x, new, _: [new[1], new[2], x[2]]),
    ],
)
def index_update(x: Array, value: Array, indices: list[Array], *, key: str, out: Array | None = None) -> Array:
    result = writable(x, out)
    if _is_one_row(indices, key):
        result[int(indices[0]), ...] = value
        return result
    with room_to_index(x, indices, key, copies=0):
        result[numpy_key(key, indices)] = value
    return result


@index_update.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    (_, value, *indices), key = node.inputs, node.attrs["key"]

    def read_back(numbers: Any) -> Any:
        return f._Index(f._IndexUpdate(integer_zeros(f, dy), numbers, indices, key=key), indices, key=key)

    def by_value() -> Any:
        picked = f._Index(dy, indices, key=key)
        may_repeat = any(each.dtype != dtypes.bool_ and each.shape != () for each in indices)
        return unbroadcast(f, where_kept(f, picked, read_back) if may_repeat else picked, value)

    # The read goes first, so that the write can be in place.
    dvalue = by_value() if node.needed[1] else None
    return [lambda: f._IndexUpdate(dy, 0, indices, key=key), dvalue]


def _grid_shapes(x: Spec, *, N: int) -> list[Shape]:
    return [(size, *[1] * (N - axis - 1)) for axis, size in enumerate(require_rank(x, N, "the input"))]


@op(
    "_Positions",
    "input: T -> positions: N * int64",
    shape=_grid_shapes,
    differentiable=False,
    samples=lambda: [Sample(floats(2, 3), N=2, expect=[[[0], [1]], [0, 1, 2]])],
)
def positions(x: Array, *, N: int) -> list[Array]:
    """For each axis, every position along it, in a shape that broadcasts against the input."""
    shapes: Any = _grid_shapes(Spec(x.dtype, x.shape), N=N)
    return [np.arange(shape[0]).reshape(shape) for shape in shapes]


def take_along(f: OpBuilder, x: Any, indices: Any, axis: int) -> Any:
    """For each position in `indices`, the element of `x` there but for `axis`. Both have the same known rank."""
    rank = len(x.shape)
    coordinates = f._Positions(x, N=rank) if rank > 1 else [None]
    coordinates[axis] = indices
    return f._Index(x, coordinates, key=format_key([TENSOR] * rank))
