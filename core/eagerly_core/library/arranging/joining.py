"""Ops that join tensors along an axis, and those that part them again."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging.slicing import along, detached
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import letters, listed
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import constant_of, size_along, vector_of, with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import axis_in, of_rank, require_rank, spliced
from eagerly_core.specs import Shape, Spec, compatible, format_shape, merge_shapes, normalize_axis


def _some(values: list[Spec]) -> list[Spec]:
    if not values:
        raise InvalidArgumentError("needs at least one tensor")
    return values


def _concat_shape(values: list[Spec], axis: Spec) -> Shape:
    rank = next((value.rank for value in _some(values) if value.rank is not None), None)
    joined = axis_in(axis, rank)
    if joined is None or rank is None:
        return of_rank(rank)
    shapes = [require_rank(value, rank, "every tensor") for value in values]
    common: Shape = None
    for shape in shapes:
        if not compatible(common, others := spliced(shape, joined, (None,))):
            raise InvalidArgumentError(
                f"shapes {format_shape(shapes[0])} and {format_shape(shape)} may differ only along axis {joined}"
            )
        common = merge_shapes(common, others)
    sizes = [shape[joined] for shape in shapes]
    return spliced(common, joined, (None if None in sizes else sum(filter(None, sizes)),))


def _concat_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    term = letters(inputs[0].rank, listed(inputs[-1]))
    return f"{','.join([term] * attrs['N'])}->{term}"


@op(
    "ConcatV2",
    "values: N * T, axis: Tidx -> output: T",
    "Tidx: {index} = int32",
    axes=_concat_axes,
    shape=_concat_shape,
    static=["axis"],
    samples=lambda: [Sample([floats(2, 5)[:, :2], floats(2, 5)[:, 2:]], -1, expect=floats(2, 5))],
)
def concat(values: list[Array], axis: Array, out: Array | None = None) -> Array:
    return np.concatenate(values, axis.item(), out)


@concat.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    values, axis = node.inputs[:-1], constant_of(f, node.inputs[-1], "ConcatV2")
    sizes = vector_of(f, [size_along(f, value, axis) for value in values])
    parts = f.SplitV(dy, sizes, axis, num_split=len(values))
    return [with_shape(f, part, value.shape) for part, value in zip(parts, values, strict=True)]


def _equal_sizes(total: int | None, count: int) -> list[int | None]:
    if count < 1 or (total or 0) % count:
        raise InvalidArgumentError(f"an axis of size {total} does not split evenly into {count} parts")
    return [None if total is None else total // count] * count


def _stated_sizes(total: int | None, sizes: Any) -> list[int | None]:
    """One size may be -1, for all the rest."""
    rest = None if total is None else total - sum(size for size in sizes if size != -1)
    if sizes.count(-1) > 1 or min(sizes, default=0) < -1 or (rest and (rest < 0 or -1 not in sizes)):
        raise InvalidArgumentError(f"an axis of size {total} does not split into parts of sizes {list(sizes)}")
    return [rest if size == -1 else size for size in sizes]


def _parts(x: Array, axis: int, sizes: Any) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [detached(x[along(axis, x.ndim, slice(start, stop))], x) for start, stop in bounds]


def _split_axes(value: Spec, axis: Spec, count: int) -> str:
    term = letters(value.rank, listed(axis))
    return f"{term}->{','.join([term] * count)}"


def _split_shapes(split_dim: Spec, value: Spec, *, num_split: int) -> list[Shape]:
    axis = axis_in(split_dim, value.rank)
    if axis is None or value.shape is None:
        return [of_rank(value.rank)] * num_split
    return [spliced(value.shape, axis, (size,)) for size in _equal_sizes(value.shape[axis], num_split)]


@op(
    "Split",
    "split_dim: int32, value: T -> output: num_split * T",
    axes=lambda inputs, attrs: "*," + _split_axes(inputs[1], inputs[0], attrs["num_split"]),
    scratch=scratch.views,
    shape=_split_shapes,
    static=["split_dim"],
    samples=lambda: [Sample(1, floats(2, 4), num_split=2, expect=lambda axis, x: [x[:, :2], x[:, 2:]])],
)
def split(split_dim: Array, value: Array, *, num_split: int) -> list[Array]:
    axis = split_dim.item()
    return _parts(value, axis, _equal_sizes(value.shape[axis], num_split))


def _split_v_shapes(value: Spec, size_splits: Spec, split_dim: Spec, *, num_split: int) -> list[Shape]:
    if not compatible(size_splits.shape, (num_split,)):
        raise InvalidArgumentError(f"size_splits must hold num_split = {num_split} sizes")
    axis = axis_in(split_dim, value.rank)
    if axis is None or value.shape is None:
        return [of_rank(value.rank)] * num_split
    sizes = [None] * num_split if size_splits.value is None else _stated_sizes(value.shape[axis], size_splits.value)
    return [spliced(value.shape, axis, (size,)) for size in sizes]


@op(
    "SplitV",
    "value: T, size_splits: Tlen, split_dim: int32 -> output: num_split * T",
    "Tlen: {index} = int64",
    axes=lambda inputs, attrs: _split_axes(inputs[0], inputs[2], attrs["num_split"]),
    scratch=scratch.views,
    shape=_split_v_shapes,
    static=["size_splits", "split_dim"],
    samples=lambda: [Sample(floats(4, 2), (1, -1), 0, num_split=2, expect=lambda x, sizes, axis: [x[:1], x[1:]])],
)
def split_v(value: Array, size_splits: Array, split_dim: Array, *, num_split: int) -> list[Array]:
    if size_splits.shape != (num_split,):
        raise InvalidArgumentError(f"size_splits must hold num_split = {num_split} sizes")
    axis = split_dim.item()
    return _parts(value, axis, _stated_sizes(value.shape[axis], size_splits.tolist()))


def _with_zeros(f: OpBuilder, node: Node, dys: tuple[Any, ...]) -> list[Any]:
    return [f.ZerosLike(y) if dy is None else dy for y, dy in zip(node.outputs, dys, strict=True)]


split.gradient(lambda f, node, *dys: [None, f.ConcatV2(_with_zeros(f, node, dys), node.inputs[0])])
split_v.gradient(lambda f, node, *dys: [f.ConcatV2(_with_zeros(f, node, dys), node.inputs[2])])


def _pack_shape(values: list[Spec], *, axis: int) -> Shape:
    shape = functools.reduce(merge_shapes, (value.shape for value in _some(values)))
    if shape is None:
        return None
    axis = normalize_axis(axis, len(shape) + 1)
    return (*shape[:axis], len(values), *shape[axis:])


def _pack_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    term = letters((inputs[0].rank or 0) + 1, [attrs["axis"]])
    return f"{','.join([term.replace('_', '')] * len(inputs))}->{term}"


@op(
    "Pack",
    "values: N * T -> output: T",
    "axis: int = 0",
    axes=_pack_axes,
    shape=_pack_shape,
    samples=lambda: [Sample(list(floats(2, 3).T), axis=-1, expect=floats(2, 3)), Sample([floats()], expect=floats(1))],
)
def pack(values: list[Array], *, axis: int, out: Array | None = None) -> Array:
    return np.stack(values, axis, out)


pack.gradient(lambda f, node, dy: f.Unpack(dy, num=node.attrs["N"], axis=node.attrs["axis"]))


def _unpack_shapes(value: Spec, *, num: int, axis: int) -> list[Shape]:
    if value.shape is None:
        return [None] * num
    axis = normalize_axis(axis, len(value.shape))
    if value.shape[axis] not in (num, None):
        raise InvalidArgumentError(f"num is {num}, but axis {axis} has size {value.shape[axis]}")
    return [spliced(value.shape, axis, ())] * num


def _unpack_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    term = letters(inputs[0].rank, [attrs["axis"]])
    return f"{term}->{','.join([term.replace('_', '')] * attrs['num'])}"


@op(
    "Unpack",
    "value: T -> output: num * T",
    "axis: int = 0",
    axes=_unpack_axes,
    scratch=scratch.views,
    shape=_unpack_shapes,
    samples=lambda: [Sample(floats(3, 2), num=2, axis=1, expect=lambda x: [x[:, 0], x[:, 1]])],
)
def unpack(value: Array, *, num: int, axis: int) -> list[Array]:
    _unpack_shapes(Spec(value.dtype, value.shape), num=num, axis=axis)
    return [detached(value[along(axis, value.ndim, position)], value) for position in range(num)]


unpack.gradient(lambda f, node, *dys: [f.Pack(_with_zeros(f, node, dys), axis=node.attrs["axis"])])
