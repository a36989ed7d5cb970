"""Convolution and its two gradients in NumPy. A dense one copies its windows out as a matrix, and multiplies."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.library.linalg.matmul import unchecked_product
from eagerly_core.library.nn.windows import Windows
from eagerly_core.ops.floats import accumulator, total
from eagerly_core.ops.room import in_parallel

_UNFOLDED_BYTES, _FEWEST_POSITIONS = 1 << 21, 256
_FEWEST_RUNS, _MOST_RUNS = 4, 32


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
    patches, positions = windows.patches(padded), padded.ndim - 1
    if filters.strides[-1] > filters.strides[-2]:  # As PyTorch lays them out. BLAS transposes faster than a copy does.
        filters = np.moveaxis(np.ascontiguousarray(np.moveaxis(filters, -1, 0)), 0, -1)
    weights = _matrix(filters)
    result = np.empty((*patches.shape[:positions], filters.shape[-1]), padded.dtype)
    for piece in _pieces(patches):
        unchecked_product(_unfolded(patches[piece]), weights, _matrix(result[piece]))
    return result


def _dense_to_filter(windows: Windows, padded: Array, dy: Array) -> Array:
    patches, positions = windows.patches(padded), padded.ndim - 1
    pieces, shape = _pieces(patches), (math.prod(patches.shape[positions:]), dy.shape[-1])
    # Each run of pieces has a total of its own, so the result does not depend on which thread takes it.
    runs = min(len(pieces), _MOST_RUNS, (padded.size + dy.size) // (4 * math.prod(shape) or 1))
    runs = runs if runs >= _FEWEST_RUNS else 1  # The filter is large, and BLAS's own threads do well on it.
    sums = np.zeros((runs, *shape), accumulator(dy.dtype, len(pieces)))

    def work(some: Iterable[int]) -> None:
        for run in some:
            for piece in pieces[run::runs]:
                sums[run] += unchecked_product(_unfolded(patches[piece]).T, _matrix(dy[piece]))

    in_parallel(work, range(runs), multiplies=True)
    result: Array = (sums.sum(0) if runs > 1 else sums[0]).astype(dy.dtype, copy=False)
    return result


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


class Kind(NamedTuple):
    """The parts that differ between dense and depthwise convolution. All arrays have channels last."""

    outputs: Callable[[int | None, int | None], int | None]  # Output channels, from the filter's last two sizes.
    forward: Callable[[Windows, Array, Array], Array]
    to_filter: Callable[[Windows, Array, Array], Array]
    to_tap: Callable[[Array, Array], Any]  # The output's gradient through one [in, out] element of the filter.
    as_dense: Callable[[Array], Array]  # For the samples: a dense filter with the same effect.


DENSE = Kind(
    lambda channels, outputs: outputs,
    _dense,
    _dense_to_filter,
    lambda dy, tap: np.dot(_matrix(dy), tap.T),
    lambda filters: filters,
)
DEPTHWISE = Kind(
    lambda channels, each: None if channels is None or each is None else channels * each,
    _depthwise,
    _depthwise_to_filter,
    lambda dy, tap: np.einsum("nhwcm,cm->nhwc", _by_channel(dy, len(tap)), tap),
    lambda w: np.einsum("ijcm,cd->ijcdm", w, np.eye(w.shape[2])).reshape(*w.shape[:3], -1),
)


def _split(x: Array, groups: int) -> Iterable[Array]:
    return [x] if groups == 1 else map(np.ascontiguousarray, np.split(x, groups, -1))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)


def _in_groups(windows: Windows, filters: Sequence[int], *arrays: Array) -> Iterator[tuple[Array, ...]]:
    """For each group, its part of the last axis of each array."""
    groups = windows.channels // filters[-2] if filters[-2] else 1
    return zip(*(_split(x, groups) for x in arrays), strict=True)


def _simplest(kind: Kind, windows: Windows, filters: tuple[int, ...]) -> tuple[Kind, tuple[int, ...]]:
    """Groups of one channel each are a depthwise convolution, whose filter has another shape."""
    if kind is DENSE and len(filters) == 4 and filters[2] == 1 < windows.channels:
        return DEPTHWISE, (*filters[:2], windows.channels, filters[3] // windows.channels)
    return kind, filters


def convolved(kind: Kind, windows: Windows, images: Array, filters: Array) -> Array:
    kind, shape = _simplest(kind, windows, filters.shape)
    groups = _in_groups(windows, shape, windows.padded(images), filters.reshape(shape))
    return windows.from_channels_last(_joined([kind.forward(windows, *group) for group in groups]))


def _turned(filters: Array, groups: int) -> Array:
    """The dense filter that carries gradients from the outputs back to the inputs."""
    flipped = np.flip(filters, tuple(range(filters.ndim - 2)))
    return np.ascontiguousarray(_joined([part.mT for part in _split(flipped, groups)]))


def to_images(kind: Kind, windows: Windows, filters: Array, dy: Array) -> Array:
    if filters.size and (back := windows.backwards(dy.shape)):
        dense = filters if kind is DENSE else filters.reshape(*filters.shape[:2], 1, -1)
        return convolved(DENSE, back, dy, _turned(dense, windows.channels // dense.shape[-2]))
    kind, shape = _simplest(kind, windows, filters.shape)
    canvases = []
    for w, part in _in_groups(windows, shape, filters.reshape(shape), windows.to_channels_last(dy)):
        part, dx = np.ascontiguousarray(part), windows.canvas(dy.dtype, 0, windows.batch, shape[-2])
        for under, tap in zip(windows.taps(dx), np.ndindex(shape[:-2]), strict=True):
            under += kind.to_tap(part, w[tap]).reshape(under.shape)
        canvases.append(dx)
    return windows.cropped(_joined(canvases))


def to_filter(kind: Kind, windows: Windows, images: Array, filters: tuple[int, ...], dy: Array) -> Array:
    kind, shape = _simplest(kind, windows, filters)
    groups = _in_groups(windows, shape, windows.padded(images), windows.to_channels_last(dy))
    return _joined([kind.to_filter(windows, *group) for group in groups]).reshape(filters)
