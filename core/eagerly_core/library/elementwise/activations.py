"""Activation functions, each with the op that carries a gradient back through it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.choosing import where
from eagerly_core.ops.floats import DOUBLE, WIDER, noise, widened
from eagerly_core.ops.gradient_tools import wide_gradient
from eagerly_core.ops.registry import Kernel, Node, Sample, op
from eagerly_core.ops.shape_rules import same_shape
from eagerly_core.specs import Shape, Spec, merge_shapes

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = 1.7580993408473768  # The scale times SELU's alpha.


def _both(first: Spec, second: Spec) -> Shape:
    return merge_shapes(first.shape, second.shape)


def _activation(
    name: str,
    kernel: Kernel,
    backward: Kernel,
    *,
    scalar: Callable[[float], float],
    curvature: Callable[[OpBuilder, Any], Any] | None = None,
    reads: str = "features",
    attrs: str = "T: {float}",
    overwrites: bool = False,
    **sampled: float,
) -> None:
    """Registers `name` and `nameGrad`, whose kernel `backward` multiplies a gradient by the slope.

    `reads` says whether the slope is found from the activation's "features" or its "outputs".
    `curvature` is the slope's derivative by that same tensor, if it is not zero.
    `scalar` is the definition, for the samples, which have the attrs `sampled`.
    """

    def backward_samples() -> list[Sample]:
        x, dy, define = 4 * noise(2, 3), noise(2, 3, seed=1), np.vectorize(scalar)
        slope = (define(x + 1e-5) - define(x - 1e-5)) / 2e-5
        return [Sample(dy, x if reads == "features" else define(x), expect=dy * slope, **sampled)]

    forward_op = op(
        name,
        "features: T -> activations: T",
        attrs,
        axes=ELEMENTWISE,
        overwrites=overwrites,
        scratch=scratch.elementwise(kernel),
        shape=same_shape,
        samples=lambda: [Sample(4 * noise(2, 3), expect=np.vectorize(scalar), **sampled)],
    )(kernel)
    backward_op = op(
        f"{name}Grad",
        f"gradients: T, {reads}: T -> backprops: T",
        attrs,
        axes=ELEMENTWISE,
        overwrites=overwrites,
        scratch=scratch.elementwise(backward),
        shape=_both,
        samples=backward_samples,
    )(backward)

    # Sixteen bits of an output say too little about the slope.
    @wide_gradient(forward_op, WIDER if reads == "outputs" else {})
    def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
        (at,) = node.inputs if reads == "features" else node.outputs
        return [getattr(f, backward_op.name)(dy, at, **node.attrs)]

    @wide_gradient(backward_op, {} if curvature is None else DOUBLE)
    def _(f: OpBuilder, node: Node, dz: Any) -> list[Any]:
        dy, at = node.inputs
        return [
            lambda: getattr(f, backward_op.name)(dz, at, **node.attrs),
            lambda: f.ZerosLike(at) if curvature is None else dz * dy * curvature(f, at),
        ]


def _relu(x: Array, out: Array | None = None) -> Any:
    # NumPy vectorises the maximum of two arrays, but not that of an array and a scalar.
    # `zeros_like` keeps the order in memory, but takes three times as long for a small array.
    zeros = np.zeros(x.shape, x.dtype) if x.flags.c_contiguous else np.zeros_like(x)
    return np.maximum(x, zeros, out=zeros if out is None else out)


def _logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _where_negative(f: OpBuilder, y: Any) -> Any:
    return f.Cast(f.Less(y, 0), DstT=y.dtype)


_activation(
    "Relu",
    _relu,
    lambda dy, x, out=None: np.multiply(dy, x > 0, out),
    scalar=lambda x: max(x, 0.0),
    overwrites=True,
    attrs="T: {real}",
)
_activation(
    "Relu6",
    widened(lambda x: np.clip(x, 0, 6)),
    lambda dy, x: dy * ((x > 0) & (x < 6)),
    scalar=lambda x: min(max(x, 0.0), 6.0),
    attrs="T: {real}",
)
_activation(
    "LeakyRelu",
    widened(lambda x, *, alpha: where(x > 0, x, x * alpha)),
    widened(lambda dy, x, *, alpha: where(x > 0, dy, dy * alpha)),
    scalar=lambda x: max(x, x / 4),
    attrs="alpha: float = 0.2; T: {float} = float32",
    alpha=0.25,
)
_activation(
    "Elu",
    widened(lambda x: where(x < 0, np.expm1(x), x)),
    widened(lambda dy, y: where(y < 0, dy * (y + 1), dy)),
    scalar=lambda x: x if x > 0 else math.exp(x) - 1,
    curvature=_where_negative,
    reads="outputs",
)
_activation(
    "Selu",
    widened(lambda x: where(x < 0, _SELU_FLOOR * np.expm1(x), _SELU_SCALE * x)),
    widened(lambda dy, y: dy * where(y < 0, y + _SELU_FLOOR, y.dtype.type(_SELU_SCALE))),
    scalar=lambda x: _SELU_SCALE * (x if x > 0 else 1.6732632423543772 * (math.exp(x) - 1)),
    curvature=_where_negative,
    reads="outputs",
)
_activation(
    "Softplus",
    widened(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))),
    widened(lambda dy, x: dy * _logistic(x)),
    scalar=lambda x: math.log(1 + math.exp(x)),
    curvature=lambda f, x: f.Sigmoid(x) * f.Sigmoid(f.Neg(x)),
)
_activation(
    "Softsign",
    widened(lambda x: x / (1 + np.abs(x))),
    widened(lambda dy, x: dy / (size := 1 + np.abs(x)) / size),
    scalar=lambda x: x / (1 + abs(x)),
    curvature=lambda f, x: -2 * f.Sign(x) * f.Pow(1 + f.Abs(x), -3),
)

sigmoid = op(
    "Sigmoid",
    "x: T -> y: T",
    "T: {float}",
    axes=ELEMENTWISE,
    scratch=scratch.arrays(outputs=1.25),
    shape=same_shape,
    samples=lambda: [Sample(4 * noise(2, 3), expect=lambda x: (1 + np.tanh(x / 2)) / 2)],
)(widened(_logistic))


@wide_gradient(sigmoid)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [f.SigmoidGrad(node.outputs[0], dy)]


@op(
    "SigmoidGrad",
    "y: T, dy: T -> z: T",
    "T: {float}",
    axes=ELEMENTWISE,
    scratch=scratch.arrays(outputs=1.25),
    shape=_both,
    samples=lambda: [Sample(np.array([0.5, 0.25]), np.array([2.0, -16.0]), expect=np.array([0.5, -3.0]))],
)
@widened
def sigmoid_grad(y: Array, dy: Array) -> Any:
    return dy * y * (1 - y)


@sigmoid_grad.gradient
def _(f: OpBuilder, node: Node, dz: Any) -> list[Any]:
    y, dy = node.inputs
    return [lambda: dz * dy * (1 - 2 * y), lambda: f.SigmoidGrad(y, dz)]
