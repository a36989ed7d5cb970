"""Ops that move elements: shapes, slices, joins and indexing.

A wrong index would stop a GPU for good. So each is checked first, and left to the NumPy kernel to report.
"""

from typing import Any

import torch
from torch.nn import functional

from eagerly_core.library.arranging.slicing import MASKS, decode_key
from eagerly_core.library.indexing.advanced_indexing import filled_key
from eagerly_core.ops.shape_rules import normalize_axes
from eagerly_core.torch_engine.table import Attrs, kernel
from eagerly_core.torch_engine.tensors import Tensor

kernel("Reshape")(lambda attrs, x, shape: x.reshape(shape))
kernel("Transpose")(lambda attrs, x, order: x.permute(order))
kernel("Squeeze")(lambda attrs, x: x.squeeze(attrs["squeeze_dims"]) if attrs["squeeze_dims"] else x.squeeze())
kernel("BroadcastTo")(lambda attrs, x, shape: x.expand(shape))
kernel("Fill")(lambda attrs, shape, value: value.expand(shape).contiguous())
kernel("Tile")(lambda attrs, x, counts: x.repeat(counts))
kernel("ReverseV2")(lambda attrs, x, axes: x.flip(axes))
kernel("ConcatV2")(lambda attrs, *inputs: torch.cat(inputs[:-1], inputs[-1]))
kernel("Pack")(lambda attrs, *inputs: torch.stack(inputs, attrs["axis"]))
kernel("Unpack")(lambda attrs, x: list(x.unbind(attrs["axis"])))
kernel("Split")(lambda attrs, axis, x: list(x.chunk(attrs["num_split"], axis)))
kernel("SplitV")(lambda attrs, x, sizes, axis: None if -1 in sizes else list(x.split(sizes, axis)))
kernel("Pad")(lambda attrs, x, sides: functional.pad(x, [side for pair in reversed(sides) for side in pair]))
kernel("Triangle")(lambda attrs, x: x.triu(attrs["k"]) if attrs["upper"] else x.tril(attrs["k"]))


@kernel("ExpandDims")
def _expand_dims(attrs: Attrs, x: Tensor, added: Any) -> Tensor:
    axes = added if isinstance(added, list) else [added]
    for axis in sorted(normalize_axes(axes, x.ndim + len(axes))):
        x = x.unsqueeze(axis)
    return x


@kernel("Slice")
def _block(attrs: Attrs, x: Tensor, begin: list[int], sizes: list[int]) -> Tensor:
    return x[tuple(slice(at, None if size < 0 else at + size) for at, size in zip(begin, sizes, strict=True))]


def _part(attrs: Attrs, x: Tensor, *bounds: list[int]) -> Tensor:
    """A view, or None for a backward step, which torch lacks."""
    return None if min(bounds[2], default=1) < 0 else x[decode_key(*map(tuple, bounds), *map(attrs.get, MASKS))]


kernel("StridedSlice")(_part)


def _written(attrs: Attrs, whole: Tensor, *inputs: Any) -> Tensor:
    if (part := _part(attrs, whole, *inputs[:3])) is None:
        return None
    part.copy_(inputs[3])
    return whole


kernel("StridedSliceGrad")(lambda attrs, shape, *inputs: _written(attrs, inputs[3].new_zeros(shape), *inputs))
kernel("TensorStridedSliceUpdate")(lambda attrs, x, *inputs: _written(attrs, x.clone(), *inputs))


def _are_within(indices: Tensor, size: int) -> bool:
    if indices.dtype not in (torch.int32, torch.int64):
        return False
    return not ((indices < 0) | (indices >= size)).any()


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if not _are_within(indices, x.shape[axis]):
        return None
    axis %= x.ndim
    return x.index_select(axis, indices.reshape(-1)).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _added_to_zeros(shape: list[int], indices: Tensor, rows: Tensor) -> Tensor:
    if not _are_within(indices, shape[0]) or not rows.is_floating_point():
        return None
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32)).reshape(-1, *shape[1:])
    return wide.new_zeros(shape).index_add_(0, indices.reshape(-1), wide).to(rows.dtype)


def _picks_rows(attrs: Attrs, indices: tuple[Tensor, ...]) -> bool:
    return filled_key(attrs["key"], [0] * len(indices)) == (0, ...)


kernel("GatherV2")(lambda attrs, x, indices, axis: None if attrs["batch_dims"] else take(x, indices, axis))
kernel("_Index")(lambda attrs, x, *indices: take(x, indices[0]) if _picks_rows(attrs, indices) else None)


@kernel("_IndexGrad")
def _index_grad(attrs: Attrs, shape: list[int], dy: Tensor, *indices: Tensor) -> Tensor:
    return _added_to_zeros(shape, indices[0], dy) if _picks_rows(attrs, indices) else None


@kernel("_IndexUpdate")
def _index_update(attrs: Attrs, x: Tensor, value: Tensor, *indices: Tensor) -> Tensor:
    """Only for one row, since a GPU would write repeated ones in any order."""
    if not _picks_rows(attrs, indices) or indices[0].ndim or not _are_within(indices[0], len(x)):
        return None
    return x.index_copy(0, indices[0].long()[None], value.expand(1, *x.shape[1:]))


@kernel("TensorScatterAdd")
def _scatter_add(attrs: Attrs, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    added = _scatter(attrs, indices, rows, list(x.shape))
    return None if added is None else added.add_(x)


@kernel("ScatterNd")
def _scatter(attrs: Attrs, indices: Tensor, rows: Tensor, shape: list[int]) -> Tensor:
    return _added_to_zeros(shape, indices, rows) if indices.shape[-1] == 1 else None


@kernel("UnsortedSegmentSum")
def _segment_sum(attrs: Attrs, rows: Tensor, segments: Tensor, count: int) -> Tensor:
    return _added_to_zeros([count, *rows.shape[segments.ndim :]], segments, rows)
