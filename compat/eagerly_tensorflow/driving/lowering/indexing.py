"""Rules for ops that take indices. TensorFlow's are int32 or int64, and never count from the end."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.library.indexing import advanced_indexing
from eagerly_core.library.indexing.gather import as_positions
from eagerly_core.ops.gradient_tools import cast, size_along
from eagerly_core.specs import Spec
from eagerly_tensorflow.driving.lowering.builder import Lowering, Term, lowers


def as_int64(f: Lowering, indices: Term) -> Any:
    if indices.is_constant:
        return f.constant(as_positions(indices.data).astype(dtypes.int64))
    return cast(f, f.Minimum(indices, 2**63 - 1) if indices.dtype == dtypes.uint64 else indices, dtypes.int64)


def from_start(f: Lowering, indices: Term, sizes: Any) -> Any:
    """Indices that are not negative. One that is out of range stays as it is, for TensorFlow to name."""
    plain = as_int64(f, indices)
    if indices.dtype in dtypes.UNSIGNED or (plain.is_constant and not (plain.data < 0).any()):
        return plain
    shifted = plain + sizes
    return f.SelectV2(f.LogicalAnd(f.Less(plain, 0), f.GreaterEqual(shifted, 0)), shifted, plain)


def _between(f: Lowering, x: Term, start: Any, end: Any) -> Any:
    return f.LogicalAnd(f.GreaterEqual(x, start), f.Less(x, end))


def check_rows(f: Lowering, rows: Term, count: Any) -> None:
    """Has the server stop here unless all of `rows` are in range."""
    is_inside = f.All(f.Reshape(_between(f, rows, 0, count), (-1,)), 0)
    f.Assert(is_inside, [b"an index is out of range for the variable's rows:", rows])


@lowers("GatherV2")
def _(f: Lowering, params: Term, indices: Term, axis: Term) -> Any:
    return f.same(params, from_start(f, indices, size_along(f, f.sized(params), f.read(axis).item())), axis)


def _coordinates(f: Lowering, indices: Term, shape: Sequence[int]) -> Any:
    return from_start(f, indices, tuple(shape[: f.sized(indices).shape[-1]]))


@lowers("GatherNd", "TensorScatterAdd", "TensorScatterUpdate")
def _(f: Lowering, x: Term, indices: Term, *updates: Term) -> Any:
    return f.same(x, _coordinates(f, indices, f.sized(x).shape), *updates)


@lowers("ScatterNd")
def _(f: Lowering, indices: Term, updates: Term, shape: Term) -> Any:
    sizes = f.read(shape).tolist()
    if not math.prod(f.sized(updates).shape):
        return f.Fill(tuple(sizes), f.constant(0, updates.dtype))
    return f.same(_coordinates(f, indices, sizes), updates, f.constant(sizes, dtypes.int64, static=True))


@lowers("UnsortedSegmentSum")
def _(f: Lowering, data: Term, segment_ids: Term, num_segments: Term) -> Any:
    return f.same(data, as_int64(f, segment_ids), num_segments)


def _flat_positions(f: Lowering, shape: tuple[int, ...], indices: Sequence[Term], text: str) -> Any:
    """For each element that a key selects from a tensor of this shape, its position in the flattened tensor."""
    indices = list(map(f.sized, indices))
    specs = (Spec(dtypes.int64, shape), *(index.spec for index in indices))
    advanced_indexing.index.resolve(specs, (("key", text),))
    numbered = advanced_indexing.numpy_key(text, [np.array(number) for number in range(len(indices))])
    key = [indices[item] if isinstance(item, np.ndarray) else item for item in numbered]
    widths = [
        (len(item.shape) if item.dtype == dtypes.bool_ else 1) if isinstance(item, Term) else isinstance(item, slice)
        for item in key
    ]
    widths[key.index(...)] = len(shape) - sum(widths)

    def offsets(axis: int, part: slice = slice(None)) -> Any:
        return f.Range(*part.indices(shape[axis])) * math.prod(shape[axis + 1 :])

    parts: list[Any] = []
    picked: Any = f.constant(0)
    axis = start = 0
    for item, width in zip(key, widths, strict=True):
        if item is None:
            parts.append(f.constant([0]))
        elif item is ...:
            parts += map(offsets, range(axis, axis + width))
        elif isinstance(item, slice):
            parts.append(offsets(axis, item))
        elif item.dtype == dtypes.bool_:
            chosen = f.Reshape(f.Where(f.Reshape(item, (-1,))), (-1,))
            picked, start = picked + chosen * math.prod(shape[axis + width :]), len(parts)
        else:
            # A gather, and no product, so that each index is checked against its own axis.
            picked, start = picked + f.GatherV2(offsets(axis), item, 0), len(parts)
        axis += width
    places = [place for place, item in enumerate(key) if isinstance(item, Term)]
    parts.insert(0 if places and places[-1] - places[0] >= len(places) else start, f.sized(picked))
    total = parts[0]
    for part in parts[1:]:
        total = f.Reshape(total, total.shape + (1,) * len(part.shape)) + part
    return total


@lowers("_Index")
def _(f: Lowering, x: Term, indices: list[Term], *, key: str) -> Any:
    x = f.sized(x)
    return f.GatherV2(f.Reshape(x, (x.spec.size,)), _flat_positions(f, x.shape, indices, key), 0)


@lowers("_IndexGrad")
def _(f: Lowering, shape: Term, dy: Term, indices: list[Term], *, key: str) -> Any:
    sizes = tuple(f.read(shape).tolist())
    positions = _flat_positions(f, sizes, indices, key)
    return f.Reshape(f.UnsortedSegmentSum(f.BroadcastTo(dy, positions.shape), positions, math.prod(sizes)), sizes)


@lowers("_IndexUpdate")
def _(f: Lowering, x: Term, value: Term, indices: list[Term], *, key: str) -> Any:
    x = f.sized(x)
    positions = _flat_positions(f, x.shape, indices, key)
    count = positions.spec.size
    updates = f.Reshape(f.BroadcastTo(value, positions.shape), (count,))
    if not count:
        return x
    return f.Reshape(f.TensorScatterUpdate(f.Reshape(x, (-1,)), f.Reshape(positions, (count, 1)), updates), x.shape)


@lowers("_Positions")
def _(f: Lowering, x: Term, *, N: int) -> Any:
    specs = advanced_indexing.positions.resolve((f.sized(x).spec,), (("N", N),)).outputs
    return [f.Reshape(f.Range(0, spec.size, 1), spec.shape) for spec in specs]


@lowers("_SortByShard")
def _(f: Lowering, indices: Term, *, ends: tuple[int, ...]) -> Any:
    flat = f.Reshape(from_start(f, indices, ends[-1]), (-1,))
    check_rows(f, flat, ends[-1])
    starts = (0, *ends[:-1])
    positions = [f.Reshape(f.Where(_between(f, flat, *bounds)), (-1,)) for bounds in zip(starts, ends, strict=True)]
    return [f.GatherV2(flat, own, 0) - start for own, start in zip(positions, starts, strict=True)] + positions


@lowers("_StitchRows")
def _(f: Lowering, indices: Term, positions: list[Term], rows: list[Term]) -> Any:
    ordered = f.sized(f.GatherV2(f.ConcatV2(rows, 0), f.InvertPermutation(f.ConcatV2(positions, 0)), 0))
    return f.Reshape(ordered, f.sized(indices).shape + ordered.shape[1:])
