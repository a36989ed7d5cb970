"""Resizing images of the shape [batch, height, width, channels], one side after the other.

Positions are worked out in float32, as TensorFlow's are: at a tie, more precision would pick another pixel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.nn.convolution import sizes_of
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import accumulator, noise, widened
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.shape_rules import shape_in
from eagerly_core.specs import Shape, Spec, format_shape, merge_shapes, spec_of

_ALIGNMENT = "align_corners: bool = False; half_pixel_centers: bool = False"
_HALF = np.float32(0.5)


class _Sources(NamedTuple):
    """For each new pixel along a side: the old pixels on either hand, and the weight of the second."""

    first: Array
    second: Array
    weight: Array


def _positions(old: int, new: int, attrs: dict[str, Any]) -> Array:
    spans = (old - 1, new - 1) if attrs["align_corners"] and new > 1 else (old, new)
    places = np.arange(new, dtype=np.float32) + (_HALF if attrs["half_pixel_centers"] else 0)
    return places * (np.float32(spans[0]) / np.float32(spans[1]))


def _nearest(old: int, new: int, attrs: dict[str, Any]) -> Array:
    places = _positions(old, new, attrs) + (_HALF if attrs["align_corners"] else 0)
    nearest: Array = np.minimum(places.astype(np.intp), old - 1)
    return nearest


def _neighbours(old: int, new: int, attrs: dict[str, Any]) -> _Sources:
    places = _positions(old, new, attrs) - (_HALF if attrs["half_pixel_centers"] else 0)
    first, second = (np.clip(whole(places), 0, old - 1).astype(np.intp) for whole in (np.floor, np.ceil))
    return _Sources(first, second, places - np.floor(places))


def _resized_shape(images: Spec, size: Spec, **attrs: Any) -> Shape:
    if attrs["align_corners"] and attrs["half_pixel_centers"]:
        raise InvalidArgumentError("align_corners and half_pixel_centers cannot both be true")
    if images.rank not in (None, 4):
        raise InvalidArgumentError(f"images must have four axes, NHWC, not {format_shape(images.shape)}")
    batch, *old, channels = images.shape or (None,) * 4
    new = shape_in(size) or (None, None)
    if size.shape == (0,) or len(new) != 2 or 0 in (*old, *new):
        raise InvalidArgumentError(f"a resize takes a height and a width of at least 1 to another, not {old} to {new}")
    return (batch, *new, channels)


def _sides(images: Array, size: Any, attrs: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Each axis, with its size in `images` and in `size`."""
    size = np.asarray(size)
    _resized_shape(spec_of(images), spec_of(size, True), **attrs)
    return [(axis, images.shape[axis], int(size[axis - 1])) for axis in (1, 2)]


def _along(vector: Array, axis: int) -> Array:
    return vector.reshape(-1, *[1] * (3 - axis))


def _summed_into(size: int, axis: int, places: Array, values: Array) -> Array:
    """The transpose of `take(places, axis)`. `places` never falls, so equal ones lie together."""
    total = np.zeros((*values.shape[:axis], size, *values.shape[axis + 1 :]), values.dtype)
    wide = accumulator(values.dtype, values.shape[axis] // size)
    targets, starts = np.unique(places, return_index=True)
    total.swapaxes(0, axis)[targets] = np.add.reduceat(values, starts, axis, wide).swapaxes(0, axis)
    return total


def _row(*pixels: float, dtype: type = np.float32) -> Array:
    return np.array(pixels, dtype).reshape(1, 1, -1, 1)


def _sizes(*sizes: int) -> Array:
    return np.array(sizes, np.int32)


def _nearest_samples() -> list[Sample]:
    x = noise(2, 2, 3, 2)
    return [
        Sample(x, _sizes(4, 6), expect=x.repeat(2, 1).repeat(2, 2)),
        Sample(x, _sizes(1, 2), half_pixel_centers=True, expect=x[:, 1:, ::2]),
        Sample(x, _sizes(3, 2), align_corners=True, expect=x[:, [0, 1, 1], ::2]),
    ]


@op(
    "ResizeNearestNeighbor",
    "images: T, size: int32 -> resized_images: T",
    f"T: {{real}}; {_ALIGNMENT}",
    axes="b__c->b__c",
    scratch=scratch.arrays(inputs=2, widens=False),
    shape=_resized_shape,
    static=["size"],
    samples=_nearest_samples,
)
def resize_nearest(images: Array, size: Array, **attrs: Any) -> Array:
    for axis, old, new in _sides(images, size, attrs):
        images = images.take(_nearest(old, new, attrs), axis)
    return images


@op(
    "ResizeNearestNeighborGrad",
    "grads: T, size: int32 -> output: T",
    f"T: {{real}}; {_ALIGNMENT}",
    axes="b__c->b__c",
    scratch=scratch.arrays(indices=8),
    shape=_resized_shape,
    static=["size"],
    samples=lambda: [Sample(_row(1, 2, 4, 8, dtype=float), _sizes(1, 2), expect=_row(3, 12, dtype=float))],
)
@widened
def resize_nearest_grad(dy: Array, size: Array, **attrs: Any) -> Array:
    for axis, new, old in _sides(dy, size, attrs):
        dy = _summed_into(old, axis, _nearest(old, new, attrs), dy)
    return dy


def _height_and_width(f: OpBuilder, images: Any) -> Any:
    sizes = sizes_of(f, images)
    return sizes[1:3] if isinstance(sizes, tuple) else f.Slice(sizes, (1,), (2,))


def _by(other: str) -> Callable[[OpBuilder, Node, Any], list[Any]]:
    return lambda f, node, dy: [getattr(f, other)(dy, _height_and_width(f, node.inputs[0]), **node.attrs)]


resize_nearest.gradient(_by(resize_nearest_grad.name))
resize_nearest_grad.gradient(_by(resize_nearest.name))


@op(
    "ResizeBilinear",
    "images: T, size: int32 -> resized_images: float32",
    f"T: {{real}}; {_ALIGNMENT}",
    axes="b__c->b__c",
    scratch=scratch.arrays(outputs=4),
    shape=_resized_shape,
    static=["size"],
    samples=lambda: [
        Sample(_row(0, 8), _sizes(1, 4), expect=_row(0, 4, 8, 8)),
        Sample(_row(0, 8, dtype=np.uint8), _sizes(1, 4), half_pixel_centers=True, expect=_row(0, 2, 6, 8)),
        Sample(_row(0, 8).swapaxes(1, 2), _sizes(3, 1), align_corners=True, expect=_row(0, 4, 8).swapaxes(1, 2)),
    ],
)
def resize_bilinear(images: Array, size: Array, **attrs: Any) -> Array:
    for axis, old, new in reversed(_sides(images, size, attrs)):
        sources = _neighbours(old, new, attrs)
        first, second = (images.take(places, axis).astype(np.float32, copy=False) for places in sources[:2])
        images = first + (second - first) * _along(sources.weight, axis)
    return images


def _original_shape(dy: Spec, images: Spec, **attrs: Any) -> Shape:
    batch, _, _, channels = merge_shapes(dy.shape, (None,) * 4) or ()
    return merge_shapes(images.shape, (batch, None, None, channels))


@op(
    "ResizeBilinearGrad",
    "grads: float32, original_image: T -> output: T",
    f"T: {{float}}; {_ALIGNMENT}",
    axes="b__c",
    scratch=scratch.arrays(indices=8),
    shape=_original_shape,
    samples=lambda: [Sample(_row(4, 8, 16, 32), _row(0, 0), half_pixel_centers=True, expect=_row(14, 46))],
)
def resize_bilinear_grad(dy: Array, images: Array, **attrs: Any) -> Array:
    _original_shape(spec_of(dy), spec_of(images))
    for axis, new, old in _sides(dy, images.shape[1:3], attrs):
        first, second, weight = _neighbours(old, new, attrs)
        share = dy * _along(weight, axis)
        dy = _summed_into(old, axis, first, dy - share) + _summed_into(old, axis, second, share)
    return dy.astype(images.dtype, copy=False)


resize_bilinear.gradient(lambda f, node, dy: [f.ResizeBilinearGrad(dy, node.inputs[0], **node.attrs)])
resize_bilinear_grad.gradient(_by(resize_bilinear.name))
