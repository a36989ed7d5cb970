"""NumPy's ufuncs, as eagerly's elementwise functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import tensor
from eagerly._numpy import scatters
from eagerly._numpy.reductions import running
from eagerly._numpy.table import cast
from eagerly._operands import as_float, is_bool
from eagerly._tensor import Tensor
from eagerly_core import dtypes


def floating(x: Any) -> Tensor:
    return Tensor(as_float(tensor(x)._value))


def _truth(x: Any) -> Tensor:
    return eg.astype(x, dtypes.bool_, copy=False)


def _ignoring_nan(choose: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: eg.where(eg.not_equal(a, a), b, eg.where(eg.not_equal(b, b), a, choose(a, b)))


def _also_of_bools(ours: Any, logical: Any) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: (logical if is_bool(a) and is_bool(b) else ours)(a, b)


def _modf(x: Any) -> tuple[Tensor, Tensor]:
    whole = eg.trunc(x := floating(x))
    return eg.copysign(eg.where(eg.isinf(x), 0, x - whole), x), whole


def _cbrt(x: Any) -> Tensor:
    """A step of Newton's method mends the power's rounding, so that the root of 27 is 3."""
    root = eg.copysign(eg.abs(x := floating(x)) ** (1 / 3), x)
    return eg.where(eg.isfinite(x) & (x != 0), root - (root - x / (root * root)) / 3, x)


def _fmod(a: Any, b: Any) -> Any:
    """Unlike `remainder`, it has the sign of `a`."""
    return eg.sign(a) * eg.remainder(eg.abs(a), abs(b) if isinstance(b, int | float) else eg.abs(b))


# NumPy has these under the standard's names too, as the same ufuncs.
_SAME = """bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil conj
copysign divide equal floor floor_divide greater greater_equal hypot atan2 isfinite isinf isnan less less_equal
logaddexp matmul negative nextafter not_equal positive pow reciprocal remainder sign signbit
square subtract trunc vecdot"""
_OF_FLOATS = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 sin sinh sqrt tan tanh"

_UFUNCS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(eg, name) for name in _SAME.split()},
    **{getattr(np, name): (lambda f: lambda x: f(floating(x)))(getattr(eg, name)) for name in _OF_FLOATS.split()},
    np.logical_and: lambda a, b: eg.logical_and(_truth(a), _truth(b)),
    np.logical_or: lambda a, b: eg.logical_or(_truth(a), _truth(b)),
    np.logical_xor: lambda a, b: eg.logical_xor(_truth(a), _truth(b)),
    np.logical_not: lambda x: eg.logical_not(_truth(x)),
    np.add: _also_of_bools(eg.add, eg.logical_or),
    np.maximum: _also_of_bools(eg.maximum, eg.logical_or),
    np.multiply: _also_of_bools(eg.multiply, eg.logical_and),
    np.minimum: _also_of_bools(eg.minimum, eg.logical_and),
    np.abs: lambda x: eg.asarray(x, copy=True) if is_bool(x) else eg.abs(x),
    np.cbrt: _cbrt,
    np.modf: _modf,
    np.fmod: _fmod,
    np.fabs: lambda x: eg.abs(floating(x)),
    np.rint: lambda x: eg.round(floating(x)),
    np.exp2: lambda x: 2.0 ** floating(x),
    np.isnat: lambda x: x != x,
    np.float_power: lambda a, b: eg.pow(eg.astype(a, np.result_type(tensor(a), tensor(b), float)), b),
    np.heaviside: lambda x, at_zero: eg.where(eg.equal(x, 0), at_zero, (eg.sign(floating(x)) + 1) / 2),
    np.fmax: _ignoring_nan(eg.maximum),
    np.fmin: _ignoring_nan(eg.minimum),
    np.divmod: lambda a, b: (eg.floor_divide(a, b), eg.remainder(a, b)),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: floating(x) * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: floating(x) * (180 / math.pi)),
}
_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min, np.fmax: np.nanmax,
    np.fmin: np.nanmin, np.logical_and: np.all, np.logical_or: np.any,
}  # fmt: skip
_SCANS: dict[Any, Callable[..., Any]] = {np.add: eg.cumulative_sum, np.multiply: eg.cumulative_prod}


@functools.cache
def ufunc_method(ufunc: np.ufunc, method: str) -> Callable[..., Any] | None:
    """What stands for a call of the ufunc, or of a method such as `reduce`. None if nothing does."""
    if method == "reduce" and ufunc in _REDUCTIONS:
        return functools.partial(_reduce, _REDUCTIONS[ufunc])
    if method == "accumulate" and ufunc in _SCANS:
        return lambda x, axis=0: _SCANS[ufunc](x, axis=axis)
    if method == "accumulate" and ufunc in _REDUCTIONS:
        return functools.partial(running, ufunc)
    if method in ("at", "reduceat") and ufunc in (np.add, np.subtract, np.maximum, np.minimum):
        return functools.partial(getattr(scatters, method), ufunc)
    if method == "outer" and ufunc in _UFUNCS:
        return lambda a, b: _UFUNCS[ufunc](tensor(a)[(..., *[None] * np.ndim(b))], b)
    return _UFUNCS.get(ufunc) if method == "__call__" else None


def _reduce(function: Callable[..., Any], x: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
    return function(cast(x, dtype), axis=axis, **options | ({"dtype": dtype} if function in (np.sum, np.prod) else {}))
