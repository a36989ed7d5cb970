"""Reductions and running totals along the split axis. Each member reduces its piece, and the results are combined."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly._distributed.mesh.call import Call, rule, summed
from eagerly._operands import static_ints
from eagerly._runtime.literals import literal
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor, from_host, raw_ops
from eagerly_core import dtypes
from eagerly_core.library.indexing.advanced_indexing import take_along
from eagerly_core.ops.floats import DOUBLE, WIDER
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.ops.shape_rules import normalize_axes


def _crossing(call: Call, x: Tensor, axes: Any) -> tuple[int, ...]:
    """The axes, if one of them is the split one and there is anything to combine."""
    named, split = normalize_axes(np.ravel(axes).tolist(), x.ndim), call.mesh.split_of(x)
    return named if split is not None and split.axis in named and x.size else ()


def _partials(call: Call, x: Tensor, reduce: Callable[[int, Tensor], Tensor]) -> Tensor:
    """A row along the split axis for each member that has any. `reduce` keeps the axes."""
    split = call.split(x)
    runs = split.runs
    rows = call.mesh.each(lambda rank, part: reduce(rank, part) if runs[rank] else part, x)
    like = next(row for row, run in zip(rows, runs, strict=True) if run)
    nothing = np.empty((*like.shape[: split.axis], 0, *like.shape[split.axis + 1 :]), like.dtype)
    return call.mesh.joined(call.mesh.each(lambda rank: rows[rank] if runs[rank] else from_host(nothing)), split.axis)


def _finished(call: Call, partials: Tensor, axes: Any, *others: Tensor) -> Tensor:
    """The call's own op on the partial results, which are few enough to be moved."""
    return Call(call.mesh, call.op, [partials, Tensor(static_ints(axes)), *others], call.given).by_axes()[0]


@rule("Max", "Min", "All", "Any", "Prod")
def _(call: Call, x: Tensor, axes: Any) -> Any:
    if not (axes := _crossing(call, x, axes)):
        return None
    # A member's product may leave the range of the dtype, though the whole does not.
    wide = DOUBLE.get(x.dtype, x.dtype) if call.op.name == "Prod" else x.dtype
    partials = _partials(call, x, lambda _, part: call.again(cast(raw_ops, part, wide), axes, keep_dims=True))
    return cast(raw_ops, _finished(call, partials, axes), x.dtype)


@rule("Mean")
def _(call: Call, x: Tensor, axes: Any) -> Any:
    if not (axes := _crossing(call, x, axes)) or x.dtype not in dtypes.INEXACT:
        return None
    count, keep_dims = math.prod(x.shape[axis] for axis in axes), call.attrs["keep_dims"]
    if x.dtype not in DOUBLE:
        return raw_ops.Sum(x, axes, keep_dims=keep_dims) / count

    def share(_: int, part: Tensor) -> Any:
        """From its mean, since its sum may not fit the dtype."""
        own = math.prod(part.shape[axis] for axis in axes)
        reduce = raw_ops.Mean if own else raw_ops.Sum
        return cast(raw_ops, reduce(_widened(part), axes, keep_dims=keep_dims), DOUBLE[x.dtype]) * (own / count)

    return cast(raw_ops, summed(call.mesh, call.mesh.each(share, x)), x.dtype)


def _widened(x: Tensor) -> Any:
    return cast(raw_ops, x, WIDER.get(x.dtype, x.dtype))


@rule("_HalfDeviations")
def _(call: Call, x: Tensor, axes: Any) -> Any:
    if not (axes := _crossing(call, x, axes)):
        return None
    halves = _widened(x) * 0.5
    for _ in range(2):
        halves = halves - raw_ops.Mean(halves, axes, keep_dims=True)
    return cast(raw_ops, halves, x.dtype)


@rule("_SumOfSquares")
def _(call: Call, x: Tensor, axes: Any, divisor: Tensor) -> Any:
    if not (axes := _crossing(call, x, axes)):
        return None
    divisors = call.mesh.each(lambda _, own: own, divisor)
    partials = _partials(
        call, x, lambda at, part: call.again(_widened(part), axes, divisors[at], keep_dims=True, epsilon=0)
    )
    if call.attrs["root"]:
        return cast(raw_ops, _finished(call, partials, axes, Tensor(literal(1.0, dtypes.float64))), x.dtype)
    total = raw_ops.Sum(partials, axes, keep_dims=call.attrs["keep_dims"])
    return cast(raw_ops, total + call.attrs["epsilon"], x.dtype)


@rule("_BatchNorm")
def _(call: Call, x: Tensor, scale: Tensor, offset: Tensor) -> Any:
    """Every member gets the moments of all the pieces, and pools them."""
    if not _crossing(call, x, 0):
        return None
    own = _partials(call, x, lambda _, part: raw_ops._Moments(part, epsilon=call.attrs["epsilon"])[None])
    shares = np.array([[len(run) / len(x)] for run in call.split(x).runs if run])
    # In halves, which cannot overflow, and from the largest piece's mean, so that a constant column has no spread.
    halves = call.mesh.laid_out(own, None) * 0.5
    (mean, rest, variance, spread), largest = raw_ops.Unpack(halves, num=4, axis=1), int(shares.argmax())
    away = (mean - (centre := mean[largest])) + (rest - (missed := rest[largest]))
    shift = raw_ops.Sum(away * shares, 0)
    between, missed = (away - shift) * np.sqrt(shares), missed + shift
    mean, variance = centre + missed, raw_ops.Sum(variance * shares + between * between * 2, 0)
    spread = raw_ops._SumOfSquares(raw_ops.ConcatV2([between, spread * np.sqrt(shares)], 0), 0, 1.0, root=True)
    moments = raw_ops.Pack([mean, centre - mean + missed, variance, spread]) * 2
    return [raw_ops._Rescale(x, scale, offset, moments), moments]


@rule("ArgMax", "ArgMin")
def _(call: Call, x: Tensor, axis: int) -> Any:
    if not _crossing(call, x, axis):
        return None
    mesh, (axis, bounds) = call.mesh, call.split(x)

    def position(_: int, part: Tensor) -> Any:
        return raw_ops.ExpandDims(call.again(part, axis, output_type=dtypes.int64), axis)

    positions = _partials(call, x, position)
    own = mesh.each(lambda _, piece: piece, positions)
    extremes = _partials(call, x, lambda rank, part: take_along(raw_ops, part, own[rank], axis))
    positions = mesh.joined(mesh.each(lambda rank: own[rank] + bounds[rank]), axis)
    winners = cast(raw_ops, raw_ops.ExpandDims(_finished(call, extremes, axis), axis), dtypes.int64)
    return cast(
        raw_ops, raw_ops.Reshape(take_along(raw_ops, positions, winners, axis), call.shape), call.outputs[0].dtype
    )


@rule("Cumsum", "Cumprod")
def _(call: Call, x: Tensor, axis: int) -> Any:
    """Each member's own running total, combined with the total of all the members before it."""
    if not _crossing(call, x, axis):
        return None
    mesh, split, wide = call.mesh, call.split(x), DOUBLE.get(x.dtype, x.dtype)
    reduce, combine = (raw_ops.Sum, raw_ops.AddV2) if call.op.name == "Cumsum" else (raw_ops.Prod, raw_ops.Mul)
    pieces = mesh.joined(mesh.each(lambda _, part: cast(raw_ops, part, wide), x), split.axis)
    totals = mesh.joined(mesh.each(lambda _, part: reduce(part, axis, keep_dims=True), pieces), split.axis)
    exclusive = tuple((dict(call.given) | {"exclusive": True}).items())
    (before,) = Call(mesh, call.op, [totals, Tensor(static_ints(axis))], exclusive).by_axes()
    before = mesh.laid_out(before, mesh.split_of(totals))
    results = mesh.each(
        lambda _, part, carry: cast(raw_ops, combine(call.again(part, axis), carry), x.dtype), pieces, before
    )
    return mesh.joined(results, split.axis)


@rule("Softmax", "LogSoftmax")
def _(call: Call, x: Tensor) -> Any:
    if not _crossing(call, x, -1):
        return None
    shifted = _widened(x) - _widened(raw_ops.Max(x, -1, keep_dims=True))
    total = raw_ops.Sum(powers := raw_ops.Exp(shifted), -1, keep_dims=True)
    return cast(raw_ops, powers / total if call.op.name == "Softmax" else shifted - raw_ops.Log(total), x.dtype)


@rule("_BinCount")
def _(call: Call, x: Tensor, weights: list[Tensor]) -> Any:
    if SCOPE.get().tracer is not None or not x.size:
        return None
    length = max(int(raw_ops.Max(x, 0)) + 1, call.attrs["minlength"])
    x, split = call.mesh.split_along(x, 0)

    def count(_: int, part: Tensor, *own: Tensor) -> Any:
        return raw_ops.EnsureShape(call.again(part, list(map(_widened, own)), minlength=length), shape=(length,))

    counts = call.mesh.each(count, x, *(call.mesh.laid_out(each, split) for each in weights))
    return cast(raw_ops, summed(call.mesh, counts), call.outputs[0].dtype)
