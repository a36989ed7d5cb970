"""Convolution of images, dense and depthwise, and of volumes. Filters have the shape [*window, in, out].

A dense filter that takes only a whole fraction of the channels splits them, and its outputs, into groups.

A convolution is linear in its images and in its filter, so it and its two gradient ops are each other's gradients.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.linalg.matmul import unchecked_product
from eagerly_core.library.nn.bias import DATA_FORMAT
from eagerly_core.library.nn.windows import ANY_PADDING, PADDING, VOLUME_FORMAT, Windows
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import accumulator, noise, rechecked, total, widened
from eagerly_core.ops.gradient_tools import is_known
from eagerly_core.ops.registry import Node, Op, Sample, op
from eagerly_core.ops.shape_rules import shape_in
from eagerly_core.specs import Shape, Spec, format_shape, merge_shapes

DILATIONS = "dilations: list(int) = [1, 1, 1, 1]"
GEOMETRY = f"strides: list(int); {ANY_PADDING}; {DATA_FORMAT}; {DILATIONS}"
VOLUME_GEOMETRY = f"strides: list(int); {PADDING}; {VOLUME_FORMAT}; dilations: list(int) = [1, 1, 1, 1, 1]"
_UNFOLDED_BYTES, _FEWEST_POSITIONS = 1 << 21, 256
_SCRATCH = scratch.arrays(inputs=1.25, outputs=1.25)


def _pieces(patches: Array) -> list[tuple[slice, slice]]:
    """Ranges of images and output rows whose patches, copied out as a matrix, stay in cache."""
    batch, height, *row = patches.shape
    if patches.flags.c_contiguous:  # As are empty ones.
        return [(slice(None), slice(None))]
    across = math.prod(row[: patches.ndim // 2 - 2])
    # BLAS copies the filter for each piece, which needs enough positions to be worth that.
    most = max(_UNFOLDED_BYTES // (math.prod(row) * patches.itemsize), _FEWEST_POSITIONS // across, 1)
    images, rows = max(most // height, 1), math.ceil(height / math.ceil(height / most))
    starts = itertools.product(range(0, batch, images), range(0, height, rows))
    return [(slice(image, image + images), slice(top, top + rows)) for image, top in starts]


def _unfolded(patches: Array) -> Array:
    """A matrix with a row for each position."""
    *outer, taps, channels = patches.shape
    if patches.strides[-2:] == (channels * patches.itemsize, patches.itemsize) and patches.size:
        # NumPy copies a run of bytes faster as one item than as many.
        runs = patches.reshape(*outer, taps * channels)
        patches = np.ascontiguousarray(runs.view(f"V{taps * channels * runs.itemsize}")).view(runs.dtype)
    return _matrix(patches, len(outer) // 2 + 1)


def _matrix(x: Array, row_axes: int = -1) -> Array:
    return x.reshape(math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:]))


def _dense(windows: Windows, padded: Array, filters: Array) -> Array:
    patches, positions, weights = windows.patches(padded), padded.ndim - 1, _matrix(filters)
    result = np.empty((*patches.shape[:positions], filters.shape[-1]), padded.dtype)
    for piece in _pieces(patches):
        unchecked_product(_unfolded(patches[piece]), weights, _matrix(result[piece]))
    return result


def _dense_to_filter(windows: Windows, padded: Array, dy: Array) -> Array:
    patches, positions = windows.patches(padded), padded.ndim - 1
    pieces = _pieces(patches)
    result = np.zeros((math.prod(patches.shape[positions:]), dy.shape[-1]), accumulator(dy.dtype, len(pieces)))
    for piece in pieces:
        result += unchecked_product(_unfolded(patches[piece]).T, _matrix(dy[piece]))
    return result.astype(dy.dtype, copy=False)


def _depthwise(windows: Windows, padded: Array, filters: Array) -> Array:
    patches = windows.patches(np.ascontiguousarray(padded))
    *positions, _, _, channels = patches.shape
    if filters.shape[3] == 1 and patches.size and patches.strides[2] == channels * patches.itemsize:
        # With no stride across, a whole row is one loop.
        rows = np.moveaxis(patches, 2, 4).reshape(*positions[:2], *filters.shape[:2], -1)
        sums: Array = np.einsum("nhijx,ijx->nhx", rows, np.tile(filters[..., 0], positions[2]))
        return sums.reshape(*positions, channels)
    result: Array = np.einsum("nhwijc,ijcm->nhwcm", patches, np.ascontiguousarray(filters))
    return result.reshape(*result.shape[:3], math.prod(filters.shape[2:]))


def _by_channel(dy: Array, channels: int) -> Array:
    return dy.reshape(*dy.shape[:3], channels, dy.shape[3] // max(channels, 1))


def _depthwise_to_filter(windows: Windows, padded: Array, dy: Array) -> Any:
    parts, wide, sums = _by_channel(dy, padded.shape[3]), accumulator(dy.dtype, dy.shape[1]), []
    for tap in windows.taps(padded):  # Each column of an image is a short sum.
        sums.append(total(np.einsum("nhwc,nhwcm->nwcm", tap, parts, dtype=wide), (0, 1)))
    return np.array(sums, dy.dtype)


class _Kind(NamedTuple):
    """The parts that differ between dense and depthwise convolution. All arrays have channels last."""

    outputs: Callable[[int | None, int | None], int | None]  # Output channels, from the filter's last two sizes.
    forward: Callable[[Windows, Array, Array], Array]
    to_filter: Callable[[Windows, Array, Array], Array]
    to_tap: Callable[[Array, Array], Any]  # The output's gradient through one [in, out] element of the filter.
    as_dense: Callable[[Array], Array]  # For the samples: a dense filter with the same effect.


_DENSE = _Kind(
    lambda channels, outputs: outputs,
    _dense,
    _dense_to_filter,
    lambda dy, tap: np.dot(_matrix(dy), tap.T),
    lambda filters: filters,
)
_DEPTHWISE = _Kind(
    lambda channels, each: None if channels is None or each is None else channels * each,
    _depthwise,
    _depthwise_to_filter,
    lambda dy, tap: np.einsum("nhwcm,cm->nhwc", _by_channel(dy, len(tap)), tap),
    lambda w: np.einsum("ijcm,cd->ijcdm", w, np.eye(w.shape[2])).reshape(*w.shape[:3], -1),
)


def _geometry(kind: _Kind, images: Shape, filters: Shape, attrs: dict[str, Any]) -> tuple[Windows, int | None]:
    """The windows, and the number of output channels."""
    rank = len(attrs["data_format"])
    if filters is not None and len(filters) != rank:
        window = "height, width" if rank == 4 else "depth, height, width"
        raise InvalidArgumentError(f"a filter has the shape [{window}, in, out], not {format_shape(filters)}")
    *size, channels, last = filters or (None,) * rank
    windows = Windows(images, size, attrs)
    if None not in (channels, windows.channels) and channels != windows.channels:
        mismatch = f"the filter takes {channels} channels, but the images have {windows.channels}"
        if kind is not _DENSE or not channels or not windows.channels or windows.channels % channels:
            raise InvalidArgumentError(mismatch)
        if (last or 0) % (groups := windows.channels // channels):
            raise InvalidArgumentError(f"{mismatch}, and its {last} outputs do not split into {groups} groups")
    return windows, kind.outputs(channels, last)


def convolved_shape(images: Shape, filters: Shape, attrs: dict[str, Any], kind: _Kind = _DENSE) -> Shape:
    windows, outputs = _geometry(kind, images, filters, attrs)
    return windows.output_shape(outputs)


def _split(x: Array, groups: int) -> Iterable[Array]:
    return [x] if groups == 1 else map(np.ascontiguousarray, np.split(x, groups, -1))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)


def _in_groups(windows: Windows, filters: Sequence[int], *arrays: Array) -> Iterator[tuple[Array, ...]]:
    """For each group, its part of the last axis of each array."""
    groups = windows.channels // filters[-2] if filters[-2] else 1
    return zip(*(_split(x, groups) for x in arrays), strict=True)


def _simplest(kind: _Kind, windows: Windows, filters: tuple[int, ...]) -> tuple[_Kind, tuple[int, ...]]:
    """Groups of one channel each are a depthwise convolution, whose filter has another shape."""
    if kind is _DENSE and len(filters) == 4 and filters[2] == 1 < windows.channels:
        return _DEPTHWISE, (*filters[:2], windows.channels, filters[3] // windows.channels)
    return kind, filters


def _convolved(kind: _Kind, windows: Windows, images: Array, filters: Array) -> Array:
    kind, shape = _simplest(kind, windows, filters.shape)
    groups = _in_groups(windows, shape, windows.padded(images), filters.reshape(shape))
    return windows.from_channels_last(_joined([kind.forward(windows, *group) for group in groups]))


def _turned(filters: Array, groups: int) -> Array:
    """The dense filter that carries gradients from the outputs back to the inputs."""
    flipped = np.flip(filters, tuple(range(filters.ndim - 2)))
    return np.ascontiguousarray(_joined([part.mT for part in _split(flipped, groups)]))


def _to_images(kind: _Kind, windows: Windows, filters: Array, dy: Array) -> Array:
    if filters.size and (back := windows.backwards(dy.shape)):
        dense = filters if kind is _DENSE else filters.reshape(*filters.shape[:2], 1, -1)
        return _convolved(_DENSE, back, dy, _turned(dense, windows.channels // dense.shape[-2]))
    kind, shape = _simplest(kind, windows, filters.shape)
    canvases = []
    for w, part in _in_groups(windows, shape, filters.reshape(shape), windows.to_channels_last(dy)):
        part, dx = np.ascontiguousarray(part), windows.canvas(dy.dtype, 0, windows.batch, shape[-2])
        for under, tap in zip(windows.taps(dx), np.ndindex(shape[:-2]), strict=True):
            under += kind.to_tap(part, w[tap]).reshape(under.shape)
        canvases.append(dx)
    return windows.cropped(_joined(canvases))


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


def _samples(kind: _Kind, axes: int, which: int) -> list[Sample]:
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


def _convolution(name: str, kind: _Kind, attrs: str, axes: int = 2) -> Op:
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
        return _convolved(kind, _geometry(kind, images.shape, filters.shape, attrs)[0], images, filters)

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
        return _to_images(kind, backward(tuple(sizes.tolist()), filters.shape, dy.shape, attrs), filters, dy)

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
        windows = backward(images.shape, shape := tuple(sizes.tolist()), dy.shape, attrs)
        simplest, simple = _simplest(kind, windows, shape)
        groups = _in_groups(windows, simple, windows.padded(images), windows.to_channels_last(dy))
        return _joined([simplest.to_filter(windows, *group) for group in groups]).reshape(shape)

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


conv2d = _convolution("Conv2D", _DENSE, f"T: {{float}}; use_cudnn_on_gpu: bool = True; {GEOMETRY}")
depthwise_conv2d = _convolution("DepthwiseConv2dNative", _DEPTHWISE, f"T: {{float}}; {GEOMETRY}")
conv3d = _convolution("Conv3D", _DENSE, f"T: {{float}}; {VOLUME_GEOMETRY}", axes=3)
