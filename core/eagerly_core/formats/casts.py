"""Casts that may round a float, but never change what a number is."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError


def cast(values: Array, dtype: DType, where: Callable[[tuple[int, ...]], str]) -> Array:
    """`where` describes the element at an index, for the error about one that `dtype` cannot hold."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind in "SU" and dtype == dtypes.string:
        return dtypes.to_array(values)
    lossy_kind = values.dtype.kind == "c" and dtype.kind != "c"
    if values.dtype.kind in "OSU" or dtype == dtypes.string or lossy_kind:
        held = "text" if values.dtype.kind in "OSU" else values.dtype.name
        raise InvalidArgumentError(f"{where((0,) * values.ndim)} is {held}, and cannot be read as {dtypes.name(dtype)}")
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if dtype in dtypes.INEXACT:
            wrong = np.isinf(result) & ~np.isinf(values)
        else:
            wrong = (result != values) | (result.astype(values.dtype) != values)
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0]))
        raise InvalidArgumentError(
            f"{where(index)}: {values[index]} does not fit in {dtypes.name(dtype)}; pass a wider dtype="
        )
    return result


def exact_array(value: Any) -> Array:
    """As `dtypes.to_array`, but Python's floats take 64 bits if the default dtype would round them."""
    array = dtypes.to_array(value)
    if array.dtype not in dtypes.INEXACT or isinstance(value, np.ndarray | np.generic):
        return array
    wide = dtypes.to_array(value, dtypes.complex128 if array.dtype in dtypes.COMPLEX else dtypes.float64)
    return array if np.array_equal(array, wide, equal_nan=True) else wide
