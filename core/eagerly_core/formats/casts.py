"""Casts that may round a float, but never change what a number is."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError


def cast(values: Array, dtype: DType, where: Callable[[tuple[int, ...]], str], exact: bool = False) -> Array:
    """`where` describes the element at an index, for the error about one that `dtype` cannot hold.

    With `exact`, as when the user has not chosen the dtype, no integer may be rounded to a float either.
    """
    if values.dtype == dtype:
        return values
    if values.dtype.kind in "SU" and dtype == dtypes.string:
        return dtypes.to_array(values)
    lossy_kind = values.dtype.kind == "c" and dtype.kind != "c"
    if dtypes.TIME & {values.dtype, dtype} and dtype not in dtypes.INTEGER:
        lossy_kind = values.dtype.kind != dtype.kind
    if values.dtype.kind in "OSU" or dtype == dtypes.string or lossy_kind:
        held = "text" if values.dtype.kind in "OSU" else values.dtype.name
        raise InvalidArgumentError(f"{where((0,) * values.ndim)} is {held}, and cannot be read as {dtypes.name(dtype)}")
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if dtype in dtypes.INEXACT:
            wrong = np.isinf(result) & ~np.isinf(values)
            if exact and values.dtype in dtypes.INTEGER:
                # The largest integers round up, out of their dtype, and what they cast back to is undefined.
                changed = (result.astype(values.dtype) != values) | (result >= float(np.iinfo(values.dtype).max + 1))
                for index in map(tuple, np.argwhere(changed)):
                    raise rounded(where(index), values[index], dtype)
        elif values.dtype in dtypes.TIME:
            wrong = (result.astype(values.dtype) != values) & ~np.isnat(values)
        else:
            wrong = (result != values) | (result.astype(values.dtype) != values)
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0]))
        raise InvalidArgumentError(
            f"{where(index)}: {values[index]} does not fit in {dtypes.name(dtype)}; pass a wider dtype="
        )
    return result


def rounded(where: str, integer: object, dtype: DType) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{where}: {dtypes.name(dtype)} would round {integer!s:.80}; load such columns apart, with columns= and an "
        "integer dtype=, or pass a float as dtype= to accept that"
    )


def cast_decimals(values: Array, dtype: DType, where: Callable[[tuple[int, ...]], str], exact: bool) -> Array:
    """`cast` for a vector of `decimal.Decimal`s, which reach an integer dtype without passing through a float."""
    if dtype not in dtypes.INTEGER:
        for at, value in enumerate(values if exact else ()):
            if value == int(value) != float(value):
                raise rounded(where((at,)), value, dtype)
        return cast(values.astype(np.float64), dtype, where)
    limits = np.iinfo(dtype)
    for at, value in enumerate(values):
        if value != int(value) or not limits.min <= value <= limits.max:
            raise InvalidArgumentError(f"{where((at,))}: {value} does not fit in {dtype}; pass a wider dtype=")
    return np.array(list(map(int, values)), dtype)


def exact_array(value: Any) -> Array:
    """As `dtypes.to_array`, but Python's floats take 64 bits if the default dtype would round them."""
    array = dtypes.to_array(value)
    if array.dtype not in dtypes.INEXACT or isinstance(value, np.ndarray | np.generic):
        return array
    wide = dtypes.to_array(value, dtypes.complex128 if array.dtype in dtypes.COMPLEX else dtypes.float64)
    return array if np.array_equal(array, wide, equal_nan=True) else wide
