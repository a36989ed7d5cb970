"""Ops that make a tensor on its own device from a few numbers."""

import math
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import rescued
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import require_rank, same_shape, shape_in
from eagerly_core.specs import Shape, Spec, merge_shapes


def _fill_shape(dims: Spec, value: Spec) -> Shape:
    require_rank(value, 0, "value")
    return shape_in(dims)


@op(
    "Fill",
    "dims: index_type, value: T -> output: T",
    "index_type: {index} = int32",
    axes="#...->...",
    shape=_fill_shape,
    static=["dims"],
    samples=lambda: [Sample((2, 1), np.float64(1.5), expect=[[1.5], [1.5]]), Sample((), np.int8(3), expect=3)],
)
def fill(dims: Array, value: Array, out: Array | None = None) -> Array:
    if out is None:
        out = np.empty(dims.tolist(), value.dtype)
    out[...] = value
    return out


@fill.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [None, lambda: f.Sum(f.Reshape(dy, (-1,)), 0)]


@op(
    "ZerosLike",
    "x: T -> y: T",
    axes=ELEMENTWISE,
    shape=same_shape,
    differentiable=False,
    samples=lambda: [Sample(floats(1, 2), expect=[[0, 0]])],
    shape_only=True,
)
def zeros_like(x: Array) -> Array:
    return np.full(x.shape, b"", object) if x.dtype.kind == "O" else np.zeros(x.shape, x.dtype)


@op(
    "OnesLike",
    "x: T -> y: T",
    "T: {numeric, bool}",
    axes=ELEMENTWISE,
    shape=same_shape,
    differentiable=False,
    samples=lambda: [Sample(floats(1, 2), expect=[[1, 1]])],
    shape_only=True,
)
def ones_like(x: Array) -> Array:
    return np.ones(x.shape, x.dtype)


def range_length(start: Any, limit: Any, delta: Any) -> int:
    if delta == 0 or not math.isfinite((limit - start) / delta):
        raise InvalidArgumentError(f"cannot count from {start} to {limit} in steps of {delta}")
    return max(0, -((start - limit) // delta) if isinstance(delta, int) else math.ceil((limit - start) / delta))


def _range_shape(*bounds: Spec) -> Shape:
    for bound in bounds:
        require_rank(bound, 0, "each of start, limit and delta")
    values = [bound.value for bound in bounds]
    return (None if None in values else range_length(*values),)


@op(
    "Range",
    "start: Tidx, limit: Tidx, delta: Tidx -> output: Tidx",
    "Tidx: {real} = int32",
    shape=_range_shape,
    static=["start", "limit", "delta"],
    differentiable=False,
    samples=lambda: [
        Sample(7, 0, -3, expect=[7, 4, 1]),
        Sample(0.0, 1.0, 0.5, expect=[0, 0.5]),
        Sample(1, 1, 1, expect=[]),
    ],
)
def range_(start: Array, limit: Array, delta: Array) -> Array:
    first, step = start.item(), delta.item()
    counted = np.arange(range_length(first, limit.item(), step), dtype=start.dtype if isinstance(step, int) else float)
    if step != 1:
        counted *= step
    if first:
        counted += first
    return counted.astype(start.dtype, copy=False)


def _lin_space_shape(start: Spec, stop: Spec, num: Spec) -> Shape:
    for scalar in (start, stop, num):
        require_rank(scalar, 0, "each of start, stop and num")
    if (num.value or 0) < 0:
        raise InvalidArgumentError(f"num is {num.value}, but cannot be negative")
    return (num.value,)


@op(
    "LinSpace",
    "start: T, stop: T, num: Tidx -> output: T",
    "T: {inexact}; Tidx: {index} = int32; endpoint: bool = True",
    shape=_lin_space_shape,
    static=["num"],
    samples=lambda: [
        Sample(np.float64(1), np.float64(2), 3, expect=[1, 1.5, 2]),
        Sample(np.float64(1), np.float64(2), 2, endpoint=False, expect=[1, 1.5]),
    ],
)
@rescued
def lin_space(start: Array, stop: Array, num: Array, *, endpoint: bool) -> Array:
    return np.linspace(start.item(), stop.item(), num.item(), endpoint)


@lin_space.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    def weighted(start: int, stop: int) -> Any:
        return f.Sum(dy * f.LinSpace(start, stop, node.inputs[2], T=dy.dtype, endpoint=node.attrs["endpoint"]), 0)

    return [lambda: weighted(1, 0), lambda: weighted(0, 1)]


def _eye_shape(shape: Spec) -> Shape:
    return merge_shapes(shape_in(shape), (None, None))


@op(
    "Eye",
    "shape: Tshape -> output: dtype",
    "Tshape: {index} = int32; dtype: {numeric, bool} = float32; k: int = 0",
    shape=_eye_shape,
    static=["shape"],
    differentiable=False,
    samples=lambda: [Sample((2, 3), k=1, expect=[[0, 1, 0], [0, 0, 1]])],
)
def eye(shape: Array, *, dtype: DType, k: int) -> Array:
    rows, columns = shape.tolist()
    return np.eye(rows, columns, k, dtype)
