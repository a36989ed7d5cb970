"""Sorting, searching and counting. NaNs sort last, and no two of them are equal."""

import bisect
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.indexing.advanced_indexing import take_along
from eagerly_core.library.indexing.gather import as_positions
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import all_but, letters
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import rank_of
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import ints_in, require_rank, same_shape
from eagerly_core.specs import Shape, Spec, compatible, merge_shapes, normalize_axis, spec_of

_SORT_ATTRS = "T: {real, bool, time}; axis: int = -1; descending: bool = False; stable: bool = True"
_OTHER_AXES = all_but(lambda _, attrs: [attrs["axis"]])
_TIES = np.array([2, 1, 2, 0])


def _comparable(x: Array) -> Array:
    """NumPy has no sorting loops for bfloat16 that know about NaN."""
    return x.astype(WIDER[x.dtype]) if x.dtype == dtypes.bfloat16 else x


def _sorted_shape(x: Spec, *, axis: int) -> Shape:
    if x.rank is not None:
        normalize_axis(axis, x.rank)
    return x.shape


@op(
    "Sort",
    "input: T -> output: T",
    _SORT_ATTRS,
    axes=_OTHER_AXES,
    shape=_sorted_shape,
    scratch=scratch.copies(0.25),
    samples=lambda: [
        Sample(floats(2, 4), expect=lambda x: [sorted(row) for row in x]),
        Sample(floats(4), descending=True, expect=lambda x: sorted(x, reverse=True)),
    ],
)
def sort(x: Array, *, axis: int, descending: bool, stable: bool) -> Array:
    # Equal elements can be told apart only if they are zeros of both signs, and the unstable sort is much faster.
    stable = stable and x.dtype in dtypes.FLOAT and bool(np.signbit(x[x == 0]).any())
    result = np.sort(_comparable(np.flip(x, axis) if descending else x), axis, stable=stable)
    return (np.flip(result, axis) if descending else result).astype(x.dtype, copy=False)


@sort.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, axis = node.inputs[0], node.attrs["axis"]
    rank_of(x, "Sort")
    order = f.ArgSort(x, axis=axis, descending=node.attrs["descending"])
    return [take_along(f, dy, f.ArgSort(order, axis=axis, stable=False), axis)]


@op(
    "ArgSort",
    "input: T -> output: int64",
    _SORT_ATTRS,
    axes=_OTHER_AXES,
    shape=_sorted_shape,
    scratch=scratch.copies(1, indices=1),
    differentiable=False,
    samples=lambda: [Sample(_TIES, expect=[3, 1, 0, 2]), Sample(_TIES, descending=True, expect=[0, 2, 1, 3])],
)
def arg_sort(x: Array, *, axis: int, descending: bool, stable: bool) -> Array:
    if not descending:
        return np.argsort(_comparable(x), axis, stable=stable)
    # Reversing before as well as after keeps ties in their first order.
    order = np.argsort(_comparable(np.flip(x, axis)), axis, stable=stable)
    reversed_order: Array = x.shape[axis] - 1 - np.flip(order, axis)
    return reversed_order


def _search_shape(sorted_inputs: Spec, values: Spec) -> Shape:
    require_rank(sorted_inputs, 1, "the sorted input")
    return values.shape


@op(
    "SearchSorted",
    "sorted_inputs: T, values: T -> output: int64",
    "T: {real, bool, time}; side: {'left', 'right'} = 'left'",
    axes="k,...->...",
    shape=_search_shape,
    differentiable=False,
    samples=lambda: [
        Sample(np.sort(_TIES), _TIES, side=side, expect=lambda row, xs, find=find: [find(row, x) for x in xs])
        for side, find in (("left", bisect.bisect_left), ("right", bisect.bisect_right))
    ],
)
def search_sorted(sorted_inputs: Array, values: Array, *, side: Any) -> Any:
    return np.searchsorted(_comparable(sorted_inputs), _comparable(values), side)


@op(
    "IsIn",
    "elements: T, candidates: T -> output: bool",
    "T: {numeric, bool, time}; invert: bool = False",
    axes=lambda inputs, attrs: f"...,{'*' if attrs['invert'] else letters(inputs[1].rank)}->...",
    shape=same_shape,
    scratch=scratch.copies(3, indices=2),
    differentiable=False,
    samples=lambda: [Sample(_TIES, np.array([[2], [7]]), expect=[True, False, True, False])],
)
def is_in(elements: Array, candidates: Array, *, invert: bool) -> Array:
    return np.isin(_comparable(elements), _comparable(candidates), invert=invert)


@op(
    "UniqueValues",
    "x: T -> values: T",
    shape=lambda x: (None,),
    scratch=scratch.copies(3),
    differentiable=False,
    samples=lambda: [Sample(_TIES.reshape(2, 2), expect=[0, 1, 2])],
)
def unique_values(x: Array) -> Array:
    return np.unique(_comparable(x), equal_nan=False).astype(x.dtype, copy=False)


@op(
    "UniqueAll",
    "x: T -> values: T, indices: int64, inverse_indices: int64, counts: int64",
    shape=lambda x: [(None,), (None,), x.shape, (None,)],
    scratch=scratch.copies(3, indices=5),
    differentiable=False,
    samples=lambda: [Sample(_TIES.reshape(2, 2), expect=[[0, 1, 2], [3, 1, 0], [[2, 1], [2, 0]], [1, 1, 2]])],
)
def unique_all(x: Array) -> list[Array]:
    values, indices, inverse, counts = np.unique(_comparable(x), True, True, True, equal_nan=False)
    return [values.astype(x.dtype, copy=False), indices, inverse.reshape(x.shape), counts]


@op(
    "Unique",
    "x: T -> y: T, idx: out_idx",
    "out_idx: {index} = int32",
    shape=lambda x: [(None,), require_rank(x, 1, "x")],
    scratch=scratch.copies(3, indices=6),
    differentiable=False,
    samples=lambda: [Sample(_TIES, expect=[[2, 1, 0], [0, 1, 0, 2]])],
)
def unique_in_order(x: Array, *, out_idx: dtypes.DType) -> list[Array]:
    """In the order in which they first appear."""
    require_rank(spec_of(x), 1, "x")
    _, firsts, inverse, _ = unique_all.kernel(x)
    order = np.argsort(firsts)
    return [x[firsts[order]], np.argsort(order).astype(out_idx)[inverse]]


def _difference_shapes(x: Spec, y: Spec) -> list[Shape]:
    require_rank(x, 1, "x")
    require_rank(y, 1, "y")
    return [(None,), (None,)]


@op(
    "ListDiff",
    "x: T, y: T -> out: T, idx: out_idx",
    "T: {real}; out_idx: {index} = int32",
    shape=_difference_shapes,
    scratch=scratch.copies(3, indices=2),
    differentiable=False,
    samples=lambda: [Sample(_TIES, np.array([1, 5]), expect=[[2, 2, 0], [0, 2, 3]])],
)
def difference(x: Array, y: Array, *, out_idx: dtypes.DType) -> list[Array]:
    _difference_shapes(spec_of(x), spec_of(y))
    kept = np.flatnonzero(is_in.kernel(x, y, invert=True))
    return [x[kept], kept.astype(out_idx)]


def _bins_shape(x: Spec, weights: list[Spec], *, minlength: int) -> Shape:
    if minlength < 0:
        raise InvalidArgumentError(f"minlength is {minlength}, but cannot be negative")
    for each in weights:
        merge_shapes(x.shape, each.shape)
    require_rank(x, 1, "the input")
    return (None,)


@op(
    "_BinCount",
    "x: Tidx, weights: N * T -> bins: T",
    "Tidx: {integer}; T: {float, int64} = int64; minlength: int = 0",
    scratch=scratch.arrays(indices=1),
    shape=_bins_shape,
    samples=lambda: [
        Sample(_TIES, [], minlength=4, expect=[1, 1, 2, 0]),
        Sample(_TIES, [floats(4)], expect=lambda _, ws: [ws[0][3], ws[0][1], ws[0][0] + ws[0][2]]),
    ],
)
def bin_count(x: Array, weights: list[Array], *, T: dtypes.DType, minlength: int) -> Array:
    if x.size and x.min() < 0:
        raise InvalidArgumentError(f"cannot count the negative value {x.min()}")
    counts = np.bincount(as_positions(x), _comparable(weights[0]) if weights else None, minlength)
    return counts.astype(T, copy=False)


bin_count.gradient(lambda f, node, dy: [None, *[f.GatherV2(dy, node.inputs[0], 0)] * node.attrs["N"]])


def _repeated_shape(count: Spec, repeats: Spec) -> Shape:
    require_rank(count, 0, "count")
    times = ints_in(repeats, "repeats")
    if repeats.size != 1 and not compatible((repeats.size,), (count.value,)):
        raise InvalidArgumentError(
            f"an axis of size {count.value} needs 1 or {count.value} repeats, not {repeats.size}"
        )
    if times is None or (len(times) == 1 and count.value is None):
        return (None,)
    if min(times, default=0) < 0:
        raise InvalidArgumentError("repeats cannot be negative")
    return (times[0] * count.value if len(times) == 1 else sum(times),)


@op(
    "_RepeatedPositions",
    "count: int64, repeats: T -> positions: int64",
    "T: {integer}",
    shape=_repeated_shape,
    static=["count", "repeats"],
    differentiable=False,
    samples=lambda: [Sample(2, 2, expect=[0, 0, 1, 1]), Sample(3, np.array([2, 0, 1]), expect=[0, 0, 2])],
)
def repeated_positions(count: Array, repeats: Array) -> Array:
    return np.repeat(np.arange(count.item()), as_positions(repeats))
