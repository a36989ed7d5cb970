"""Reductions that skip NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import run, tensor
from eagerly._numpy.table import FUNCTIONS, cast, require, stands_for
from eagerly_core import dtypes
from eagerly_core.ops.floats import WIDER


def _filled(a: Any, value: float) -> Any:
    x = tensor(a)
    return eg.where(eg.isnan(x), value, x) if x.dtype in dtypes.INEXACT else x


def _with_neutral(plain: Any, neutral: int) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, **how: plain(_filled(a, neutral), axis, dtype, **how)


def _extreme(plain: Any, worst: float) -> Callable[..., Any]:
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        x, how = tensor(a), {"axis": axis, "keepdims": keepdims}
        if x.dtype in dtypes.TIME:
            return _extreme_time(x, plain, how)
        found = plain(_filled(x, worst), **how)
        return eg.where(eg.all(eg.isnan(x), **how), eg.nan, found) if x.dtype in dtypes.FLOAT else found

    return extreme


def _extreme_time(x: Any, plain: Any, how: dict[str, Any]) -> Any:
    """As a count, NaT is the least of all."""
    latest = cast(eg.max(cast(x, dtypes.int64), axis=how["axis"], keepdims=True), x.dtype)
    return plain(eg.where(eg.isnan(x), latest, x), **how)


def _position(plain: Any, worst: float) -> Callable[..., Any]:
    def position(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        x = tensor(a)
        found = plain(_filled(x, worst), axis=axis, keepdims=keepdims)
        if x.dtype not in dtypes.FLOAT:
            return found
        return run("_Unless", found, eg.all(eg.isnan(x), axis=axis), message="a slice holds nothing but NaN")

    return position


def _mean_of_known(x: Any, missing: Any, ddof: float = 0, **how: Any) -> Any:
    count = eg.count_nonzero(~missing, **how)
    count = cast(eg.maximum(cast(count, dtypes.float64) - ddof, 0), eg.finfo(x.dtype).dtype)
    total = eg.sum(eg.where(missing, 0, x), **how)
    # Dividing by zero would put NaN in the gradients of other slices too.
    return eg.where(count > 0, total / eg.where(count > 0, count, 1), eg.nan)


@stands_for(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = cast(tensor(a), dtype)
    if x.dtype not in dtypes.INEXACT:
        return np.mean(x, axis, keepdims=keepdims)
    return cast(_mean_of_known(cast(x, WIDER.get(x.dtype)), eg.isnan(x), axis=axis, keepdims=keepdims), x.dtype)


def _spread(plain: Any, finish: Callable[[Any], Any]) -> Callable[..., Any]:
    def spread(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
        x = cast(tensor(a), dtype)
        require(x.dtype not in dtypes.COMPLEX)
        if x.dtype not in dtypes.FLOAT:
            return plain(x, axis, ddof=ddof, keepdims=keepdims)
        wide, missing = cast(x, WIDER.get(x.dtype)), eg.isnan(x)
        deviations = eg.where(missing, 0, wide - _mean_of_known(wide, missing, axis=axis, keepdims=True))
        return cast(finish(_mean_of_known(deviations**2, missing, ddof, axis=axis, keepdims=keepdims)), x.dtype)

    return spread


FUNCTIONS |= {
    np.nansum: _with_neutral(np.sum, 0),
    np.nanprod: _with_neutral(np.prod, 1),
    np.nancumsum: _with_neutral(np.cumsum, 0),
    np.nancumprod: _with_neutral(np.cumprod, 1),
    np.nanmax: _extreme(eg.max, -eg.inf),
    np.nanmin: _extreme(eg.min, eg.inf),
    np.nanargmax: _position(eg.argmax, -eg.inf),
    np.nanargmin: _position(eg.argmin, eg.inf),
    np.nanvar: _spread(np.var, lambda variance: variance),
    np.nanstd: _spread(np.std, eg.sqrt),
}
