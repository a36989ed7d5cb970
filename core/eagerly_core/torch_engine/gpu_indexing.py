"""Ops that make indices, and take or add rows by them.

A wrong index would stop a GPU for good. So each is checked first, and left to the NumPy kernel to report.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from eagerly_core import dtypes
from eagerly_core.library.arranging.creation import range_length
from eagerly_core.library.indexing.advanced_indexing import filled_key
from eagerly_core.torch_engine.gpu_array import MOST_INDICES, GpuArray, GpuMemory
from eagerly_core.torch_engine.gpu_recording import NOW
from eagerly_core.torch_engine.layers import cross_entropy
from eagerly_core.torch_engine.table import Attrs, array_kernel, writable
from eagerly_core.torch_engine.tensors import TORCH_DTYPES, Tensor


def checked(indices: GpuArray, size: int, from_end: bool = True) -> Tensor:
    """The indices, counted from the start, or None if one is wrong. It waits only if the host has no copy of them."""
    if indices.dtype not in (dtypes.int32, dtypes.int64) or not 0 < size <= np.iinfo(indices.dtype).max:
        return None
    tensor, least, recording = indices.tensor(), -size * from_end, NOW.recording
    if not tensor.numel():
        return tensor
    if recording is not None and indices.on_host is None:
        if recording.assume_within(tensor, size):
            return tensor
        recording.doubts.append(((tensor < least) | (tensor >= size)).any())
        return tensor.remainder(size)
    array = (indices if tensor.numel() <= MOST_INDICES else GpuArray(indices.memory, _extremes(tensor))).load()
    if (lowest := array.min()) < least or array.max() >= size:
        return None
    return tensor.remainder(size) if lowest < 0 else tensor


def _extremes(tensor: Tensor) -> Tensor:
    return torch.stack(tensor.aminmax())


def take(x: Tensor, rows: Tensor, axis: int = 0) -> Tensor:
    if rows is None:
        return None
    axis %= x.ndim
    return x.index_select(axis, rows.reshape(-1)).reshape((*x.shape[:axis], *rows.shape, *x.shape[axis + 1 :]))


def _added_to_zeros(shape: Sequence[int], rows: Tensor, terms: GpuArray, axes: int = 1) -> Tensor:
    """`rows` are positions among the first so many axes, flattened."""
    if rows is None or terms.dtype not in dtypes.FLOAT:
        return None
    narrow, rest = terms.tensor(), shape[axes:]
    wide = narrow.to(torch.promote_types(narrow.dtype, torch.float32)).expand((*rows.shape, *rest))
    total = wide.new_zeros((math.prod(shape[:axes]), *rest))
    return total.index_add_(0, rows.reshape(-1), wide.reshape((rows.numel(), *rest))).to(narrow.dtype).view(shape)


def _rows(attrs: Attrs, shape: Sequence[int], indices: Sequence[GpuArray]) -> tuple[int, Tensor]:
    """The first axis that has a tensor, and the flat positions that they pick. None, unless the key takes all else."""
    key, rows = filled_key(attrs["key"], [0] * len(indices)), None
    axis = next(at for at, item in enumerate(key) if item != slice(None))
    if any(each not in (..., slice(None)) for each in key[axis + len(indices) :]):
        return axis, None
    for each, size in zip(indices, shape[axis:], strict=False):
        if (found := checked(each, size)) is None:
            return axis, None
        rows = found if rows is None else rows.long() * size + found.long()
    return axis, rows


def _coordinates(indices: GpuArray, shape: Sequence[int]) -> Tensor:
    rows = checked(indices, shape[0]) if indices.shape[-1] == 1 else None
    return None if rows is None else rows[..., 0]


@array_kernel("GatherV2")
def _gather(memory: GpuMemory, attrs: Attrs, x: GpuArray, indices: GpuArray, axis: int) -> Tensor:
    return None if attrs["batch_dims"] else take(x.tensor(), checked(indices, x.shape[axis]), axis)


@array_kernel("_Index")
def _index(memory: GpuMemory, attrs: Attrs, x: GpuArray, *indices: GpuArray) -> Tensor:
    axis, rows = _rows(attrs, x.shape, indices)
    return None if rows is None else take(x.tensor().flatten(axis, axis + len(indices) - 1), rows, axis)


@array_kernel("_IndexGrad")
def _index_grad(memory: GpuMemory, attrs: Attrs, shape: list[int], dy: GpuArray, *indices: GpuArray) -> Tensor:
    axis, rows = _rows(attrs, shape, indices)
    return None if axis else _added_to_zeros(shape, rows, dy, len(indices))


@array_kernel("_IndexUpdate")
def _index_update(memory: GpuMemory, attrs: Attrs, x: GpuArray, value: GpuArray, *indices: GpuArray) -> Tensor:
    """Only for one position, since a GPU would write repeated ones in any order."""
    axis, row = _rows(attrs, x.shape, indices)
    if row is None or row.ndim:
        return None
    result = writable(attrs, x.tensor()).contiguous()
    rows = result.flatten(axis, axis + len(indices) - 1)
    rows.index_copy_(axis, row.long()[None], value.tensor().expand_as(rows.select(axis, 0)).unsqueeze(axis))
    return result


@array_kernel("ScatterNd")
def _scatter(memory: GpuMemory, attrs: Attrs, indices: GpuArray, terms: GpuArray, shape: Sequence[int]) -> Tensor:
    return _added_to_zeros(shape, _coordinates(indices, shape), terms)


@array_kernel("TensorScatterAdd")
def _scatter_add(memory: GpuMemory, attrs: Attrs, x: GpuArray, indices: GpuArray, terms: GpuArray) -> Tensor:
    if indices.shape == (1, 1) and (row := _coordinates(indices, x.shape)) is not None:  # As in a loop's gradient.
        return writable(attrs, x.tensor()).index_add_(0, row, terms.tensor())
    added = _scatter(memory, attrs, indices, terms, x.shape)
    return None if added is None else added.add_(x.tensor())


@array_kernel("UnsortedSegmentSum")
def _segment_sum(memory: GpuMemory, attrs: Attrs, terms: GpuArray, segments: GpuArray, count: int) -> Tensor:
    shape = count, *terms.shape[len(segments.shape) :]
    return _added_to_zeros(shape, checked(segments, count, from_end=False), terms)


@array_kernel("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(memory: GpuMemory, attrs: Attrs, logits: GpuArray, labels: GpuArray) -> Any:
    chosen = checked(labels, logits.shape[1], from_end=False)
    return None if chosen is None else cross_entropy(attrs, logits.tensor(), chosen)


@array_kernel("_Positions")
def _positions(memory: GpuMemory, attrs: Attrs, x: GpuArray) -> list[GpuArray]:
    """They stay on the host too, where they are checked."""
    return [memory.own(each.reshape(each.shape[axis:])) for axis, each in enumerate(np.indices(x.shape, sparse=True))]


def _by_known_divisor(divide: Any) -> Any:
    def run(memory: GpuMemory, attrs: Attrs, x: GpuArray, y: GpuArray) -> Tensor:
        is_safe = x.dtype.kind in "iu" and (divisor := y.on_host) is not None and (divisor > 0).all()
        return divide(x.tensor(), y.tensor()) if is_safe else None

    return run


array_kernel("FloorDiv")(_by_known_divisor(torch.floor_divide))
array_kernel("FloorMod")(_by_known_divisor(torch.remainder))


@array_kernel("Range")
def _range(memory: GpuMemory, attrs: Attrs, start: float, limit: float, delta: float) -> Tensor:
    wide = torch.int64 if type(delta) is int else torch.float64
    counted = torch.arange(range_length(start, limit, delta), dtype=wide, device=memory.device)
    return counted.mul_(delta).add_(start).to(TORCH_DTYPES[attrs["Tidx"]])
