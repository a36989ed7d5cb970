"""Windows that slide over a batch of images or volumes: the geometry that convolution and pooling share.

The attr `data_format` has a letter for each axis. Kernels work with channels last, and turn other operands and results
at their edges.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.room import room
from eagerly_core.specs import Shape, compatible, format_shape

PADDING = "padding: {'SAME', 'VALID'}"
ANY_PADDING = "padding: {'SAME', 'VALID', 'EXPLICIT'}; explicit_paddings: list(int) = []"
VOLUME_FORMAT = "data_format: {'NDHWC', 'NCDHW'} = 'NDHWC'"


class _Axis(NamedTuple):
    """How windows of `taps` elements move along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    def under(self, tap: int) -> slice:
        """The padded positions that one element of the window passes over."""
        return slice(tap * self.dilation, tap * self.dilation + self.steps * self.stride, self.stride)


class Windows:
    """The windows over images of one shape. Sizes may be None for `output_shape` alone."""

    def __init__(self, images: Shape, size: Sequence[int | None], attrs: Mapping[str, Any]) -> None:
        layout = attrs["data_format"]
        self._attrs, self._channels_first = attrs, layout.startswith("NC")
        if images is not None and len(images) != len(layout):
            count = "four" if len(layout) == 4 else "five"
            raise InvalidArgumentError(f"images must have {count} axes, {layout}, not {format_shape(images)}")
        self.batch, *self._extent, self.channels = _with_channels_last(images or (None,) * len(layout), attrs)
        strides, dilations = spatial(attrs, "strides"), spatial(attrs, "dilations")
        self._axes = list(map(_axis, self._extent, size, strides, dilations, _paddings(attrs)))

    @property
    def size(self) -> int:
        """How many elements a window has."""
        return math.prod(axis.taps for axis in self._axes)

    @property
    def paddings(self) -> list[tuple[int, int]]:
        """What is added before and after each spatial axis."""
        return [(axis.before, axis.after) for axis in self._axes]

    @property
    def are_tiles(self) -> bool:
        """Whether each element is in just one window, and there is no padding."""
        return all(
            (axis.stride, axis.dilation, axis.before, axis.steps * axis.taps) == (axis.taps, 1, 0, size)
            for axis, size in zip(self._axes, self._extent, strict=True)
        )

    def output_shape(self, channels: int | None) -> Shape:
        steps = [None if axis is None else axis.steps for axis in self._axes]
        return (self.batch, channels, *steps) if self._channels_first else (self.batch, *steps, channels)

    def check_output(self, shape: Shape, channels: int | None) -> None:
        if not compatible(shape, expected := self.output_shape(channels)):
            raise InvalidArgumentError(
                f"the gradient must have the output's shape {format_shape(expected)}, not {format_shape(shape)}"
            )

    def backwards(self, outputs: Shape) -> "Windows | None":
        """Windows over the outputs that give, for each input, those that saw it. There are none for a stride."""
        spans = [(axis.taps - 1) * axis.dilation for axis in self._axes]
        sides = [(span - axis.before, span - axis.after) for span, axis in zip(spans, self._axes, strict=True)]
        if any(axis.stride > 1 for axis in self._axes) or min(map(min, sides)) < 0 or 0 in self._extent:
            return None
        sides.insert(0 if self._channels_first else len(sides), (0, 0))
        padding = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *itertools.chain(*sides)]}
        return Windows(outputs, [axis.taps for axis in self._axes], {**self._attrs, **padding})

    def to_channels_last(self, images: Array) -> Array:
        return np.moveaxis(images, 1, -1) if self._channels_first else images

    def from_channels_last(self, images: Array) -> Array:
        return np.moveaxis(images, -1, 1) if self._channels_first else images

    def padded(self, images: Array, fill: Any = 0) -> Array:
        images = self.to_channels_last(images)
        if not any(axis.before or axis.after for axis in self._axes):
            return images
        canvas = self.canvas(images.dtype, fill, len(images), images.shape[-1])
        self._inside(canvas)[...] = images
        return canvas

    def canvas(self, dtype: Any, fill: Any, batch: int, channels: int) -> Array:
        """A new array of the padded size."""
        extent = [axis.before + size + axis.after for axis, size in zip(self._axes, self._extent, strict=True)]
        with room(math.prod((batch, *extent, channels)) * np.dtype(dtype).itemsize):
            return np.full((batch, *extent, channels), fill, dtype)

    def cropped(self, canvas: Array) -> Array:
        return self.from_channels_last(self._inside(canvas))

    def _inside(self, canvas: Array) -> Array:
        spans = [slice(axis.before, axis.before + size) for axis, size in zip(self._axes, self._extent, strict=True)]
        return canvas[:, *spans]

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each element of the window in row-major order, a view of what it passes over, shaped as the output."""
        for spans in itertools.product(*self.spans()):
            yield padded[:, *spans]

    def spans(self) -> list[list[slice]]:
        """For each spatial axis, the padded positions that each element of the window passes over."""
        return [list(map(axis.under, range(axis.taps))) for axis in self._axes]

    def patches(self, padded: Array) -> Array:
        """A view with the axes [batch, *output position, *position in the window, channel]."""
        image, *within, channel = padded.strides
        steps = [size * axis.stride for size, axis in zip(within, self._axes, strict=True)]
        taps = [size * axis.dilation for size, axis in zip(within, self._axes, strict=True)]
        sizes = [axis.steps for axis in self._axes] + [axis.taps for axis in self._axes]
        return np.lib.stride_tricks.as_strided(
            padded, (len(padded), *sizes, padded.shape[-1]), (image, *steps, *taps, channel), writeable=False
        )


def _with_channels_last(values: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
    return [values[0], *values[2:], values[1]] if attrs["data_format"].startswith("NC") else values


def spatial(attrs: Mapping[str, Any], name: str) -> Sequence[int]:
    """The spatial entries of an attr that has an entry for each axis."""
    rank = len(attrs["data_format"])
    values = attrs.get(name, (1,) * rank)
    if len(values) == rank:
        batch, *sizes, channels = _with_channels_last(values, attrs)
        if batch == channels == 1 and min(sizes) > 0:
            return sizes
    raise InvalidArgumentError(f"{name} must be {rank} positive sizes, 1 for batch and channels, not {list(values)}")


def _paddings(attrs: Mapping[str, Any]) -> Sequence[tuple[int, int] | None]:
    """What to add before and after each spatial axis. None asks for as many outputs as strides fit in the input."""
    rank = len(attrs["data_format"])
    if attrs["padding"] != "EXPLICIT":
        return [None if attrs["padding"] == "SAME" else (0, 0)] * (rank - 2)
    flat = attrs["explicit_paddings"]
    if len(flat) == 2 * rank and min(flat) >= 0:
        batch, *pairs, channels = _with_channels_last(list(zip(flat[::2], flat[1::2], strict=True)), attrs)
        if batch == channels == (0, 0):
            return pairs
    raise InvalidArgumentError(f"paddings must be {2 * rank} sizes, 0 for batch and channels, not {list(flat)}")


def _axis(size: int | None, taps: int | None, stride: int, dilation: int, padding: tuple[int, int] | None) -> Any:
    if taps == 0:
        raise InvalidArgumentError("a window must be at least 1 long on each side")
    if size is None or taps is None:
        return None
    span = (taps - 1) * dilation + 1
    if padding is None:
        steps = -(-size // stride)
        total = max((steps - 1) * stride + span - size, 0)
        return _Axis(taps, stride, dilation, total // 2, total - total // 2, steps)
    if size + sum(padding) < span:
        raise InvalidArgumentError(f"a window that spans {span} does not fit in an image side of {size}; add padding")
    return _Axis(taps, stride, dilation, *padding, (size + sum(padding) - span) // stride + 1)
