"""Ops that report a tensor's shape, or give its elements another."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import letters, listed, without
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import reshape_like, unbroadcast, with_shape
from eagerly_core.ops.registry import Kernel, Node, Sample, op
from eagerly_core.ops.room import room
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import (
    ints_in,
    normalize_axes,
    of_rank,
    require_broadcast_to,
    require_rank,
    scalar_shape,
    shape_in,
)
from eagerly_core.specs import LARGE, Shape, Spec, format_shape, merge_shapes


@op(
    "Shape",
    "input: T -> output: out_type",
    "out_type: {index} = int32",
    shape=lambda x: (x.rank,),
    differentiable=False,
    samples=lambda: [Sample(floats(2, 3), expect=[2, 3])],
    shape_only=True,
)
def shape_(x: Array, *, out_type: DType) -> Array:
    return np.array(x.shape, out_type)


@op(
    "Size",
    "input: T -> output: out_type",
    "out_type: {index} = int32",
    shape=scalar_shape,
    differentiable=False,
    samples=lambda: [Sample(floats(2, 3), expect=6)],
    shape_only=True,
)
def size_(x: Array, *, out_type: DType) -> Array:
    return np.array(x.size, out_type)


@op(
    "Rank",
    "input: T -> output: int32",
    shape=scalar_shape,
    differentiable=False,
    samples=lambda: [Sample(floats(2, 3), expect=2)],
    shape_only=True,
)
def rank_(x: Array) -> Array:
    return np.array(x.ndim, dtypes.int32)


@op(
    "EnsureShape",
    "input: T -> output: T",
    "shape: shape",
    scratch=scratch.views,
    shape=lambda x, *, shape: merge_shapes(x.shape, shape),
    samples=lambda: [Sample(floats(2, 3), shape=(None, 3), expect=lambda x: x)],
)
def ensure_shape(x: Array, *, shape: Shape) -> Array:
    merge_shapes(x.shape, shape)
    return x


ensure_shape.gradient(lambda f, node, dy: [dy])
op(
    "PlaceholderWithDefault",
    "input: dtype -> output: dtype",
    "shape: shape",
    scratch=scratch.views,
    shape=ensure_shape.shape_rule,
    samples=ensure_shape.samples,
)(ensure_shape.kernel).gradient(lambda f, node, dy: [dy])


def _reshaped(x: Spec, shape: Spec) -> Shape:
    require_rank(shape, 1, "the shape")
    sizes = shape.value
    if sizes is None:
        return of_rank(shape.size)
    if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
        raise InvalidArgumentError(f"{list(sizes)} is not a shape: one size may be -1, and no other negative")
    stated = abs(math.prod(sizes))
    if x.size is not None and ((not stated or x.size % stated) if -1 in sizes else x.size != stated):
        raise InvalidArgumentError(f"cannot arrange {x.size} elements in the shape {list(sizes)}")
    return tuple(size if size != -1 else None if x.size is None else x.size // stated for size in sizes)


@op(
    "Reshape",
    "tensor: T, shape: Tshape -> output: T",
    "Tshape: {index} = int32",
    shape=_reshaped,
    static=["shape"],
    samples=lambda: [
        Sample(floats(2, 3), (-1, 2), expect=floats(3, 2)),
        Sample(floats(1), (), expect=floats()),
    ],
    view=True,
    keeps_elements=True,
)
def reshape(x: Array, shape: Array) -> Array:
    if x.nbytes < LARGE:
        return x.reshape(shape.tolist())
    try:
        return x.reshape(shape.tolist(), copy=False)
    except ValueError:
        with room(x.nbytes):
            return x.reshape(shape.tolist())


def _expanded(x: Spec, dim: Spec) -> Shape:
    axes = ints_in(dim, "dim")
    if x.shape is None or dim.size is None:
        return None
    rank = len(x.shape) + dim.size
    if axes is None:
        return of_rank(rank)
    added, sizes = normalize_axes(axes, rank), iter(x.shape)
    return tuple(1 if axis in added else next(sizes) for axis in range(rank))


def _expanded_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    term = letters((inputs[0].rank or 0) + len(added := listed(inputs[1])), added)
    return f"{without(term, added)}->{term}"


@op(
    "ExpandDims",
    "input: T, dim: Tdim -> output: T",
    "Tdim: {index} = int32",
    axes=_expanded_axes,
    shape=_expanded,
    static=["dim"],
    samples=lambda: [Sample(floats(2), -1, expect=floats(2, 1)), Sample(floats(2), (0, 2), expect=floats(1, 2, 1))],
    view=True,
)
def expand_dims(x: Array, dim: Array) -> Array:
    """`dim` may name several axes of the result."""
    return np.expand_dims(x, dim.tolist())


def _squeezed(x: Spec, *, squeeze_dims: tuple[int, ...]) -> Shape:
    if x.shape is None or (not squeeze_dims and None in x.shape):
        return None
    axes = normalize_axes(squeeze_dims, len(x.shape)) or [axis for axis, size in enumerate(x.shape) if size == 1]
    if any(x.shape[axis] not in (1, None) for axis in axes):
        raise InvalidArgumentError(
            f"only an axis of size 1 can be removed, not {list(axes)} of {format_shape(x.shape)}"
        )
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def _squeezed_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    removed = attrs["squeeze_dims"] or [axis for axis, size in enumerate(inputs[0].shape or ()) if size == 1]
    term = letters(inputs[0].rank, removed)
    return f"{term}->{without(term, removed)}"


@op(
    "Squeeze",
    "input: T -> output: T",
    "squeeze_dims: list(int) = []",
    axes=_squeezed_axes,
    shape=_squeezed,
    samples=lambda: [
        Sample(floats(1, 2, 1), expect=floats(2)),
        Sample(floats(1, 2, 1), squeeze_dims=(-1,), expect=floats(1, 2)),
    ],
    view=True,
    keeps_elements=True,
)
def squeeze(x: Array, *, squeeze_dims: tuple[int, ...]) -> Array:
    return x.squeeze(squeeze_dims or None)


@reshape.shortcut
@expand_dims.shortcut
@squeeze.shortcut
def _(inputs: Sequence[Spec], output: Spec, attrs: Any) -> Kernel:
    return operator.methodcaller("reshape", output.shape)


@reshape.gradient
@expand_dims.gradient
@squeeze.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [reshape_like(f, dy, node.inputs[0])]


def _transposed(x: Spec, perm: Spec) -> Shape:
    (rank,) = require_rank(perm, 1, "perm")
    if rank is None:
        return of_rank(x.rank)
    sizes = require_rank(x, rank, f"a tensor with {rank} axes to permute")
    return of_rank(rank) if perm.value is None else tuple(sizes[axis] for axis in normalize_axes(perm.value, rank))


def _transposed_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    term = letters(inputs[0].rank)
    return f"{term}->{''.join(term[axis] for axis in inputs[1].value)}"


@op(
    "Transpose",
    "x: T, perm: Tperm -> y: T",
    "Tperm: {index} = int32",
    axes=_transposed_axes,
    shape=_transposed,
    static=["perm"],
    samples=lambda: [Sample(floats(2, 3, 4), (2, 0, 1), expect=lambda x, perm: np.einsum("ijk->kij", x))],
    view=True,
)
def transpose(x: Array, perm: Array) -> Array:
    return x.transpose(perm.tolist())


transpose.shortcut(lambda inputs, output, attrs: operator.methodcaller("transpose", inputs[1].value))


def inverted(perm: Any) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=lambda axis: perm[axis] % len(perm)))


@transpose.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, perm = node.inputs
    known = f.static_value(perm)
    return [with_shape(f, f.Transpose(dy, f.InvertPermutation(perm) if known is None else inverted(known)), x.shape)]


@op(
    "InvertPermutation",
    "x: T -> y: T",
    "T: {index} = int32",
    shape=lambda x: require_rank(x, 1, "x"),
    differentiable=False,
    samples=lambda: [Sample(np.array([2, 0, 1]), expect=[1, 2, 0])],
)
def invert_permutation(x: Array) -> Array:
    return np.array(inverted(normalize_axes(x.tolist(), x.size)), x.dtype)


def _broadcast_shape(x: Spec, shape: Spec) -> Shape:
    target = shape_in(shape)
    require_broadcast_to(x.shape, target)
    return target


@op(
    "BroadcastTo",
    "input: T, shape: Tidx -> output: T",
    "Tidx: {index} = int32",
    axes="...,#...->...",
    shape=_broadcast_shape,
    static=["shape"],
    samples=lambda: [Sample(floats(3, 1), (2, 3, 2), expect=lambda x, shape: x + np.zeros((2, 3, 2)))],
    keeps_elements=True,
)
def broadcast_to(x: Array, shape: Array) -> Array:
    sizes = shape.tolist()
    if math.prod(sizes) > _LARGEST_FILLED or x.ndim > len(sizes):
        return np.broadcast_to(x, sizes)
    filled = np.empty(sizes, x.dtype)
    filled[...] = x
    return filled


# Up to this many elements, copying takes less time than NumPy needs to set up a view.
_LARGEST_FILLED = 4096

broadcast_to.gradient(lambda f, node, dy: [unbroadcast(f, dy, node.inputs[0])])


def _common_rank(s0: Spec, s1: Spec) -> Shape:
    (first,), (second,) = require_rank(s0, 1, "s0"), require_rank(s1, 1, "s1")
    return (None if first is None or second is None else max(first, second),)


@op(
    "BroadcastArgs",
    "s0: T, s1: T -> r0: T",
    "T: {index} = int32",
    shape=_common_rank,
    differentiable=False,
    samples=lambda: [Sample(np.array([2, 1, 3]), np.array([4, 1]), expect=[2, 4, 3])],
)
def broadcast_args(s0: Array, s1: Array) -> Array:
    return np.array(np.broadcast_shapes(s0.tolist(), s1.tolist()), s0.dtype)


@op(
    "BroadcastGradientArgs",
    "s0: T, s1: T -> r0: T, r1: T",
    "T: {index} = int32",
    shape=lambda s0, s1: [(None,), (None,)],
    differentiable=False,
    samples=lambda: [Sample(np.array([2, 1, 3]), np.array([4, 1]), expect=[[1], [0, 2]])],
)
def broadcast_gradient_args(s0: Array, s1: Array) -> list[Array]:
    """For each shape, the axes of the broadcast result along which it has a single element."""
    shapes = s0.tolist(), s1.tolist()
    rank = 0 if shapes[0] == shapes[1] else len(np.broadcast_shapes(*shapes))
    padded = [[1] * (rank - len(shape)) + shape for shape in shapes]
    return [np.array([axis for axis in range(rank) if sizes[axis] == 1], s0.dtype) for sizes in padded]
