"""Ops that reorder, repeat or blank out the elements of a tensor."""

from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import MATRICES, all_but, listed
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import cast, is_known, rank_of, with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import ints_in, normalize_axes, of_rank, require_rank, shape_in
from eagerly_core.specs import Shape, Spec, merge_shapes, normalize_axis


def _tile_shape(x: Spec, multiples: Spec) -> Shape:
    counts = shape_in(multiples, "multiples")
    if counts is None:
        return of_rank(x.rank)
    sizes = zip(require_rank(x, len(counts), "the input"), counts, strict=True)
    return tuple(None if size is None or count is None else size * count for size, count in sizes)


@op(
    "Tile",
    "input: T, multiples: Tmultiples -> output: T",
    "Tmultiples: {index} = int32",
    axes=all_but(lambda inputs, _: [axis for axis, count in enumerate(inputs[1].value) if count != 1]),
    scratch=scratch.arrays(outputs=1, widens=False),
    shape=_tile_shape,
    static=["multiples"],
    samples=lambda: [Sample(floats(2, 3), (2, 3), expect=lambda x, _: np.block([[x, x, x], [x, x, x]]))],
    keeps_elements=True,
)
def tile(x: Array, multiples: Array) -> Array:
    merge_shapes(multiples.shape, (x.ndim,))
    return np.tile(x, multiples.tolist())


@tile.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, multiples = node.inputs
    counts = f.static_value(multiples)
    if counts is not None and is_known(x.shape):
        split = tuple(size for pair in zip(counts, x.shape, strict=True) for size in pair)
    else:
        pairs = f.Pack([cast(f, multiples, dtypes.int64), f.Shape(x, out_type=dtypes.int64)], axis=1)
        split = f.Reshape(pairs, (-1,))
    return [with_shape(f, f.Sum(f.Reshape(dy, split), tuple(range(0, 2 * rank_of(x, "Tile"), 2))), x.shape)]


def _reverse_shape(x: Spec, axis: Spec) -> Shape:
    axes = ints_in(axis, "axis")
    if axes is not None and x.rank is not None:
        normalize_axes(axes, x.rank)
    return x.shape


@op(
    "ReverseV2",
    "tensor: T, axis: Tidx -> output: T",
    "Tidx: {index} = int32",
    axes=all_but(lambda inputs, _: listed(inputs[1])),
    scratch=scratch.views,
    shape=_reverse_shape,
    static=["axis"],
    samples=lambda: [Sample(floats(2, 3), (-1,), expect=floats(2, 3)[:, ::-1])],
)
def reverse(x: Array, axis: Array) -> Array:
    return np.flip(x, axis.tolist()) if axis.size else x


reverse.gradient(lambda f, node, dy: [f.ReverseV2(dy, node.inputs[1])])


def _roll_shape(x: Spec, shift: Spec, axis: Spec) -> Shape:
    merge_shapes(shift.shape, axis.shape)
    if x.rank is not None:
        for each in ints_in(axis, "axis") or ():
            normalize_axis(each, x.rank)
    return x.shape


@op(
    "Roll",
    "input: T, shift: Tshift, axis: Taxis -> output: T",
    "Tshift: {index}; Taxis: {index}",
    axes=all_but(lambda inputs, _: listed(inputs[2])),
    shape=_roll_shape,
    scratch=scratch.copies(0),
    static=["shift", "axis"],
    samples=lambda: [Sample(floats(2, 3), (1,), (1,), expect=floats(2, 3)[:, [2, 0, 1]])],
)
def roll(x: Array, shift: Array, axis: Array) -> Array:
    return np.roll(x, shift.tolist(), axis.tolist()) if axis.size else x


roll.gradient(lambda f, node, dy: [f.Roll(dy, f.Neg(node.inputs[1]), node.inputs[2])])


def _triangle_shape(x: Spec) -> Shape:
    if x.rank in (0, 1):
        raise InvalidArgumentError("the input must have at least two axes")
    return x.shape


@op(
    "Triangle",
    "input: T -> output: T",
    "T: {numeric, bool}; upper: bool; k: int = 0",
    axes=MATRICES,
    shape=_triangle_shape,
    samples=lambda: [
        Sample(floats(2, 2), upper=False, expect=floats(2, 2) * [[1, 0], [1, 1]]),
        Sample(floats(2, 2, 3), upper=True, k=1, expect=floats(2, 2, 3) * [[0, 1, 1], [0, 0, 1]]),
    ],
)
def triangle(x: Array, *, upper: bool, k: int) -> Array:
    """Keeps the elements on and above, or on and below, diagonal `k` of each matrix."""
    _triangle_shape(Spec(x.dtype, x.shape))
    return np.triu(x, k) if upper else np.tril(x, k)


triangle.gradient(lambda f, node, dy: [f.Triangle(dy, upper=node.attrs["upper"], k=node.attrs["k"])])
