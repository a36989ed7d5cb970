"""Standardizing each column of a matrix, and then scaling and moving it.

Each way, one op reduces the columns and another works on the rows, so a mesh needs one exchange between the two. They
share the columns' *moments*, four rows in float64: the mean, what its rounding misses, the variance, and the spread,
which is the root of the variance plus epsilon.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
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
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.ops.registry import Kernel, Node, Op, Sample
from eagerly_core.ops.room import in_parallel
from eagerly_core.ops.shape_rules import require_rank
from eagerly_core.specs import Shape, Spec, merge_shapes

_BLOCK = 32  # So many rows are added up in their own dtype.
_LARGEST_SPREAD = 1e19  # Beyond it, a scale over the spread may be lost to underflow.


def _moments(f: OpBuilder, x: Any, *, epsilon: float) -> Any:
    """In halves, since a whole deviation may not fit the dtype."""
    count, mean, halves = length_along(f, x, 0, dtypes.float64), f.Mean(x, 0), f._HalfDeviations(x, 0)
    spread = f._SumOfSquares(halves, 0, count, root=True, epsilon=epsilon / 4) * 2
    return f.Pack([mean, f.Mean(x * 0.5 - mean * 0.5, 0) * 2, f._SumOfSquares(halves, 0, count / 4), spread])


def _unit(f: OpBuilder, x: Any, moments: Any) -> Any:
    mean, rest, _, spread = f.Unpack(moments * 0.5, num=4)
    return (x * 0.5 - mean - rest) / spread


def _rescaled(f: OpBuilder, x: Any, scale: Any, offset: Any, moments: Any) -> Any:
    return _unit(f, x, moments) * scale + offset


def _forward(f: OpBuilder, x: Any, scale: Any, offset: Any, *, epsilon: float) -> list[Any]:
    moments = _moments(f, x, epsilon=epsilon)
    return [_rescaled(f, x, scale, offset, moments), moments]


def _sums(f: OpBuilder, dy: Any, x: Any, moments: Any) -> Any:
    return f.Pack([f.Sum(dy * _unit(f, x, moments), 0), f.Sum(dy, 0)])


def _backward(f: OpBuilder, dy: Any, x: Any, scale: Any, moments: Any, means: Any) -> Any:
    tilt, flat = f.Unpack(means, num=2)
    return (dy - flat - _unit(f, x, moments) * tilt) * scale / f.Unpack(moments, num=4)[3]


def _in_tiles(work: Callable[..., Any], matrices: Sequence[Array], rows: Sequence[Array]) -> list[Any]:
    """Calls `work` on each run of the matrices' rows, and on as many copies of each of `rows`. Gives its results."""
    x = matrices[0]
    step = min(max(TILE_BYTES // x[0].nbytes // _BLOCK, 1) * _BLOCK, len(x))
    # NumPy would start a short loop for each row if it had to broadcast them.
    repeated = [row.astype(x.dtype)[None].repeat(step, 0) for row in rows]
    found: dict[int, Any] = {}

    def run(starts: Iterable[int]) -> None:
        for at in starts:
            found[at] = work(*(each[at : at + step] for each in matrices), *(each[: len(x) - at] for each in repeated))

    in_parallel(run, range(0, len(x), step))
    return [found[at] for at in sorted(found)]


def _column_sums(x: Array, centre: Array, *dy: Array) -> Any:
    """Two rows in float64: the sums of `dy * (x - centre)` and of `dy`. With no `dy`, the deviations stand for it."""

    def short_sums(x: Array, *tiles: Array) -> Array:
        away = (x - tiles[-1]).reshape(math.gcd(len(x), _BLOCK), -1)
        weights = tiles[0].reshape(away.shape) if dy else away
        sums = np.empty((2, away.shape[1]), x.dtype)
        np.einsum("ij,ij->j", weights, away, out=sums[0])
        np.add.reduce(weights, out=sums[1])
        return sums.reshape(2, -1, len(centre))

    return np.concatenate(_in_tiles(short_sums, [x, *dy], [centre]), 1).sum(1, np.float64)


def _centre(x: Array, moments: Array) -> tuple[Array, Array, Array] | None:
    """The mean in the dtype of `x`, what that misses, and the spread. None for a hard case."""
    rough, spread = moments[0].astype(x.dtype), moments[3]
    rest = moments[0] - rough + moments[1]
    is_usual = x.size and spread.min() ** 2 > SMALLEST_VARIANCE and spread.max() < _LARGEST_SPREAD
    return (rough, rest, spread) if is_usual and (abs(rest) <= spread).all() else None


def _shape(matrices: Sequence[Spec], vectors: Sequence[Spec] = (), *tables: Spec) -> Any:
    """That of the matrices, once the rest is seen to fit. The tables are the moments, and then the means."""
    shapes: list[Shape] = [require_rank(x, 2, "x") for x in matrices]
    shapes += [(None, *require_rank(each, 1, "a scale or an offset")) for each in vectors]
    for table, rows in zip(tables, (4, 2), strict=False):
        shape: Any = merge_shapes(table.shape, (rows, None))
        shapes.append((None, shape[1]))
    return functools.reduce(merge_shapes, shapes)


def _scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    """Beside the short sums, it holds a few tiles, and vectors in float64."""
    rows, columns = (size or 0 for size in inputs[0].shape or (0, 0))
    tile = min(rows * columns * 8, max(TILE_BYTES, _BLOCK * columns * 8))
    return scratch.arrays(inputs=0.25)(inputs, outputs) + 6 * tile + 16 * 8 * columns


def _samples() -> dict[str, Sample]:
    x, dy, scale, offset = noise(5, 3), noise(5, 3, seed=1), noise(3), noise(3, seed=1)
    spread = np.sqrt(x.var(0) + 0.25)
    moments, unit = np.stack([x.mean(0), 0 * spread, x.var(0), spread]), (x - x.mean(0)) / spread
    y, sums = unit * scale + offset, np.stack([(dy * unit).sum(0), dy.sum(0)])
    dx = (dy - dy.mean(0) - unit * (dy * unit).mean(0)) * scale / spread
    return {
        "_Moments": Sample(x, epsilon=0.25, expect=moments),
        "_Rescale": Sample(x, scale, offset, moments, expect=y),
        "_BatchNorm": Sample(x, scale, offset, epsilon=0.25, expect=[y, moments]),
        "_BatchNormSums": Sample(dy, x, moments, expect=sums),
        "_BatchNormGrad": Sample(dy, x, scale, moments, sums / 5, expect=dx),
    }


def _fused(name: str, *definition: Any, **facts: Any) -> Callable[[Kernel], Op]:
    return fused(name, *definition, scratch=_scratch, samples=lambda: [_samples()[name]], **facts)


@_fused(
    "_Moments",
    "x: T -> moments: float64",
    "epsilon: float = 0; T: {float}",
    _moments,
    shape=lambda x: (4, _shape([x])[1]),
    axes="_c->_c",
)
def column_moments(x: Array, *, epsilon: float) -> Any:
    if not x.size:
        return None
    rough = (total(x, 0) / len(x)).astype(x.dtype)
    square, rest = _column_sums(x, rough) / len(x)
    variance, mean = square - rest**2, rough + rest
    if not (is_moderate(square) and variance.min() + epsilon > SMALLEST_VARIANCE and (rest**2 <= variance).all()):
        return None
    return np.array([mean, rough - mean + rest, variance, np.sqrt(variance + epsilon)])


@_fused(
    "_Rescale",
    "x: T, scale: T, offset: T, moments: float64 -> y: T",
    "T: {float}",
    _rescaled,
    shape=lambda x, scale, offset, moments: _shape([x], [scale, offset], moments),
    axes="rc,c,c,_c->rc",
)
def rescale(x: Array, scale: Array, offset: Array, moments: Array) -> Any:
    if (centre := _centre(x, moments)) is None:
        return None
    rough, rest, spread = centre
    y, factor = np.empty(x.shape, x.dtype), scale / spread

    def write(out: Array, x: Array, centre: Array, factor: Array, shift: Array) -> None:
        np.subtract(x, centre, out)
        out *= factor
        out += shift

    _in_tiles(write, [y, x], [rough, factor, offset - rest * factor])
    return y if is_moderate(y) else None


@_fused(
    "_BatchNorm",
    "x: T, scale: T, offset: T -> y: T, moments: float64",
    "epsilon: float = 0; T: {float}",
    _forward,
    shape=lambda x, scale, offset: [shape := _shape([x], [scale, offset]), (4, shape[1])],
    axes="_c,c,c->_c,_c",
)
def batch_norm(x: Array, scale: Array, offset: Array, *, epsilon: float) -> Any:
    """Those two as one op, so that its gradient is made in one piece."""
    moments = column_moments.kernel(x, epsilon=epsilon)
    return [rescale.kernel(x, scale, offset, moments), moments]


@batch_norm.gradient
def _(f: OpBuilder, node: Node, dy: Any, dmoments: Any) -> Any:
    if dmoments is not None:
        return by_formula(batch_norm)(f, node, dy, dmoments)
    (x, scale, _), moments = node.inputs, node.outputs[1]
    sums = f._BatchNormSums(dy, x, moments)
    return [
        lambda: f._BatchNormGrad(dy, x, scale, moments, sums / length_along(f, x, 0, dtypes.float64)),
        *f.Unpack(cast(f, sums, x.dtype), num=2),
    ]


@_fused(
    "_BatchNormSums",
    "dy: T, x: T, moments: float64 -> sums: float64",
    "T: {float}",
    _sums,
    shape=lambda dy, x, moments: (2, _shape([dy, x], [], moments)[1]),
    axes="rc,rc,_c->_c",
)
def batch_norm_sums(dy: Array, x: Array, moments: Array) -> Any:
    """The gradients of the scale and of the offset."""
    if (centre := _centre(x, moments)) is None:
        return None
    rough, rest, spread = centre
    sums = _column_sums(x, rough, dy)
    sums[0] = (sums[0] - rest * sums[1]) / spread
    return sums if is_moderate(sums) else None


@_fused(
    "_BatchNormGrad",
    "dy: T, x: T, scale: T, moments: float64, means: float64 -> dx: T",
    "T: {float}",
    _backward,
    shape=lambda dy, x, scale, moments, means: _shape([dy, x], [scale], moments, means),
    axes="rc,rc,c,_c,_c->rc",
)
def batch_norm_grad(dy: Array, x: Array, scale: Array, moments: Array, means: Array) -> Any:
    """`means` are those sums over the number of rows."""
    if (centre := _centre(x, moments)) is None:
        return None
    rough, rest, spread = centre
    dx, slope = np.empty(x.shape, x.dtype), means[0] / spread

    def write(out: Array, x: Array, dy: Array, centre: Array, slope: Array, shift: Array, factor: Array) -> None:
        np.subtract(x, centre, out)
        out *= slope
        np.subtract(dy - shift, out, out)
        out *= factor

    _in_tiles(write, [dx, x, dy], [rough, slope, means[1] - rest * slope, scale / spread])
    return dx if is_moderate(dx) else None


for _op in (column_moments, rescale, batch_norm_sums, batch_norm_grad):
    _op.gradient(by_formula(_op))
