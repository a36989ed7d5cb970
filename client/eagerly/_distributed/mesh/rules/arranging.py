"""Reshapes, slices, joins and margins along the split axis."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.call import Call, rule, zeros
from eagerly._distributed.mesh.pieces import Pieces
from eagerly._indexing import get_item, set_item
from eagerly._runtime.composite import Split
from eagerly._runtime.literals import literal
from eagerly._tensor import Tensor, from_host, raw_ops
from eagerly_core.library.arranging.slicing import MASKS, along, decode_key


@rule("EnsureShape", "PlaceholderWithDefault")
def _(call: Call, x: Tensor) -> Tensor:
    return x


@rule("IdentityN")
def _(call: Call, xs: list[Tensor]) -> list[Tensor]:
    return xs


@rule("_Unless")
def _(call: Call, x: Tensor, wrong: Tensor) -> Any:
    return call.again(x, raw_ops.Any(wrong, tuple(range(wrong.ndim)))) if call.mesh.split_of(wrong) else None


@rule("Squeeze")
def _(call: Call, x: Tensor) -> Any:
    """With no axes named, a piece of one row would lose that axis too."""
    return None if call.attrs["squeeze_dims"] else raw_ops.Reshape(x, call.shape)


@rule("Reshape")
def _(call: Call, x: Tensor, _: Any) -> Any:
    """An axis of the input and one of the output can share a split if equally many elements lie outside them."""
    mesh, shape = call.mesh, call.shape
    if x.size <= 1 or mesh.split_of(x) is None:
        return None
    outside = {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}
    fitting = [axis for axis, size in enumerate(x.shape) if size > 1 and math.prod(x.shape[:axis]) in outside]
    held = call.split(x).axis
    x, (axis, bounds) = mesh.split_along(x, max((each for each in fitting if each <= held), default=fitting[0]))
    target, step = outside[math.prod(x.shape[:axis])], math.prod(x.shape[axis + 1 :])
    row = math.prod(shape[target + 1 :])
    if any(bound * step % row for bound in bounds):
        runs = Split(axis, bounds).runs
        flat = mesh.each(lambda rank, part: raw_ops.Reshape(part, (*x.shape[:axis], len(runs[rank]) * step)), x)
        bounds, step = splits.even(target, shape[target], mesh.size).bounds, row
        x = mesh.laid_out(mesh.joined(flat, axis), Split(axis, tuple(bound * row for bound in bounds)))
    sizes = [len(run) * step // row for run in Split(axis, bounds).runs]
    pieces = mesh.each(lambda rank, part: raw_ops.Reshape(part, splits.with_size(shape, target, sizes[rank])), x)
    return mesh.joined(pieces, target)


def _spelled_out(call: Call, shape: Sequence[int], bounds: Sequence[tuple[int, ...]]) -> list[range]:
    """The positions that a strided slice takes along each axis."""
    key = [item for item in decode_key(*bounds, *map(call.attrs.get, MASKS)) if item is not None]
    at = key.index(...)
    key[at : at + 1] = [slice(None)] * (len(shape) - len(key) + 1)
    taken = [range(size)[item] for size, item in zip(shape, key, strict=True)]
    return [range(each, each + 1) if type(each) is int else each for each in taken]


def _key(taken: Sequence[range], axis: int = 0, start: int = 0) -> tuple[slice, ...]:
    """The index for these positions, in a piece that begins at `start` along `axis`."""
    shifted = [
        range(run.start - start, run.stop - start, run.step) if at == axis else run for at, run in enumerate(taken)
    ]
    return tuple(
        slice(run.start, None if run.stop < 0 else run.stop, run.step) if run else slice(0, 0) for run in shifted
    )


def _keys(taken: Sequence[range], split: Split) -> tuple[list[tuple[slice, ...]], Split]:
    """Each member's index for its share of the positions, in rising order, and how they are then split."""
    axis, run = split.axis, taken[split.axis]
    rising = run if run.step > 0 else run[::-1]
    shares = Split(axis, tuple(bisect.bisect_left(rising, bound) for bound in split.bounds))
    owned = [splits.with_size(taken, axis, rising[share.start : share.stop]) for share in shares.runs]
    return [_key(own, axis, start) for own, start in zip(owned, split.bounds, strict=False)], shares


def _sliced(call: Call, x: Tensor, taken: Sequence[range]) -> Any:
    mesh, split = call.mesh, call.split(x)
    keys, _ = _keys(taken, split)
    y = mesh.joined(mesh.each(lambda rank, part: Tensor(get_item(part._value, keys[rank])), x), split.axis)
    y = y if taken[split.axis].step > 0 else raw_ops.ReverseV2(y, (split.axis,))
    if y.shape == call.shape:
        return y
    if y.shape[split.axis] == 1:  # One member holds it all, and the axis is about to go.
        y = mesh.laid_out(y, splits.automatic(y._spec, mesh.size))
    return raw_ops.Reshape(y, call.shape)


@rule("StridedSlice")
def _(call: Call, x: Tensor, *bounds: tuple[int, ...]) -> Any:
    return _sliced(call, x, _spelled_out(call, x.shape, bounds))


@rule("Slice")
def _(call: Call, x: Tensor, begin: tuple[int, ...], _: Any) -> Any:
    return _sliced(call, x, [range(start, start + size) for start, size in zip(begin, call.shape, strict=True)])


def _with_every_axis(call: Call, value: Tensor, shape: Sequence[int], bounds: Sequence[tuple[int, ...]]) -> Tensor:
    """A value for a strided slice, with an axis for each of the sliced tensor's and no other."""
    key = list(decode_key(*bounds, *map(call.attrs.get, MASKS)))
    at = key.index(...)
    key[at : at + 1] = [slice(None)] * (len(shape) - sum(item is not None for item in key) + 1)
    sizes = list(value.shape)
    found = [1 if type(item) is int or not sizes else sizes.pop() for item in reversed(key)][::-1]
    wanted = tuple(size for size, item in zip(found, key, strict=True) if item is not None)
    if not value._value.backend.pull:
        return Tensor(literal(value._value.data.reshape(wanted)))
    reshaped: Tensor = value if wanted == value.shape else raw_ops.Reshape(value, wanted)
    return reshaped


def _updated(mesh: Pieces, x: Tensor, split: Split, taken: Sequence[range], value: Tensor) -> Tensor:
    keys, shares = _keys(taken, split)
    if value.shape[split.axis] == len(taken[split.axis]):
        value = mesh.laid_out(value if taken[split.axis].step > 0 else raw_ops.ReverseV2(value, (split.axis,)), shares)
    elif mesh.split_of(value):
        value = mesh.laid_out(value, None)
    runs = shares.runs
    pieces = mesh.each(
        lambda at, part, new: Tensor(set_item(part._value, keys[at], new)) if runs[at] else part, x, value
    )
    return mesh.joined(pieces, split.axis)


@rule("TensorStridedSliceUpdate")
def _(call: Call, x: Tensor, begin: Any, end: Any, strides: Any, value: Tensor) -> Any:
    mesh, bounds = call.mesh, (begin, end, strides)
    if (split := mesh.split_of(x)) is None:
        return call.again(x, *bounds, mesh.laid_out(value, None))
    return _updated(mesh, x, split, _spelled_out(call, x.shape, bounds), _with_every_axis(call, value, x.shape, bounds))


@rule("StridedSliceGrad", always=True)
def _(call: Call, shape: tuple[int, ...], begin: Any, end: Any, strides: Any, dy: Tensor) -> Any:
    mesh, bounds = call.mesh, (begin, end, strides)
    if not shape or not (mesh.split_of(dy) or splits.is_large(call.outputs[0])):
        return None
    dy = _with_every_axis(call, dy, shape, bounds)
    axis = held.axis if (held := mesh.split_of(dy)) else splits.best_axis(shape, mesh.size)
    split = splits.even(axis, shape[axis], mesh.size)
    return _updated(mesh, zeros(mesh, shape, dy.dtype, split), split, _spelled_out(call, shape, bounds), dy)


def _is_along(call: Call, x: Tensor, axis: int) -> bool:
    split = call.mesh.split_of(x)
    return split is not None and split.axis == axis % x.ndim


def _part(x: Tensor, axis: int, item: Any) -> Tensor:
    return Tensor(get_item(x._value, along(axis, x.ndim, item)))


@rule("ConcatV2")
def _(call: Call, xs: list[Tensor], axis: int) -> Any:
    mesh, axis = call.mesh, axis % xs[0].ndim
    if not _is_along(call, max(filter(mesh.split_of, xs), key=lambda x: x.size), axis):
        return None
    whole = splits.even(axis, call.shape[axis], mesh.size).bounds
    runs = splits.of_sizes(axis, (x.shape[axis] for x in xs)).runs
    shares = [
        mesh.laid_out(x, Split(axis, splits.clipped(whole, run.start, run.stop)))
        for x, run in zip(xs, runs, strict=True)
    ]
    return mesh.joined(mesh.each(lambda _, *parts: call.again(parts, axis), *shares), axis)


def _parted(call: Call, x: Tensor, axis: int) -> Any:
    if not _is_along(call, x, axis):
        return None
    ends = itertools.accumulate((spec.shape[axis] for spec in call.outputs), initial=0)  # type: ignore[index]
    return [_part(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(ends)]


rule("Split")(lambda call, axis, x: _parted(call, x, axis))
rule("SplitV")(lambda call, x, sizes, axis: _parted(call, x, axis))


@rule("ReverseV2")
def _(call: Call, x: Tensor, axes: tuple[int, ...]) -> Any:
    if not any(_is_along(call, x, axis) for axis in np.ravel(axes).tolist()):
        return None
    mesh, split = call.mesh, call.split(x)
    length = x.shape[split.axis]
    mirrored = [range(length - run.stop, length - run.start) for run in splits.even(0, length, mesh.size).runs]
    pieces = mesh.ranges(x, split.axis, mirrored)
    return mesh.joined(mesh.each(lambda rank: call.again(pieces[rank], axes)), split.axis)


@rule("Roll")
def _(call: Call, x: Tensor, shifts: Any, axes: Any) -> Any:
    for shift, axis in zip(np.ravel(shifts).tolist(), np.ravel(axes).tolist(), strict=True):
        if not _is_along(call, x, axis):
            x = Call(call.mesh, call.op, [x, *(Tensor(literal(n, static=True)) for n in (shift, axis))], ()).by_axes()[
                0
            ]
        elif x.size and (cut := -shift % x.shape[axis]):
            x = raw_ops.ConcatV2([_part(x, axis, slice(cut, None)), _part(x, axis, slice(cut))], axis)
    return x


@rule("Tile")
def _(call: Call, x: Tensor, multiples: tuple[int, ...]) -> Any:
    axis = call.split(x).axis
    if multiples[axis] == 1:
        return None
    once = call.again(x, splits.with_size(multiples, axis, 1))
    return raw_ops.GatherV2(once, raw_ops.Range(0, call.shape[axis], 1, Tidx=np.int64) % (x.shape[axis] or 1), axis)


@rule("Pad", "PadV2")
def _(call: Call, x: Tensor, margins: tuple[tuple[int, int], ...], *fill: Tensor) -> Any:
    """The first member adds the margin in front, and the last the one behind."""
    mesh, axis = call.mesh, call.split(x).axis

    def pad(rank: int, part: Tensor, *fill: Tensor) -> Any:
        own = margins[axis][0] * (rank == 0), margins[axis][1] * (rank == mesh.size - 1)
        return call.again(part, np.array(splits.with_size(margins, axis, own)), *fill)

    if sum(margins[axis]) <= x.shape[axis] // mesh.size:
        return mesh.joined(mesh.each(pad, x, *fill), axis)
    split = splits.even(axis, call.shape[axis], mesh.size)
    ground = raw_ops.Fill(call.shape, fill[0]) if fill else zeros(mesh, call.shape, x.dtype, split)
    inside = [range(before, before + size) for (before, _), size in zip(margins, x.shape, strict=True)]
    return _updated(mesh, mesh.laid_out(ground, split), split, inside, x)


@rule("MirrorPad")
def _(call: Call, x: Tensor, margins: tuple[tuple[int, int], ...]) -> Any:
    axis, edge = call.split(x).axis, int(call.attrs["mode"] == "REFLECT")
    (before, after), length = margins[axis], x.shape[axis]
    if not before and not after:
        return None
    x = call.again(x, np.array(splits.with_size(margins, axis, (0, 0))))
    ends = (
        _part(x, axis, slice(start, start + size)) for start, size in ((edge, before), (length - edge - after, after))
    )
    front, back = (raw_ops.ReverseV2(each, (axis,)) for each in ends)
    return raw_ops.ConcatV2([front, x, back], axis)


@rule("_Windows")
def _(call: Call, x: Tensor) -> Any:
    """Each member makes the windows that start in its piece, and gets from the others the rows that those end in."""
    mesh, (axis, bounds), size = call.mesh, call.split(x), call.attrs["size"]
    if axis != call.attrs["axis"] % x.ndim:
        return None
    runs = Split(axis, splits.clipped(bounds, 0, call.shape[axis])).runs
    pieces = mesh.ranges(x, axis, [range(run.start, run.stop + size - 1) if run else run for run in runs])
    nothing = np.empty(splits.with_size(call.shape, axis, 0), x.dtype)
    return mesh.joined(mesh.each(lambda rank: call.again(pieces[rank]) if runs[rank] else from_host(nothing)), axis)
