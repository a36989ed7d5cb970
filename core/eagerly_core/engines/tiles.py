"""Cutting large NumPy arrays into tiles that stay in the cache, with an eye to how they lie in memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.specs import Spec

TILE_BYTES = 256 << 10
# A transposed input is read in squares, with this side.
_SIDE = 128
# An array's axes, from the longest step in memory to the shortest. It is empty for the usual order.
Order: TypeAlias = tuple[int, ...]


def tiles_of(shape: tuple[int, ...], inputs: Sequence[Array], elements: int) -> Iterator[tuple[slice, ...]]:
    if math.prod(shape) <= elements:
        return iter([(slice(None),) * len(shape)])
    sides = [1] * len(shape)
    for x in inputs:
        if x.shape == shape and not x.flags.c_contiguous:
            fastest = min(range(x.ndim), key=lambda axis: abs(x.strides[axis]) * (shape[axis] > 1) or math.inf)
            sides[fastest] = min(shape[fastest], _SIDE)
    for axis in reversed(range(len(shape))):
        sides[axis] = min(shape[axis], max(sides[axis], elements * sides[axis] // math.prod(sides)))
    cuts = ([slice(at, at + side) for at in range(0, size, side)] for size, side in zip(shape, sides, strict=True))
    return itertools.product(*cuts)


def contiguous(x: Array) -> Array:
    """As NumPy's `ascontiguousarray`, which takes up to three times as long for a large transposed array."""
    if x.flags.c_contiguous:
        return x
    result = np.empty(x.shape, x.dtype)
    for tile in tiles_of(x.shape, [x], TILE_BYTES // x.itemsize):
        result[tile] = x[tile]
    return result


def cutter(x: Array, shape: tuple[int, ...], first: tuple[slice, ...]) -> Callable[[tuple[slice, ...]], Array]:
    """What gives an input's part of a tile."""
    if not x.ndim:
        return lambda tile: x
    whole = x if x.shape == shape else np.broadcast_to(x, shape)
    part = whole[first]
    is_cut = any(step and n < size for step, n, size in zip(whole.strides, part.shape, shape, strict=True))
    if is_cut or part.shape == shape:
        return whole.__getitem__
    # It is the same in every tile, as a bias is. Written out once, it spares NumPy a short loop for each row.
    part = part.copy()
    return lambda tile: part[tuple(map(slice, whole[tile].shape))]


def memory_order(x: Array) -> Order | None:
    """The order for a result that is made from `x`. A broadcast array has no say, and gives None.

    Images that are viewed with channels first thus keep them last, and need no copy for their next convolution. A
    transposed matrix counts as usual, since a result in its order would need a copy to be sent.
    """
    if not x.flags.c_contiguous and not all(x.strides):
        return None
    if x.ndim < 3 or x.flags.c_contiguous:
        return ()
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    long = [axis for axis in order if x.shape[axis] > 1]
    return () if long == sorted(long) else (*(axis for axis in range(x.ndim) if axis not in long), *long)


def reordered(shape: Any, order: Order) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in order)


def allocated(empty: Callable[..., Array], spec: Spec, order: Order | None) -> Array:
    if not order:
        return empty(spec.shape, spec.dtype)
    return empty(reordered(spec.shape, order), spec.dtype).transpose(np.argsort(order))
