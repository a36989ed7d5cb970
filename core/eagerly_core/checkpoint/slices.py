"""Slices: the boxes in which a partitioned tensor is stored, and the keys that they are stored under."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagerly_protos.v1.checkpoint_pb2 import TensorSlice

# The positions that a slice covers on each axis.
Box: TypeAlias = tuple[range, ...]


class Part(NamedTuple):
    """A range of one axis of a tensor, with all of its other axes."""

    axis: int
    start: int
    stop: int


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def box_for(part: Part | None, shape: Sequence[int]) -> Box:
    """None stands for the whole tensor."""
    return tuple(range(*part[1:]) if part and part.axis == axis else range(size) for axis, size in enumerate(shape))


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def within(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    return tuple(range(m.start - n.start, m.stop - n.start) for m, n in zip(inner, outer, strict=True))


def as_index(box: Box) -> Any:
    return (*(slice(axis.start, axis.stop) for axis in box), ...)


def in_stored_order(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, which follow each other in a row-major array that has some axes."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step, rest = most // math.prod(shape[axis + 1 :]), whole(shape[axis + 1 :])
    for *outer, start in itertools.product(*whole(shape[:axis]), range(0, shape[axis], step)):
        yield (*(range(at, at + 1) for at in outer), range(start, min(start + step, shape[axis])), *rest)


def intersect(a: Box, b: Box) -> Box:
    return tuple(range(max(m.start, n.start), min(m.stop, n.stop)) for m, n in zip(a, b, strict=True))


def box_of(stored: TensorSlice, shape: Sequence[int]) -> Box:
    """Raises ValueError unless the slice lies within the shape."""
    if len(stored.extent) != len(shape):
        raise ValueError(f"a slice has {len(stored.extent)} axes, but its tensor has {len(shape)}")
    box = tuple(
        range(extent.start, extent.start + extent.length) if extent.HasField("length") else range(size)
        for extent, size in zip(stored.extent, shape, strict=True)
    )
    if not all(0 <= axis.start <= axis.stop <= size for axis, size in zip(box, shape, strict=True)):
        raise ValueError(f"a slice lies outside its tensor of shape {list(shape)}")
    return box


def check_tiling(boxes: Sequence[Box], shape: Sequence[int]) -> None:
    """Raises ValueError unless each element lies in exactly one box."""
    covered = sum(math.prod(map(len, box)) for box in boxes)
    if covered != math.prod(shape):
        raise ValueError(f"its slices hold {covered} elements, but its shape has {math.prod(shape)}")
    if len(boxes) < 2:
        return
    starts = np.array([[axis.start for axis in box] for box in boxes], np.int64)
    stops = np.array([[axis.stop for axis in box] for box in boxes], np.int64)
    for n in range(1, len(boxes)):
        if (np.maximum(starts[:n], starts[n]) < np.minimum(stops[:n], stops[n])).all(axis=1).any():
            raise ValueError("its slices overlap")


def part_slice(part: Part, rank: int) -> TensorSlice:
    own = TensorSlice.Extent(start=part.start, length=part.stop - part.start)
    return TensorSlice(extent=[own if axis == part.axis else TensorSlice.Extent() for axis in range(rank)])


def slice_key(name: bytes, stored: TensorSlice) -> bytes:
    """Starts with a zero byte, as no tensor's name does. Rows 2 and 3 of a matrix `w` are 00 77 0001 0102 8282 807f."""
    escaped = b"\xff\0".join(part.replace(b"\0", b"\0\xff") for part in name.split(b"\xff"))
    rank = bytes([1, len(stored.extent)]) if stored.extent else b"\0"
    extents = (
        _ordered(extent.start) + _ordered(extent.length) if extent.HasField("length") else b"\x80\x7f"
        for extent in stored.extent
    )
    return b"\0" + escaped + b"\0\x01" + rank + b"".join(extents)


def _ordered(number: int) -> bytes:
    """n bytes that sort as the number does: n one-bits, a zero bit, and the number in the rest."""
    n = number.bit_length() // 7 + 1
    return (((1 << n) - 1) << 7 * n | number).to_bytes(n, "big")
