"""Margins, sliding windows and convolutions."""

from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import integers, run
from eagerly._numpy.table import array, cast, check, part, read_only, require, stands_for
from eagerly._operands import holds_tensors
from eagerly_core import dtypes
from eagerly_core.specs import normalize_axis

_STATISTICS: dict[str, Any] = {"maximum": eg.max, "minimum": eg.min, "mean": eg.mean, "median": eg.median}
_COPYING = ("edge", "reflect", "symmetric", "wrap")
# A convolution multiplies about this many elements of its windows at a time.
_AT_ONCE = 1 << 22


def _pairs(given: Any, rank: int) -> Any:
    return np.broadcast_to(given, (rank, 2))


def _margins(x: Any, axis: int, widths: Any, mode: str, fill: Any) -> list[Any]:
    """What goes before `x` along an axis, and what after."""
    length = x.shape[axis]
    check(length > 0 or mode == "constant", f"axis {axis} is empty, so only the mode 'constant' can pad it")
    if mode in _COPYING:
        outside = np.arange(-widths[0], 0), length + np.arange(widths[1])
        return [eg.take(x, _source(places, length, mode), axis=axis) for places in outside]
    if mode in _STATISTICS:
        value = _STATISTICS[mode](x, axis=axis, keepdims=True)
        fill = [cast(value if x.dtype in dtypes.INEXACT else eg.round(value), x.dtype)] * 2
    shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
    return [eg.broadcast_to(*pair) for pair in zip(fill, shapes, strict=True)]


def _source(places: Any, length: int, mode: str) -> Any:
    """The position that a place outside an axis copies."""
    if mode == "edge" or length == 1:
        return places.clip(0, length - 1)
    if mode == "wrap":
        return places % length
    period = 2 * length - 2 * (mode == "reflect")
    return np.minimum(places % period, period - (mode == "symmetric") - places % period)


@stands_for(np.pad)
def _pad(a: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    require(mode in ("constant", *_COPYING, *_STATISTICS) and not holds_tensors(constant_values))
    x = array(a)
    require(x.ndim > 0 and not isinstance(pad_width, dict))
    widths, fills = _pairs(pad_width, x.ndim), _pairs(constant_values, x.ndim).astype(x.dtype)
    check(widths.dtype.kind in "iu" and widths.min() >= 0, "pad_width must hold ints that are not negative")
    if mode == "constant" and x.dtype in dtypes.NUMERIC | {dtypes.bool_} and len(np.unique(fills)) == 1:
        return run("PadV2", x, widths.astype(int), np.asarray(fills[0, 0]))
    for axis in np.flatnonzero(widths.any(1)).tolist():
        before, after = _margins(x, axis, widths[axis].tolist(), mode, list(map(np.asarray, fills[axis])))
        x = eg.concat([before, x, after], axis=axis)
    return eg.asarray(x, copy=True)


@stands_for(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, sizes = array(x), integers(window_shape, "a window's size")
    axes = range(x.ndim) if axis is None else integers(axis, "an axis")
    check(len(sizes) == len(axes), f"window_shape has {len(sizes)} sizes, for {len(axes)} axes")
    for each, size in zip([normalize_axis(each, x.ndim) for each in axes], sizes, strict=True):
        x = run("_Windows", x, axis=each, size=size)
    return read_only(x)


def _vectors(a: Any, v: Any) -> list[Any]:
    pair = [np.atleast_1d(array(each)) for each in (a, v)]
    check(all(each.ndim == 1 and each.size for each in pair), "both inputs must be vectors that are not empty")
    return [cast(each, np.result_type(*pair)) for each in pair]


def _slid(a: Any, v: Any, mode: str) -> Any:
    """The products of the longer vector's windows with the shorter one."""
    size = len(v)
    margins = {"valid": 0, "same": (size // 2, (size - 1) // 2), "full": size - 1}
    check(mode in margins, f"mode is 'full', 'same' or 'valid', not {mode!r}")
    windows = _windows(_pad(a, margins[mode]), size)
    step = max(_AT_ONCE // len(windows), 4)
    total = None
    for start in range(0, size, step):
        product = part(windows, 1, start, start + step) @ v[start : start + step]
        total = product if total is None else total + product
    return total


@stands_for(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    longer, shorter = sorted(_vectors(a, v), key=len, reverse=True)
    return _slid(longer, shorter[::-1], mode)


@stands_for(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _vectors(a, v)
    return _slid(a, np.conj(v), mode) if len(a) >= len(v) else _slid(np.conj(v), a, mode)[::-1]
