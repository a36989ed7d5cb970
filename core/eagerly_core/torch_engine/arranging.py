"""Ops that move elements: shapes, slices and joins."""

from typing import Any

import torch
from torch.nn import functional

from eagerly_core.library.arranging.slicing import MASKS, decode_key
from eagerly_core.ops.shape_rules import normalize_axes
from eagerly_core.specs import LARGE
from eagerly_core.torch_engine.table import Attrs, kernel, writable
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


@kernel("PadV2")
def _pad_with(attrs: Attrs, x: Tensor, sides: list[list[int]], value: Tensor) -> Tensor:
    sizes = [before + size + after for (before, after), size in zip(sides, x.shape, strict=True)]
    padded = x.new_empty(sizes).copy_(value)
    padded[tuple(slice(before, before + size) for (before, _), size in zip(sides, x.shape, strict=True))].copy_(x)
    return padded


@kernel("Slice")
def _block(attrs: Attrs, x: Tensor, begin: list[int], sizes: list[int]) -> Tensor:
    return x[tuple(slice(at, None if size < 0 else at + size) for at, size in zip(begin, sizes, strict=True))]


def _part(attrs: Attrs, x: Tensor, *bounds: list[int]) -> Tensor:
    """A view, or None for a backward step, which torch lacks."""
    return None if min(bounds[2], default=1) < 0 else x[decode_key(*map(tuple, bounds), *map(attrs.get, MASKS))]


@kernel("StridedSlice")
def _slice(attrs: Attrs, x: Tensor, *bounds: list[int]) -> Tensor:
    """A view would keep `x` from being freed or written in place. Indices stay views, which a graph can check."""
    part = _part(attrs, x, *bounds)
    is_small = part is not None and x.is_floating_point() and x.nbytes >= max(LARGE, 4 * part.nbytes)
    return part.clone() if is_small else part


def _written(attrs: Attrs, whole: Tensor, *inputs: Any) -> Tensor:
    if (part := _part(attrs, whole, *inputs[:3])) is None:
        return None
    part.copy_(inputs[3])
    return whole


kernel("StridedSliceGrad")(lambda attrs, shape, *inputs: _written(attrs, inputs[3].new_zeros(shape), *inputs))
kernel("TensorStridedSliceUpdate")(lambda attrs, x, *inputs: _written(attrs, writable(attrs, x), *inputs))
