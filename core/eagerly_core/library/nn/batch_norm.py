"""Standardizing each column of a matrix, and then scaling and moving it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.tiles import TILE_BYTES
from eagerly_core.library.nn.normalization import SMALLEST_VARIANCE, length_along
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import is_moderate, noise, total
from eagerly_core.ops.formulas import by_formula, fused
from eagerly_core.ops.registry import Node, Sample
from eagerly_core.ops.room import in_parallel
from eagerly_core.ops.samples import slopes
from eagerly_core.ops.shape_rules import require_rank
from eagerly_core.specs import Shape, Spec, merge_shapes

_ATTRS = "epsilon: float = 0; T: {float}"
_BLOCK = 32  # So many rows are added up in their own dtype.


def _standardized(f: OpBuilder, x: Any, epsilon: float) -> tuple[Any, Any, Any]:
    """Also gives the spread and the halved deviations. A whole deviation may not fit the dtype."""
    halves = f._HalfDeviations(x, 0)
    half = f._SumOfSquares(halves, 0, length_along(f, x, 0, dtypes.float64), root=True, epsilon=epsilon / 4)
    return halves / half, half * 2, halves


def _forward(f: OpBuilder, x: Any, scale: Any, offset: Any, *, epsilon: float) -> list[Any]:
    y, _, halves = _standardized(f, x, epsilon)
    return [y * scale + offset, f.Mean(x, 0), f._SumOfSquares(halves, 0, length_along(f, x, 0, dtypes.float64) / 4)]


def _backward(f: OpBuilder, dy: Any, x: Any, scale: Any, *, epsilon: float) -> list[Any]:
    y, spread, _ = _standardized(f, x, epsilon)
    return [(dy - f.Mean(dy, 0) - y * f.Mean(dy * y, 0)) * scale / spread, f.Sum(dy * y, 0), f.Sum(dy, 0)]


def _in_tiles(work: Callable[..., Any], matrices: Sequence[Array], rows: Sequence[Array]) -> list[Any]:
    """Calls `work` on each run of the matrices' rows, and on as many copies of each of `rows`. Gives its results."""
    x = matrices[0]
    step = min(max(TILE_BYTES // x[0].nbytes // _BLOCK, 1) * _BLOCK, len(x))
    # NumPy would start a short loop for each row if it had to broadcast them.
    repeated = [row.astype(x.dtype)[None].repeat(step, 0) for row in rows]
    found: dict[int, Any] = {}

    def run(starts: Sequence[int]) -> None:
        for at in starts:
            found[at] = work(*(each[at : at + step] for each in matrices), *(each[: len(x) - at] for each in repeated))

    in_parallel(run, range(0, len(x), step))
    return [found[at] for at in sorted(found)]


def _statistics(x: Array, *others: Array, epsilon: float) -> list[Array] | None:
    """For each column: a rounded mean, and in float64 what that misses and the variance. None for a hard case.

    For each of `others`, it also gives the mean, and the mean of its product with the deviations from the rounded mean.
    """
    if not x.size:
        return None
    rough = (total(x, 0) / len(x)).astype(x.dtype)

    def short_sums(x: Array, *tiles: Array) -> list[Array]:
        away, block = x - tiles[-1], math.gcd(len(x), _BLOCK)
        terms = [away, np.square(away), *tiles[:-1], *(each * away for each in tiles[:-1])]
        return [np.add.reduce(each.reshape(block, -1)).reshape(-1, len(rough)) for each in terms]

    by_term = zip(*_in_tiles(short_sums, [x, *others], [rough]), strict=True)
    rest, square, *more = (np.concatenate(sums).sum(0, np.float64) / len(x) for sums in by_term)
    variance = square - rest**2
    is_usual = is_moderate(square) and (variance + epsilon).min() > SMALLEST_VARIANCE and (rest**2 <= variance).all()
    return [rough, rest, variance, *more] if is_usual else None


def _shapes(x: Spec, *vectors: Spec) -> list[Shape]:
    rows, columns = require_rank(x, 2, "x")
    shape: Any = functools.reduce(merge_shapes, [(columns,), *(each.shape for each in vectors)])
    return [(rows, *shape), shape, shape]


def _scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    """Beside the short sums, it holds a few tiles, and vectors in float64."""
    rows, columns = (size or 0 for size in inputs[0].shape or (0, 0))
    tile = min(rows * columns * 8, max(TILE_BYTES, _BLOCK * columns * 8))
    return scratch.arrays(inputs=0.25)(inputs, outputs) + 6 * tile + 16 * 8 * columns


def _by_definition(x: Array, scale: Array, offset: Array) -> list[Any]:
    deviations = x - x.mean(0)
    variance = (deviations**2).mean(0)
    return [deviations / np.sqrt(variance + 0.25) * scale + offset, x.mean(0), variance]


def _samples(backward: bool) -> list[Sample]:
    inputs, dy = [noise(4, 3), noise(3), noise(3, seed=1)], noise(4, 3, seed=1)
    if backward:
        return [Sample(dy, *inputs[:2], epsilon=0.25, expect=slopes(_by_definition, inputs, dy))]
    return [Sample(*inputs, epsilon=0.25, expect=_by_definition(*inputs))]


@fused(
    "_BatchNorm",
    "x: T, scale: T, offset: T -> y: T, mean: T, variance: T",
    _ATTRS,
    _forward,
    shape=lambda x, scale, offset: _shapes(x, scale, offset),
    axes="_c,c,c->_c,c,c",
    scratch=_scratch,
    samples=lambda: _samples(backward=False),
)
def batch_norm(x: Array, scale: Array, offset: Array, *, epsilon: float) -> Any:
    if (statistics := _statistics(x, epsilon=epsilon)) is None:
        return None
    rough, rest, variance = statistics
    y, factor = np.empty(x.shape, x.dtype), scale / np.sqrt(variance + epsilon)

    def write(out: Array, x: Array, centre: Array, factor: Array, shift: Array) -> None:
        np.subtract(x, centre, out)
        out *= factor
        out += shift

    _in_tiles(write, [y, x], [rough, factor, offset - rest * factor])
    return [y, (rough + rest).astype(x.dtype), variance.astype(x.dtype)] if is_moderate(y) else None


@batch_norm.gradient
def _(f: OpBuilder, node: Node, dy: Any, dmean: Any, dvariance: Any) -> Any:
    if dmean is not None or dvariance is not None:
        return by_formula(batch_norm)(f, node, dy, dmean, dvariance)
    return f._BatchNormGrad(dy, *node.inputs[:2], **node.attrs)


@fused(
    "_BatchNormGrad",
    "dy: T, x: T, scale: T -> dx: T, dscale: T, doffset: T",
    _ATTRS,
    _backward,
    shape=lambda dy, x, scale: _shapes(Spec(x.dtype, merge_shapes(dy.shape, x.shape)), scale),
    axes="_c,_c,c->_c,c,c",
    scratch=_scratch,
    samples=lambda: _samples(backward=True),
)
def batch_norm_grad(dy: Array, x: Array, scale: Array, *, epsilon: float) -> Any:
    if (statistics := _statistics(x, dy, epsilon=epsilon)) is None:
        return None
    rough, rest, variance, flat, tilted = statistics
    inverse = (variance + epsilon) ** -0.5
    tilt = (tilted - rest * flat) * inverse  # The mean of dy times the standardized x.
    dx = np.empty(x.shape, x.dtype)

    def write(out: Array, x: Array, dy: Array, centre: Array, slope: Array, shift: Array, factor: Array) -> None:
        np.subtract(x, centre, out)
        out *= slope
        np.subtract(dy - shift, out, out)
        out *= factor

    _in_tiles(write, [dx, x, dy], [rough, tilt * inverse, flat - rest * tilt * inverse, scale * inverse])
    return [dx, *((each * len(x)).astype(x.dtype) for each in (tilt, flat))] if is_moderate(dx) else None


batch_norm_grad.gradient(by_formula(batch_norm_grad))
