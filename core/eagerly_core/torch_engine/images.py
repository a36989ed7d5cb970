"""Convolution and pooling of images. Torch sees channels first, over memory that has them last."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from eagerly_core.library.nn.windows import Windows, spatial
from eagerly_core.torch_engine.table import Attrs, kernel
from eagerly_core.torch_engine.tensors import Tensor

_aten = torch.ops.aten


def _images(attrs: Attrs, x: Tensor) -> Tensor:
    x = x.permute(0, 3, 1, 2) if attrs["data_format"] == "NHWC" else x
    return x.contiguous(memory_format=torch.channels_last)


def _result(attrs: Attrs, y: Tensor) -> Tensor:
    return y.permute(0, 2, 3, 1) if attrs["data_format"] == "NHWC" else y


def _filters(w: Tensor) -> Tensor:
    return w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


class _Convolution:
    """Torch pads both sides of an axis alike, so what one side has `extra` is added to the images beforehand."""

    def __init__(self, attrs: Attrs, images: Sequence[int], filters: Sequence[int]) -> None:
        windows = Windows(tuple(images), filters[:2], attrs)
        even = [min(sides) for sides in windows.paddings]
        self.extra = [side - min(sides) for sides in reversed(windows.paddings) for side in sides]
        groups = windows.channels // filters[2]
        self.settings = spatial(attrs, "strides"), even, spatial(attrs, "dilations"), False, [0, 0], groups

    def padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, self.extra) if any(self.extra) else x

    def cropped(self, x: Tensor) -> Tensor:
        return functional.pad(x, [-side for side in self.extra]) if any(self.extra) else x

    def backward(self, dy: Tensor, x: Tensor, w: Tensor, which: int) -> Tensor:
        wanted = [which == 0, which == 1, False]
        return _aten.convolution_backward.default(dy, self.padded(x), w, None, *self.settings, wanted)[which]


def _convolution(attrs: Attrs, images: Sequence[int], filters: Sequence[int]) -> _Convolution:
    return _known_convolution(tuple(attrs.items()), tuple(images), tuple(filters))


@functools.lru_cache(maxsize=1024)
def _known_convolution(attrs: tuple[Any, ...], images: tuple[int, ...], filters: tuple[int, ...]) -> _Convolution:
    return _Convolution(dict(attrs), images, filters)


def _unset(shape: list[int], like: Tensor) -> Tensor:
    """For a kernel that reads only the shape and the layout."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _unset_images(attrs: Attrs, sizes: list[int], like: Tensor) -> Tensor:
    return _unset([sizes[0], sizes[3], *sizes[1:3]] if attrs["data_format"] == "NHWC" else sizes, like)


@kernel("Conv2D")
def _convolve(attrs: Attrs, x: Tensor, w: Tensor) -> Tensor:
    how = _convolution(attrs, x.shape, w.shape)
    return _result(attrs, torch.convolution(how.padded(_images(attrs, x)), _filters(w), None, *how.settings))


@kernel("Conv2DBackpropInput")
def _to_images(attrs: Attrs, sizes: list[int], w: Tensor, dy: Tensor) -> Tensor:
    how = _convolution(attrs, sizes, w.shape)
    dx = how.backward(_images(attrs, dy), _unset_images(attrs, sizes, dy), _filters(w), 0)
    return _result(attrs, how.cropped(dx))


@kernel("Conv2DBackpropFilter")
def _to_filter(attrs: Attrs, x: Tensor, sizes: list[int], dy: Tensor) -> Tensor:
    how = _convolution(attrs, x.shape, sizes)
    unset = _unset([sizes[3], sizes[2], *sizes[:2]], x)
    dw = how.backward(_images(attrs, dy), _images(attrs, x), unset, 1)
    return dw.permute(2, 3, 1, 0).contiguous()


def _as_groups(filters: Sequence[int]) -> list[int]:
    """A depthwise filter's shape, as that of a filter with a group for each channel."""
    return [*filters[:2], 1, filters[2] * filters[3]]


kernel("DepthwiseConv2dNative")(lambda attrs, x, w: _convolve(attrs, x, w.reshape(_as_groups(w.shape))))
kernel("DepthwiseConv2dNativeBackpropInput")(
    lambda attrs, sizes, w, dy: _to_images(attrs, sizes, w.reshape(_as_groups(w.shape)), dy)
)
kernel("DepthwiseConv2dNativeBackpropFilter")(
    lambda attrs, x, sizes, dy: _to_filter(attrs, x, _as_groups(sizes), dy).reshape(sizes)
)


def _pooling(attrs: Attrs, images: Sequence[int]) -> Any:
    """The window, strides and padding, or None if torch cannot pad so."""
    size = spatial(attrs, "ksize")
    sides = Windows(tuple(images), size, attrs).paddings
    if any(before != after or 2 * before > taps for (before, after), taps in zip(sides, size, strict=True)):
        return None
    return size, spatial(attrs, "strides"), [before for before, _ in sides]


@kernel("AvgPool")
def _mean_pool(attrs: Attrs, x: Tensor) -> Tensor:
    how = _pooling(attrs, x.shape)
    return how and _result(attrs, functional.avg_pool2d(_images(attrs, x), *how, False, False))


@kernel("AvgPoolGrad")
def _mean_pool_grad(attrs: Attrs, sizes: list[int], dy: Tensor) -> Tensor:
    if (how := _pooling(attrs, sizes)) is None:
        return None
    x = _unset_images(attrs, sizes, dy)
    if any(how[2]):  # In some releases, torch's CUDA kernel for channels last forgets the padding.
        x = x.new_empty(x.shape)
    return _result(attrs, _aten.avg_pool2d_backward(_images(attrs, dy), x, *how, False, False, None))


@kernel("MaxPool")
def _max_pool(attrs: Attrs, x: Tensor) -> Tensor:
    how = _pooling(attrs, x.shape)
    return how and _result(attrs, functional.max_pool2d(_images(attrs, x), *how))


@kernel("MaxPoolGrad")
def _max_pool_grad(attrs: Attrs, x: Tensor, pooled: Tensor, dy: Tensor) -> Tensor:
    if (how := _pooling(attrs, x.shape)) is None:
        return None
    x, dy = _images(attrs, x), _images(attrs, dy)
    _, winners = _aten.max_pool2d_with_indices(x, *how)
    return _result(attrs, _aten.max_pool2d_with_indices_backward(dy, x, *how, [1, 1], False, winners))
