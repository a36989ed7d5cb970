"""Elementwise functions of one tensor, and casts."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import conj, wide_gradient
from eagerly_core.ops.registry import Node, Op, Sample, op
from eagerly_core.ops.samples import bools, complexes, each, floats, ints, positives
from eagerly_core.ops.shape_rules import same_shape
from eagerly_core.specs import Shape, Spec

REAL_PART = {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}


def _unary(
    name: str,
    kernel: Callable[..., Any],
    allowed: str,
    reference: Callable[[Any], Any],
    slope: Callable[..., Any] | None = None,
    between: tuple[float, float] = (-2.0, 2.0),
    arguments: str = "x: T -> y: T",
    default: str = "",
) -> Op:
    """`slope(f, dy, x, y)` is dy times the derivative. Without one, the function is constant between its steps."""

    def samples() -> list[Sample]:
        if allowed in ("bool", "integer, bool"):
            return [Sample(bools(2, 3) if allowed == "bool" else ints(2, 3), expect=each(reference))]
        return [
            Sample(floats(*shape, low=between[0], high=between[1]), expect=each(reference)) for shape in ((2, 3), ())
        ]

    attrs = "" if allowed == "bool" else f"T: {{{allowed}}} = {default}"
    new = op(
        name,
        arguments,
        attrs,
        axes=ELEMENTWISE,
        scratch=scratch.elementwise(kernel),
        shape=same_shape,
        differentiable=slope is not None,
        samples=samples,
    )(kernel)
    if slope is not None:
        wide_gradient(new)(lambda f, node, dy: [slope(f, dy, conj(f, node.inputs[0]), conj(f, node.outputs[0]))])
    return new


def _rsqrt(x: Array, out: Array | None = None) -> Any:
    return np.reciprocal(np.sqrt(x, out=out), out=out)


def _one_minus_square(f: OpBuilder, x: Any) -> Any:
    """As a product, because the square's rounding error is most of the difference when x is near 1."""
    return f.Sub(1, x) * (x + 1)


_POSITIVE, _UNIT = (0.5, 2.5), (-0.9, 0.9)
_TEST = "x: T -> y: bool"

_unary("Neg", np.negative, "numeric, timedelta", operator.neg, lambda f, dy, x, y: f.Neg(dy))
_unary("Abs", np.absolute, "real, timedelta", abs, lambda f, dy, x, y: dy * f.Sign(x))
_unary("Square", np.square, "numeric", lambda x: x * x, lambda f, dy, x, y: dy * x * 2)
_unary("Sqrt", np.sqrt, "inexact", math.sqrt, lambda f, dy, x, y: f.SqrtGrad(y, dy), _POSITIVE)
_unary("Rsqrt", _rsqrt, "inexact", lambda x: x**-0.5, lambda f, dy, x, y: f.RsqrtGrad(y, dy), _POSITIVE)
_unary("Reciprocal", np.reciprocal, "inexact", lambda x: 1 / x, lambda f, dy, x, y: f.ReciprocalGrad(y, dy), _POSITIVE)
_unary("Exp", np.exp, "inexact", math.exp, lambda f, dy, x, y: dy * y)
_unary("Expm1", np.expm1, "inexact", math.expm1, lambda f, dy, x, y: dy * f.Exp(x))
_unary("Log", np.log, "inexact", math.log, lambda f, dy, x, y: dy / x, _POSITIVE)
_unary("Log1p", np.log1p, "inexact", math.log1p, lambda f, dy, x, y: dy / (x + 1), _POSITIVE)
_unary("Log2", np.log2, "inexact", math.log2, lambda f, dy, x, y: dy / (x * math.log(2)), _POSITIVE)
_unary("Log10", np.log10, "inexact", math.log10, lambda f, dy, x, y: dy / math.log(10) / x, _POSITIVE)
_unary("Sin", np.sin, "inexact", math.sin, lambda f, dy, x, y: dy * f.Cos(x))
_unary("Cos", np.cos, "inexact", math.cos, lambda f, dy, x, y: f.Neg(dy * f.Sin(x)))
_unary("Tan", np.tan, "inexact", math.tan, lambda f, dy, x, y: dy * (y * y + 1), _UNIT)
_unary("Asin", np.arcsin, "inexact", math.asin, lambda f, dy, x, y: dy * f.Rsqrt(_one_minus_square(f, x)), _UNIT)
_unary("Acos", np.arccos, "inexact", math.acos, lambda f, dy, x, y: f.Neg(dy * f.Rsqrt(_one_minus_square(f, x))), _UNIT)
_unary("Atan", np.arctan, "inexact", math.atan, lambda f, dy, x, y: dy / (x * x + 1))
_unary("Sinh", np.sinh, "inexact", math.sinh, lambda f, dy, x, y: dy * f.Cosh(x))
_unary("Cosh", np.cosh, "inexact", math.cosh, lambda f, dy, x, y: dy * f.Sinh(x))
_unary("Tanh", np.tanh, "inexact", math.tanh, lambda f, dy, x, y: f.TanhGrad(y, dy))
_unary("Asinh", np.arcsinh, "inexact", math.asinh, lambda f, dy, x, y: dy / f.Cosh(y))
_unary("Acosh", np.arccosh, "inexact", math.acosh, lambda f, dy, x, y: dy / f.Sinh(y), (1.5, 3.0))
_unary("Atanh", np.arctanh, "inexact", math.atanh, lambda f, dy, x, y: dy / _one_minus_square(f, x), _UNIT)
_unary("Floor", np.floor, "real", math.floor)
_unary("Ceil", np.ceil, "real", math.ceil)
_unary("Trunc", np.trunc, "real", math.trunc)
_unary("Round", np.rint, "inexact", round)
_unary("Sign", np.sign, "numeric", lambda x: x / abs(x))
_unary("Invert", np.invert, "integer, bool", operator.invert)
_unary("LogicalNot", np.logical_not, "bool", operator.not_, arguments="x: bool -> y: bool")
_unary("IsNan", np.isnan, "numeric, time", math.isnan, arguments=_TEST)
_unary("IsInf", np.isinf, "numeric", math.isinf, arguments=_TEST)
_unary("IsFinite", np.isfinite, "numeric, time", math.isfinite, arguments=_TEST)
_unary("SignBit", np.signbit, "float", lambda x: x < 0, arguments=_TEST)
_unary(
    "Conj",
    np.conjugate,
    "numeric",
    lambda x: x,
    lambda f, dy, x, y: conj(f, dy),
    arguments="input: T -> output: T",
    default="complex64",
)


def _part_shape(z: Spec, *, Tout: DType) -> Shape:
    if REAL_PART[z.dtype] != Tout:
        raise InvalidArgumentError(f"Tout must be {dtypes.name(REAL_PART[z.dtype])}")
    return z.shape


def _part(
    name: str,
    kernel: Callable[..., Any],
    reference: Callable[[complex], float],
    slope: Callable[..., Any],
    arguments: str = "input: T -> output: Tout",
) -> None:
    """A real function of a complex tensor. `slope(f, z)` is the direction in which it grows."""
    new = op(
        name,
        arguments,
        "T: {complex} = complex64; Tout: {float32, float64} = float32",
        scratch=scratch.views if name == "Real" else None,
        shape=_part_shape,
        axes=ELEMENTWISE,
        samples=lambda: [Sample(complexes(2, 3), Tout=dtypes.float64, expect=each(reference))],
    )(kernel)
    new.gradient(lambda f, node, dy: [f.Cast(dy, DstT=node.attrs["T"]) * slope(f, node.inputs[0])])


_part("Real", lambda z: z.real, lambda z: z.real, lambda f, z: 1)
_part("Imag", lambda z: z.imag, lambda z: z.imag, lambda f, z: 1j)
_part("ComplexAbs", np.absolute, abs, lambda f, z: f.DivNoNan(z, _magnitude(f, z)), "x: T -> y: Tout")
_part("Angle", lambda z: np.angle(z), cmath.phase, lambda f, z: f.DivNoNan(1j, f.Conj(z)))


def _magnitude(f: OpBuilder, z: Any) -> Any:
    return f.Cast(f.ComplexAbs(z, Tout=REAL_PART[z.dtype]), DstT=z.dtype)


@op(
    "Cast",
    "x: SrcT -> y: DstT",
    "SrcT: {numeric, bool, time}; DstT: {numeric, bool, time}; Truncate: bool = False",
    axes=ELEMENTWISE,
    shape=same_shape,
    samples=lambda: [
        Sample(floats(2, 3), DstT=dtypes.float64, expect=lambda x: x),
        Sample(floats(2, 3), DstT=dtypes.int16, expect=each(int)),
        Sample(complexes(2), DstT=dtypes.float64, expect=each(lambda z: z.real)),
        Sample(ints(4), DstT=dtypes.bool_, expect=each(bool)),
    ],
    copies=True,
)
def cast(x: Array, *, DstT: DType, out: Array | None = None) -> Array:
    if x.dtype.kind == "c" and DstT.kind not in "cb":
        x = x.real
    if out is None:
        return x.astype(DstT, copy=False)
    np.copyto(out, x, casting="unsafe")
    return out


@cast.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    source = node.attrs["SrcT"]
    return [f.Cast(dy, DstT=source) if source in dtypes.INEXACT and dy.dtype in dtypes.INEXACT else None]


@op(
    "CheckNumerics",
    "tensor: T -> output: T",
    "T: {inexact}; message: string",
    axes=ELEMENTWISE,
    scratch=scratch.views,
    shape=same_shape,
    stateful=True,
    samples=lambda: [Sample(positives(3), message="unused", expect=lambda x: x)],
)
def check_numerics(x: Array, *, message: str) -> Array:
    if not np.isfinite(x).all():
        found = " and ".join(name for name, test in (("NaN", np.isnan), ("Inf", np.isinf)) if test(x).any())
        raise InvalidArgumentError(f"{message}: the tensor has {found} values")
    return x


@check_numerics.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [f.CheckNumerics(dy, message=f"the gradient of {node.attrs['message']}")]
