"""Arithmetic, comparisons and activations."""

import operator
from typing import Any

from eagerly import _math as xp
from eagerly import nn
from eagerly._math.arguments import cast
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.table import rule, wide
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError

for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh", "exp"),
    *("expm1", "log", "log10", "log1p", "log2", "sqrt", "reciprocal", "remainder", "hypot", "copysign", "nextafter"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift", "logaddexp"),
):
    rule(_name, "promotes")(getattr(xp, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar", "compares")(getattr(operator, _name))
for _name in ("ceil", "floor", "trunc", "round"):
    rule(f"{_name}.default")(lambda x, name=_name: getattr(xp, name)(x) if x.dtype in dtypes.INEXACT else x)
for _name in ("isnan", "isinf", "signbit"):
    rule(_name)(lambda x, name=_name: getattr(xp, name)(x if x.dtype in dtypes.INEXACT else cast(x, dtypes.float32)))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    rule(_name, "promotes")(lambda *xs, name=_name: getattr(xp, name)(*(x != 0 for x in xs)))

rule("round.decimals")(lambda x, decimals: xp.round(wide(x) * 10.0**decimals) / 10.0**decimals)
rule("abs")(xp.abs)
rule("neg")(xp.negative)
rule("bitwise_not")(lambda x: ~x)
rule("sign", "promotes")(lambda x: xp.where(x != x, 0, xp.sign(x)))
rule("mul.Tensor mul.Scalar", "promotes")(xp.multiply)
rule("div.Tensor div.Scalar", "promotes")(xp.divide)
rule("add.Tensor add.Scalar", "promotes")(lambda x, y, alpha: xp.add(x, y if alpha == 1 else y * alpha))
rule("sub.Tensor sub.Scalar", "promotes")(lambda x, y, alpha: xp.subtract(x, y if alpha == 1 else y * alpha))
rule("rsqrt", "promotes")(lambda x: raw_ops.Rsqrt(x))
rule("erf", "promotes")(lambda x: raw_ops.Erf(x))
rule("erfc", "promotes")(lambda x: raw_ops.Erfc(x))
rule("sigmoid", "promotes")(nn.sigmoid)
rule("relu")(nn.relu)
rule("silu")(nn.silu)
rule("gelu")(lambda x, approximate: nn.gelu(x, approximate=approximate == "tanh"))
rule("leaky_relu")(lambda x, slope: xp.where(x > 0, x, x * slope))
rule("where.self")(xp.where)
rule("complex")(lambda x, y: raw_ops.Complex(*xp.broadcast_arrays(x, y), Tout=xp.result_type(x, dtypes.complex64)))
rule("view_as_real")(lambda x: xp.stack([xp.real(x), xp.imag(x)], axis=-1))
rule("view_as_complex")(lambda x: raw_ops.Complex(x[..., 0], x[..., 1], Tout=xp.result_type(x, dtypes.complex64)))
rule("_conj _conj_physical")(xp.conj)
rule("_local_scalar_dense")(lambda x: x.item())
rule("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")(lambda *_: None)


@rule("_assert_scalar")
def _(holds: bool, message: str) -> None:
    if not holds:
        raise InvalidArgumentError(message)


@rule("_assert_async.msg")
def _(holds: Tensor, message: str) -> None:
    raw_ops.Assert(xp.all(holds), [xp.asarray(message.encode())])


@rule("_to_copy", "creates")
def _(x: Tensor, *, dtype: Any, device: Any) -> Tensor:
    return xp.real(x) if x.dtype in dtypes.COMPLEX and dtype in dtypes.REAL else x


@rule("pow", "promotes")
def _(x: Any, y: Any) -> Any:
    if not isinstance(y, Tensor) and y in (2, 3):  # Products are many times faster than a power.
        return xp.square(x) if y == 2 else xp.square(x) * x
    return xp.pow(x, y)


def _extreme(function: Any, x: Tensor, y: Tensor) -> Any:
    """A tie shares the gradient evenly, whichever way the op itself breaks it."""
    return (
        xp.where((x == y) & xp.isfinite(x), y + (x - y) / 2, function(x, y))
        if x.dtype in dtypes.FLOAT
        else function(x, y)
    )


rule("maximum", "promotes")(lambda x, y: _extreme(xp.maximum, x, y))
rule("minimum", "promotes")(lambda x, y: _extreme(xp.minimum, x, y))


@rule("clamp", "promotes")
def _(x: Tensor, low: Any, high: Any) -> Tensor:
    for bound, beyond in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            x = xp.where(beyond(x, bound) | (bound != bound), bound, x)
    return x


@rule("hardtanh")
def _(x: Tensor, low: float, high: float) -> Tensor:
    return xp.where(x <= low, low, xp.where(x >= high, high, x))


@rule("elu")
def _(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = wide(x)
    return xp.where(x > 0, x * scale, xp.expm1(xp.where(x > 0, 0, x) * input_scale) * (alpha * scale))


@rule("fmod", "promotes")
def fmod(x: Tensor, y: Any) -> Tensor:
    size = xp.remainder(xp.abs(x), abs(y))
    return xp.where(x < 0, -size, size) if x.dtype not in dtypes.UNSIGNED else size


@rule("div.Tensor_mode div.Scalar_mode", "promotes")
def _(x: Tensor, y: Any, mode: str | None) -> Tensor:
    if mode == "trunc":
        return xp.trunc(x / y) if x.dtype in dtypes.FLOAT else xp.floor_divide(x - fmod(x, y), y)
    return xp.floor_divide(x, y) if mode else xp.divide(x, y)
