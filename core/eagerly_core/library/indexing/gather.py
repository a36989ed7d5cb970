"""Ops that read or write the elements that integer tensors point at. An index may count from the end."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.library.arranging.shapes import inverted
from eagerly_core.library.arranging.slicing import along, writable
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import letters, listed
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import DOUBLE, SHORT, accumulator
from eagerly_core.ops.gradient_tools import (
    cast,
    constant_of,
    integer_zeros,
    part_of,
    rank_of,
    shape_of,
    size_along,
    vector_of,
    where_kept,
    with_shape,
)
from eagerly_core.ops.indexed_slices import IndexedSlices
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.room import room
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import BadIndexError, axis_in, of_rank, require_rank, shape_in, spliced
from eagerly_core.specs import Shape, Spec, compatible, format_shape, merge_shapes, normalize_axis

_ND_ATTRS = "Tindices: {integer}; bad_indices_policy: {'', 'DEFAULT', 'ERROR'} = ''"


def as_positions(indices: Array) -> Array:
    """NumPy refuses uint64 indices, or wraps the largest ones round to negative."""
    return np.minimum(indices, 2**63 - 1).astype(np.int64) if indices.dtype == dtypes.uint64 else indices


def _gather_shape(params: Spec, indices: Spec, axis: Spec, *, batch_dims: int) -> Shape:
    place = axis_in(axis, params.rank)
    if batch_dims:
        return _batch_gather_shape(params.shape, indices.shape, place, batch_dims)
    if place is None:
        return None if params.rank is None or indices.rank is None else of_rank(params.rank + indices.rank - 1)
    return spliced(params.shape, place, indices.shape)


def _batch_gather_shape(params: Shape, indices: Shape, axis: int | None, batch_dims: int) -> Shape:
    """The first `batch_dims` axes are common to both, and each of their elements is a gather of its own."""
    if params is None or indices is None or axis is None:
        return None
    common = batch_dims + len(indices) if batch_dims < 0 else batch_dims
    if not 0 <= common <= min(axis, len(indices)) or not compatible(params[:common], indices[:common]):
        shapes = f"{format_shape(params)} and {format_shape(indices)}"
        raise InvalidArgumentError(f"batch_dims is {batch_dims}, but {shapes} do not share so many axes before {axis}")
    return (*params[:axis], *indices[common:], *params[axis + 1 :])


def _batch_gather(params: Array, indices: Array, axis: int, batch_dims: int) -> Array:
    axis = normalize_axis(axis, params.ndim)
    shape: Any = _batch_gather_shape(params.shape, indices.shape, axis, batch_dims)
    common = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    sizes = params.shape
    batch, outer, inner = (math.prod(part) for part in (sizes[:common], sizes[common:axis], sizes[axis + 1 :]))
    picked = as_positions(indices).reshape(batch, 1, math.prod(indices.shape[common:]), 1)
    return np.take_along_axis(params.reshape(batch, outer, sizes[axis], inner), picked, 2).reshape(shape)


def _gather_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    if attrs["batch_dims"]:
        return "b*,b*->b*"
    term = letters(inputs[0].rank, listed(inputs[2]))
    return f"{term},...->{term.replace('_', '...')}"


@op(
    "GatherV2",
    "params: Tparams, indices: Tindices, axis: Taxis -> output: Tparams",
    "batch_dims: int = 0; Tindices: {integer}; Taxis: {index}",
    axes=_gather_axes,
    shape=_gather_shape,
    static=["axis"],
    samples=lambda: [
        Sample(floats(3, 2), np.array([2, 0, -1]), 0, expect=lambda x, *_: [x[2], x[0], x[2]]),
        Sample(floats(3, 2), np.array([[1], [1]]), 0, expect=lambda x, *_: [[x[1]], [x[1]]]),
        Sample(floats(2, 3, 2), np.array([[1, 1]]), -2, expect=lambda x, indices, axis: x[:, indices]),
        Sample(floats(3), np.int32(1), 0, expect=lambda x, *_: x[1]),
        *(
            Sample(
                np.arange(24).reshape(2, 2, 3, 2),
                np.array([[2, 0], [1, 1]]),
                2,
                batch_dims=common,
                expect=lambda x, indices, _: [each[:, picked] for each, picked in zip(x, indices, strict=True)],
            )
            for common in (1, -1)
        ),
    ],
)
def gather(params: Array, indices: Array, axis: Array, *, batch_dims: int) -> Any:
    if batch_dims:
        return _batch_gather(params, indices, axis.item(), batch_dims)
    if indices.size and not params.shape[axis.item()]:
        raise BadIndexError(f"axis {axis.item()} is empty, so every index is out of range")
    if params.flags.c_contiguous and params.dtype.kind != "O":
        return params.take(as_positions(indices), axis.item())
    # `take` would first copy all of a strided input.
    return params[along(axis.item(), params.ndim, np.asarray(as_positions(indices)))]


@gather.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    if node.attrs["batch_dims"]:
        raise UnimplementedError("the gradient of GatherV2 needs batch_dims to be 0; use take_along_axis")
    params, indices = node.inputs[:2]
    rank, index_rank = rank_of(params, "GatherV2"), rank_of(indices, "GatherV2")
    axis = constant_of(f, node.inputs[2], "GatherV2") % rank
    if axis == 0:
        if index_rank != 1:
            indices = f.Reshape(indices, (-1,))
            # The sizes come from `dy`, so that a loop need not keep `params` for them.
            sizes = [size_along(f, indices, 0), *(size_along(f, dy, each) for each in range(1 - rank, 0))]
            dy = with_shape(f, f.Reshape(dy, vector_of(f, sizes)), (None, *params.shape[1:]))
        return [IndexedSlices(dy, indices, shape_of(f, params))]

    def whole() -> Any:
        gathered = range(axis, axis + index_rank)
        terms = f.Transpose(dy, (*gathered, *range(axis), *range(gathered.stop, len(dy.shape))))
        order = (axis, *range(axis), *range(axis + 1, rank))
        sizes = vector_of(f, [size_along(f, params, each) for each in order])
        summed = f.ScatterNd(f.ExpandDims(cast(f, indices, dtypes.int64), -1), terms, sizes)
        return with_shape(f, f.Transpose(summed, inverted(order)), params.shape)

    return [indexed_part(f, params, dy, whole, [indices], ":," * axis + "*")]


def indexed_part(f: OpBuilder, x: Any, dy: Any, whole: Callable[[], Any], indices: list[Any], key: str) -> Any:
    """The gradient of `_Index`. Only scalars are sure to name no element twice."""
    if any(each.shape != () or each.dtype == dtypes.bool_ for each in indices):
        return whole

    def write(total: Any, part: Any) -> Any:
        return f._IndexUpdate(total, part, indices, key=key)

    return part_of(f, x, dy, whole, lambda total: f._Index(total, indices, key=key), write)


def _pointed_at(shape: Shape, indices: Spec) -> Shape:
    """The shape of what `indices`, whose last axis holds coordinates, select from a tensor."""
    if indices.shape == ():
        raise InvalidArgumentError("indices must have an axis for the coordinates")
    if shape is None or indices.shape is None or (depth := indices.shape[-1]) is None:
        return None
    if not 0 < depth <= len(shape):
        raise InvalidArgumentError(f"{depth} coordinates cannot index the shape {format_shape(shape)}")
    return (*indices.shape[:-1], *shape[depth:])


def _coordinates(indices: Array) -> tuple[Any, ...]:
    if not indices.shape[-1]:
        raise InvalidArgumentError("indices must hold at least one coordinate each")
    return (*(as_positions(indices[..., axis]) for axis in range(indices.shape[-1])), ...)


@op(
    "GatherNd",
    "params: Tparams, indices: Tindices -> output: Tparams",
    _ND_ATTRS,
    shape=lambda params, indices: _pointed_at(params.shape, indices),
    samples=lambda: [
        Sample(floats(2, 3, 2), np.array([[1, 2], [0, 0], [1, -1]]), expect=lambda x, _: [x[1, 2], x[0, 0], x[1, 2]]),
        Sample(floats(2, 3), np.array([1, 2]), expect=lambda x, _: x[1, 2]),
    ],
)
def gather_nd(params: Array, indices: Array) -> Any:
    return params[_coordinates(indices)]


@gather_nd.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    params, indices = node.inputs
    return [with_shape(f, f.ScatterNd(cast(f, indices, dtypes.int64), dy, shape_of(f, params)), params.shape)]


def _scattered(shape: Shape, indices: Spec, updates: Spec) -> Shape:
    expected = _pointed_at(shape, indices)
    if not compatible(updates.shape, expected):
        raise InvalidArgumentError(
            f"updates must have the shape {format_shape(expected)}, not {format_shape(updates.shape)}"
        )
    return shape


def add_at(target: Array, key: tuple[Any, ...], updates: Array) -> Array:
    """`target[key] += updates`, where a position that is named twice gets both updates."""
    rows, wide = key[0], accumulator(target.dtype, _most_repeats(target, key))
    if wide != target.dtype:
        with room(wide.itemsize * (target.size + updates.size)):
            target[...] = add_at(target.astype(wide), key, updates.astype(wide))
    elif (
        all(item is ... for item in key[1:])
        and _are_rows_of(rows, target)
        and updates.shape == rows.shape + target.shape[1:]
    ):
        # NumPy has a fast loop only for single elements of a vector. It is five times faster, even with this detour.
        width = target[0].size
        with room(8 * (updates.size + rows.size + width)):
            elements = rows.astype(np.int64).reshape(-1, 1) * width + np.arange(width)
            np.add.at(target.reshape(-1), elements.reshape(-1), updates.reshape(-1))
    else:
        np.add.at(target, key, updates)
    return target


def _most_repeats(target: Array, key: tuple[Any, ...]) -> int:
    """No position gets more terms than this, counting the value that it has."""
    indices = [item for item in key if isinstance(item, np.ndarray | np.integer) and item.dtype.kind != "b"]
    masked = max((item.size for item in key if isinstance(item, np.ndarray) and item.dtype.kind == "b"), default=1)
    count = np.broadcast(*indices).size * masked if indices else 1
    # Counting takes a sort, which pays only where it may save widening a target that is larger.
    if target.dtype in DOUBLE and SHORT <= count < target.size:
        with room(32 * count):
            count = min(np.unique_counts(each).counts.max() * (count // each.size) for each in indices)
    return count + 1


def _are_rows_of(rows: Any, target: Array) -> bool:
    if not isinstance(rows, np.ndarray) or rows.dtype.kind == "b" or target.ndim < 2 or not target.flags.c_contiguous:
        return False
    return bool(rows.size and -len(target) <= int(rows.min()) and int(rows.max()) < len(target))


_ROWS = np.array([[2], [0], [2]])


@op(
    "ScatterNd",
    "indices: Tindices, updates: T, shape: Tindices -> output: T",
    f"T: {{numeric, bool}}; {_ND_ATTRS}",
    shape=lambda indices, updates, shape: _scattered(shape_in(shape), indices, updates),
    static=["shape"],
    samples=lambda: [
        Sample(_ROWS - [[0], [0], [3]], floats(3, 2), (3, 2), expect=lambda _, u, shape: [u[1], [0, 0], u[0] + u[2]])
    ],
)
def scatter_nd(indices: Array, updates: Array, shape: Array) -> Array:
    return add_at(np.zeros(shape.tolist(), updates.dtype), _coordinates(indices), updates)


scatter_nd.gradient(lambda f, node, dy: [None, f.GatherNd(dy, node.inputs[0])])


@op(
    "TensorScatterAdd",
    "tensor: T, indices: Tindices, updates: T -> output: T",
    f"T: {{numeric}}; {_ND_ATTRS}",
    shape=lambda x, indices, updates: _scattered(x.shape, indices, updates),
    in_place=True,
    fresh=True,
    samples=lambda: [Sample(floats(3), _ROWS, floats(3), expect=lambda x, _, u: x + np.array([u[1], 0, u[0] + u[2]]))],
)
def tensor_scatter_add(x: Array, indices: Array, updates: Array, out: Array | None = None) -> Array:
    return add_at(writable(x, out), _coordinates(indices), updates)


tensor_scatter_add.gradient(lambda f, node, dy: [dy, None, lambda: f.GatherNd(dy, node.inputs[1])])


@op(
    "TensorScatterUpdate",
    "tensor: T, indices: Tindices, updates: T -> output: T",
    _ND_ATTRS,
    shape=lambda x, indices, updates: _scattered(x.shape, indices, updates),
    in_place=True,
    fresh=True,
    samples=lambda: [Sample(floats(3), _ROWS[:2], floats(2, seed=1), expect=lambda x, _, u: [u[1], x[1], u[0]])],
)
def tensor_scatter_update(x: Array, indices: Array, updates: Array, out: Array | None = None) -> Array:
    result = writable(x, out)
    result[_coordinates(indices)] = updates
    return result


@tensor_scatter_update.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    _, indices, updates = node.inputs

    def read_back(numbers: Any) -> Any:
        return f.GatherNd(f.TensorScatterUpdate(integer_zeros(f, dy), indices, numbers), indices)

    return [
        lambda: f.TensorScatterUpdate(dy, indices, f.ZerosLike(updates)),
        None,
        lambda: where_kept(f, f.GatherNd(dy, indices), read_back),
    ]


def _segments_shape(data: Spec, segment_ids: Spec, num_segments: Spec) -> Shape:
    require_rank(num_segments, 0, "num_segments")
    if (num_segments.value or 0) < 0:
        raise InvalidArgumentError("num_segments cannot be negative")
    if data.shape is None or segment_ids.rank is None:
        return None
    merge_shapes(data.shape[: segment_ids.rank], segment_ids.shape)
    return (num_segments.value, *data.shape[segment_ids.rank :])


@op(
    "UnsortedSegmentSum",
    "data: T, segment_ids: Tindices, num_segments: Tnumsegments -> output: T",
    "T: {numeric}; Tindices: {integer}; Tnumsegments: {index} = int32",
    axes=lambda inputs, _: "{0}...,{0}->_...".format(letters(inputs[1].rank)),
    scratch=scratch.arrays(indices=0.25, widens=False),
    shape=_segments_shape,
    static=["num_segments"],
    samples=lambda: [
        Sample(floats(4, 2), np.array([1, -1, 1, 0]), 3, expect=lambda x, *_: [x[3], x[0] + x[2], [0, 0]])
    ],
)
def unsorted_segment_sum(data: Array, segment_ids: Array, num_segments: Array) -> Array:
    """Here, as in TensorFlow, a negative id drops its row."""
    result = np.zeros((num_segments.item(), *data.shape[segment_ids.ndim :]), data.dtype)
    kept = segment_ids >= 0
    if not kept.all():
        with room(data.nbytes + 16 * kept.size):
            data, segment_ids = data[kept], segment_ids[kept]
    return add_at(result, (as_positions(segment_ids),), data)


@unsorted_segment_sum.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    # Dropped rows read a row of zeros, added at the end.
    margins = np.array([(0, 1)] + [(0, 0)] * (rank_of(dy, "UnsortedSegmentSum") - 1))
    return [f.GatherV2(f.Pad(dy, margins), f.Maximum(cast(f, node.inputs[1], dtypes.int64), -1), 0)]


@op(
    "Where",
    "input: T -> index: int64",
    "T: {numeric, bool} = bool",
    scratch=scratch.arrays(widens=False),
    shape=lambda x: (None, x.rank),
    differentiable=False,
    samples=lambda: [Sample(np.array([[0, 2], [3, 0]]), expect=[[0, 1], [1, 0]])],
)
def where(x: Array) -> Array:
    with room(16 * x.ndim * int(np.count_nonzero(x))):
        return np.argwhere(x).astype(dtypes.int64, copy=False)
