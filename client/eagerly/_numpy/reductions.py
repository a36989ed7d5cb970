"""Reductions and running totals, with NumPy's `where` and `initial`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import tensor
from eagerly._numpy.table import FUNCTIONS, along, array, averaged, cast, check, part, require, stands_for
from eagerly_core import dtypes
from eagerly_core.ops.floats import WIDER


def _plain(ours: Any) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: ours(a, axis=axis, keepdims=keepdims)


def _chosen(x: Any, where: Any, neutral: Any) -> Any:
    return x if where is True else eg.where(where, x, np.asarray(neutral).astype(x.dtype))


def _total(ours: Any, combine: Any, neutral: int) -> Callable[..., Any]:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        found = ours(_chosen(tensor(a), where, neutral), axis=axis, dtype=dtype, keepdims=keepdims)
        return found if initial is None else combine(found, cast(array(initial), found.dtype))

    return total


def _extreme(ours: Any, combine: Any, of_bools: Any) -> Callable[..., Any]:
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Any:
        x = tensor(a)
        check(where is True or initial is not None, "with `where`, it needs an `initial` value")
        require(initial is None or (x.size != 0 and np.isscalar(initial)))
        found = (of_bools if x.dtype == dtypes.bool_ else ours)(
            _chosen(x, where, initial), axis=axis, keepdims=keepdims
        )
        return found if initial is None else combine(found, np.asarray(initial).astype(x.dtype))

    return extreme


@stands_for(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    x = averaged(cast(a, dtype))
    if where is True:
        return eg.mean(x, axis=axis, keepdims=keepdims)
    count = eg.count_nonzero(eg.broadcast_to(where, array(x).shape), axis=axis, keepdims=keepdims)
    wide = cast(eg.where(where, x, 0), WIDER.get(x.dtype))
    return cast(eg.sum(wide, axis=axis, keepdims=keepdims) / count, x.dtype)


def _spread(ours: Any, combine: Any) -> Callable[..., Any]:
    def spread(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
    ) -> Any:
        x, how = averaged(cast(a, dtype)), {"axis": axis, "correction": ddof or correction, "keepdims": keepdims}
        return (
            combine(ours(eg.real(x), **how), ours(eg.imag(x), **how)) if x.dtype in dtypes.COMPLEX else ours(x, **how)
        )

    return spread


def _scan(ours: Any) -> Callable[..., Any]:
    def scan(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        x, axis = along(a, axis)
        return ours(x, axis=axis, dtype=dtype)

    return scan


def running(combine: Any, a: Any, axis: int = 0) -> Any:
    """A running maximum or the like. Each step doubles how far back an element has looked."""
    x, axis = along(eg.asarray(array(a), copy=True), axis)
    for power in range(max(x.shape[axis] - 1, 0).bit_length()):
        reach = 1 << power
        x = combine(eg.concat([part(x, axis, 0, reach), part(x, axis, 0, -reach)], axis=axis), x)
    return x


FUNCTIONS |= {
    **{getattr(np, name): _plain(getattr(eg, name)) for name in ("all", "any", "argmax", "argmin", "count_nonzero")},
    **dict.fromkeys((np.max, np.amax), _extreme(eg.max, np.maximum, eg.any)),
    **dict.fromkeys((np.min, np.amin), _extreme(eg.min, np.minimum, eg.all)),
    np.median: _plain(lambda a, **how: eg.median(averaged(a), **how)),
    np.ptp: _plain(lambda a, **how: eg.max(a, **how) - eg.min(a, **how)),
    np.sum: _total(eg.sum, eg.add, 0),
    np.prod: _total(eg.prod, eg.multiply, 1),
    np.var: _spread(eg.var, eg.add),
    np.std: _spread(eg.std, eg.hypot),
    np.cumsum: _scan(eg.cumulative_sum),
    np.cumprod: _scan(eg.cumulative_prod),
}
