"""What floating-point ops share, so that a result that fits its dtype is not lost on the way to it."""

import cmath
import contextvars
import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.ops.registry import Kernel
from eagerly_core.ops.room import room

# The dtype to compute in. Sixteen bits overflow early and round coarsely, and NumPy has no fast loops for them.
WIDER = {dtypes.float16: dtypes.float32, dtypes.bfloat16: dtypes.float32}
DOUBLE = dict.fromkeys([*WIDER, dtypes.float32], dtypes.float64) | {dtypes.complex64: dtypes.complex128}
_LONGER_RANGE = DOUBLE | {dtypes.float64: np.dtype(np.longdouble), dtypes.complex128: np.dtype(np.clongdouble)}
# The rounding errors of a running total grow with its length. These many terms keep five digits in float32.
SHORT = 256
_BLOCK = 32
_add_up: Any = np.add.reduce


def _raising(**errors: Any) -> Callable[[], contextvars.Context]:
    """Makes contexts in which NumPy raises for these errors. That is far cheaper than `np.errstate`.

    Each use needs its own, because only one thread at a time can be in a context.
    """
    context = contextvars.Context()
    context.run(np.seterr, all="ignore", **errors)
    return context.copy


no_overflow, _in_range = _raising(over="raise"), _raising(over="raise", under="raise")


def accumulator(dtype: DType, terms: int) -> DType:
    """The dtype in which to combine so many numbers one after another."""
    return dtype if terms <= 2 else (WIDER if terms <= SHORT else DOUBLE).get(dtype, dtype)


def total(x: Array, axis: int | tuple[int, ...], keepdims: bool = False) -> Any:
    """The sum, at any length and along any axes. It may have a wider dtype than `x`, for the caller to round once."""
    dtype = x.dtype
    try:
        if x.size > SHORT and dtype in DOUBLE and (long := _long_axis(x.shape, axis, x.flags.c_contiguous)) >= 0:
            return no_overflow().run(_in_blocks, x, long, axis, keepdims)
        return no_overflow().run(_add_up, x, axis, WIDER.get(dtype, dtype), None, keepdims)
    except FloatingPointError:
        return _add_up(x, axis, _LONGER_RANGE[dtype], None, keepdims)


@functools.lru_cache(maxsize=256)
def _long_axis(shape: tuple[int, ...], axis: int | tuple[int, ...], contiguous: bool) -> int:
    """The axis to cut into blocks, or -1 for none. NumPy adds in pairs, but only along the last axes in memory."""
    axes = np.lib.array_utils.normalize_axis_tuple(axis, len(shape))
    if math.prod(shape[each] for each in axes) <= SHORT or (contiguous and min(axes) + len(axes) == len(shape)):
        return -1
    return max(axes, key=shape.__getitem__)


def _in_blocks(x: Array, long: int, axis: int | tuple[int, ...], keepdims: bool) -> Any:
    """Short sums at the speed of float32, and then their sum in float64."""
    axes = np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    if x.flags.c_contiguous and max(axes) + 1 == len(axes):  # As one axis, they leave less over from whole blocks.
        x, long = x.reshape(-1, *[1] * max(axes), *x.shape[len(axes) :]), 0
    block, wide = min(x.shape[long], _BLOCK), DOUBLE[x.dtype]
    rest, most = np.split(x, [x.shape[long] % block], long)
    sums = _add_up(most.reshape(*x.shape[:long], block, -1, *x.shape[long + 1 :]), long, accumulator(x.dtype, _BLOCK))
    return _add_up(sums, axis, wide, None, keepdims) + _add_up(rest, axis, wide, None, keepdims)


def room_to_retry(arrays: Iterable[Array], wide: DType) -> AbstractContextManager[None]:
    """For a copy of each of these in a wider dtype, and as much again to work in."""
    return room(2 * wide.itemsize * sum(x.size for x in arrays))


def rescued(kernel: Kernel) -> Kernel:
    """Makes a kernel start again in a wider dtype if a step overflows or underflows. Its result is like input 0."""

    @functools.wraps(kernel)
    def run(*inputs: Any, **attrs: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in _LONGER_RANGE:
            return kernel(*inputs, **attrs).astype(dtype, copy=False)
        try:
            result = _in_range().run(kernel, *inputs, **attrs)
        except FloatingPointError:
            with room_to_retry(inputs, _LONGER_RANGE[dtype]):
                result = run(*(x.astype(_LONGER_RANGE[dtype]) if x.dtype == dtype else x for x in inputs), **attrs)
        return result if result.dtype is dtype else result.astype(dtype)

    return run


def rechecked(kernel: Kernel) -> Kernel:
    """As `rescued`, in single precision, for kernels that may not report an overflow. It looks at the result."""

    @functools.wraps(kernel)
    def run(*inputs: Any, **attrs: Any) -> Any:
        result = kernel(*inputs, **attrs)
        if result.dtype not in DOUBLE or is_moderate(result):
            return result
        wide = (x.astype(DOUBLE.get(x.dtype, x.dtype)) for x in inputs)
        with room_to_retry([*inputs, result], DOUBLE[result.dtype]):
            return kernel(*wide, **attrs).astype(result.dtype)

    return run


def is_moderate(x: Array) -> bool:
    """False if an element is not finite, and sometimes if one is merely huge. It is the fastest test that NumPy has."""
    flat = x.ravel("K")
    return cmath.isfinite(flat.dot(flat))


def widened(kernel: Kernel) -> Kernel:
    """Makes a kernel compute in float32 when its float inputs have 16 bits, and round once at the end."""

    @functools.wraps(kernel)
    def run(*inputs: Any, **attrs: Any) -> Any:
        for x in inputs:
            if (narrow := x.dtype) in WIDER:
                break
        else:
            return kernel(*inputs, **attrs)
        result = kernel(*(x.astype(np.float32) if x.dtype == narrow else x for x in inputs), **attrs)
        return tuple(y.astype(narrow) for y in result) if isinstance(result, tuple) else result.astype(narrow)

    return run


def noise(*shape: int, seed: int = 0, imaginary: bool = False) -> Array:
    """Sample values of size 0.2 to 2. Their sizes all differ, so none is at a kink or a tie."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.permutation(np.linspace(0.2, 2, int(np.prod(shape)))).reshape(shape) * rng.choice([-1, 1], shape)
    return np.asarray(values + 1j * noise(*shape, seed=seed + 100) if imaginary else values)
