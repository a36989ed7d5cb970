"""Rules for elementwise ops, reductions, and ops that make tensors."""

import math
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.library.arranging import creation
from eagerly_core.ops.floats import DOUBLE, WIDER
from eagerly_core.ops.gradient_tools import cast, is_known
from eagerly_core.ops.shape_rules import broadcast_shape, normalize_axes
from eagerly_tensorflow.driving.lowering.builder import Lowering, Term, lowers, theirs

_C_REMAINDER = theirs("Mod", "x: T, y: T -> z: T", "", broadcast_shape)


def _widened(f: Lowering, x: Term) -> Any:
    return cast(f, x, WIDER.get(x.dtype, x.dtype))


# Dtypes for which TensorFlow has no kernel


@lowers("Floor", "Ceil")
def _(f: Lowering, x: Term) -> Any:
    return x if x.dtype in dtypes.INTEGER else None


@lowers("Abs")
def _(f: Lowering, x: Term) -> Any:
    return x if x.dtype in dtypes.UNSIGNED else None


@lowers("Sign")
def _(f: Lowering, x: Term) -> Any:
    return f.Minimum(x, 1) if x.dtype in dtypes.UNSIGNED else None


@lowers("Conj")
def _(f: Lowering, x: Term) -> Any:
    return None if x.dtype in dtypes.COMPLEX else x


def _classifies(name: str, of_parts: str) -> None:
    @lowers(name)
    def _(f: Lowering, x: Term) -> Any:
        if x.dtype in dtypes.COMPLEX:
            z = cast(f, x, dtypes.complex128)
            return getattr(f, of_parts)(*(f.same(part(z, Tout=dtypes.float64)) for part in (f.Real, f.Imag)))
        return f.same(cast(f, x, dtypes.float64)) if x.dtype in dtypes.INTEGER else None


_classifies("IsNan", "LogicalOr")
_classifies("IsInf", "LogicalOr")
_classifies("IsFinite", "LogicalAnd")


@lowers("MatMul", "BatchMatMulV2")
def _(f: Lowering, a: Term, b: Term) -> Any:
    if a.dtype not in dtypes.INTEGER:
        return None
    # A product wraps round to the same bits in any width.
    return cast(f, f.same(cast(f, a, dtypes.int64), cast(f, b, dtypes.int64)), a.dtype)


def _on_bools(name: str, logical: str) -> None:
    lowers(name)(lambda f, *xs: getattr(f, logical)(*xs) if xs[0].dtype == dtypes.bool_ else None)


_on_bools("Invert", "LogicalNot")
_on_bools("BitwiseAnd", "LogicalAnd")
_on_bools("BitwiseOr", "LogicalOr")
_on_bools("BitwiseXor", "NotEqual")
_on_bools("LogicalXor", "NotEqual")


# Values that TensorFlow reads differently


@lowers("Cast")
def _(f: Lowering, x: Term, *, DstT: DType) -> Any:
    # TensorFlow looks at the real part alone, and with `Truncate` does not round.
    return f.NotEqual(x, 0) if x.dtype in dtypes.COMPLEX and DstT == dtypes.bool_ else f.same(x, Truncate=False)


def _shifts_all_out(f: Lowering, x: Term, y: Term) -> Any:
    """Whether the distance is outside the dtype's width. TensorFlow would clamp it."""
    return f.LogicalOr(f.Less(y, 0), f.GreaterEqual(y, 8 * x.dtype.itemsize))


@lowers("LeftShift")
def _(f: Lowering, x: Term, y: Term) -> Any:
    return f.SelectV2(_shifts_all_out(f, x, y), 0, f.same(x, y))


@lowers("RightShift")
def _(f: Lowering, x: Term, y: Term) -> Any:
    signs = f.same(x, f.constant(8 * x.dtype.itemsize - 1, x.dtype)) if x.dtype in dtypes.SIGNED else 0
    return f.SelectV2(_shifts_all_out(f, x, y), signs, f.same(x, y))


@lowers("FloorDiv")
def _(f: Lowering, x: Term, y: Term) -> Any:
    """TensorFlow floors the rounded quotient, so that 1 // 0.1 is 10 and does not agree with 1 % 0.1."""
    if x.dtype in dtypes.INTEGER:
        return None
    a, b = _widened(f, x), _widened(f, y)
    rest = f.send(_C_REMAINDER, a, b)
    towards_zero = f.Round((a - rest) / b)
    is_negative = f.LogicalAnd(f.NotEqual(rest, 0), f.NotEqual(f.Less(rest, 0), f.Less(b, 0)))
    return cast(f, f.SelectV2(f.Equal(b, 0), a / b, f.SelectV2(is_negative, towards_zero - 1, towards_zero)), x.dtype)


@lowers("ReciprocalGrad", "RsqrtGrad", "SqrtGrad", "TanhGrad")
def _(f: Lowering, y: Term, dy: Term) -> Any:
    """TensorFlow pairs the elements in order, and does not broadcast."""
    if y.shape == dy.shape and is_known(y.shape):
        return None
    shape = f.BroadcastArgs(*(f.Shape(each, out_type=dtypes.int64) for each in (y, dy)))
    return f.same(f.BroadcastTo(y, shape), f.BroadcastTo(dy, shape))


@lowers("MatrixSolve")
def _(f: Lowering, *operands: Term) -> Any:
    sized = list(map(f.sized, operands))
    stack = np.broadcast_shapes(*(each.shape[:-2] for each in sized))
    return f.same(*(f.BroadcastTo(each, stack + each.shape[-2:]) for each in sized))


@lowers("Cholesky")
def _(f: Lowering, x: Term) -> Any:
    """TensorFlow reports a failure only by NaNs."""
    factor = f.same(x)
    was_finite, is_finite = (f.All(f.Reshape(f.IsFinite(each), (-1,)), 0) for each in (x, factor))
    f.Assert(f.LogicalOr(is_finite, f.LogicalNot(was_finite)), [b"the matrix is not positive definite"])
    return factor


def _doubled(f: Lowering, x: Term) -> Any:
    return cast(f, x, DOUBLE.get(x.dtype, x.dtype))


@lowers("Sum", "Prod", "Cumsum", "Cumprod")
def _(f: Lowering, x: Term, axes: Term) -> Any:
    return cast(f, f.same(_doubled(f, x), axes), x.dtype)


@lowers("Mean")
def _(f: Lowering, x: Term, axes: Term) -> Any:
    return cast(f, f.same(cast(f, x, dtypes.float64) if x.dtype in dtypes.INTEGER else _doubled(f, x), axes), x.dtype)


@lowers("ArgMax", "ArgMin")
def _(f: Lowering, x: Term, axis: Term, *, output_type: DType) -> Any:
    found = f.same(x, axis, output_type=dtypes.int64)
    if x.dtype in dtypes.FLOAT:
        # The first NaN wins, where TensorFlow passes over it.
        is_nan = f.IsNan(x)
        found = f.SelectV2(f.Any(is_nan, axis), f.ArgMax(is_nan, axis), found)
    return cast(f, found, output_type)


@lowers("Range")
def _(f: Lowering, *bounds: Term) -> Any:
    """TensorFlow refuses an empty range that runs backwards, and counts floats in their own precision."""
    known = [f.constant(f.read(bound), static=True) for bound in bounds]
    count = creation.range_.resolve(tuple(bound.spec for bound in known)).outputs[0].size
    start, _, delta = (bound.data.item() for bound in known)
    steps = f.same(*(f.constant(bound, static=True) for bound in (0, count, 1)))
    if (start, delta) != (0, 1):
        dtype = bounds[0].dtype if isinstance(delta, int) else dtypes.float64
        steps = cast(f, steps, dtype) * delta + start
    return cast(f, steps, bounds[0].dtype)


@lowers("LinSpace")
def _(f: Lowering, start: Term, stop: Term, num: Term, *, endpoint: bool) -> Any:
    count, wide = f.read(num).item(), dtypes.complex128 if start.dtype in dtypes.COMPLEX else dtypes.float64
    first, last, steps = cast(f, start, wide), cast(f, stop, wide), f.Range(0, count, 1)
    spaced = cast(f, steps, wide) * ((last - first) / max(count - endpoint, 1)) + first
    return cast(
        f, f.SelectV2(f.Equal(steps, count - 1), last, spaced) if endpoint and count > 1 else spaced, start.dtype
    )


@lowers("ExpandDims")
def _(f: Lowering, x: Term, dim: Term) -> Any:
    if dim.spec.size == 1:
        return None
    axes = f.read(dim).ravel().tolist()
    rank = len(axes) + len(f.sized(x).shape if x.shape is None else x.shape)
    for axis in sorted(normalize_axes(axes, rank)):
        x = f.ExpandDims(x, axis)
    return x


# Ops that TensorFlow lacks


def _logarithm(name: str, base: int) -> None:
    @lowers(name)
    def _(f: Lowering, x: Term) -> Any:
        if x.dtype in dtypes.COMPLEX:
            return f.Log(x) / math.log(base)
        wide = cast(f, x, dtypes.float64)
        found = f.Log(wide) / math.log(base)
        # A power of the base must give its exponent exactly.
        whole = f.Round(found)
        return cast(f, f.SelectV2(f.Equal(f.Pow(base, whole), wide), whole, found), x.dtype)


_logarithm("Log2", 2)
_logarithm("Log10", 10)


@lowers("Trunc")
def _(f: Lowering, x: Term) -> Any:
    return x if x.dtype in dtypes.INTEGER else f.SelectV2(f.Less(x, 0), f.Ceil(x), f.Floor(x))


@lowers("SignBit")
def _(f: Lowering, x: Term) -> Any:
    return f.Less(f.Bitcast(x, type=np.dtype(f"i{x.dtype.itemsize}")), 0)


@lowers("CopySign")
def _(f: Lowering, x: Term, y: Term) -> Any:
    return f.SelectV2(f.NotEqual(f.SignBit(x), f.SignBit(y)), f.Neg(x), x)


@lowers("Hypot")
def _(f: Lowering, x: Term, y: Term) -> Any:
    a, b = f.Abs(cast(f, x, dtypes.float64)), f.Abs(cast(f, y, dtypes.float64))
    longer = f.Maximum(a, b)
    length = longer * f.Sqrt(f.Square(f.DivNoNan(f.Minimum(a, b), longer)) + 1)
    return cast(f, f.SelectV2(f.LogicalOr(f.IsInf(a), f.IsInf(b)), math.inf, length), x.dtype)


@lowers("LogAddExp")
def _(f: Lowering, x: Term, y: Term) -> Any:
    a, b = _widened(f, x), _widened(f, y)
    # Equal infinities have no difference.
    gap = f.SelectV2(f.Equal(a, b), 0, f.Abs(a - b))
    return cast(f, f.Maximum(a, b) + f.Log1p(f.Exp(f.Neg(gap))), x.dtype)


@lowers("_HalfDeviations")
def _(f: Lowering, x: Term, axes: Term) -> Any:
    halves = _doubled(f, x) * 0.5
    for _ in range(2):
        halves = halves - f.Mean(halves, axes, keep_dims=True)
    return cast(f, halves, x.dtype)


@lowers("_SumOfSquares")
def _(f: Lowering, x: Term, axes: Term, divisor: Term, *, keep_dims: bool, root: bool, epsilon: float) -> Any:
    sizes = f.ComplexAbs(_doubled(f, x), Tout=dtypes.float64) if x.dtype in dtypes.COMPLEX else _doubled(f, x)
    result = f.Sum(f.Square(sizes), axes, keep_dims=keep_dims) / divisor + epsilon
    return cast(f, f.Sqrt(result) if root else result, x.dtype)


@lowers("_Unless")
def _(f: Lowering, x: Term, wrong: Term, *, message: str) -> Any:
    f.Assert(f.LogicalNot(f.Any(f.Reshape(wrong, (-1,)), 0)), [message.encode()])
    return x


@lowers("_Cofactors")
def _(f: Lowering, x: Term) -> Any:
    singular, u, v = f.Svd(_doubled(f, x))
    others = f.Cumprod(singular, -1, exclusive=True) * f.Cumprod(singular, -1, exclusive=True, reverse=True)
    scales = others * f.ExpandDims(f.MatrixDeterminant(f.BatchMatMulV2(u, v, adj_y=True)), -1)
    return cast(f, f.BatchMatMulV2(f.Conj(u) * f.ExpandDims(scales, -2), f.Conj(v), adj_y=True), x.dtype)


@lowers("RandomUniformInt", "StatelessRandomUniformIntV2")
def _(f: Lowering, *inputs: Term) -> None:
    """TensorFlow takes 64 random bits modulo the range, which is visibly uneven for most very wide ranges."""
    low, high = (f.read(bound).item() for bound in inputs[-2:])
    if 2**64 % max(high - low, 1) > 2**48:
        raise f.refusal("evenly over so wide a range")


@lowers("MaxPool", "MaxPool3D")
def _(f: Lowering, x: Term) -> Any:
    """TensorFlow's kernels pass over NaN, which would hide that a model has diverged."""
    if x.dtype not in dtypes.FLOAT:
        return None
    has_nan = f.Greater(f.same(cast(f, f.NotEqual(x, x), x.dtype)), 0)
    return f.SelectV2(has_nan, math.nan, f.same(x))


@lowers("_MaxPool3DGradToFirst")
def _(f: Lowering, *inputs: Term, ksize: Any, strides: Any, padding: str, data_format: str) -> Any:
    return f.MaxPool3DGrad(*inputs, ksize=ksize, strides=strides, padding=padding, data_format=data_format)


def _diagonals(f: Lowering, rows: int, columns: int) -> Any:
    """For each element of a matrix, the number of its diagonal."""
    return f.Range(0, columns, 1) - f.Reshape(f.Range(0, rows, 1), (rows, 1))


@lowers("Eye")
def _(f: Lowering, shape: Term, *, dtype: DType, k: int) -> Any:
    sizes = tuple(f.read(shape).tolist())
    creation.eye.resolve((f.constant(sizes, static=True).spec,))
    return cast(f, f.Equal(_diagonals(f, *sizes), k), dtype)


@lowers("Triangle")
def _(f: Lowering, x: Term, *, upper: bool, k: int) -> Any:
    return f.SelectV2((f.GreaterEqual if upper else f.LessEqual)(_diagonals(f, *f.sized(x).shape[-2:]), k), x, 0)


@lowers("_ReplicaKey")
def _(f: Lowering, seed: Term, *, replica: int) -> Any:
    return f.StatelessRandomGetKeyCounter(f.Pack([seed, replica]))
