"""Quantiles, weighted means and covariances."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly import linalg
from eagerly._math.arguments import run
from eagerly._numpy.table import FUNCTIONS, array, axes_of, cast, check, inexact, require, stands_for, vector
from eagerly._operands import holds_tensors
from eagerly_core import dtypes

# Each method moves the place of a quantile, which in general lies between two of the sorted elements.
_METHODS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda place: place,
    "lower": eg.floor,
    "higher": eg.ceil,
    "nearest": eg.round,
    "midpoint": lambda place: (eg.floor(place) + eg.ceil(place)) / 2,
}


def _at_fractions(x: Any, fractions: Any, axes: tuple[int, ...], method: str, skips_nan: bool) -> Any:
    """The quantiles in float64, or as they are if none is between elements. They are along a new last axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    require(count > 0 and x.dtype in dtypes.REAL)
    rows = eg.reshape(eg.permute_dims(x, (*kept, *axes)), (*(x.shape[axis] for axis in kept), count))
    rows, is_float = eg.sort(rows, stable=False), x.dtype in dtypes.FLOAT
    if skips_nan := skips_nan and is_float:  # NaN is sorted last.
        place = fractions * eg.maximum(eg.count_nonzero(~eg.isnan(rows), axis=-1, keepdims=True) - 1, 0)
    else:
        place = fractions * (count - 1)
    place, take = _METHODS[method](place), eg.take_along_axis if skips_nan else eg.take
    found = take(rows, cast(eg.floor(place), dtypes.int64), axis=-1)
    if method in ("linear", "midpoint"):
        low, high = (cast(each, float) for each in (found, take(rows, cast(eg.ceil(place), dtypes.int64), axis=-1)))
        share, gap = place - eg.floor(place), eg.where(low == high, 0, high - low)
        found = eg.where(share < 0.5, low + gap * share, high - gap * (1 - share))
        found = eg.where(eg.isinf(gap), low + high, found)
    return eg.where(eg.isnan(rows[..., -1:]), eg.nan, found) if is_float and not skips_nan else found


def _quantiles(numpys: Any, whole: int, skips_nan: bool) -> Callable[..., Any]:
    def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
        x, asked = array(a), array(q)
        require(method in _METHODS and x.dtype in dtypes.REAL)
        # NumPy's own function checks the arguments, and tells the dtype.
        sample = np.zeros(1, asked.dtype) if holds_tensors(q) else q
        dtype, axes = numpys(np.zeros(1, x.dtype), sample, method=method).dtype, axes_of(x, axis)
        fractions = cast(vector(asked), float) / whole
        if holds_tensors(q):
            wrong = ~((fractions >= 0) & (fractions <= 1))
            fractions = run("_Unless", fractions, wrong, message=f"q must be in the range [0, {whole}]")
        found = eg.moveaxis(_at_fractions(x, fractions, axes, method, skips_nan), -1, 0)
        sizes = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
        return cast(eg.reshape(found, (*asked.shape, *sizes)), dtype)

    return quantile


FUNCTIONS |= {
    np.quantile: _quantiles(np.quantile, 1, False),
    np.percentile: _quantiles(np.percentile, 100, False),
    np.nanquantile: _quantiles(np.nanquantile, 1, True),
    np.nanpercentile: _quantiles(np.nanpercentile, 100, True),
    np.nanmedian: lambda a, axis=None, *, keepdims=False: np.nanquantile(a, 0.5, axis, keepdims=keepdims),
}


@stands_for(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x = inexact(a)
    axes = axes_of(x, axis)
    sizes = tuple(x.shape[each] for each in axes)
    if weights is None:
        mean = eg.mean(x, axis=axes, keepdims=keepdims)
        return (mean, eg.full_like(mean, math.prod(sizes))) if returned else mean
    w = array(weights)
    if w.shape != x.shape:
        check(axis is not None and w.shape == sizes, f"weights of shape {w.shape} do not fit {x.shape}, axis {axis}")
        w = eg.permute_dims(w, np.argsort(axes).tolist())
        w = eg.expand_dims(w, [each for each in range(x.ndim) if each not in axes])
    w = cast(w, np.result_type(x.dtype, w.dtype))
    total = eg.sum(w, axis=axes, keepdims=keepdims)
    total = run("_Unless", total, total == 0, message="the weights sum to zero")
    mean = eg.sum(x * w, axis=axes, keepdims=keepdims) / total
    return (mean, eg.zeros_like(mean) + total) if returned else mean


@stands_for(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [array(each) for each in (m, y) if each is not None]
    check(all(each.ndim <= 2 for each in given), "the observations must be vectors or matrices")
    dtype = np.result_type(*given, dtypes.float64) if dtype is None else dtype
    columns = [eg.reshape(each, (-1, 1)) if each.ndim < 2 else each.T if rowvar else each for each in given]
    x = cast(columns[0] if y is None else eg.concat(columns, axis=1), dtype)
    ddof = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        x = x - eg.mean(x, axis=0)
        return np.squeeze(x.T @ np.conj(x) / max(len(x) - ddof, 0))
    counts, trust = (1.0 if each is None else cast(array(each), float) for each in (fweights, aweights))
    w = array(counts * trust)
    w = run("_Unless", w, w < 0, message="weights cannot be negative")
    x = x - _average(x, 0, w)
    freedom = eg.maximum(eg.sum(w) - ddof * eg.sum(w * trust) / eg.sum(w), 0)
    return cast(np.squeeze(x.T @ np.conj(x * w[:, None]) / freedom), dtype)


@stands_for(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = eg.sqrt(eg.real(linalg.diagonal(covariance)))
    found = covariance / spread[:, None] / spread
    return found if found.dtype in dtypes.COMPLEX else eg.clip(found, -1, 1)
