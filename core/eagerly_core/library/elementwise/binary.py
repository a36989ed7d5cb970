"""Elementwise functions of several tensors, which broadcast against each other."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.elementwise.unary import REAL_PART
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.choosing import where
from eagerly_core.ops.floats import WIDER, accumulator, widened
from eagerly_core.ops.gradient_tools import conj, unbroadcast, wide_gradient
from eagerly_core.ops.registry import Node, Op, Sample, op
from eagerly_core.ops.samples import bools, each, floats, ints, positives
from eagerly_core.ops.shape_rules import broadcast_shape
from eagerly_core.specs import Shape, Spec, merge_shapes

# Takes (f, dz, x, y, z), and gives dz times the derivative by one operand.
Slope = Callable[..., Any]


def _binary(
    name: str,
    kernel: Callable[..., Any],
    allowed: str,
    reference: Callable[[Any, Any], Any],
    *slopes: Slope | None,
    arguments: str = "x: T, y: T -> z: T",
    default: str = "",
    attrs: str = "",
    exact: bool = False,
    **facts: Any,
) -> Op:
    """`exact` says that the slopes only pass `dz` on, and so gain nothing from a wider dtype."""

    def samples() -> list[Sample]:
        make: Any = {"bool": bools, "integer": counts, "integer, bool": counts}.get(allowed, positives)
        shapes = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,))]
        return [Sample(make(*first), make(*second, seed=1), expect=each(reference)) for first, second in shapes]

    def gradient(f: OpBuilder, node: Node, dz: Any) -> list[Any]:
        def towards(position: int, slope: Slope) -> Any:
            scaled = slope(f, dz, *(conj(f, value) for value in (*node.inputs, *node.outputs)))
            return unbroadcast(f, scaled, node.inputs[position], node.inputs[1 - position])

        return [slope and functools.partial(towards, position, slope) for position, slope in enumerate(slopes)]

    counts = functools.partial(ints, low=0)
    attrs = "" if allowed == "bool" else f"T: {{{allowed}}} = {default}; {attrs}"
    new = op(
        name,
        arguments,
        attrs,
        axes=ELEMENTWISE,
        scratch=scratch.elementwise(kernel),
        shape=broadcast_shape,
        differentiable=bool(slopes),
        samples=samples,
        **facts,
    )(kernel)
    if slopes:
        wide_gradient(new, {} if exact else WIDER)(gradient)
    return new


def _refusing_zero(divide: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Array, y: Array, out: Array | None = None) -> Any:
        if y.dtype.kind in "iu" and x.size and not y.all():
            raise InvalidArgumentError("integer division by zero")
        return divide(x, y, out=out)

    return kernel


def _towards_zero(x: Array, y: Array, out: Array | None) -> Any:
    return np.floor_divide(x - np.fmod(x, y), y, out=out) if y.dtype.kind in "iu" else np.divide(x, y, out=out)


def _div_no_nan(x: Array, y: Array) -> Array:
    return x / y if y.all() else np.where(y == 0, np.zeros((), x.dtype), x / y)


def _mul_no_nan(x: Array, y: Array) -> Array:
    return x * y if y.all() else np.where(y == 0, np.zeros((), x.dtype), x * y)


def _power(x: Array, y: Array, out: Array | None = None) -> Any:
    """A few products in float64 take a tenth of the time of NumPy's power, and are rounded once."""
    if y.ndim or x.dtype != dtypes.float32 or (count := y.item()) not in (3, 4):
        return np.power(x, y, out)
    wide = np.square(x, dtype=np.float64)
    wide *= x if count == 3 else wide
    return np.positive(wide, out, dtype=x.dtype)


def _tanh_grad(y: Array, dy: Array, out: Array | None = None) -> Any:
    return np.multiply(dy, y.dtype.type(1) - np.square(y), out=out)


@widened
def _rsqrt_grad(y: Array, dy: Array) -> Any:
    return dy * -0.5 * y * y * y


def _unchanged(f: OpBuilder, dz: Any, x: Any, y: Any, z: Any) -> Any:
    return dz


def _power_by_base(f: OpBuilder, dz: Any, x: Any, y: Any, z: Any) -> Any:
    # x ** 0 is flat even at 0, where x ** -1 is infinite.
    return f.MulNoNan(f.Pow(x, y - 1), dz * y)


def _power_by_exponent(f: OpBuilder, dz: Any, x: Any, y: Any, z: Any) -> Any:
    return f.MulNoNan(f.Log(f.SelectV2(f.Equal(x, 0), 1, x)), dz * z)


def _cosine(f: OpBuilder, side: Any, length: Any) -> Any:
    """side / length, with its limit for an infinite side, and zero for no length."""
    return f.SelectV2(f.IsInf(side), f.Sign(side), f.DivNoNan(side, length))


def _over_squared_length(f: OpBuilder, side: Any, other: Any) -> Any:
    length = f.Hypot(side, other)
    return f.DivNoNan(_cosine(f, side, length), length)


def _share_of(f: OpBuilder, x: Any, y: Any) -> Any:
    """exp(x) / (exp(x) + exp(y)). Equal infinities have no difference, and share equally."""
    return f.Sigmoid(f.SelectV2(f.LogicalAnd(f.IsInf(x), f.Equal(x, y)), 0, x - y))


def _chosen_when(comparison: str) -> tuple[Slope, Slope]:
    """A tie goes to the first operand."""
    return (
        lambda f, dz, x, y, z: f.SelectV2(getattr(f, comparison)(x, y), dz, 0),
        lambda f, dz, x, y, z: f.SelectV2(getattr(f, comparison)(x, y), 0, dz),
    )


_QUOTIENT: tuple[Slope, Slope] = (lambda f, dz, x, y, z: dz / y, lambda f, dz, x, y, z: f.Neg(dz * z / y))

# Zero is not neutral for these, since adding it turns minus zero into zero.
_binary("Add", np.add, "numeric", operator.add, _unchanged, _unchanged, exact=True)
add = _binary("AddV2", np.add, "numeric", operator.add, _unchanged, _unchanged, exact=True)
_binary("Sub", np.subtract, "numeric", operator.sub, _unchanged, lambda f, dz, x, y, z: f.Neg(dz), exact=True)
mul = _binary(
    "Mul",
    np.multiply,
    "numeric",
    operator.mul,
    lambda f, dz, x, y, z: dz * y,
    lambda f, dz, x, y, z: dz * x,
    neutral=(1, 1),
)
_binary("RealDiv", np.divide, "inexact", operator.truediv, *_QUOTIENT, neutral=(None, 1))
_binary("Div", _refusing_zero(_towards_zero), "numeric", operator.truediv, *_QUOTIENT)
_binary("FloorDiv", _refusing_zero(np.floor_divide), "real", operator.floordiv)
_binary(
    "FloorMod",
    _refusing_zero(np.remainder),
    "real",
    operator.mod,
    _unchanged,
    lambda f, dz, x, y, z: f.Neg(dz * f.FloorDiv(x, y)),
)
_binary(
    "DivNoNan",
    _div_no_nan,
    "inexact",
    operator.truediv,
    lambda f, dz, x, y, z: f.DivNoNan(dz, y),
    lambda f, dz, x, y, z: f.Neg(dz * f.DivNoNan(z, y)),
)
_binary(
    "MulNoNan",
    _mul_no_nan,
    "inexact",
    operator.mul,
    lambda f, dz, x, y, z: f.MulNoNan(dz, y),
    lambda f, dz, x, y, z: f.MulNoNan(x, dz),
)
_binary("Pow", _power, "numeric", operator.pow, _power_by_base, _power_by_exponent, neutral=(None, 1), overwrites=True)
_binary("Maximum", np.maximum, "real, time", max, *_chosen_when("GreaterEqual"), exact=True)
_binary("Minimum", np.minimum, "real, time", min, *_chosen_when("LessEqual"), exact=True)
_binary(
    "Atan2",
    np.arctan2,
    "float",
    math.atan2,
    lambda f, dz, y, x, z: dz * _over_squared_length(f, x, y),
    lambda f, dz, y, x, z: f.Neg(dz * _over_squared_length(f, y, x)),
    arguments="y: T, x: T -> z: T",
)
_binary(
    "Hypot",
    np.hypot,
    "float",
    math.hypot,
    lambda f, dz, x, y, z: dz * _cosine(f, x, z),
    lambda f, dz, x, y, z: dz * _cosine(f, y, z),
)
_binary(
    "LogAddExp",
    np.logaddexp,
    "float",
    lambda x, y: math.log(math.exp(x) + math.exp(y)),
    lambda f, dz, x, y, z: dz * _share_of(f, x, y),
    lambda f, dz, x, y, z: dz * _share_of(f, y, x),
)
_binary("CopySign", np.copysign, "float", math.copysign, lambda f, dz, x, y, z: dz * f.Sign(x) * f.Sign(z), None)
_binary(
    "NextAfter",
    np.nextafter,
    "float",
    math.nextafter,
    _unchanged,
    None,
    exact=True,
    arguments="x1: T, x2: T -> output: T",
    default="float32",
)
_binary(
    "SquaredDifference",
    lambda x, y: np.square(x - y),
    "real",
    lambda x, y: (x - y) ** 2,
    lambda f, dz, x, y, z: dz * (x - y) * 2,
    lambda f, dz, x, y, z: dz * (y - x) * 2,
)
_binary("BitwiseAnd", np.bitwise_and, "integer, bool", operator.and_)
_binary("BitwiseOr", np.bitwise_or, "integer, bool", operator.or_)
_binary("BitwiseXor", np.bitwise_xor, "integer, bool", operator.xor)
_binary("LeftShift", np.left_shift, "integer", operator.lshift)
_binary("RightShift", np.right_shift, "integer", operator.rshift)


def _backward(name: str, kernel: Callable[..., Any], derivative: Callable[[Any], Any], by_output: Slope) -> None:
    """A unary op's gradient as one op: dy times the derivative, which is given as a function of the output y."""

    def by_dy(f: OpBuilder, dz: Any, y: Any, dy: Any, z: Any) -> Any:
        return getattr(f, name)(y, dz)

    _binary(
        name, kernel, "inexact", lambda y, dy: dy * derivative(y), by_output, by_dy, arguments="y: T, dy: T -> z: T"
    )


_backward("TanhGrad", _tanh_grad, lambda y: 1 - y**2, lambda f, dz, y, dy, z: dz * dy * y * -2)
_backward(
    "SqrtGrad", lambda y, dy: dy * y.dtype.type(0.5) / y, lambda y: 0.5 / y, lambda f, dz, y, dy, z: f.Neg(dz * z / y)
)
_backward("RsqrtGrad", _rsqrt_grad, lambda y: -0.5 * y**3, lambda f, dz, y, dy, z: dz * dy * y * y * -1.5)
_backward("ReciprocalGrad", lambda y, dy: -dy * y * y, lambda y: -(y**2), lambda f, dz, y, dy, z: dz * dy * y * -2)

_logical = functools.partial(_binary, arguments="x: bool, y: bool -> z: bool")
_logical("LogicalAnd", np.logical_and, "bool", operator.and_)
_logical("LogicalOr", np.logical_or, "bool", operator.or_)
_logical("LogicalXor", np.logical_xor, "bool", operator.xor)

_comparison = functools.partial(_binary, arguments="x: T, y: T -> z: bool")
_comparison("Equal", np.equal, "data", operator.eq, attrs="incompatible_shape_error: bool = True")
_comparison("NotEqual", np.not_equal, "data", operator.ne, attrs="incompatible_shape_error: bool = True")
_comparison("Less", np.less, "real, time", operator.lt)
_comparison("LessEqual", np.less_equal, "real, time", operator.le)
_comparison("Greater", np.greater, "real, time", operator.gt)
_comparison("GreaterEqual", np.greater_equal, "real, time", operator.ge)


@op(
    "SelectV2",
    "condition: bool, t: T, e: T -> output: T",
    axes=ELEMENTWISE,
    scratch=scratch.arrays(outputs=1, widens=False),
    shape=broadcast_shape,
    samples=lambda: [Sample(bools(2, 3), floats(3), floats(2, 1), expect=each(lambda c, t, e: t if c else e))],
)
def select(condition: Array, t: Array, e: Array) -> Array:
    return where(condition, t, e)


@select.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    condition, t, e = node.inputs
    return [
        None,
        lambda: unbroadcast(f, f.SelectV2(condition, dy, 0), t, condition, e),
        lambda: unbroadcast(f, f.SelectV2(condition, 0, dy), e, condition, t),
    ]


def _complex_shape(real: Spec, imag: Spec, *, Tout: DType) -> Shape:
    if REAL_PART[Tout] != real.dtype:
        raise InvalidArgumentError(f"the parts of {dtypes.name(Tout)} are {dtypes.name(REAL_PART[Tout])}")
    return broadcast_shape(real, imag)


@op(
    "Complex",
    "real: T, imag: T -> out: Tout",
    "T: {float32, float64} = float32; Tout: {complex} = complex64",
    axes=ELEMENTWISE,
    shape=_complex_shape,
    samples=lambda: [Sample(floats(2, 3), floats(3), Tout=dtypes.complex128, expect=each(complex))],
)
def make_complex(real: Array, imag: Array, *, Tout: DType) -> Array:
    z = np.empty(np.broadcast_shapes(real.shape, imag.shape), Tout)
    z.real, z.imag = real, imag
    return z


@make_complex.gradient
def _(f: OpBuilder, node: Node, dz: Any) -> list[Any]:
    real, imag = node.inputs
    return [
        lambda: unbroadcast(f, f.Real(dz, Tout=real.dtype), real, imag),
        lambda: unbroadcast(f, f.Imag(dz, Tout=real.dtype), imag, real),
    ]


def _add_n_shape(inputs: list[Spec]) -> Shape:
    if not inputs:
        raise InvalidArgumentError("needs at least one input")
    return functools.reduce(merge_shapes, (spec.shape for spec in inputs))


@op(
    "AddN",
    "inputs: N * T -> sum: T",
    "T: {numeric}",
    axes=ELEMENTWISE,
    scratch=scratch.arrays(),
    shape=_add_n_shape,
    samples=lambda: [Sample([floats(2, 3, seed=seed) for seed in range(n)], expect=sum) for n in (1, 3)],
)
def add_n(inputs: list[Array], out: Array | None = None) -> Any:
    total = inputs[0]
    if (wide := accumulator(dtype := total.dtype, len(inputs))) != dtype:
        return add_n.kernel([total.astype(wide), *inputs[1:]]).astype(dtype)
    for x in inputs[1:]:
        merge_shapes(total.shape, x.shape)
        total = np.add(total, x, out=out)
        out = total if total.ndim else None
    return total


@add_n.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [dy] * len(node.inputs)
