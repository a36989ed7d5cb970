"""GELU: x times the normal distribution function of x, or times its approximation by tanh."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise
from eagerly_core.ops.formulas import ON_ARRAYS, by_formula, fused
from eagerly_core.ops.registry import Sample
from eagerly_core.specs import merge_shapes

_SLOPE, _CUBIC = math.sqrt(8 / math.pi), 0.044715
# In float32 both functions are constant outside these ends, and as good as straight between two points of the grid.
_LOWEST, _HIGHEST, _POINTS_PER_UNIT = -15, 7, 4096
# Adding this rounds to the grid, and the bits of the sum then count its points.
_ROUNDER = np.float32(1.5 * 2**23 / _POINTS_PER_UNIT)
_FIRST_BITS = np.float32(_ROUNDER + _LOWEST).view(np.int32)


def _share(f: OpBuilder, x: Any, approximate: bool) -> Any:
    if not approximate:
        return f.Erfc(x * -math.sqrt(0.5)) * 0.5
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits for negative u. The square may be infinite.
    return f.Sigmoid(f.MulNoNan(f.Square(x) * (_SLOPE * _CUBIC) + _SLOPE, x))


def _slope(f: OpBuilder, x: Any, approximate: bool) -> Any:
    share = _share(f, x, approximate)
    if not approximate:
        return share + f.MulNoNan(x, f.Exp(f.Square(x) * -0.5)) * math.sqrt(0.5 / math.pi)
    return share + f.MulNoNan((f.Square(x) * (3 * _SLOPE * _CUBIC) + _SLOPE) * x, share * _share(f, f.Neg(x), True))


@functools.cache
def _table(function: Callable[..., Any], approximate: bool) -> Array:
    """At each point of the grid, the function's value and its slope, as the parts of one number."""
    x = np.arange(_LOWEST * _POINTS_PER_UNIT, _HIGHEST * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    before, at, after = (function(ON_ARRAYS, x + side / _POINTS_PER_UNIT, approximate) for side in (-0.5, 0, 0.5))
    table: Array = (at + 1j * (after - before) * _POINTS_PER_UNIT).astype(np.complex64)
    return table


def _looked_up(function: Callable[..., Any], approximate: bool, x: Array, factor: Array) -> Any:
    """`function(x) * factor`. A lookup takes less time than NumPy's `exp` does."""
    if x.dtype != dtypes.float32 or not x.ndim:
        return None
    distance = x.clip(_LOWEST, _HIGHEST)
    nearest = distance + _ROUNDER
    index = (nearest.view(np.int32) - _FIRST_BITS).astype(np.intp)
    nearest -= _ROUNDER
    distance -= nearest
    # A NaN gives any index, which is clipped. It reaches the result through `distance`.
    entries = _table(function, approximate).take(index, mode="clip")
    distance *= entries.imag
    distance += entries.real
    distance *= factor
    return distance


def _by_definition(x: Array, approximate: bool) -> Any:
    inner = np.tanh(_SLOPE / 2 * (x + _CUBIC * x**3)) if approximate else np.vectorize(math.erf)(x / math.sqrt(2))
    return x * (1 + inner) / 2


def _samples(backward: bool) -> list[Sample]:
    x, dy, samples = 2 * noise(2, 3), noise(2, 3, seed=1), []
    for approximate in (False, True):
        before, at, after = (_by_definition(x + step, approximate) for step in (-1e-5, 0, 1e-5))
        inputs, expect = ((dy, x), dy * (after - before) / 2e-5) if backward else ((x,), at)
        samples += [Sample(*inputs, approximate=approximate, expect=expect)]
        samples += [Sample(*(each.astype(np.float32) for each in inputs), approximate=approximate, expect=expect)]
    return samples


_ATTRS = "approximate: bool = False; T: {float}"
_FACTS: dict[str, Any] = {"axes": ELEMENTWISE, "fresh": True, "scratch": scratch.arrays(outputs=6)}


@fused(
    "_Gelu",
    "x: T -> y: T",
    _ATTRS,
    lambda f, x, *, approximate: _share(f, x, approximate) * x,
    shape=lambda x: x.shape,
    samples=lambda: _samples(backward=False),
    **_FACTS,
)
def gelu(x: Array, *, approximate: bool) -> Any:
    return _looked_up(_share, approximate, x, x)


@fused(
    "_GeluGrad",
    "dy: T, x: T -> dx: T",
    _ATTRS,
    lambda f, dy, x, *, approximate: _slope(f, x, approximate) * dy,
    shape=lambda dy, x: merge_shapes(dy.shape, x.shape),
    samples=lambda: _samples(backward=True),
    **_FACTS,
)
def gelu_grad(dy: Array, x: Array, *, approximate: bool) -> Any:
    return _looked_up(_slope, approximate, x, dy)


gelu.gradient(lambda f, node, dy: [f._GeluGrad(dy, node.inputs[0], **node.attrs)])
gelu_grad.gradient(by_formula(gelu_grad))
