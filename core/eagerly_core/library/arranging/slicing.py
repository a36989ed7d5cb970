"""Ops that take or replace a regular part of a tensor, as NumPy's basic indexing does."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import cast, is_known, part_of, shape_of, unbroadcast, with_shape
from eagerly_core.ops.registry import Kernel, Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import BadIndexError, of_rank, require_broadcast_to, require_rank, shape_in
from eagerly_core.specs import Shape, Spec, format_shape, normalize_axis

MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_BOUNDS = "begin: Index, end: Index, strides: Index"
_ATTRS = "Index: {index}; " + "; ".join(f"{mask}: int = 0" for mask in MASKS)
_STATIC = ("begin", "end", "strides")


def _is_small_part(part: Any, whole: Any) -> bool:
    return bool(4 * part.size <= whole.size)


def detached(part: Array, whole: Array) -> Array:
    """A small part is copied, so that it does not keep the whole alive."""
    return part.copy() if _is_small_part(part, whole) else part


def along(axis: int, rank: int, item: Any) -> Any:
    """The key that applies an index to one axis."""
    return (*[slice(None)] * normalize_axis(axis, rank), item, ...)


def encode_key(key: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], dict[str, int]]:
    """Ints, slices, None and Ellipsis as the begin, end, strides and masks of a strided slice.

    An int or a bound may be any object that stands for one, and is passed on as it is.
    """
    begin, end, strides, masks = [], [], [], dict.fromkeys(MASKS, 0)
    for position, item in enumerate(key):
        bounds: tuple[Any, ...] = (0, 0, 1)
        if isinstance(item, slice):
            given = (item.start, item.stop, item.step)
            bounds = tuple(default if bound is None else bound for bound, default in zip(given, bounds, strict=True))
            masks["begin_mask"] |= (item.start is None) << position
            masks["end_mask"] |= (item.stop is None) << position
        elif item is None or item is ...:
            masks["new_axis_mask" if item is None else "ellipsis_mask"] |= 1 << position
        else:
            bounds = (item, item + 1 if type(item) is int else item, 1)
            masks["shrink_axis_mask"] |= 1 << position
        begin.append(bounds[0])
        end.append(bounds[1])
        strides.append(bounds[2])
    return begin, end, strides, {name: mask for name, mask in masks.items() if mask}


@functools.lru_cache(maxsize=1024)
def decode_key(begin: tuple[int, ...], end: tuple[int, ...], strides: tuple[int, ...], *masks: int) -> tuple[Any, ...]:
    """The inverse of `encode_key`. The key always has an Ellipsis, so that NumPy gives an array and not a scalar."""
    if not len(begin) == len(end) == len(strides):
        raise InvalidArgumentError("begin, end and strides must have the same length")
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        open_start, open_stop, ellipsis, new_axis, shrink = (mask >> position & 1 for mask in masks)
        if ellipsis or new_axis or shrink:
            key.append(... if ellipsis else None if new_axis else start)
        else:
            key.append(slice(None if open_start else start, None if open_stop else stop, step))
    return tuple(key) if ... in key else (*key, ...)


def _key(begin: Array, end: Array, strides: Array, attrs: dict[str, Any]) -> tuple[Any, ...]:
    return decode_key(tuple(begin.tolist()), tuple(end.tolist()), tuple(strides.tolist()), *map(attrs.get, MASKS))


def axes_left(shape: tuple[int | None, ...], key: Sequence[Any], consumed: int) -> int:
    """How many axes the Ellipsis of a key stands for."""
    if sum(item is ... for item in key) > 1:
        raise BadIndexError("an index can have only one Ellipsis")
    if consumed > len(shape):
        raise BadIndexError(f"too many indices: {consumed} for the shape {format_shape(shape)}")
    return len(shape) - consumed


def sliced_size(size: int | None, item: slice) -> int | None:
    if item.step == 0:
        raise InvalidArgumentError("the step of a slice cannot be zero")
    return None if size is None else len(range(*item.indices(size)))


def _common_length(*vectors: Spec) -> int | None:
    lengths = {require_rank(spec, 1, "each bound")[0] for spec in vectors} - {None}
    if len(lengths) > 1:
        raise InvalidArgumentError("the bounds must have the same length")
    return lengths.pop() if lengths else None


def _sliced_shape(shape: Shape, bounds: Sequence[Spec], attrs: dict[str, Any]) -> Shape:
    length = _common_length(*bounds)
    if shape is None or length is None:
        return None
    known = all(spec.value is not None for spec in bounds)
    values = [(1,) * length if spec.value is None else spec.value for spec in bounds]
    key = decode_key(*values, *map(attrs.get, MASKS))
    spare = axes_left(shape, key, sum(item is not None and item is not ... for item in key))
    axes, sizes = iter(enumerate(shape)), list[int | None]()
    for item in key:
        if item is None or item is ...:
            sizes += [1] if item is None else [next(axes)[1] for _ in range(spare)]
            continue
        axis, size = next(axes)
        if isinstance(item, slice):
            whole = item.start is None and item.stop is None and bounds[2].value is not None
            sizes.append(sliced_size(size, item) if known or whole else None)
        elif known and size is not None and not -size <= item < size:
            raise BadIndexError(f"index {item} is out of range for axis {axis}, which has size {size}")
    return tuple(sizes)


def _sample(x: Any, key: tuple[Any, ...], *values: Any, expect: Any) -> Sample:
    *bounds, masks = encode_key(key)
    return Sample(x, *map(tuple, bounds), *values, expect=expect, **masks)


def writable(x: Array, out: Array | None) -> Array:
    """What an `in_place` kernel changes and returns."""
    if out is None:
        return np.array(x)
    if out is not x:
        out[...] = x
    return out


_SAMPLE_KEYS = (np.s_[1, ::-2], np.s_[..., None, 1:3], np.s_[-1, 0])


@op(
    "StridedSlice",
    f"input: T, {_BOUNDS} -> output: T",
    _ATTRS,
    scratch=scratch.views,
    shape=lambda x, *bounds, **attrs: _sliced_shape(x.shape, bounds, attrs),
    static=_STATIC,
    samples=lambda: [_sample(floats(2, 4), key, expect=floats(2, 4)[key]) for key in _SAMPLE_KEYS],
)
def strided_slice(x: Array, begin: Array, end: Array, strides: Array, **attrs: Any) -> Array:
    return detached(x[_key(begin, end, strides, attrs)], x)


def _slice_view(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> Kernel:
    """A StridedSlice with constant bounds that never copies."""
    bounds: Any = [spec.value for spec in inputs[1:]]
    return operator.itemgetter(decode_key(*bounds, *map(attrs.get, MASKS)))


@strided_slice.as_view
def _(inputs: Sequence[Spec], output: Spec, attrs: Mapping[str, Any]) -> Kernel | None:
    """Only a view whose rows are contiguous: NumPy multiplies others in ways that round differently from a copy."""
    shape, steps = inputs[0].shape, inputs[3].value
    assert shape is not None and isinstance(steps, tuple)
    sizes = tuple(size or 0 for size in shape)
    probe = np.broadcast_to(np.empty(sizes[-1:], bool), sizes)  # Only its last axis has a stride.
    view = _slice_view(inputs, attrs)
    return view if all(step > 0 for step in steps) and view(probe).strides[-1:] == (1,) else None


@strided_slice.shortcut
def _(inputs: Sequence[Spec], output: Spec, attrs: Mapping[str, Any]) -> Kernel:
    view = _slice_view(inputs, attrs)
    return (lambda x: view(x).copy()) if _is_small_part(output, inputs[0]) else view


def _masks_of(node: Node) -> dict[str, int]:
    return {mask: node.attrs[mask] for mask in MASKS}


@strided_slice.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, *bounds = node.inputs
    shape, masks = x.shape if is_known(x.shape) else f.Shape(x, out_type=node.attrs["Index"]), _masks_of(node)

    def whole() -> Any:
        return with_shape(f, f.StridedSliceGrad(shape, *bounds, dy, **masks), x.shape)

    return [_slice_part(f, x, dy, whole, *bounds, **masks)]


def _slice_part(f: OpBuilder, x: Any, dy: Any, whole: Callable[[], Any], *bounds: Any, **masks: int) -> Any:
    def write(total: Any, part: Any) -> Any:
        return f.TensorStridedSliceUpdate(total, *bounds, part, **masks)

    return part_of(f, x, dy, whole, lambda total: f.StridedSlice(total, *bounds, **masks), write)


def _placed_shape(shape: Shape, inputs: Sequence[Spec], attrs: dict[str, Any]) -> Shape:
    *bounds, value = inputs
    require_broadcast_to(value.shape, _sliced_shape(shape, bounds, attrs))
    return shape


@op(
    "StridedSliceGrad",
    f"shape: Index, {_BOUNDS}, dy: T -> output: T",
    f"T: {{numeric}}; {_ATTRS}",
    shape=lambda shape, *inputs, **attrs: _placed_shape(shape_in(shape), inputs, attrs),
    static=("shape", *_STATIC),
    samples=lambda: [_sample((3,), np.s_[::2,], np.array([1.5, 2.5]), expect=[1.5, 0, 2.5])],
)
def strided_slice_grad(shape: Array, begin: Array, end: Array, strides: Array, dy: Array, **attrs: Any) -> Array:
    result = np.zeros(shape.tolist(), dy.dtype)
    result[_key(begin, end, strides, attrs)] = dy
    return result


def _towards_value(f: OpBuilder, node: Node, dy: Any) -> Any:
    return unbroadcast(f, f.StridedSlice(dy, *node.inputs[1:4], **_masks_of(node)), node.inputs[4])


strided_slice_grad.gradient(lambda f, node, dy: [None, None, None, None, _towards_value(f, node, dy)])


@op(
    "TensorStridedSliceUpdate",
    f"input: T, {_BOUNDS}, value: T -> output: T",
    _ATTRS,
    shape=lambda x, *inputs, **attrs: _placed_shape(x.shape, inputs, attrs),
    in_place=True,
    fresh=True,
    static=_STATIC,
    samples=lambda: [
        _sample(floats(2, 2), np.s_[:, 1], np.float64(7), expect=[[row[0], 7] for row in floats(2, 2)]),
        _sample(np.zeros(3), np.s_[1:,], np.array([1.5, 2.5]), expect=[0, 1.5, 2.5]),
    ],
)
def strided_slice_update(
    x: Array, begin: Array, end: Array, strides: Array, value: Array, out: Array | None = None, **attrs: Any
) -> Array:
    result = writable(x, out)
    result[_key(begin, end, strides, attrs)] = value
    return result


@strided_slice_update.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    # The read goes first, so that the write can be in place.
    dvalue = _towards_value(f, node, dy) if node.needed[4] else None
    return [lambda: f.TensorStridedSliceUpdate(dy, *node.inputs[1:4], 0, **_masks_of(node)), *[None] * 3, dvalue]


def _block(shape: Sequence[int | None], begin: Sequence[int], size: Sequence[int]) -> tuple[int | None, ...]:
    """The sizes of a block, in which -1 means all the rest."""
    sizes = []
    for total, start, length in zip(shape, begin, size, strict=True):
        if start < 0 or length < -1 or (total is not None and start + max(length, 0) > total):
            raise InvalidArgumentError(
                f"a block of size {list(size)} at {list(begin)} is not inside the shape {format_shape(tuple(shape))}"
            )
        sizes.append(length if length != -1 else None if total is None else total - start)
    return tuple(sizes)


def _block_key(starts: Sequence[int], sizes: Sequence[Any]) -> Any:
    return (*(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)), ...)


@functools.lru_cache(maxsize=1024)
def _checked_block_key(shape: tuple[int, ...], begin: tuple[int, ...], size: tuple[int, ...]) -> Any:
    return _block_key(begin, _block(shape, begin, size))


def _slice_shape(x: Spec, begin: Spec, size: Spec) -> Shape:
    rank = _common_length(begin, size)
    if rank is None:
        return of_rank(x.rank)
    shape = require_rank(x, rank, "the input")
    if size.value is None:
        return of_rank(rank)
    return _block(shape, begin.value, size.value) if begin.value else _block((None,) * rank, (0,) * rank, size.value)


@op(
    "Slice",
    "input: T, begin: Index, size: Index -> output: T",
    "Index: {index}",
    scratch=scratch.views,
    shape=_slice_shape,
    static=["begin", "size"],
    samples=lambda: [Sample(floats(3, 4), (1, 1), (-1, 2), expect=floats(3, 4)[1:, 1:3])],
)
def slice_(x: Array, begin: Array, size: Array) -> Array:
    return detached(x[_checked_block_key(x.shape, tuple(begin.tolist()), tuple(size.tolist()))], x)


@slice_.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, begin = node.inputs[0], f.static_value(node.inputs[1])
    if begin is not None and is_known(x.shape) and is_known(dy.shape):
        margins = [(start, total - start - n) for start, total, n in zip(begin, x.shape, dy.shape, strict=True)]
        bounds = begin, tuple(map(operator.add, begin, dy.shape)), (1,) * len(begin)
        return [_slice_part(f, x, dy, lambda: f.Pad(dy, np.array(margins, dtypes.int64).reshape(-1, 2)), *bounds)]
    before = cast(f, node.inputs[1], dtypes.int64)
    after = f.Sub(f.Sub(shape_of(f, x), before), shape_of(f, dy))
    return [with_shape(f, f.Pad(dy, f.Pack([before, after], axis=1)), x.shape)]
