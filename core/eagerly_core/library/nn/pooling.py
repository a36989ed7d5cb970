"""The maximum and the mean of each window. Padding never counts in either."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging.slicing import along
from eagerly_core.library.nn.bias import DATA_FORMAT
from eagerly_core.library.nn.convolution import sizes_of, stated_sizes
from eagerly_core.library.nn.windows import ANY_PADDING, PADDING, VOLUME_FORMAT, Windows, spatial
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import accumulator, rescued, widened
from eagerly_core.ops.registry import Kernel, Node, Op, Sample, op
from eagerly_core.specs import Shape, Spec, merge_shapes

_TAP_LIMIT = 1 << 20
_TIE_MARGIN = 1e-5

_SCRATCH = scratch.arrays(inputs=1.5, outputs=2)


def _windows(images: Shape, attrs: dict[str, Any], output: Shape = None) -> Windows:
    size = spatial(attrs, "ksize")
    if math.prod(size) > _TAP_LIMIT:
        raise InvalidArgumentError(
            f"a window may hold at most {_TAP_LIMIT} elements, not {' by '.join(map(str, size))}"
        )
    windows = Windows(images, size, attrs)
    windows.check_output(output, windows.channels)
    return windows


def _pooled_shape(images: Spec, **attrs: Any) -> Shape:
    windows = _windows(images.shape, attrs)
    return windows.output_shape(windows.channels)


def _folded(combine: np.ufunc, windows: Windows, padded: Array) -> Array:
    """One axis at a time, which takes fewer steps than a whole window has elements."""
    result, dtype = padded, accumulator(padded.dtype, windows.size) if combine is np.add else padded.dtype
    for axis, spans in enumerate(windows.spans(), 1):
        first, *others = (result[along(axis, result.ndim, span)] for span in spans)
        result = combine(first, others[0], dtype=dtype, order="C") if others else first.astype(dtype, "C")
        for tap in others[1:]:
            combine(result, tap, out=result)
    return result


def _winners(windows: Windows, images: Array) -> Iterator[Array]:
    """For each tap, the windows in which it is the first to hold the maximum."""
    padded = windows.padded(images, -np.inf)
    largest = _folded(np.maximum, windows, padded)
    undecided = np.ones(largest.shape, bool)
    for tap in windows.taps(padded):
        wins = tap == largest
        wins &= undecided
        undecided ^= wins
        yield wins


def _ties(windows: Windows, images: Array) -> Iterator[Array]:
    """For each tap, the windows in which it holds the maximum, or nearly."""
    padded = windows.padded(images, -np.inf)
    largest = _folded(np.maximum, windows, padded)
    return (largest - tap < _TIE_MARGIN for tap in windows.taps(padded))


def _max_pool(images: Array, **attrs: Any) -> Array:
    windows = _windows(images.shape, attrs)
    return windows.from_channels_last(_folded(np.maximum, windows, windows.padded(images, -np.inf)))


def _max_pool_grad_shape(images: Spec, pooled: Spec, dy: Spec, **attrs: Any) -> Shape:
    _windows(images.shape, attrs, dy.shape)
    return images.shape


def _spread(windows: Windows, shares: Iterable[Array], dtype: DType) -> Array:
    """The sum of each tap's share, put back where the tap read."""
    canvas = windows.canvas(accumulator(dtype, windows.size), 0, windows.batch, windows.channels)
    for under, share in zip(windows.taps(canvas), shares, strict=False):
        under += share
    return windows.cropped(canvas).astype(dtype, copy=False)


def _gradient_to(chosen: Callable[[Windows, Array], Iterator[Array]]) -> Kernel:
    @widened
    def kernel(images: Array, pooled: Array, dy: Array, **attrs: Any) -> Array:
        windows = _windows(images.shape, attrs, dy.shape)
        return _spread(windows, (windows.to_channels_last(dy) * wins for wins in chosen(windows, images)), dy.dtype)

    return kernel


def _max_pool_grad_grad_shape(images: Spec, pooled: Spec, dx: Spec, **attrs: Any) -> Shape:
    return _pooled_shape(Spec(images.dtype, merge_shapes(images.shape, dx.shape)), **attrs)


def _gradient_from(chosen: Callable[[Windows, Array], Iterator[Array]]) -> Kernel:
    """The transpose of `_gradient_to`."""

    @widened
    def kernel(images: Array, pooled: Array, dx: Array, **attrs: Any) -> Array:
        windows = _windows(merge_shapes(images.shape, dx.shape), attrs)
        taps = windows.taps(windows.padded(dx))
        picked: Any = sum(tap * wins for tap, wins in zip(taps, chosen(windows, images), strict=True))
        return windows.from_channels_last(picked)

    return kernel


def _counts(windows: Windows, dtype: Any) -> Array | int:
    """How many elements of the image each window holds."""
    if not any(map(any, windows.paddings)):
        return windows.size
    inside = windows.canvas(dtype, 0, 1, 1)
    windows.cropped(inside)[...] = 1
    return _folded(np.add, windows, inside)


@widened
@rescued
def _avg_pool(images: Array, **attrs: Any) -> Array:
    windows = _windows(images.shape, attrs)
    totals = _folded(np.add, windows, windows.padded(images))
    totals /= _counts(windows, images.dtype)
    return windows.from_channels_last(totals)


def _avg_pool_grad_shape(sizes: Spec, dy: Spec, **attrs: Any) -> Shape:
    _windows(shape := stated_sizes(sizes, attrs), attrs, dy.shape)
    return shape


@widened
def _avg_pool_grad(sizes: Array, dy: Array, **attrs: Any) -> Array:
    windows = _windows(tuple(sizes.tolist()), attrs, dy.shape)
    shares = windows.to_channels_last(dy) / _counts(windows, dy.dtype)
    if not windows.are_tiles:
        return _spread(windows, itertools.repeat(shares), dy.dtype)
    for axis, taps in reversed(list(enumerate(spatial(attrs, "ksize"), 1))):
        shares = shares.repeat(taps, axis)
    return windows.from_channels_last(shares)


def _samples(rank: int, which: str) -> list[Sample]:
    """They pool a 3 by 3 image, or a volume of that one layer, with windows of 2 that hang over its edges."""

    def of_dtype(dtype: type) -> Sample:
        def image(*rows: list[float]) -> Array:
            return np.array(rows, dtype).reshape((1,) * (rank - 3) + (len(rows), -1, 1))

        x, largest = image([1, 5, -3], [4, 2, -7], [9, 8, 6]), image([5, -3], [9, 6])
        *inputs, expected = {
            "max": (x, largest),
            "max grad": (x, largest, image([1, 2], [3, 4]), image([0, 1, 2], [0, 0, 0], [3, 0, 4])),
            "max grad grad": (x, largest, image([1, 2, 3], [4, 5, 6], [7, 8, 9]), image([2, 3], [7, 9])),
            "mean": (x, image([3, -5], [8.5, 6])),
            "mean grad": (np.array(x.shape, np.int32), image([4, 4], [6, 5]), image([1, 1, 2], [1, 1, 2], [3, 3, 5])),
        }[which]
        halve = (1, *[2] * (rank - 2), 1)
        return Sample(*inputs, expect=expected, ksize=halve, strides=halve, padding="SAME")

    return [of_dtype(np.float64), of_dtype(np.float32)]


def _pooling(rank: int) -> None:
    """Registers the ops for images or for volumes, whose declarations differ as TensorFlow's do."""
    suffix, layout = ("", DATA_FORMAT) if rank == 4 else ("3D", VOLUME_FORMAT)
    window = f"ksize: list(int); strides: list(int); {layout}"
    plain = f"T: {{float}}; {window}; {PADDING}"
    if rank == 4:
        value, seen, of_max = "value", "T", f"T: {{float}} = float32; {window}; {ANY_PADDING}"
        of_max_grad = of_max
    else:
        value, seen, of_max = "input", "TInput", plain
        of_max_grad = f"T: {{float}} = float32; TInput: {{float}} = float32; {window}; {PADDING}"

    def register(name: str, inputs: str, attrs: str, kernel: Kernel, shape: Any, which: str, **more: Any) -> Op:
        name, samples = name.replace("Pool", f"Pool{suffix}"), functools.partial(_samples, rank, which)
        axes = "#b*,b*->b*" if "static" in more else "b*"
        return op(
            name, f"{inputs} -> output: T", attrs, shape=shape, samples=samples, axes=axes, scratch=_SCRATCH, **more
        )(kernel)

    largest = register("MaxPool", "input: T", of_max, _max_pool, _pooled_shape, "max")

    def transposes(to_name: str, from_name: str, chosen: Callable[[Windows, Array], Iterator[Array]]) -> Op:
        """The op that sends a gradient to the chosen elements, and the op that picks it from them again."""
        inputs = f"orig_input: {seen}, orig_output: {seen}, grad: T"
        to = register(to_name, inputs, of_max_grad, _gradient_to(chosen), _max_pool_grad_shape, "max grad")
        inputs = "orig_input: T, orig_output: T, grad: T"
        back = register(from_name, inputs, plain, _gradient_from(chosen), _max_pool_grad_grad_shape, "max grad grad")
        to.gradient(lambda f, node, dx: [None, None, lambda: _like(node, f, back, *node.inputs[:2], dx)])
        back.gradient(lambda f, node, dy: [None, None, lambda: _like(node, f, to, *node.inputs[:2], dy)])
        return to

    to_largest = transposes("MaxPoolGrad" if rank == 4 else "_MaxPoolGradToFirst", "MaxPoolGradGrad", _winners)
    if rank == 5:
        # TensorFlow's MaxPool3DGrad gives every tied element the whole gradient, so it is not that of MaxPool3D.
        transposes("MaxPoolGrad", "_MaxPoolGradFromTies", _ties)
    mean = register("AvgPool", f"{value}: T", plain, _avg_pool, _pooled_shape, "mean")
    inputs, static = "orig_input_shape: int32, grad: T", ["orig_input_shape"]
    to_mean = register("AvgPoolGrad", inputs, plain, _avg_pool_grad, _avg_pool_grad_shape, "mean grad", static=static)

    largest.gradient(lambda f, node, dy: [_like(node, f, to_largest, node.inputs[0], node.outputs[0], dy)])
    mean.gradient(lambda f, node, dy: [_like(node, f, to_mean, sizes_of(f, node.inputs[0]), dy)])
    to_mean.gradient(lambda f, node, dx: [None, _like(node, f, mean, dx)])


def _like(node: Node, f: OpBuilder, other: Op, *inputs: Any) -> Any:
    """Another op over the same windows."""
    return getattr(f, other.name)(*inputs, **{key: x for key, x in node.attrs.items() if key in other.signature.attrs})


_pooling(4)
_pooling(5)
