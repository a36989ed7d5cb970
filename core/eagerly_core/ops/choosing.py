"""`np.where` without its branch, which the processor mispredicts wherever the condition follows the data."""

import numpy as np

from eagerly_core.dtypes import Array

_FEWEST = 1 << 12
_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def where(condition: Array, t: Array, e: Array) -> Array:
    """`t` and `e` have one dtype."""
    if condition.size < _FEWEST or t.dtype.hasobject or (bits := _BITS.get(t.dtype.itemsize)) is None:
        return np.where(condition, t, e)
    result: Array = (t.view(bits) ^ e.view(bits)) * condition
    result ^= e.view(bits)
    return result.view(t.dtype)
