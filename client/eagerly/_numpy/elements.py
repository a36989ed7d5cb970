"""Elementwise functions that are not ufuncs, and comparisons of whole arrays."""

import math
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._math.arguments import tensor, tensors
from eagerly._numpy.table import FUNCTIONS, array, cast, check, counting, inexact, lying_along, require, stands_for
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand
from eagerly_core import dtypes
from eagerly_core.specs import normalize_axis


def _verdict(truths: Any) -> Any:
    """A bool, as NumPy gives, except in a trace."""
    return eg.all(truths) if SCOPE.get().tracer else bool(eg.all(truths))


@stands_for(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    pair = tensors([each if isinstance(each, int | float) else array(each) for each in (a, b)])
    require(pair[0].dtype not in dtypes.TIME | {dtypes.string})
    a, b = map(inexact, pair)
    close = ((eg.abs(a - b) <= eg.abs(b) * rtol + atol) & eg.isfinite(b)) | (a == b)
    return close | (eg.isnan(a) & eg.isnan(b)) if equal_nan else close


@stands_for(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _verdict(_isclose(a, b, rtol, atol, equal_nan))


@stands_for(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = array(a1), array(a2)
    return a.shape == b.shape and _verdict((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)


@stands_for(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    require(x.dtype not in dtypes.COMPLEX)
    found = eg.asarray(x, copy=True)
    if x.dtype in dtypes.FLOAT:
        most = eg.finfo(x.dtype).max
        found = eg.where(x == math.inf, most if posinf is None else posinf, eg.where(eg.isnan(x), nan, x))
        found = cast(eg.where(x == -math.inf, -most if neginf is None else neginf, found), x.dtype)
    if not copy:
        x[...] = found
    return found if copy else x


@stands_for(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    check(len(condlist) == len(choicelist) > 0, "there must be a choice for each condition, and at least one")
    choices = [each if isinstance(each, int | float | complex) else array(each) for each in (*choicelist, default)]
    dtype = np.result_type(*(getattr(each, "dtype", each) for each in choices))
    *options, found = (cast(array(each), dtype) for each in choices)
    for condition, option in reversed(list(zip(condlist, options, strict=True))):
        found = eg.where(condition, option, found)
    return found


@stands_for(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    positions, *options = eg.broadcast_arrays(array(a), *map(array, choices))
    return eg.take_along_axis(eg.stack(options, axis=-1), cast(positions, int)[..., None])[..., 0]


@stands_for(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    angle = eg.atan2(np.imag(z := inexact(z)), np.real(z))
    return np.degrees(angle) if deg else angle


@stands_for(np.sinc)
def _sinc(x: Any) -> Any:
    angle = inexact(x) * math.pi
    return eg.where(angle == 0, 1, eg.sin(angle) / eg.where(angle == 0, 1, angle))


@stands_for(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    require(np.ndim(start) == np.ndim(stop) == 0)
    ends = [each if isinstance(each, int | float) else inexact(each) for each in (start, stop)]
    return eg.linspace(start, stop, num, endpoint=endpoint, dtype=np.result_type(*ends, 0.0))


@stands_for(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    require(axis is not None)
    key = [lying_along(counting(size, array(arr)), at, arr.ndim) for at, size in enumerate(arr.shape)]
    key[normalize_axis(axis, arr.ndim)] = indices
    arr[tuple(key)] = values


@stands_for(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    require(isinstance(dst, Operand))
    dst[...] = src if where is True else eg.where(where, src, tensor(dst))


@stands_for(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    require(np.shape(values) in ((), a.shape))
    _copyto(a, values, where=cast(array(mask), bool))


FUNCTIONS |= {
    np.isposinf: lambda x: x == math.inf,
    np.isneginf: lambda x: x == -math.inf,
    np.isreal: lambda x: np.imag(x) == 0,
    np.iscomplex: lambda x: np.imag(x) != 0,
    np.fix: lambda x: eg.trunc(x),
}
