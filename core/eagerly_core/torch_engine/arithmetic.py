"""Elementwise ops, reductions and products."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerly_core.ops.registry import Kernel
from eagerly_core.torch_engine.table import KERNELS, Attrs, elementwise, kernel, widened
from eagerly_core.torch_engine.tensors import TORCH_DTYPES, Tensor

# Those that torch has under the same name, in lower case.
_ANY_DTYPE = "Abs Add Maximum Minimum Mul Neg Square Sub Less Greater IsNan IsInf IsFinite Relu"
_FLOATS = (
    "Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil CopySign Cos Cosh Erf Erfc Exp Expm1 Floor Hypot Log Log10 Log1p Log2 "
    "LogAddExp Pow Reciprocal Round Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh Trunc"
)
_EXACT: dict[str, Kernel] = {name: getattr(torch, name.lower()) for name in _ANY_DTYPE.split()} | {
    "AddV2": torch.add,
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "LessEqual": torch.le,
    "GreaterEqual": torch.ge,
    "LogicalAnd": torch.logical_and,
    "LogicalOr": torch.logical_or,
    "LogicalXor": torch.logical_xor,
    "LogicalNot": torch.logical_not,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Invert": torch.bitwise_not,
    "SelectV2": torch.where,
    "ZerosLike": torch.zeros_like,
    "OnesLike": torch.ones_like,
    "ReluGrad": elementwise("template <typename T> T relu_slope(T dy, T x) { return dy * T(T(0) < x); }"),
}
_ROUNDED: dict[str, Kernel] = {name: getattr(torch, name.lower()) for name in _FLOATS.split()} | {
    "RealDiv": torch.div,
    "Div": torch.div,
    "DivNoNan": lambda x, y: (x / y).masked_fill_(y == 0, 0),
    "MulNoNan": lambda x, y: (x * y).masked_fill_(y == 0, 0),
    "SquaredDifference": lambda x, y: (x - y).square_(),
    "Sign": lambda x: x.where(x.isnan(), x.sign()),
    "Softplus": lambda x: torch.logaddexp(x, x.new_zeros(())),
    "SoftplusGrad": lambda dy, x: dy * x.sigmoid(),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SqrtGrad": lambda y, dy: dy * 0.5 / y,
    "RsqrtGrad": lambda y, dy: dy * y * y * y * -0.5,
    "ReciprocalGrad": lambda y, dy: -dy * y * y,
    "AddN": lambda *terms: functools.reduce(torch.add, terms),
}


def _without_attrs(function: Kernel) -> Kernel:
    return lambda attrs, *inputs: function(*inputs)


KERNELS.update({name: _without_attrs(function) for name, function in _EXACT.items()})
KERNELS.update({name: widened(_without_attrs(function)) for name, function in _ROUNDED.items()})


@kernel("Cast")
def _cast(attrs: Attrs, x: Tensor) -> Tensor:
    return x.to(TORCH_DTYPES[attrs["DstT"]]) if attrs["DstT"] in TORCH_DTYPES else None


def _reduction(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Kernel:
    def run(attrs: Attrs, x: Tensor, axes: Any) -> Tensor:
        if axes == []:  # Torch would take that for all of them.
            return x
        return reduce(x, axes if isinstance(axes, list) else [axes], attrs["keep_dims"]).to(x.dtype)

    return run


_REDUCTIONS = {"Sum": torch.sum, "Max": torch.amax, "Min": torch.amin, "All": torch.all, "Any": torch.any}
KERNELS.update({name: _reduction(reduce) for name, reduce in _REDUCTIONS.items()})
KERNELS["Mean"] = widened(_reduction(torch.mean))
kernel("ArgMax")(lambda attrs, x, axis: x.argmax(axis).to(TORCH_DTYPES[attrs["output_type"]]))
kernel("ArgMin")(lambda attrs, x, axis: x.argmin(axis).to(TORCH_DTYPES[attrs["output_type"]]))


@kernel("Cumsum")
def _running_sum(attrs: Attrs, x: Tensor, axis: int) -> Tensor:
    if attrs["exclusive"]:
        return None
    wide = torch.float64 if x.is_floating_point() else None
    sums = x.flip(axis).cumsum(axis, dtype=wide).flip(axis) if attrs["reverse"] else x.cumsum(axis, dtype=wide)
    return sums.to(x.dtype)


@kernel("_HalfDeviations")
@widened
def _half_deviations(attrs: Attrs, x: Tensor, axes: Any) -> Tensor:
    if axes == []:
        return None
    halves = x * 0.5
    for _ in range(2):  # The second pass takes away the rounding of the first mean.
        halves -= halves.mean(axes, True)
    return halves


@kernel("_SumOfSquares")
def _sum_of_squares(attrs: Attrs, x: Tensor, axes: Any, divisor: Tensor) -> Tensor:
    if axes == [] or not x.is_floating_point():
        return None
    mean = x.double().square().sum(axes, attrs["keep_dims"]) / divisor + attrs["epsilon"]
    return (mean.sqrt() if attrs["root"] else mean).to(x.dtype)


def _product(x: Tensor, y: Tensor, turn_x: bool, turn_y: bool) -> Tensor:
    return (x.mT if turn_x else x) @ (y.mT if turn_y else y) if x.is_floating_point() else None


kernel("MatMul")(lambda attrs, x, y: _product(x, y, attrs["transpose_a"], attrs["transpose_b"]))
kernel("BatchMatMulV2")(lambda attrs, x, y: _product(x, y, attrs["adj_x"], attrs["adj_y"]))
kernel("Einsum")(lambda attrs, *xs: torch.einsum(attrs["equation"], *xs) if xs[0].is_floating_point() else None)
