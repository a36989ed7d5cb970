"""Indexing by tensors. Every form of it becomes `take` or `put`: coordinates for the first axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly import _math as xp
from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.call import Call, rule, zeros
from eagerly._distributed.mesh.pieces import Pieces
from eagerly._indexing import get_item, set_item
from eagerly._operands import static_ints
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.collectives import moving
from eagerly_core.library.arranging.shapes import inverted
from eagerly_core.library.indexing import advanced_indexing
from eagerly_core.library.indexing.advanced_indexing import TENSOR, filled_key, format_key
from eagerly_core.ops.axes import letters
from eagerly_core.specs import Spec, total_bytes

_EVERYTHING = slice(None)


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else raw_ops.Transpose(x, tuple(order))


def _to_front(rank: int, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _picked_shape(coordinates: Sequence[Tensor]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(each.shape for each in coordinates))


def _stretched(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else raw_ops.BroadcastTo(x, shape)


def _locally(mesh: Pieces, op: Any, leading: Sequence[Tensor], coordinates: Sequence[Tensor], axes: str) -> Tensor:
    """An op of advanced indexing, for when no member needs to ask another for the elements at some coordinates."""
    attrs = ("key", format_key([TENSOR] * len(coordinates))), ("Tindices", tuple(x.dtype for x in coordinates))
    return Call(mesh, op, [*leading, *coordinates], attrs).by_axes(axes)[0]


def _split_axis_first(x: Tensor, axis: int, coordinates: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
    order = _to_front(x.ndim, [axis])
    return order, [coordinates[each] for each in order[: len(coordinates)]]


def take(mesh: Pieces, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """`x[*coordinates]`"""
    count, split, picked = len(coordinates), mesh.split_of(x), _picked_shape(coordinates)
    is_spread = any(map(mesh.split_of, coordinates))
    if (
        split is None
        or split.axis >= count
        or (is_spread and not splits.is_large(x._spec) and x.size < math.prod(picked))
    ):
        rest = letters(x.ndim - count)
        return _locally(
            mesh, advanced_indexing.index, [x], coordinates, f"{'_' * count}{rest}{',...' * count}->...{rest}"
        )
    order, coordinates = _split_axis_first(x, split.axis, coordinates)
    x, shape = _transposed(x, order), picked or (1,)
    stretched = [_stretched(each, shape) for each in coordinates]
    shares = next(filter(None, map(mesh.split_of, stretched)), None)
    shares = shares or splits.even(axis := splits.best_axis(shape, mesh.size), shape[axis], mesh.size)
    outputs = [Spec(x.dtype, splits.with_size(shape, shares.axis, len(run)) + x.shape[count:]) for run in shares.runs]
    rounds = mesh.rounds(max((spec.nbytes or 0) + 40 * math.prod(shape) // mesh.size for spec in outputs))
    inputs = [x, *(mesh.laid_out(each, shares) for each in stretched)]
    pieces = mesh.run(moving.take, inputs, outputs, sizes=x.shape[:count], bounds=split.bounds, rounds=rounds)
    y = mesh.joined(pieces, shares.axis)
    if not picked or (not is_spread and not splits.is_large(y._spec)):
        y = mesh.laid_out(y, None)
    return y if picked else raw_ops.Reshape(y, x.shape[count:])


def _put_here(add: bool, rank: int, x: Tensor, value: Tensor, *coordinates: Tensor) -> Any:
    if add:
        return raw_ops.TensorScatterAdd(
            x, xp.stack([xp.astype(each, dtypes.int64) for each in coordinates], axis=-1), value
        )
    return raw_ops._IndexUpdate(x, value, coordinates, key=format_key([TENSOR] * len(coordinates)))


def put(mesh: Pieces, x: Tensor, coordinates: Sequence[Tensor], value: Tensor, how: str = "assign") -> Tensor:
    """`x` after `x[*coordinates] = value`, or after "add", "maximum" or "minimum" for each position named."""
    count, held, picked = len(coordinates), mesh.split_of(x), _picked_shape(coordinates)
    rest = x.shape[count:]
    if (
        held is not None and held.axis >= count and how in ("assign", "add")
    ):  # Each member has a part of every position.
        value = mesh.laid_out(_stretched(value, picked + rest), held._replace(axis=held.axis - count + len(picked)))
        whole = [mesh.laid_out(_stretched(each, picked), None) for each in coordinates]
        return mesh.joined(mesh.each(functools.partial(_put_here, how == "add"), x, value, *whole), held.axis)
    x, split = mesh.split_along(
        x, held.axis if held and held.axis < count else splits.best_axis(x.shape[:count], mesh.size)
    )
    order, coordinates = _split_axis_first(x, split.axis, coordinates)
    x, length = _transposed(x, order), math.prod(picked)
    value, shares = mesh.split_along(raw_ops.Reshape(_stretched(value, picked + rest), (length, *rest)), 0)
    flat = [mesh.laid_out(raw_ops.Reshape(_stretched(each, picked), (length,)), shares) for each in coordinates]
    outputs = [part.spec for part in mesh.parts(x._value)]
    pieces = mesh.run(moving.put, [x, value, *flat], outputs, sizes=x.shape[:count], bounds=split.bounds, how=how)
    return mesh.laid_out(_transposed(mesh.joined(pieces, 0), inverted(order)), held)


def scattered(mesh: Pieces, shape: tuple[int, ...], coordinates: Sequence[Tensor], value: Tensor) -> Tensor:
    """Zeros, with `value` added at the coordinates. A small result is the sum of the members' own."""
    spec, count = Spec(value.dtype, shape), len(coordinates)
    if total_bytes([spec]) > max(splits.SPLIT_FROM, total_bytes([value._spec]) // mesh.size):
        split = splits.even(axis := splits.best_axis(shape[:count], mesh.size), shape[axis], mesh.size)
        return put(mesh, zeros(mesh, shape, value.dtype, split), coordinates, value, how="add")
    picked, rest = _picked_shape(coordinates), letters(len(shape) - count)
    leading = [Tensor(static_ints(shape)), _stretched(value, picked + shape[count:])]
    whole = "_" * count + rest
    axes = f"#{whole},...{rest}{',...' * count}->{whole}"
    return _locally(mesh, advanced_indexing.index_grad, leading, coordinates, axes)


class _Key(NamedTuple):
    """An index, as slices and then coordinates for the first axes of the sliced tensor, once that is in `order`."""

    slices: tuple[Any, ...]
    order: list[int]
    coordinates: list[Tensor]
    # The order that takes the axes of the result of `take` to where NumPy puts them.
    result_order: list[int]

    def sliced(self, x: Tensor) -> Tensor:
        is_all = all(item == _EVERYTHING for item in self.slices)
        return _transposed(x if is_all else Tensor(get_item(x._value, self.slices)), self.order)

    def restored(self, x: Tensor, part: Tensor) -> Tensor:
        part = _transposed(part, inverted(self.order))
        return (
            part if all(item == _EVERYTHING for item in self.slices) else Tensor(set_item(x._value, self.slices, part))
        )

    def placed(self, value: Tensor) -> Tensor:
        """A value for this index, with its axes as `put` takes them."""
        padded = (1,) * (len(self.result_order) - value.ndim) + value.shape
        return _transposed(raw_ops.Reshape(value, padded), inverted(self.result_order))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == dtypes.bool_


def _items(call: Call, rank: int, indices: list[Tensor]) -> tuple[list[Any], bool]:
    """The key without its Ellipsis, and whether its tensors stand side by side."""
    marks = filled_key(call.attrs["key"], list(range(len(indices))))
    places = [place for place, item in enumerate(marks) if type(item) is int]
    items = [indices[item] if type(item) is int else item for item in marks]
    named = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    at = next(place for place, item in enumerate(items) if item is ...)
    return [*items[:at], *[_EVERYTHING] * (rank - named), *items[at + 1 :]], places[-1] - places[0] < len(places)


def _parsed(call: Call, rank: int, indices: list[Tensor]) -> _Key | None:
    """None for a mask in a trace, where the number of its elements is not known."""
    if not indices or (SCOPE.get().tracer is not None and any(map(_is_mask, indices))):
        return None
    items, adjacent = _items(call, rank, indices)
    slices, axes, coordinates = list[Any](), list[int](), list[Tensor]()
    for item in items:
        if not isinstance(item, Tensor):
            slices.append(item)
            continue
        found = xp.nonzero(item if item.ndim else raw_ops.Reshape(item, (1,))) if _is_mask(item) else [item]
        axes += range(len(slices), len(slices) + len(found))
        slices += [None] if _is_mask(item) and not item.ndim else [_EVERYTHING] * len(found)
        coordinates += found
    picked, start = len(_picked_shape(coordinates)), axes[0] * adjacent
    total = picked + len(slices) - len(axes)
    result_order = [*range(picked, picked + start), *range(picked), *range(picked + start, total)]
    return _Key(tuple(slices), _to_front(len(slices), axes), coordinates, result_order)


def _lone_mask(call: Call, rank: int, indices: list[Tensor]) -> int | None:
    """The first axis that a mask covers, if the key selects by nothing else."""
    if len(indices) != 1 or not _is_mask(indices[0]) or not indices[0].ndim:
        return None
    items = _items(call, rank, indices)[0]
    odd = [at for at, item in enumerate(items) if isinstance(item, Tensor) or item != _EVERYTHING]
    return odd[0] if len(odd) == 1 else None


@rule("_Index")
def _(call: Call, x: Tensor, indices: list[Tensor]) -> Any:
    mesh, first, held = call.mesh, _lone_mask(call, x.ndim, indices), call.mesh.split_of(x)
    if first is not None and SCOPE.get().tracer is None and (not held or 0 <= held.axis - first < indices[0].ndim):
        x, split = mesh.split_along(x, first)
        mask = mesh.laid_out(indices[0], split._replace(axis=0))
        return mesh.joined(mesh.each(lambda _, part, own: call.again(part, [own]), x, mask), first)
    key = _parsed(call, x.ndim, indices)
    return key and _transposed(take(mesh, key.sliced(x), key.coordinates), key.result_order)


@rule("_IndexUpdate")
def _(call: Call, x: Tensor, value: Tensor, indices: list[Tensor]) -> Any:
    if (first := _lone_mask(call, x.ndim, indices)) is not None:
        mask = indices[0]
        if value.ndim <= (after := x.ndim - first - mask.ndim):  # Every chosen position gets the same value.
            return raw_ops.SelectV2(raw_ops.Reshape(mask, mask.shape + (1,) * after), value, x)
    key = _parsed(call, x.ndim, indices)
    return key and key.restored(x, put(call.mesh, key.sliced(x), key.coordinates, key.placed(value)))


@rule("_IndexGrad")
def _(call: Call, shape: tuple[int, ...], dy: Tensor, indices: list[Tensor]) -> Any:
    if (key := _parsed(call, len(shape), indices)) is None:
        return None
    ground = raw_ops.BroadcastTo(np.zeros((), dy.dtype), shape)
    return key.restored(ground, scattered(call.mesh, key.sliced(ground).shape, key.coordinates, key.placed(dy)))


@rule("GatherV2")
def _(call: Call, x: Tensor, indices: Tensor, axis: int) -> Any:
    axis, split = axis % x.ndim, call.mesh.split_of(x)
    if split is None or split.axis != axis or call.attrs["batch_dims"]:
        return None
    taken = take(call.mesh, _transposed(x, _to_front(x.ndim, [axis])), [indices])
    picked = indices.ndim
    return _transposed(taken, [*range(picked, picked + axis), *range(picked), *range(picked + axis, taken.ndim)])


def _columns(indices: Tensor) -> Any:
    return raw_ops.Unpack(indices, num=indices.shape[-1], axis=-1)


rule("GatherNd")(lambda call, x, indices: take(call.mesh, x, _columns(indices)))
rule("TensorScatterUpdate")(lambda call, x, indices, updates: put(call.mesh, x, _columns(indices), updates))
rule("TensorScatterAdd")(lambda call, x, indices, updates: put(call.mesh, x, _columns(indices), updates, how="add"))


@rule("ScatterNd", always=True)
def _(call: Call, indices: Tensor, updates: Tensor, shape: tuple[int, ...]) -> Any:
    if updates.dtype == dtypes.bool_ or not (
        splits.is_large(call.outputs[0]) or any(map(call.mesh.split_of, call.inputs))
    ):
        return None
    return scattered(call.mesh, shape, _columns(indices), updates)


@rule("_ExtremesAt")
def _(call: Call, x: Tensor, positions: Tensor, values: Tensor) -> Any:
    """A small result is the extreme of the members' own."""
    mesh, largest = call.mesh, call.attrs["largest"]
    if total_bytes([x._spec]) > max(splits.SPLIT_FROM, total_bytes([values._spec]) // mesh.size):
        return put(mesh, x, [positions], values, "maximum" if largest else "minimum")
    values, split = mesh.split_along(values, 0)
    inputs = mesh.laid_out(x, None), mesh.laid_out(positions, split), values
    rows = mesh.joined(mesh.each(lambda _, *parts: call.again(*parts)[None], *inputs), 0)
    return (raw_ops.Max if largest else raw_ops.Min)(rows, 0)


@rule("Where")
def _(call: Call, x: Tensor) -> Any:
    if SCOPE.get().tracer is not None:
        return None
    x, split = call.mesh.split_along(x, 0)
    corner = np.eye(1, x.ndim, dtype=dtypes.int64)
    return call.mesh.joined(call.mesh.each(lambda rank, part: call.again(part) + corner * split.bounds[rank], x), 0)
