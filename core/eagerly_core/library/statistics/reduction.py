"""Ops that combine the elements along some axes."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import all_but, letters, listed, without
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import DOUBLE, WIDER, accumulator, rescued, total, widened
from eagerly_core.ops.gradient_tools import broadcast_like, cast, conj, is_known, real_part, wide_gradient
from eagerly_core.ops.registry import Node, Op, Sample, op
from eagerly_core.ops.samples import bools, floats
from eagerly_core.ops.shape_rules import axis_in, ints_in, normalize_axes, of_rank
from eagerly_core.specs import Shape, Spec, format_shape

_SCANNED_AT_ONCE, _FEWEST_SCANNED = 1 << 13, 256


def _reduced_shape(x: Spec, axes: Spec, *, keep_dims: bool) -> Shape:
    named = ints_in(axes, "the axes")
    if x.shape is None:
        return None
    if named is None:
        return of_rank(x.rank if keep_dims else None if axes.size is None else max(len(x.shape) - axes.size, 0))
    reduced = normalize_axes(named, len(x.shape))
    if keep_dims:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    return tuple(size for axis, size in enumerate(x.shape) if axis not in reduced)


def _extreme_shape(x: Spec, axes: Spec, *, keep_dims: bool = False) -> Shape:
    shape = _reduced_shape(x, axes, keep_dims=keep_dims)
    if x.shape and any(x.shape[axis] == 0 for axis in ints_in(axes, "the axes") or ()):
        raise InvalidArgumentError(f"an empty axis of shape {format_shape(x.shape)} has no extreme element")
    return shape


def _reduced_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any], adds: bool = False) -> str:
    """Only a reduction that `adds` can run on pieces of the axes that it removes."""
    reduced = listed(inputs[1])
    kept = letters(inputs[0].rank, reduced)
    return f"{letters(len(kept)) if adds else kept}->{kept if attrs.get('keep_dims') else without(kept, reduced)}"


_ALONG = all_but(lambda inputs, _: listed(inputs[1]))


def _reducer(ufunc: np.ufunc) -> Callable[..., Any]:
    reduce = ufunc.reduce

    def kernel(x: Array, axes: Array, *, keep_dims: bool) -> Any:
        dtype = x.dtype
        axis = tuple(axes.tolist()) if axes.ndim else axes.item()
        if dtype in WIDER:
            return reduce(x, axis, WIDER[dtype], keepdims=keep_dims).astype(dtype)
        return reduce(x, axis, keepdims=keep_dims)

    return kernel


def _sum_along(axis: Any, keep_dims: bool, x: Array) -> Any:
    result = total(x, axis, keep_dims)
    return result if result.dtype is x.dtype else result.astype(x.dtype)


def _mean_along(axis: Any, keep_dims: bool, x: Array) -> Any:
    dtype = x.dtype
    sums = np.sum(x, axis, dtypes.float64, keepdims=keep_dims) if dtype.kind in "iu" else total(x, axis, keep_dims)
    mean = sums / (x.size // (sums.size or 1))
    return mean if mean.dtype is dtype else mean.astype(dtype)


def _sum(x: Array, axes: Array, *, keep_dims: bool) -> Any:
    return _sum_along(tuple(axes.tolist()) if axes.ndim else axes.item(), keep_dims, x)


def _mean(x: Array, axes: Array, *, keep_dims: bool) -> Any:
    return _mean_along(tuple(axes.tolist()) if axes.ndim else axes.item(), keep_dims, x)


@rescued
def _prod(x: Array, axes: Array, *, keep_dims: bool) -> Any:
    return np.prod(x, tuple(axes.ravel().tolist()), DOUBLE.get(x.dtype, x.dtype), keepdims=keep_dims)


def _by_rows(reference: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    return lambda x, axis: [reference(row) for row in x.tolist()]


def _reduction(name: str, kernel: Callable[..., Any], allowed: str, reference: Callable[[list[Any]], Any]) -> Op:
    def samples() -> list[Sample]:
        make: Any = bools if allowed == "bool" else floats
        x, cube = make(2, 3), make(2, 3, 2)
        planes = [reference(cube[:, middle].ravel().tolist()) for middle in range(3)]
        return [
            Sample(x, -1, expect=_by_rows(reference)),
            Sample(x, (0, 1), expect=reference(x.ravel().tolist())),
            Sample(x, (0,), keep_dims=True, expect=[[reference(column) for column in x.T.tolist()]]),
            Sample(cube, (2, 0), expect=planes),
            Sample(x, (), expect=x),
        ]

    kind, attrs = ("bool", "") if allowed == "bool" else ("T", f"T: {{{allowed}}};")
    return op(
        name,
        f"input: {kind}, reduction_indices: Tidx -> output: {kind}",
        f"keep_dims: bool = False; {attrs} Tidx: {{index}} = int32",
        shape=_extreme_shape if name in ("Max", "Min") else _reduced_shape,
        static=["reduction_indices"],
        axes=_reduced_axes,
        differentiable=allowed != "bool",
        samples=samples,
    )(kernel)


sum_ = _reduction("Sum", _sum, "numeric", sum)
mean = _reduction("Mean", _mean, "numeric", lambda row: sum(row) / len(row))
prod = _reduction("Prod", _prod, "numeric", math.prod)
max_ = _reduction("Max", _reducer(np.maximum), "real, time", max)
min_ = _reduction("Min", _reducer(np.minimum), "real, time", min)
_reduction("All", _reducer(np.logical_and), "bool", all)
_reduction("Any", _reducer(np.logical_or), "bool", any)


prod.scratch = scratch.rescue(3)
sum_.scratch = max_.scratch = min_.scratch = scratch.arrays(inputs=1 / 32, outputs=1, widens=False)
mean.scratch = scratch.arrays(inputs=1 / 32, outputs=2, widens=False)
sum_.keeps_elements, sum_.axes = True, functools.partial(_reduced_axes, adds=True)
sum_.shortcut(lambda inputs, _, attrs: functools.partial(_sum_along, inputs[1].value, attrs["keep_dims"]))
mean.shortcut(lambda inputs, _, attrs: functools.partial(_mean_along, inputs[1].value, attrs["keep_dims"]))


@op(
    "_CountTrue",
    "input: bool, reduction_indices: Tidx -> output: int64",
    "keep_dims: bool = False; Tidx: {index} = int32",
    shape=_reduced_shape,
    static=["reduction_indices"],
    axes=sum_.axes,
    fresh=True,
    differentiable=False,
    samples=lambda: [
        Sample(bools(2, 3), -1, expect=_by_rows(sum)),
        Sample(bools(2, 3), (0, 1), expect=bools(2, 3).sum()),
    ],
)
def count_true(x: Array, axes: Array, *, keep_dims: bool) -> Any:
    """A sum of bools, without their copy as int64."""
    return np.sum(x, tuple(axes.ravel().tolist()), dtypes.int64, keepdims=keep_dims)


def _kept(f: OpBuilder, node: Node, reduced: Any) -> Any:
    """A tensor of the output's shape, in a shape that broadcasts against the input."""
    return reduced if node.attrs["keep_dims"] or reduced.shape == () else f.ExpandDims(reduced, node.inputs[1])


@sum_.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [broadcast_like(f, _kept(f, node, dy), node.inputs[0])]


@mean.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    # The count's reciprocal may be too small for half precision, though the gradient is not.
    x, wide = node.inputs[0], WIDER.get(dtype := dy.dtype)
    if is_known(x.shape) and is_known(dy.shape):
        share = math.prod(dy.shape) / max(math.prod(x.shape), 1)
    else:
        outputs, inputs = (cast(f, f.Size(each, out_type=dtypes.int64), dtypes.float64) for each in (dy, x))
        share = cast(f, f.DivNoNan(outputs, inputs), wide or dtype)
    return [broadcast_like(f, _kept(f, node, cast(f, cast(f, dy, wide) * share, dtype) if wide else dy * share), x)]


@wide_gradient(prod, DOUBLE)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    """Each factor's is the product of the others."""
    (x, axes), y = node.inputs, _kept(f, node, node.outputs[0])
    if not is_known(axes.shape):
        raise UnimplementedError("the gradient of Prod needs to know how many axes it multiplies along")
    others, rest = f.OnesLike(x), x
    for axis in f.Unpack(f.Reshape(axes, (-1,)), num=count) if (count := math.prod(axes.shape)) else ():
        before, after = (f.Cumprod(rest, axis, exclusive=True, reverse=reverse) for reverse in (False, True))
        others, rest = others * before * after, f.Prod(rest, axis, keep_dims=True)
    # Those running products may leave the range of the dtype. Where the whole did not, dividing it is safe.
    size = f.ComplexAbs(y, Tout=dtypes.float64) if y.dtype in dtypes.COMPLEX else f.Abs(y)
    fits = f.LogicalAnd(f.IsFinite(size), f.GreaterEqual(size, sys.float_info.min))
    quotient = f.SelectV2(fits, y, 0) / f.SelectV2(fits, x, 1)
    return [_kept(f, node, dy) * conj(f, f.SelectV2(fits, quotient, others))]


@wide_gradient(max_)
@wide_gradient(min_)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    """Ties share the gradient equally."""
    x, axes = node.inputs
    chosen = cast(f, f.Equal(x, _kept(f, node, node.outputs[0])), x.dtype)
    return [chosen * (_kept(f, node, dy) / f.Sum(chosen, axes, keep_dims=True))]


def _centred_shape(x: Spec, axes: Spec) -> Shape:
    _reduced_shape(x, axes, keep_dims=True)
    return x.shape


@op(
    "_HalfDeviations",
    "input: T, axes: Tidx -> output: T",
    "T: {float}; Tidx: {index} = int32",
    axes=_ALONG,
    scratch=scratch.arrays(inputs=0.5),
    shape=_centred_shape,
    static=["axes"],
    samples=lambda: [Sample(floats(2, 3), (1,), expect=_by_rows(lambda row: [(x - sum(row) / 3) / 2 for x in row]))],
)
@widened
def half_deviations(x: Array, axes: Array) -> Any:
    """(x - mean) / 2, which always fits the dtype, where x - mean may not."""
    halves = x * 0.5
    # The mean is rounded, by as much as a small spread around a large value. The second pass takes that error away.
    for _ in range(2):
        halves -= _mean(halves, axes, keep_dims=True)
    return halves


half_deviations.gradient(lambda f, node, dy: [f._HalfDeviations(dy, node.inputs[1])])


@op(
    "_SumOfSquares",
    "input: T, axes: Tidx, divisor: float64 -> output: T",
    "keep_dims: bool = False; root: bool = False; epsilon: float = 0; T: {inexact}; Tidx: {index} = int32",
    axes=_reduced_axes,
    shape=lambda x, axes, divisor, *, keep_dims: _reduced_shape(x, axes, keep_dims=keep_dims),
    scratch=scratch.arrays(inputs=1, outputs=2),
    static=["axes"],
    samples=lambda: [
        Sample(np.array([[3.0, -4.0], [1.0, 2.0]]), (1,), 2.0, expect=[12.5, 2.5]),
        Sample(np.array([[3.0], [-4.0]]), (0,), 1.0, keep_dims=True, root=True, epsilon=11, expect=[[6]]),
        Sample(np.array([2 + 1j, 2j]), (0,), 1.0, root=True, expect=3),
    ],
)
@widened
@rescued
def sum_of_squares(x: Array, axes: Array, divisor: Array, *, keep_dims: bool, root: bool, epsilon: float) -> Any:
    """sum(abs(x) ** 2) / divisor + epsilon, or its root. It is one op because the squares may not fit the dtype."""
    x, along = np.abs(x) if x.dtype.kind == "c" else x, tuple(axes.ravel().tolist())
    # A MiB of rows at a time, so that the squares stay in the cache.
    if x.ndim and (count := min(x.nbytes >> 20, len(x) // 16)) > 1:
        terms = np.concatenate([total(np.square(rows), along, True) for rows in np.array_split(x, count)])
    else:
        terms = np.square(x)
    result = total(terms, along, keep_dims) / divisor.item() + epsilon
    return np.sqrt(result) if root else result


@wide_gradient(sum_of_squares)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    """A root of zero is at a corner, where the gradient is taken to be zero."""
    x, _, divisor = node.inputs
    share = _kept(f, node, real_part(f, dy)) / cast(f, divisor, x.dtype)
    return [f.DivNoNan(x, _kept(f, node, node.outputs[0])) * share if node.attrs["root"] else x * (share * 2)]


def _position_of(name: str, method: str, reference: Callable[[list[Any]], Any]) -> None:
    def shape(x: Spec, dimension: Spec) -> Shape:
        axis_in(dimension, x.rank)
        return _extreme_shape(x, dimension)

    def kernel(x: Array, dimension: Array, *, output_type: DType) -> Any:
        return getattr(x, method)(dimension.item()).astype(output_type, copy=False)

    def copy(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        """NumPy moves any other axis to the end, in a copy."""
        x, dimension = inputs
        return 0 if dimension.value in (-1, (x.rank or 0) - 1) else x.nbytes or 0

    op(
        name,
        "input: T, dimension: Tidx -> output: output_type",
        "T: {real, bool, time}; Tidx: {index} = int32; output_type: {integer} = int64",
        shape=shape,
        scratch=copy,
        static=["dimension"],
        axes=_reduced_axes,
        differentiable=False,
        samples=lambda: [Sample(floats(4, 3), 1, expect=_by_rows(lambda row: row.index(reference(row))))],
    )(kernel)


_position_of("ArgMax", "argmax", max)
_position_of("ArgMin", "argmin", min)


def _scan_shape(x: Spec, axis: Spec) -> Shape:
    axis_in(axis, x.rank)
    return x.shape


def _scan(name: str, ufunc: np.ufunc, reference: Callable[[Any, Any], Any]) -> Op:
    @rescued
    def kernel(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
        result = np.empty_like(x)
        source, target = (each.swapaxes(0, axis.item())[:: -1 if reverse else 1] for each in (x, result))
        wide, carried = accumulator(x.dtype, len(source)), None
        if exclusive:
            target[:1] = ufunc.identity
            source, target = source[:-1], target[1:]
        # A piece at a time, so that the wider copy stays in cache.
        step = max(_SCANNED_AT_ONCE // (source[:1].size or 1), _FEWEST_SCANNED)
        for start in range(0, len(source), step):
            piece = source[start : start + step].astype(wide)
            if carried is not None:
                ufunc(carried, piece[:1], piece[:1])
            ufunc.accumulate(piece, 0, wide, piece)
            target[start : start + step], carried = piece, piece[-1:]
        return result

    def running(row: list[Any]) -> list[Any]:
        return list(itertools.accumulate(row, reference, initial=ufunc.identity))

    return op(
        name,
        "x: T, axis: Tidx -> out: T",
        "exclusive: bool = False; reverse: bool = False; T: {numeric}; Tidx: {index} = int32",
        shape=_scan_shape,
        static=["axis"],
        axes=_ALONG,
        samples=lambda: [
            Sample(floats(2, 3), 1, expect=_by_rows(lambda row: running(row)[1:])),
            Sample(
                floats(2, 3), -1, exclusive=True, reverse=True, expect=_by_rows(lambda row: running(row[::-1])[-2::-1])
            ),
        ],
    )(kernel)


cumsum = _scan("Cumsum", np.add, operator.add)
cumprod = _scan("Cumprod", np.multiply, operator.mul)
cumsum.scratch = scratch.arrays(inputs=1, widens=False)
cumprod.scratch = scratch.rescue(4.5)


def _summed_backwards(f: OpBuilder, node: Node, dy: Any) -> Any:
    return f.Cumsum(dy, node.inputs[1], exclusive=node.attrs["exclusive"], reverse=not node.attrs["reverse"])


cumsum.gradient(lambda f, node, dy: [_summed_backwards(f, node, dy)])


@wide_gradient(cumprod, DOUBLE)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, axis, reverse = conj(f, node.inputs[0]), node.inputs[1], node.attrs["reverse"]
    # Each factor is divided out again, but for the first to make the product zero, which is left out instead.
    is_zero = f.Equal(node.outputs[0] * node.inputs[0] if node.attrs["exclusive"] else node.outputs[0], 0)
    first = f.LogicalAnd(is_zero, f.Equal(f.Cumsum(cast(f, is_zero, dtypes.int64), axis, reverse=reverse), 1))
    without = f.Cumprod(f.SelectV2(first, 1, x), axis, exclusive=node.attrs["exclusive"], reverse=reverse)
    divided = f.DivNoNan(_summed_backwards(f, node, dy * conj(f, node.outputs[0])), x)
    return [f.SelectV2(first, _summed_backwards(f, node, dy * without), divided)]
