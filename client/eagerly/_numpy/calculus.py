"""Differences, integrals, interpolation and polynomials."""

from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly import linalg
from eagerly._numpy.table import array, axes_of, cast, check, inexact, lying_along, part, require, stands_for, vector
from eagerly_core import dtypes
from eagerly_core.specs import normalize_axis


@stands_for(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x = a
    if prepend is not None or append is not None:
        axis = normalize_axis(axis, np.ndim(a))
        edge = [1 if at == axis else size for at, size in enumerate(np.shape(a))]
        parts = [array(each) for each in (prepend, a, append) if each is not None]
        x = eg.concat([each if each.ndim else eg.broadcast_to(each, edge) for each in parts], axis=axis)
    if x.dtype != dtypes.bool_ or n <= 0:
        return eg.diff(x, n=n, axis=axis)
    for _ in range(n):
        x = part(x, axis, 1) != part(x, axis, 0, -1)
    return x


@stands_for(np.ediff1d)
def _ediff1d(ary: Any) -> Any:
    return eg.diff(vector(ary))


def _slope(x: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """At each point, that of the parabola through it and its neighbours."""
    length, spacing = x.shape[axis], inexact(spacing)
    check(length > edge_order, f"axis {axis} needs at least {edge_order + 1} elements")
    check(spacing.shape in ((), (length,)), f"a spacing is a number, or {length} coordinates")
    steps = lying_along(eg.diff(spacing), axis, x.ndim) if spacing.ndim else cast(spacing, eg.finfo(x.dtype).dtype)
    slopes = eg.diff(x, axis=axis) / steps
    before, after = (part(steps, axis, 0, -1), part(steps, axis, 1)) if spacing.ndim else (steps, steps)
    bend = eg.diff(slopes, axis=axis) / (before + after)
    first, last = part(slopes, axis, 0, 1), part(slopes, axis, -1)
    if edge_order == 2:
        first = first - part(bend, axis, 0, 1) * (part(steps, axis, 0, 1) if spacing.ndim else steps)
        last = last + part(bend, axis, -1) * (part(steps, axis, -1) if spacing.ndim else steps)
    inner = (part(x, axis, 2) - part(x, axis, 0, -2)) / (before + after)
    if spacing.ndim:  # With even steps the point itself has no say, even if it is NaN.
        inner = eg.where(eg.all(before == after), inner, part(slopes, axis, 0, -1) + bend * before)
    return cast(eg.concat([first, inner, last], axis=axis), x.dtype)


@stands_for(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    require(array(f).dtype in dtypes.NUMERIC)
    x = inexact(f)
    axes = axes_of(x, axis)
    if len(spacings) <= 1 and not any(map(np.ndim, spacings)):
        spacings = (spacings or (1.0,)) * len(axes)
    check(len(spacings) == len(axes), f"there are {len(spacings)} spacings for {len(axes)} axes")
    check(edge_order in (1, 2), f"edge_order is 1 or 2, not {edge_order!r}")
    found = tuple(_slope(x, each, spacing, edge_order) for each, spacing in zip(axes, spacings, strict=True))
    return found[0] if len(found) == 1 else found


@stands_for(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = inexact(y)
    if x is not None:
        x = array(x)
        dx = lying_along(eg.diff(x), axis, y.ndim) if x.ndim == 1 else eg.diff(x, axis=axis)
    return eg.sum((part(y, axis, 1) + part(y, axis, 0, -1)) * dx, axis=axis) / 2


@stands_for(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, knots, values = cast(array(x), float), cast(array(xp), float), array(fp)
    check(knots.ndim == 1 and knots.size and knots.shape == values.shape, "xp and fp must be vectors of one length")
    values = cast(values, np.result_type(values.dtype, float))
    gaps = eg.diff(knots)
    slopes = np.pad(eg.diff(values) / eg.where(gaps == 0, 1, gaps), (0, 1))
    segment = eg.maximum(eg.searchsorted(knots, x, side="right") - 1, 0)
    start, base = eg.take(knots, segment), eg.take(values, segment)
    found = eg.where(x == start, base, base + eg.take(slopes, segment) * (x - start))
    found = eg.where(x < knots[0], values[0] if left is None else left, found)
    return eg.where(x > knots[-1], values[-1] if right is None else right, found)


@stands_for(np.unwrap)
def _unwrap(p: Any, *, axis: int = -1, period: float = 2 * np.pi) -> Any:
    require(p.dtype in dtypes.FLOAT)
    steps = _diff(p, axis=axis, prepend=part(p, axis, 0, 1))
    turns = eg.sign(steps) * eg.ceil(eg.abs(steps) / period - 0.5)
    return p - eg.cumulative_sum(turns, axis=axis) * period


@stands_for(np.vander)
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    check(x.ndim == 1, "x must be a vector")
    powers = np.arange(len(x) if N is None else N).astype(np.promote_types(x.dtype, int))
    return x[:, None] ** (powers if increasing else powers[::-1])


@stands_for(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    require(not isinstance(p, np.poly1d))
    x = array(x)
    total = eg.zeros_like(x)
    for coefficient in array(p):
        total = total * x + coefficient
    return total


@stands_for(np.polyfit)
def _polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Any:
    x, y = inexact(x), inexact(y)
    check(deg >= 0, "deg cannot be negative")
    check(x.ndim == 1 and x.size and y.shape[:1] == x.shape, "x must be a vector, with an element for each row of y")
    powers, rcond = _vander(x, int(deg) + 1), len(x) * eg.finfo(x.dtype).eps if rcond is None else rcond
    if w is not None:
        powers, y = (each * lying_along(array(w), 0, each.ndim) for each in (powers, y))
    # Columns of one length are far better conditioned.
    lengths = linalg.vector_norm(powers, axis=0)
    return linalg.lstsq(powers / lengths, y, rcond).solution / lying_along(lengths, 0, y.ndim)
