"""Counting values in bins."""

import math
import operator
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import run
from eagerly._numpy.table import array, beside, cast, check, lying_along, require, stands_for, vector
from eagerly_core import dtypes


def _edges(x: Any, bins: Any, span: Any) -> Any:
    require(not isinstance(bins, str) and x.dtype in dtypes.REAL)
    if np.ndim(bins):
        edges = array(bins)
        check(edges.ndim == 1 and edges.size > 1, "bins must be a number, or a vector of at least two edges")
        return beside(run("_Unless", edges, edges[:-1] > edges[1:], message="the bins' edges must rise"), x)
    check((count := operator.index(bins)) > 0, f"bins must be positive, not {count}")
    dtype = x.dtype if x.dtype in dtypes.FLOAT else dtypes.float64
    if span is None and x.size:
        low, high = (cast(extreme(x), dtype) for extreme in (eg.min, eg.max))
    else:
        low, high = (cast(array(end), float) for end in ((0, 1) if span is None else span))
    is_sound = eg.isfinite(low) & eg.isfinite(high) & (low <= high)
    margin = cast(run("_Unless", low == high, ~is_sound, message="the range must be finite, and rise"), low.dtype) / 2
    low, high = low - margin, high + margin
    inner = eg.arange(count, dtype=low.dtype) * ((high - low) / count) + low
    return beside(cast(eg.concat([inner, high[None]]), dtype), x)


def _counts(columns: list[Any], edges: list[Any], density: Any, weights: Any) -> Any:
    """Each axis has a bin at either end for what lies outside, NaN included."""
    sizes, cell = [len(each) + 1 for each in edges], None
    for x, own, size in zip(columns, edges, sizes, strict=True):
        # The last bin includes its upper edge.
        place = eg.where(x == own[-1], size - 2, eg.searchsorted(own, x, side="right"))
        cell = place if cell is None else cell * size + place
    w = None if weights is None else vector(weights)
    counts = eg.reshape(eg.bincount(cell, w, math.prod(sizes)), sizes)[(slice(1, -1),) * len(sizes)]
    if not density:
        return counts if w is None else cast(counts, w.dtype)
    counts = cast(counts, float) / eg.sum(counts)
    for axis, own in enumerate(edges):
        counts = counts / lying_along(eg.diff(own), axis, len(edges))
    return counts


@stands_for(np.histogram_bin_edges)
def _bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Any:
    return _edges(array(a), bins, range)


@stands_for(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    check(weights is None or np.shape(weights) == np.shape(a), "the weights must have the shape of the values")
    edges = _edges(x := vector(a), bins, range)
    return _counts([x], [edges], density, weights), edges


@stands_for(np.histogramdd)
def _histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(sample, list | tuple):
        columns = list(map(array, sample))
    else:
        columns = [array(sample)] if sample.ndim == 1 else list(eg.unstack(sample, axis=1))
    each_bins = bins if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(columns)
    spans = [None] * len(columns) if range is None else range
    check(len(each_bins) == len(spans) == len(columns), f"bins and range need an entry for each of {len(columns)} axes")
    edges = [_edges(*each) for each in zip(columns, each_bins, spans, strict=True)]
    return cast(_counts(columns, edges, density, weights), float), edges


@stands_for(np.histogram2d)
def _histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    is_pair = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) == 2
    counts, edges = _histogramdd([x, y], bins if is_pair else [bins, bins], range, density, weights)
    return counts, *edges


@stands_for(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = array(bins)
    check(edges.ndim == 1, "bins must be a vector")
    falls = eg.any(edges[:-1] > edges[1:])
    wrong = falls & eg.any(edges[:-1] < edges[1:])
    rising = run("_Unless", eg.sort(edges), wrong, message="bins must only rise or only fall")
    place = eg.searchsorted(rising, array(x), side="left" if right else "right")
    return eg.where(falls, len(edges) - place, place)
