"""Ops that choose or place elements, for TensorFlow's clients: masks, one-hot targets and top-k metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.linalg.bands import total
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import letters
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import bools, floats
from eagerly_core.ops.shape_rules import require_rank
from eagerly_core.specs import Shape, Spec, compatible, merge_shapes, normalize_axis, spec_of


def _select_shape(condition: Spec, t: Spec, e: Spec) -> Shape:
    shape = merge_shapes(t.shape, e.shape)
    if not any(compatible(condition.shape, allowed) for allowed in ((), shape, shape and shape[:1])):
        raise InvalidArgumentError("the condition must be a scalar, or have an element for each row or each element")
    return shape


@op(
    "Select",
    "condition: bool, t: T, e: T -> output: T",
    axes=lambda inputs, _: "{},{},{}->{}".format(*(letters(x.rank) for x in (*inputs, inputs[1]))),
    shape=_select_shape,
    samples=lambda: [
        Sample(bools(2, 3), floats(2, 3), floats(2, 3, seed=1), expect=lambda c, t, e: c * t + ~c * e),
        Sample(np.array([True, False]), floats(2, 2), floats(2, 2, seed=1), expect=lambda c, t, e: [t[0], e[1]]),
    ],
)
def select(condition: Array, t: Array, e: Array) -> Array:
    """Unlike in SelectV2, a vector of conditions chooses whole rows."""
    _select_shape(*map(spec_of, (condition, t, e)))
    return np.where(condition.reshape(condition.shape + (1,) * (t.ndim - condition.ndim)), t, e)


@select.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    condition, zeros = node.inputs[0], f.ZerosLike(dy)
    return [None, lambda: f.Select(condition, dy, zeros), lambda: f.Select(condition, zeros, dy)]


def _one_hot_shape(indices: Spec, depth: Spec, on: Spec, off: Spec, *, axis: int) -> Shape:
    for spec, name in ((depth, "depth"), (on, "on_value"), (off, "off_value")):
        require_rank(spec, 0, name)
    if (depth.value or 0) < 0:
        raise InvalidArgumentError(f"depth must not be negative, but is {depth.value}")
    if indices.shape is None:
        return None
    axis = normalize_axis(axis, len(indices.shape) + 1)
    return (*indices.shape[:axis], depth.value, *indices.shape[axis:])


def _one_hot_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    term = letters((inputs[0].rank or 0) + 1, [attrs["axis"]])
    return f"{term.replace('_', '')}->{term}"


@op(
    "OneHot",
    "indices: TI, depth: int32, on_value: T, off_value: T -> output: T",
    "axis: int = -1; TI: {index, int8, uint8} = int64",
    axes=_one_hot_axes,
    shape=_one_hot_shape,
    static=["depth"],
    samples=lambda: [
        Sample(np.array([2, -1]), np.int32(3), np.array(5.0), np.array(1.0), expect=[[1, 1, 5], [1, 1, 1]]),
        Sample(np.array([1, 1]), np.int32(2), np.array(5.0), np.array(1.0), axis=0, expect=[[1, 1], [5, 5]]),
    ],
)
def one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int) -> Array:
    return np.moveaxis(np.where(indices[..., None] == np.arange(int(depth)), on, off), -1, axis)


@one_hot.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    indices, depth = node.inputs[:2]
    by_on = total(f, dy * f.OneHot(indices, depth, 1, 0, **node.attrs))
    return [None, None, by_on, total(f, dy) - by_on]


def _stitched_shape(indices: Sequence[Spec], data: Sequence[Spec]) -> Shape:
    row: Shape = None
    for where, rows in zip(indices, data, strict=True):
        if where.shape is not None and rows.shape is not None:
            merge_shapes(where.shape, rows.shape[: len(where.shape)])
            row = merge_shapes(row, rows.shape[len(where.shape) :])
    return None if row is None else (None, *row)


@op(
    "DynamicStitch",
    "indices: N * int32, data: N * T -> merged: T",
    shape=_stitched_shape,
    samples=lambda: [
        Sample(
            [np.array([0, 2], np.int32), np.array([1], np.int32)],
            [np.array([5.0, 7.0]), np.array([6.0])],
            expect=[5, 6, 7],
        )
    ],
)
def stitch(indices: list[Array], data: list[Array]) -> Array:
    """Puts each row of the data where its index says. Of several rows for one place, the last is kept."""
    if any((where < 0).any() for where in indices):
        raise InvalidArgumentError("indices must not be negative")
    count = 1 + max(int(where.max(initial=-1)) for where in indices)
    merged = np.zeros((count, *data[0].shape[indices[0].ndim :]), data[0].dtype)
    for where, rows in zip(indices, data, strict=True):
        merged[where] = rows
    return merged


@stitch.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    indices = node.inputs[: node.attrs["N"]]
    return [None] * len(indices) + [f.GatherV2(dy, where, 0) for where in indices]


def _top_shape(x: Spec, k: Spec) -> list[Shape]:
    require_rank(k, 0, "k")
    if x.shape is None:
        return [None, None]
    if not x.shape or (k.value is not None and not 0 <= k.value <= (k.value if x.shape[-1] is None else x.shape[-1])):
        raise InvalidArgumentError(f"k must be from 0 to the size of the input's last axis, not {k.value}")
    return [(*x.shape[:-1], k.value)] * 2


@op(
    "TopKV2",
    "input: T, k: Tk -> values: T, indices: index_type",
    "sorted: bool = True; T: {real}; Tk: {int16, index} = int32; index_type: {int16, index} = int32",
    axes="..._->..._,..._",
    shape=_top_shape,
    scratch=scratch.copies(1, indices=1.5),
    static=["k"],
    samples=lambda: [
        Sample(np.array([[1.0, 4.0, 3.0], [9.0, 2.0, 5.0]]), np.int32(2), expect=[[[4, 3], [9, 5]], [[1, 2], [0, 2]]])
    ],
)
def top_k(x: Array, k: Array, *, index_type: DType) -> list[Array]:
    _top_shape(spec_of(x), spec_of(k, static=True))
    # Sorting the reversed input and reading backwards puts the first of equal values first.
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., : int(k)]
    return [np.take_along_axis(x, order, -1), order.astype(index_type)]


@top_k.gradient
def _(f: OpBuilder, node: Node, dvalues: Any, dindices: Any) -> list[Any]:
    (x, _), indices = node.inputs, f.Cast(node.outputs[1], DstT=np.dtype(np.int64))
    hot = f.OneHot(indices, f.GatherV2(f.Shape(x), -1, 0), 1, 0, T=x.dtype)
    return [with_shape(f, f.Einsum([dvalues, hot], equation="...k,...kn->...n"), x.shape)]


@op(
    "InTopKV2",
    "predictions: float32, targets: T, k: T -> precision: bool",
    "T: {index} = int32",
    axes="b_,b->b",
    scratch=scratch.arrays(inputs=1.5),
    shape=lambda scores, targets, k: merge_shapes(require_rank(scores, 2, "predictions")[:1], targets.shape),
    differentiable=False,
    samples=lambda: [
        Sample(np.array([[1, 4, 3], [9, 2, 5]], np.float32), np.array([2, 1]), np.array(2), expect=[True, False])
    ],
)
def in_top_k(scores: Array, targets: Array, k: Array) -> Any:
    valid = (targets >= 0) & (targets < scores.shape[1]) & np.isfinite(scores).all(1)
    own = np.take_along_axis(scores, np.where(valid, targets, 0)[:, None], 1)
    return valid & ((scores > own).sum(1) < k)
