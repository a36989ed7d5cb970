"""Convolutions, pooling and resizing. PyTorch has channels before the spatial axes, and eagerly after them."""

import math
from typing import Any

import numpy as np

from eagerly import _math as xp
from eagerly._math.arguments import cast
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.arranging import padded
from eagerly._torch_import.rules.layers import by_channel, linear
from eagerly._torch_import.rules.table import Ints, pulled_back, rule, wide
from eagerly_core import dtypes


def _each(values: Ints, rank: int) -> tuple[int, ...]:
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def _padded(x: Tensor, before: Ints, after: Ints, value: Any = 0) -> Tensor:
    return padded(x, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], value)


@rule("convolution")
def convolution(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    if x.dtype in dtypes.INTEGER:
        return convolution(cast(x, dtypes.float64), cast(weight, dtypes.float64), bias, *geometry)
    rank, (transposed, extra, groups) = x.ndim - 2, (geometry[3], _each(geometry[4], x.ndim - 2), geometry[5])
    stride, padding, dilation = (_each(each, rank) for each in geometry[:3])
    if rank == 1:
        flat = (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups
        return xp.squeeze(convolution(xp.expand_dims(x, 2), xp.expand_dims(weight, 2), bias, *flat), 2)
    if not transposed and groups == 1 and not any(padding) and set(weight.shape[2:]) == {1}:
        # As a product, its gradient has the weight's layout, and needs no transposing.
        points = xp.moveaxis(x, 1, -1)
        points = points if max(stride) == 1 else points[:, *(slice(None, None, step) for step in stride)]
        return xp.moveaxis(linear(points, xp.reshape(weight, weight.shape[:2]), bias), -1, 1)
    attrs: dict[str, Any] = {"strides": (1, *stride, 1), "dilations": (1, *dilation, 1), "padding": "VALID"}
    filters = xp.permute_dims(weight, (*range(2, x.ndim), 1, 0))
    if transposed:
        axes = zip(x.shape[2:], stride, dilation, weight.shape[2:], strict=True)
        sizes = [(size - 1) * step + gap * (taps - 1) + 1 for size, step, gap, taps in axes]
        spread = raw_ops.Conv2DBackpropInput if rank == 2 else raw_ops.Conv3DBackpropInputV2
        y = spread((len(x), *sizes, weight.shape[1] * groups), filters, xp.moveaxis(x, 1, -1), **attrs)
        y = _padded(xp.moveaxis(y, -1, 1), [-side for side in padding], np.subtract(extra, padding).tolist())
    elif rank == 3:
        y = xp.moveaxis(raw_ops.Conv3D(xp.moveaxis(_padded(x, padding, padding), 1, -1), filters, **attrs), -1, 1)
    else:
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": (0, 0, *np.repeat(padding, 2).tolist(), 0, 0)}
        convolve = raw_ops.Conv2D
        if groups == x.shape[1] > 1:  # TensorFlow's servers may lack the gradients of Conv2D with groups.
            convolve, filters = raw_ops.DepthwiseConv2dNative, xp.reshape(filters, (*filters.shape[:2], groups, -1))
        y = xp.moveaxis(convolve(xp.moveaxis(x, 1, -1), filters, **attrs), -1, 1)
    result: Tensor = y if bias is None else y + by_channel(bias, y)
    return result


@rule("convolution_backward")
def _(dy: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> list[Tensor | None]:
    *geometry, wanted = rest
    found = pulled_back(lambda x, weight: convolution(x, weight, None, *geometry), [x, weight], dy)
    found.append(xp.sum(dy, axis=(0, *range(2, dy.ndim))))
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


class _Pool:
    """The windows of a pooling over the last `rank` axes."""

    def __init__(self, rank: int, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool):
        self.rank, self.lengths = rank, np.array(x.shape[-rank:])
        self.size, self.stride, self.before, self.dilation = (
            np.array(_each(each, rank)) for each in (size, stride or size, padding, dilation)
        )
        span = self.dilation * (self.size - 1) + 1
        self.counts = (self.lengths + 2 * self.before - span + ceil * (self.stride - 1)) // self.stride + 1
        self.counts -= ceil & ((self.counts - 1) * self.stride >= self.lengths + self.before)  # None starts in padding.
        self.after = np.maximum((self.counts - 1) * self.stride + span - self.lengths - self.before, 0)

    def padded(self, x: Tensor, value: Any) -> Tensor:
        return _padded(x, self.before.tolist(), self.after.tolist(), value)

    def run(self, op: str, x: Tensor, value: Any) -> Tensor:
        """One of eagerly's own pooling ops, which need a batch axis and two or three spatial ones."""
        ones, lead = (1,) * (self.rank == 1), x.shape[: -self.rank]
        x = self.padded(x, value)
        images = xp.moveaxis(xp.reshape(x, (math.prod(lead[:-1]), lead[-1], *ones, *x.shape[-self.rank :])), 1, -1)
        size, stride = ((1, *ones, *each.tolist(), 1) for each in (self.size, self.stride))
        y = getattr(raw_ops, op + "3D" * (self.rank == 3))(images, ksize=size, strides=stride, padding="VALID")
        return xp.reshape(xp.moveaxis(y, -1, 1), (*lead, *self.counts.tolist()))

    def windows(self, x: Tensor, value: Any) -> Tensor:
        """The elements of each window, along a new last axis."""
        x, starts = self.padded(x, value), np.array(list(np.ndindex(*self.size))) * self.dilation
        ends = starts + (self.counts - 1) * self.stride + 1
        keys = (map(slice, *each, self.stride.tolist()) for each in zip(starts.tolist(), ends.tolist(), strict=True))
        return xp.stack([x[..., *key] for key in keys], axis=-1)


def _max_pool_with_indices(rank: int, x: Tensor, *geometry: Any) -> list[Tensor]:
    pool, area = _Pool(rank, x, *geometry), x.shape[-rank:]
    values = pool.windows(x, -math.inf if x.dtype in dtypes.FLOAT else xp.iinfo(x.dtype).min)
    positions = pool.windows(xp.reshape(xp.arange(math.prod(area), device=x.device), area), -1)
    best = xp.argmax(values, axis=-1, keepdims=True)
    return [xp.take_along_axis(xp.broadcast_to(each, values.shape), best)[..., 0] for each in (values, positions)]


def _max_pool(rank: int, x: Tensor, *geometry: Any) -> Tensor:
    pool = _Pool(rank, x, *geometry)
    if rank == 3 or pool.dilation.max() > 1 or x.dtype not in dtypes.FLOAT:
        return _max_pool_with_indices(rank, x, *geometry)[0]
    return pool.run("MaxPool", x, -math.inf)


def _avg_pool(rank: int, x: Tensor, size: Ints, stride: Ints, padding: Ints, ceil: bool, *counting: Any) -> Tensor:
    pool, (counts_padding, divisor, *_) = _Pool(rank, x, size, stride, padding, (1,), ceil), (*counting, None)
    terms = np.ones(())
    for count, step, taps, side, length in zip(
        pool.counts, pool.stride, pool.size, pool.before, pool.lengths, strict=True
    ):
        starts, margin = np.arange(count) * step - side, side * counts_padding
        terms = terms[..., None] * (np.minimum(starts + taps, length + margin) - np.maximum(starts, -margin))
    if x.dtype in dtypes.INTEGER:
        return xp.divide(xp.sum(pool.windows(x, 0), axis=-1), divisor or terms)
    y, factors = pool.run("AvgPool", wide(x), 0), np.asarray(pool.size.prod() / (divisor or terms))
    return y if (factors == 1).all() else y * factors.astype(y.dtype)


def _adaptive_avg_pool(x: Tensor, sizes: Ints) -> Tensor:
    x = wide(x)
    for axis, count in enumerate(sizes, -len(sizes)):
        length = x.shape[axis]
        if count == 1:
            x = xp.mean(x, axis=axis, keepdims=True)
        elif count != length:
            starts, ends = np.arange(count) * length // count, -(np.arange(1, count + 1) * length // -count)
            inside = (starts <= np.arange(length)[:, None]) & (np.arange(length)[:, None] < ends)
            x = xp.moveaxis(xp.moveaxis(x, axis, -1) @ (inside / (ends - starts)).astype(x.dtype), -1, axis)
    return x


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(lambda *given, rank=_rank: _max_pool(rank, *given))
    rule(f"max_pool{_rank}d_with_indices")(lambda *given, rank=_rank: _max_pool_with_indices(rank, *given))
    rule(f"avg_pool{_rank}d")(lambda *given, rank=_rank: _avg_pool(rank, *given))
rule("adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d")(_adaptive_avg_pool)
rule("avg_pool2d_backward")(lambda dy, x, *rest: pulled_back(lambda x: _avg_pool(2, x, *rest), [x], dy)[0])
rule("max_pool2d_with_indices_backward")(
    lambda dy, x, *rest: pulled_back(lambda x: _max_pool(2, x, *rest[:-1]), [x], dy)[0]
)
rule("_adaptive_avg_pool2d_backward")(
    lambda dy, x: pulled_back(lambda x: _adaptive_avg_pool(x, dy.shape[-2:]), [x], dy)[0]
)


def _resized_axes(x: Tensor, sizes: Ints | None, factors: Any) -> list[tuple[int, int, int, float]]:
    """Each spatial axis, its old and new lengths, and the distance between new elements."""
    if sizes:
        return [(axis, x.shape[axis], size, x.shape[axis] / size) for axis, size in enumerate(sizes, 2)]
    return [(axis, x.shape[axis], int(x.shape[axis] * by), 1 / by) for axis, by in enumerate(factors, 2)]


@rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _(x: Tensor, sizes: Ints | None, factors: Any) -> Tensor:
    for axis, old, new, step in _resized_axes(x, sizes, factors):
        positions = np.arange(new, dtype=np.float32) * np.float32(step)  # PyTorch rounds in float32.
        x = xp.take(x, np.minimum(positions.astype(np.int64), old - 1), axis=axis)
    return x


@rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
def _(x: Tensor, sizes: Ints | None, align_corners: bool, factors: Any) -> Tensor:
    x = wide(x)
    for axis, old, new, step in _resized_axes(x, sizes, factors):
        if new != old:
            at = (
                np.linspace(0, old - 1, new)
                if align_corners
                else ((np.arange(new) + 0.5) * step - 0.5).clip(0, old - 1)
            )
            below = at.astype(np.int64)
            share = (at - below).reshape(-1, *[1] * (x.ndim - axis - 1)).astype(x.dtype)
            x = (
                xp.take(x, below, axis=axis) * (1 - share)
                + xp.take(x, np.minimum(below + 1, old - 1), axis=axis) * share
            )
    return x
