"""Reshaping, joining and rearranging."""

import functools
from collections.abc import Sequence
from typing import Any

from eagerly._math.arguments import (
    ArrayLike,
    Axes,
    integer,
    integers,
    operand,
    public,
    rank_of,
    run,
    shape_input,
    tensor,
    tensors,
)
from eagerly._operands import static_ints, value_of
from eagerly._tensor import Tensor, View, raw_ops
from eagerly_core import dtypes, specs
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging import shapes
from eagerly_core.ops.gradient_tools import is_known, reshape_like, shape_of, with_shape
from eagerly_core.ops.shape_rules import normalize_axes


def flattened(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else run("Reshape", x, (-1,))


@public
def reshape(x: ArrayLike, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """A view where NumPy gives one, unless `copy` is true."""
    sizes = shape_input(shape)
    inputs = (static_ints(sizes) if type(sizes) is tuple else sizes._value,)
    result = (Tensor(value_of(x)) if copy else operand(x))._reshaped(shapes.reshape, inputs)
    if copy is False and isinstance(x, View) and not isinstance(result, View):
        raise InvalidArgumentError("copy is False, but these elements are not laid out so that a view has this shape")
    return result


@public
def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Tensor:
    return operand(x)._transposed(integers(axes, "an axis"))


@public
def moveaxis(x: ArrayLike, source: Axes, destination: Axes, /) -> Tensor:
    x = operand(x)
    moved, places = (normalize_axes(integers(axes, "an axis"), rank_of(x)) for axes in (source, destination))
    if len(moved) != len(places):
        raise InvalidArgumentError(f"{len(moved)} axes cannot move to {len(places)} places")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    moved_x: Tensor = x._transposed(tuple(order))
    return moved_x


@public
def expand_dims(x: ArrayLike, /, axis: Axes = 0) -> Tensor:
    return operand(x)._reshaped(shapes.expand_dims, (static_ints(integers(axis, "an axis")),))


@public
def squeeze(x: ArrayLike, /, axis: Axes) -> Tensor:
    axes = integers(axis, "an axis")
    return operand(x)._reshaped(shapes.squeeze, (), (("squeeze_dims", axes),)) if axes else operand(x)[...]


@public
def broadcast_to(x: ArrayLike, /, shape: Any) -> Tensor:
    return run("BroadcastTo", tensor(x), shape_input(shape))


def _broadcast_all(given: list[specs.Shape]) -> specs.Shape:
    return functools.reduce(specs.broadcast_shapes, given) if given else ()


@public
def broadcast_shapes(*shapes: Sequence[int | None]) -> Any:
    return _broadcast_all([tuple(shape) for shape in shapes])


@public
def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    operands = list(map(tensor, arrays))
    shape = target = _broadcast_all([x.shape for x in operands])
    if not all(is_known(x.shape) for x in operands):
        sizes = (raw_ops.Shape(x, out_type=dtypes.int64) for x in operands)
        target = functools.reduce(raw_ops.BroadcastArgs, sizes)
    return tuple(with_shape(raw_ops, run("BroadcastTo", x, target), shape) for x in operands)


@public
def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Tensor:
    if axis is None:
        return run("ConcatV2", list(map(flattened, tensors(arrays))), 0)
    return run("ConcatV2", tensors(arrays), integer(axis, "axis"))


@public
def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Tensor:
    return run("Pack", tensors(arrays), axis=axis)


@public
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    whole, x = operand(x), tensor(x)
    axis = specs.normalize_axis(axis, rank_of(x))
    count = int(shape_of(raw_ops, x)[axis]) if x.shape[axis] is None else x.shape[axis]
    parts = enumerate(raw_ops.Unpack(x, num=count, axis=axis))
    return tuple(whole._indexed(part._value, (*[slice(None)] * axis, at)) for at, part in parts)


@public
def flip(x: ArrayLike, /, *, axis: Axes | None = None) -> Tensor:
    whole, rank = operand(x), rank_of(operand(x))
    axes = normalize_axes(integers(range(rank) if axis is None else axis, "an axis"), rank)
    key = tuple(slice(None, None, -1 if each in axes else None) for each in range(rank))
    return whole._indexed(run("ReverseV2", tensor(whole), axes)._value, key)


@public
def roll(x: ArrayLike, /, shift: Axes, *, axis: Axes | None = None) -> Tensor:
    x, shifts = tensor(x), integers(shift, "a shift")
    if axis is None:
        rolled: Tensor = reshape_like(raw_ops, run("Roll", flattened(x), shifts, (0,)), x)
        return rolled
    axes = integers(axis, "an axis")
    return run("Roll", x, shifts * len(axes) if len(shifts) == 1 else shifts, axes)


@public
def tile(x: ArrayLike, repetitions: Sequence[int], /) -> Tensor:
    x, counts = tensor(x), integers(repetitions, "a repetition")
    missing = len(counts) - rank_of(x)
    return run("Tile", expand_dims(x, range(missing)) if missing > 0 else x, (1,) * -missing + counts)
