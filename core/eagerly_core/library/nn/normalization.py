"""Scaling each row to a root mean square of one, after taking away its mean if it is to be `centred`."""

from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import is_moderate, noise
from eagerly_core.ops.formulas import by_formula, fused
from eagerly_core.ops.gradient_tools import cast, size_along
from eagerly_core.ops.registry import Node, Sample
from eagerly_core.specs import Shape, Spec, merge_shapes

# BLAS adds up a row in a few running totals, which keep their digits for rows up to this length.
_LONGEST_ROW = 4096
# Below this, squares may have been lost to underflow.
SMALLEST_VARIANCE = 1e-25


def length_along(f: OpBuilder, x: Any, axis: int, dtype: dtypes.DType) -> Any:
    length = size_along(f, x, axis)
    return float(length) if type(length) is int else cast(f, length, dtype)


def _forward(f: OpBuilder, x: Any, *, centred: bool, epsilon: float) -> list[Any]:
    # In halves, since a deviation may not fit the dtype.
    halves = f._HalfDeviations(x, -1) if centred else x * 0.5
    half = f._SumOfSquares(
        halves, -1, length_along(f, x, -1, dtypes.float64), keep_dims=True, root=True, epsilon=epsilon / 4
    )
    return [halves / half, half * 2]


def _backward(f: OpBuilder, dy: Any, y: Any, spread: Any, *, centred: bool) -> Any:
    across = dy - y * f.Mean(dy * y, -1, keep_dims=True)
    return (across - f.Mean(dy, -1, keep_dims=True) if centred else across) / spread


def _shapes(x: Spec) -> list[Shape]:
    if x.shape == ():
        raise InvalidArgumentError("needs at least one axis")
    return [x.shape, x.shape and (*x.shape[:-1], 1)]


def _by_definition(x: Array, centred: bool) -> list[Any]:
    deviations = x - centred * x.mean(-1, keepdims=True)
    spread = np.sqrt((deviations**2).mean(-1, keepdims=True) + 0.25)
    return [deviations / spread, spread]


def _row_means(x: Array, weights: Array) -> Any:
    return np.vecdot(x, weights)[..., None] / x.shape[-1]


@fused(
    "_Normalize",
    "x: T -> y: T, spread: T",
    "centred: bool = True; epsilon: float = 0; T: {float}",
    _forward,
    shape=_shapes,
    axes="..._",
    scratch=scratch.arrays(inputs=2.5, outputs=1),
    samples=lambda: [
        Sample(x, centred=centred, epsilon=0.25, expect=_by_definition(x, centred))
        for x, centred in [(noise(2, 2, 3), True), (noise(3), False)]
    ],
)
def normalize(x: Array, *, centred: bool, epsilon: float) -> Any:
    if not x.size or x.shape[-1] > _LONGEST_ROW:
        return None
    y, ones = x, np.ones(x.shape[-1], x.dtype)
    if centred:
        # The mean is rounded, by as much as a small spread around a large value. The second pass takes that away.
        y = x - _row_means(x, ones)
        y -= _row_means(y, ones)
    variance = _row_means(y, y) + epsilon
    if not (is_moderate(variance) and variance.min() > SMALLEST_VARIANCE):
        return None
    spread = np.sqrt(variance)
    return [np.divide(y, spread, y if centred else None), spread]


@normalize.gradient
def _(f: OpBuilder, node: Node, dy: Any, dspread: Any) -> list[Any]:
    y, spread = node.outputs
    dx = None if dy is None else f._NormalizeGrad(dy, y, spread, centred=node.attrs["centred"])
    if dspread is None:
        return [dx]
    widening = y * (dspread / length_along(f, y, -1, y.dtype))
    return [widening if dx is None else dx + widening]


def _backward_sample(centred: bool) -> Sample:
    x, dy = noise(2, 3), noise(2, 3, seed=1)
    steps = 1e-6 * np.eye(3)[:, None]
    changes = (_by_definition(x + steps, centred)[0] - _by_definition(x - steps, centred)[0]) / 2e-6
    return Sample(dy, *_by_definition(x, centred), centred=centred, expect=(changes * dy).sum(-1).T)


@fused(
    "_NormalizeGrad",
    "dy: T, y: T, spread: T -> dx: T",
    "centred: bool = True; T: {float}",
    _backward,
    shape=lambda dy, y, spread: merge_shapes(dy.shape, y.shape),
    axes="..._",
    fresh=True,
    scratch=scratch.arrays(outputs=3.5),
    samples=lambda: [_backward_sample(True), _backward_sample(False)],
)
def normalize_grad(dy: Array, y: Array, spread: Array, *, centred: bool) -> Any:
    if not y.size or y.shape[-1] > _LONGEST_ROW:
        return None
    dx = y * _row_means(dy, y)
    np.subtract(dy, dx, dx)
    if centred:
        dx -= _row_means(dy, np.ones(y.shape[-1], y.dtype))
    dx /= spread
    return dx if is_moderate(dx) else None


normalize_grad.gradient(by_formula(normalize_grad))
