"""Host data as the operand of an op."""

import functools
from typing import Any

import numpy as np

from eagerly._runtime.backend import Value
from eagerly._runtime.local import LITERALS
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import spec_of


class Constant(Value):
    """A scalar or a tuple of ints that has been seen before, so a backend may keep its copy."""

    __slots__ = ()


def literal(value: Any, dtype: DType | None = None, static: bool = False) -> Value:
    """Python data takes `dtype`, if given; NumPy data keeps its own and is snapshotted.

    A static literal shows its elements to shape rules.
    """
    kind: Any = type(value)
    if kind is float:
        # Zero is told from minus zero by its text, since the two are equal as keys.
        return _constant(value or repr(value), kind, dtype, static)
    if kind is int or kind is bool:
        return _constant(value, kind, dtype, static)
    if static and (kind is tuple or kind is list) and all(type(item) is int for item in value):
        return _constant(tuple(value), tuple, dtypes.int64 if dtype is None else dtype, static)
    if dtype in dtypes.INEXACT and (kind is np.float64 or (kind is np.complex128 and dtype in dtypes.COMPLEX)):
        return literal(value.item(), dtype, static)
    array = dtypes.to_array(value).copy() if isinstance(value, np.ndarray | np.generic) else _python_array(value, dtype)
    made = Value(spec_of(array, static), LITERALS, array)
    # NumPy's float64 scalars are Python floats too, and are what `np.sqrt(64)` gives.
    made.weak = array.dtype in dtypes.DOUBLE and (
        isinstance(value, float | complex) or (dtype is None and not dtypes.carries_dtype(value))
    )
    return made


@functools.lru_cache(maxsize=1024)
def _constant(value: Any, kind: type, dtype: DType | None, static: bool) -> Value:
    array = _python_array(float(value) if kind is float else value, dtype)
    array.flags.writeable = False
    constant = Constant(spec_of(array, static), LITERALS, array)
    constant.weak = dtype is None and array.dtype in dtypes.DOUBLE
    return constant


def _python_array(value: Any, dtype: DType | None) -> dtypes.Array:
    with np.errstate(over="ignore"):
        if dtype is not None and dtype not in dtypes.INEXACT:
            plain = dtypes.to_array(value)
            if plain.size and plain.dtype in dtypes.INEXACT:
                raise InvalidArgumentError(f"{value!r:.80} is not {dtypes.name(dtype)}; cast one side first")
        return dtypes.to_array(value, dtype).copy()
