"""GELU: x times the normal distribution function of x, or times its approximation by tanh."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.tiles import TILE_BYTES, tiles_of
from eagerly_core.library.elementwise.binary import mul
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise
from eagerly_core.ops.formulas import ON_ARRAYS, by_formula, fused
from eagerly_core.ops.registry import Op, Reuse, Sample
from eagerly_core.ops.room import in_parallel
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import LARGE, merge_shapes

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
def _table(functions: tuple[Callable[..., Any], ...], approximate: bool) -> Array:
    """At each point of the grid, a row with each function's value and slope."""
    x, columns = np.arange(_LOWEST * _POINTS_PER_UNIT, _HIGHEST * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT, []
    for function in functions:
        before, at, after = (function(ON_ARRAYS, x + side / _POINTS_PER_UNIT, approximate) for side in (-0.5, 0, 0.5))
        columns += [at, (after - before) * _POINTS_PER_UNIT]
    return np.stack(columns, -1).astype(np.float32)


def _look_up(table: Array, x: Array, *outs: Array) -> None:
    """Writes each of the table's functions of `x`. That takes less time than NumPy's `tanh` does."""
    distance = x.clip(_LOWEST, _HIGHEST)
    nearest = distance + _ROUNDER
    index = (nearest.view(np.int32) - _FIRST_BITS).astype(np.intp)
    nearest -= _ROUNDER
    distance -= nearest
    # A NaN gives any index, which is clipped. It reaches the result through `distance`.
    rows = table.take(index, 0, mode="clip")
    for at, out in enumerate(outs):
        np.multiply(distance, rows[..., 2 * at + 1], out)
        out += rows[..., 2 * at]


def _times(function: Callable[..., Any], approximate: bool, x: Array, factor: Array) -> Array | None:
    if x.dtype != dtypes.float32 or not x.ndim:
        return None
    _look_up(_table((function,), approximate), x, result := np.empty(x.shape, x.dtype))
    result *= factor
    return result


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
    return _times(_share, approximate, x, x)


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
    return _times(_slope, approximate, x, dy)


gelu.gradient(lambda f, node, dy: [f._GeluGrad(dy, node.inputs[0], **node.attrs)])
gelu_grad.gradient(by_formula(gelu_grad))


def _with_slope(x: Array, *, approximate: bool) -> list[Array]:
    table, y, slope = _table((_share, _slope), approximate), np.empty(x.shape, x.dtype), np.empty(x.shape, x.dtype)

    def work(tiles: Iterable[tuple[slice, ...]]) -> None:
        for tile in tiles:
            _look_up(table, x[tile], y[tile], slope[tile])
            y[tile] *= x[tile]

    in_parallel(work, list(tiles_of(x.shape, [x], TILE_BYTES // x.itemsize)))
    return [y, slope]


# The backward pass then holds the slope in place of the input.
gelu_grad.reuse = Reuse(
    gelu,
    shared=slice(1, 2),
    pays=lambda x: x.dtype == dtypes.float32 and x.nbytes >= LARGE,
    keeping=Op(
        "_GeluWithSlope",
        Signature("x: T -> y: T, slope: T", _ATTRS),
        _with_slope,
        lambda x: [x.shape, x.shape],
        scratch=scratch.arrays(),
    ),
    using=mul,
    replaced=1,
)
