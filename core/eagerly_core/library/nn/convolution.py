"""Convolution of images, dense and depthwise, and of volumes. Filters have the shape [*window, in, out].

A dense filter that takes only a whole fraction of the channels splits them, and its outputs, into groups.

A convolution is linear in its images and in its filter, so it and its two gradient ops are each other's gradients.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.nn import convolution_kernels as kernels
from eagerly_core.library.nn.bias import DATA_FORMAT
from eagerly_core.library.nn.convolution_kernels import DENSE, DEPTHWISE, Kind
from eagerly_core.library.nn.windows import ANY_PADDING, PADDING, VOLUME_FORMAT, Windows
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise, rechecked, widened
from eagerly_core.ops.gradient_tools import is_known
from eagerly_core.ops.registry import Node, Op, Sample, op
from eagerly_core.ops.shape_rules import shape_in
from eagerly_core.specs import Shape, Spec, format_shape, merge_shapes

DILATIONS = "dilations: list(int) = [1, 1, 1, 1]"
GEOMETRY = f"strides: list(int); {ANY_PADDING}; {DATA_FORMAT}; {DILATIONS}"
VOLUME_GEOMETRY = f"strides: list(int); {PADDING}; {VOLUME_FORMAT}; dilations: list(int) = [1, 1, 1, 1, 1]"
_SCRATCH = scratch.arrays(inputs=1.25, outputs=1.25)


def _geometry(kind: Kind, images: Shape, filters: Shape, attrs: dict[str, Any]) -> tuple[Windows, int | None]:
    """The windows, and the number of output channels."""
    rank = len(attrs["data_format"])
    if filters is not None and len(filters) != rank:
        window = "height, width" if rank == 4 else "depth, height, width"
        raise InvalidArgumentError(f"a filter has the shape [{window}, in, out], not {format_shape(filters)}")
    *size, channels, last = filters or (None,) * rank
    windows = Windows(images, size, attrs)
    if None not in (channels, windows.channels) and channels != windows.channels:
        mismatch = f"the filter takes {channels} channels, but the images have {windows.channels}"
        if kind is not DENSE or not channels or not windows.channels or windows.channels % channels:
            raise InvalidArgumentError(mismatch)
        if (last or 0) % (groups := windows.channels // channels):
            raise InvalidArgumentError(f"{mismatch}, and its {last} outputs do not split into {groups} groups")
    return windows, kind.outputs(channels, last)


def convolved_shape(images: Shape, filters: Shape, attrs: dict[str, Any], kind: Kind = DENSE) -> Shape:
    windows, outputs = _geometry(kind, images, filters, attrs)
    return windows.output_shape(outputs)


def stated_sizes(sizes: Spec, attrs: dict[str, Any]) -> Shape:
    return merge_shapes(shape_in(sizes), (None,) * len(attrs["data_format"]))


def sizes_of(f: OpBuilder, x: Any) -> Any:
    """The shape of `x` as the int32 operand of a gradient op: a constant if it is known."""
    return x.shape if is_known(x.shape) else f.Shape(x)


def _by_definition(x: Array, w: Array, stride: int, padding: tuple[int, int]) -> Array:
    window = w.shape[:-2]
    x = np.pad(x, [(0, 0), *[padding] * len(window), (0, 0)])
    steps = [(size - taps) // stride + 1 for size, taps in zip(x.shape[1:-1], window, strict=True)]
    result = np.zeros((len(x), *steps, w.shape[-1]))
    for step in np.ndindex(*steps):
        under = [slice(i * stride, i * stride + taps) for i, taps in zip(step, window, strict=True)]
        result[:, *step] = np.tensordot(x[:, *under], w, w.ndim - 1)
    return result


def _transposed(linear: Callable[[Array], Array], like: Array, dy: Array) -> Array:
    units = np.eye(like.size).reshape(-1, *like.shape)
    return np.array([(linear(unit) * dy).sum() for unit in units]).reshape(like.shape)


def _samples(kind: Kind, axes: int, which: int) -> list[Sample]:
    """For the convolution (0), its gradient op to the images (1), or that to the filter (2)."""

    def case(stride: int, pads: tuple[int, int], **attrs: Any) -> Sample:
        def convolve(x: Array, w: Array) -> Array:
            return _by_definition(x, kind.as_dense(w), stride, pads)

        x, w = noise(4 - axes, *[3] * axes, 2), noise(*[2] * axes, 2, 2)
        dy = noise(*convolve(x, w).shape)
        attrs["strides"] = (1, *[stride] * axes, 1)
        if which == 0:
            return Sample(x, w, expect=convolve, **attrs)
        if which == 1:
            return Sample(
                np.array(x.shape, np.int32), w, dy, expect=_transposed(lambda x: convolve(x, w), x, dy), **attrs
            )
        return Sample(x, np.array(w.shape, np.int32), dy, expect=_transposed(lambda w: convolve(x, w), w, dy), **attrs)

    return [case(1, (0, 0), padding="VALID"), case(2, (0, 1), padding="SAME")]


def _convolution(name: str, kind: Kind, attrs: str, axes: int = 2) -> Op:
    version, index, index_attr = ("V2", "Tshape", "; Tshape: {index} = int32") if axes == 3 else ("", "int32", "")

    def output_shape(images: Spec, filters: Spec, **attrs: Any) -> Shape:
        return convolved_shape(images.shape, filters.shape, attrs, kind)

    def backward(images: Shape, filters: Shape, dy: Shape, attrs: dict[str, Any]) -> Windows:
        windows, outputs = _geometry(kind, images, filters, attrs)
        windows.check_output(dy, outputs)
        return windows

    def images_shape(sizes: Spec, filters: Spec, dy: Spec, **attrs: Any) -> Shape:
        backward(shape := stated_sizes(sizes, attrs), filters.shape, dy.shape, attrs)
        return shape

    def filter_shape(images: Spec, sizes: Spec, dy: Spec, **attrs: Any) -> Shape:
        backward(images.shape, shape := stated_sizes(sizes, attrs), dy.shape, attrs)
        return shape

    @op(
        name,
        "input: T, filter: T -> output: T",
        attrs,
        axes="b*->b*",
        shape=output_shape,
        scratch=_SCRATCH,
        samples=lambda: _samples(kind, axes, 0),
    )
    @widened
    @rechecked
    def forward(images: Array, filters: Array, **attrs: Any) -> Array:
        return kernels.convolved(kind, _geometry(kind, images.shape, filters.shape, attrs)[0], images, filters)

    @op(
        f"{name}BackpropInput{version}",
        f"input_sizes: {index}, filter: T, out_backprop: T -> output: T",
        attrs + index_attr,
        shape=images_shape,
        axes="#b*,*,b*->b*",
        scratch=_SCRATCH,
        static=["input_sizes"],
        samples=lambda: _samples(kind, axes, 1),
    )
    @widened
    @rechecked
    def to_images(sizes: Array, filters: Array, dy: Array, **attrs: Any) -> Array:
        return kernels.to_images(kind, backward(tuple(sizes.tolist()), filters.shape, dy.shape, attrs), filters, dy)

    @op(
        f"{name}BackpropFilter{version}",
        "input: T, filter_sizes: int32, out_backprop: T -> output: T",
        attrs,
        shape=filter_shape,
        axes="b*,*,b*->*",
        scratch=_SCRATCH,
        static=["filter_sizes"],
        samples=lambda: _samples(kind, axes, 2),
    )
    @widened
    @rechecked
    def to_filter(images: Array, sizes: Array, dy: Array, **attrs: Any) -> Array:
        shape = tuple(sizes.tolist())
        return kernels.to_filter(kind, backward(images.shape, shape, dy.shape, attrs), images, shape, dy)

    def rules(f: OpBuilder, node: Node, x: Any, w: Any, dy: Any) -> list[Callable[[], Any]]:
        """The derivatives of sum(convolution(x, w) * dy) by `x`, by `w` and by `dy`."""
        shared = {key: value for key, value in node.attrs.items() if key != "Tshape"}
        return [
            lambda: getattr(f, to_images.name)(sizes_of(f, x), w, dy, **shared),
            lambda: getattr(f, to_filter.name)(x, sizes_of(f, w), dy, **shared),
            lambda: getattr(f, name)(x, w, **shared),
        ]

    @forward.gradient
    def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
        return rules(f, node, node.inputs[0], node.inputs[1], dy)[:2]

    @to_images.gradient
    def _(f: OpBuilder, node: Node, dx: Any) -> list[Any]:
        return [None, *rules(f, node, dx, *node.inputs[1:])[1:]]

    @to_filter.gradient
    def _(f: OpBuilder, node: Node, dw: Any) -> list[Any]:
        by_images, _, by_output = rules(f, node, node.inputs[0], dw, node.inputs[2])
        return [by_images, None, by_output]

    return forward


conv2d = _convolution("Conv2D", DENSE, f"T: {{float}}; use_cudnn_on_gpu: bool = True; {GEOMETRY}")
depthwise_conv2d = _convolution("DepthwiseConv2dNative", DEPTHWISE, f"T: {{float}}; {GEOMETRY}")
conv3d = _convolution("Conv3D", DENSE, f"T: {{float}}; {VOLUME_GEOMETRY}", axes=3)
