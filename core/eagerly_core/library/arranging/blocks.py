"""Moving interleaved grids of an image into the batch and back, which is how TensorFlow dilates a convolution."""

import math
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.gradient_tools import with_shape
from eagerly_core.ops.registry import Sample, op
from eagerly_core.ops.shape_rules import of_rank
from eagerly_core.specs import Shape, Spec, spec_of

_ROW = np.array([1.0, 2.0, 3.0]).reshape(1, 3, 1)
_GRIDS = np.array([[0.0, 2.0], [1.0, 3.0]]).reshape(2, 2, 1)


def _shape(x: Spec, block: Spec, margins: Spec, to_batch: bool) -> Shape:
    """`margins` are the paddings on the way to the batch, and the crops on the way back."""
    if x.shape is None or block.value is None or margins.value is None:
        return of_rank(x.rank)
    if block.rank != 1 or margins.shape != (len(block.value), 2) or len(block.value) >= len(x.shape):
        raise InvalidArgumentError("needs a block size and two margins for each of some axes after the batch")
    if min(block.value, default=1) < 1 or np.min(margins.value, initial=0) < 0:
        raise InvalidArgumentError("block sizes must be positive, and margins not negative")
    (batch, *sizes), grids = x.shape, math.prod(block.value)
    for axis, (size, step, margin) in enumerate(zip(sizes, block.value, map(sum, margins.value), strict=False)):
        if size is not None:
            sizes[axis] = _divided(size + margin, step) if to_batch else _divided(size * step - margin, 1)
    return (None if batch is None else batch * grids if to_batch else _divided(batch, grids), *sizes)


def _divided(size: int, parts: int) -> int:
    if size < 0 or size % parts:
        raise InvalidArgumentError(f"a size of {size} cannot be split into {parts} equal parts")
    return size // parts


def _actual_shape(x: Array, block: Array, margins: Array, to_batch: bool) -> Any:
    return _shape(spec_of(x), spec_of(block, static=True), spec_of(margins, static=True), to_batch)


def _grid(offsets: tuple[int, ...], block: Array) -> tuple[slice, ...]:
    return (slice(None), *(slice(offset, None, step) for offset, step in zip(offsets, block, strict=True)))


@op(
    "SpaceToBatchND",
    "input: T, block_shape: Tblock_shape, paddings: Tpaddings -> output: T",
    "T: {numeric, bool}; Tblock_shape: {index} = int32; Tpaddings: {index} = int32",
    scratch=scratch.arrays(outputs=1, widens=False),
    shape=lambda x, block, margins: _shape(x, block, margins, to_batch=True),
    static=["block_shape", "paddings"],
    samples=lambda: [Sample(_ROW, np.array([2]), np.array([[1, 0]]), expect=_GRIDS)],
)
def space_to_batch(x: Array, block: Array, paddings: Array) -> Array:
    _actual_shape(x, block, paddings, to_batch=True)
    padded = np.pad(x, [(0, 0), *paddings.tolist(), *[(0, 0)] * (x.ndim - 1 - len(block))])
    return np.concatenate([padded[_grid(offsets, block)] for offsets in np.ndindex(*block)])


@op(
    "BatchToSpaceND",
    "input: T, block_shape: Tblock_shape, crops: Tcrops -> output: T",
    "T: {numeric, bool}; Tblock_shape: {index} = int32; Tcrops: {index} = int32",
    shape=lambda x, block, margins: _shape(x, block, margins, to_batch=False),
    static=["block_shape", "crops"],
    samples=lambda: [Sample(_GRIDS, np.array([2]), np.array([[1, 0]]), expect=_ROW)],
)
def batch_to_space(x: Array, block: Array, crops: Array) -> Array:
    sizes = _actual_shape(x, block, crops, to_batch=False)[1:]
    whole = np.empty(_actual_shape(x, block, 0 * crops, to_batch=False), x.dtype)
    for offsets, grid in zip(np.ndindex(*block), np.split(x, math.prod(block.tolist())), strict=True):
        whole[_grid(offsets, block)] = grid
    kept = (slice(None), *(slice(start, start + size) for start, size in zip(crops[:, 0], sizes, strict=False)))
    return whole[kept]


space_to_batch.gradient(
    lambda f, node, dy: [with_shape(f, f.BatchToSpaceND(dy, *node.inputs[1:]), node.inputs[0].shape)]
)
batch_to_space.gradient(
    lambda f, node, dy: [with_shape(f, f.SpaceToBatchND(dy, *node.inputs[1:]), node.inputs[0].shape)]
)
