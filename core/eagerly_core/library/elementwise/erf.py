"""The error function and its complement, which NumPy lacks.

Both are a Taylor series around the nearest point of a fine grid. The table starts from `math.erf` or `math.erfc`,
so the far tail keeps its relative accuracy.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise, widened
from eagerly_core.ops.gradient_tools import wide_gradient
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.shape_rules import same_shape

_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)
_POINTS_PER_UNIT = 1024
# Beyond these ends, both functions are constant in float64.
_LOWEST, _HIGHEST = -6, 28
_CACHED_ELEMENTS = 1 << 14


@functools.cache
def _coefficients(exact: Callable[[float], float], sign: int, dtype: DType) -> list[Array]:
    """For each power of the distance, lowest first, its coefficient at every grid point."""
    x = np.arange(_LOWEST * _POINTS_PER_UNIT, _HIGHEST * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    terms = [np.array(list(map(exact, x.tolist()))), sign * _SLOPE_AT_ZERO * np.exp(-x * x)]
    for n in range(2, 8 if dtype.itemsize == 8 else 4):
        # From y'' = -2 x y', which both functions satisfy.
        terms.append(-2 * (x * terms[-1] + (n - 2) / (n - 1) * terms[-2]) / n)
    return [term.astype(dtype) for term in terms]


def _evaluate(terms: list[Array], x: Array) -> Array:
    flat = x.ravel()
    result = np.empty_like(flat)
    for start in range(0, len(flat), _CACHED_ELEMENTS):
        distance = flat[start : start + _CACHED_ELEMENTS].clip(_LOWEST, _HIGHEST)
        nearest = np.rint(distance * _POINTS_PER_UNIT)
        distance -= nearest * (1 / _POINTS_PER_UNIT)
        nearest -= _LOWEST * _POINTS_PER_UNIT
        # A NaN gives any index, which is clipped; it reaches the result through `distance`.
        index = nearest.astype(np.intp)
        total = terms[-1].take(index, out=result[start : start + _CACHED_ELEMENTS], mode="clip")
        for term in terms[-2::-1]:
            total *= distance
            total += term.take(index, mode="clip")
    return result.reshape(x.shape)


def _register(name: str, exact: Callable[[float], float], sign: int) -> Any:
    @op(
        name,
        "x: T -> y: T",
        "T: {float}",
        axes=ELEMENTWISE,
        scratch=scratch.arrays(outputs=0.25),
        shape=same_shape,
        samples=lambda: [Sample(noise(2, 3), expect=np.vectorize(exact))],
    )
    @widened
    def kernel(x: Array) -> Array:
        return _evaluate(_coefficients(exact, sign, x.dtype), x)

    @wide_gradient(kernel)
    def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
        return [dy * (sign * _SLOPE_AT_ZERO) * f.Exp(f.Neg(f.Square(node.inputs[0])))]

    return kernel


erf = _register("Erf", math.erf, 1)
erfc = _register("Erfc", math.erfc, -1)
