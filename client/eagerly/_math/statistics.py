"""Reductions and running totals."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly._math.arguments import (
    ArrayLike,
    Axes,
    cast,
    integer,
    integers,
    public,
    rank_of,
    require_dtype,
    run,
    tensor,
)
from eagerly._math.manipulation import concat, flattened
from eagerly._operands import as_float
from eagerly._tensor import Tensor, raw_ops, unchanged
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging.slicing import along
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import size_along, vector_of, with_shape
from eagerly_core.ops.shape_rules import normalize_axes
from eagerly_core.specs import normalize_axis

_SUMMED_AS = dict.fromkeys({dtypes.bool_, *dtypes.SIGNED}, dtypes.int64) | dict.fromkeys(dtypes.UNSIGNED, dtypes.uint64)


def _reduce(op_name: str, x: Tensor, axis: Axes | None, keepdims: bool, *more: Any, **attrs: Any) -> Tensor:
    if axis is None and x.ndim is None and not keepdims:
        x = flattened(x)
    axes = tuple(range(rank_of(x))) if axis is None else integers(axis, "an axis")
    return run(op_name, x, axes, *more, keep_dims=True, **attrs) if keepdims else run(op_name, x, axes, *more, **attrs)


def _accumulator(x: ArrayLike, dtype: Any) -> Tensor:
    operand = tensor(x)
    return cast(operand, _SUMMED_AS.get(operand.dtype, operand.dtype) if dtype is None else dtypes.as_dtype(dtype))


def _averaged(x: Tensor, statistic: Callable[[Tensor], Tensor]) -> Tensor:
    return statistic(Tensor(as_float(x._value)) if x.dtype in _SUMMED_AS else x)


@public
def sum(x: ArrayLike, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    if (x := tensor(x)).dtype == dtypes.bool_ and dtype is None:
        return _reduce("_CountTrue", x, axis, keepdims)
    return _reduce("Sum", _accumulator(x, dtype), axis, keepdims)


@public
def prod(x: ArrayLike, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce("Prod", _accumulator(x, dtype), axis, keepdims)


@public
def mean(x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return _averaged(tensor(x), lambda x: _reduce("Mean", x, axis, keepdims))


@public
def max(x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("Max", tensor(x), axis, keepdims)


@public
def min(x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("Min", tensor(x), axis, keepdims)


@public
def all(x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("All", cast(tensor(x), dtypes.bool_), axis, keepdims)


@public
def any(x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("Any", cast(tensor(x), dtypes.bool_), axis, keepdims)


@public
def count_nonzero(x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return sum(cast(tensor(x), dtypes.bool_), axis=axis, keepdims=keepdims)


def _position(op_name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        found = run(op_name, flattened(x), 0)
        return run("Reshape", found, (1,) * rank_of(x)) if keepdims else found
    found = run(op_name, x, integer(axis, "axis"))
    return run("ExpandDims", found, integer(axis, "axis")) if keepdims else found


@public
def argmax(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position("ArgMax", tensor(x), axis, keepdims)


@public
def argmin(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position("ArgMin", tensor(x), axis, keepdims)


def _axes_of(x: Tensor, axis: Axes | None) -> tuple[int, ...]:
    return normalize_axes(range(rank_of(x)) if axis is None else integers(axis, "an axis"), rank_of(x))


def count_along(x: Tensor, axes: tuple[int, ...]) -> Any:
    """How many elements each result is made of: an int, or a scalar if a size is unknown."""
    return math.prod(size_along(raw_ops, x, axis) for axis in axes)


def _spread(x: ArrayLike, axis: Axes | None, correction: float, keepdims: bool, root: bool) -> Tensor:
    def statistic(x: Tensor) -> Tensor:
        wide = cast(require_dtype(x, dtypes.FLOAT, "real numbers"), WIDER.get(x.dtype, x.dtype))
        count = count_along(x, axes := _axes_of(x, axis))
        if isinstance(count, Tensor):
            freedom = raw_ops.Maximum(cast(count, dtypes.float64) - correction, 0)
        else:
            freedom = builtins.max(count - float(correction), 0)
        halves, divisor = run("_HalfDeviations", wide, axes), freedom / 4
        return cast(run("_SumOfSquares", halves, axes, divisor, keep_dims=bool(keepdims), root=root), x.dtype)

    return _averaged(tensor(x), statistic)


@public
def var(x: ArrayLike, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return _spread(x, axis, correction, keepdims, root=False)


@public
def std(x: ArrayLike, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return _spread(x, axis, correction, keepdims, root=True)


def standardized(x: Tensor, axis: Axes, epsilon: float) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon)"""
    count = count_along(x, axes := integers(axis, "an axis") if x.ndim is None else _axes_of(x, axis))
    divisor = cast(count, dtypes.float64) if isinstance(count, Tensor) else float(count)
    halves = run("_HalfDeviations", cast(x, WIDER.get(x.dtype, x.dtype)), axes)
    return cast(
        halves / run("_SumOfSquares", halves, axes, divisor, keep_dims=True, root=True, epsilon=epsilon / 4), x.dtype
    )


def affine(x: Tensor, scale: Any, offset: Any) -> Tensor:
    """x * scale + offset, where either may be None."""
    x = x if scale is None else x * scale
    return x if offset is None else x + offset


def length(x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    """The Euclidean norm, in the dtype of `x`."""
    return _reduce("_SumOfSquares", x, axis, keepdims, 1.0, root=True)


@public
def median(x: ArrayLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """As in NumPy, it is the mean of the two middle elements, and NaN if any element is."""

    def middle(x: Tensor) -> Tensor:
        axes = _axes_of(require_dtype(x, dtypes.FLOAT, "real numbers"), axis)
        kept = [each for each in range(x.ndim) if each not in axes]
        count = count_along(x, axes)
        if type(count) is int and count == 0:
            return _reduce("Mean", x, axes, keepdims)
        shape = vector_of(raw_ops, [*(size_along(raw_ops, x, each) for each in kept), count])
        rows = run("Sort", run("Reshape", run("Transpose", x, (*kept, *axes)), shape), stable=False)
        low, high, last = (run("GatherV2", rows, place, -1) for place in ((count - 1) // 2, count // 2, -1))
        found = run("SelectV2", run("IsNan", last), last, low * 0.5 + high * 0.5)
        found = with_shape(raw_ops, found, tuple(x.shape[each] for each in kept))
        return run("ExpandDims", found, axes) if keepdims else found

    return _averaged(tensor(x), middle)


def _running(op_name: str, x: Tensor, axis: int | None, include_initial: bool) -> Tensor:
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"needs an axis, unless the input is a vector; it is {x._spec}")
    axis = integer(axis or 0, "axis")
    if not include_initial:
        return run(op_name, x, axis)
    margins = [[0, int(each == normalize_axis(axis, x.ndim))] for each in range(rank_of(x))]
    return run(op_name, raw_ops.Pad(x, np.array(margins)), axis, exclusive=True)


@public
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _running("Cumsum", _accumulator(x, dtype), axis, include_initial)


@public
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _running("Cumprod", _accumulator(x, dtype), axis, include_initial)


@public
def diff(
    x: ArrayLike, /, *, axis: int = -1, n: int = 1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Tensor:
    x = require_dtype(tensor(x), dtypes.NUMERIC | dtypes.TIME, "numbers or times")
    later, earlier = (along(axis, rank_of(x), part) for part in (slice(1, None), slice(None, -1)))
    if integer(n, "n") < 0:
        raise InvalidArgumentError(f"n is {n}, but cannot be negative")
    parts = [part for part in (prepend, x, append) if part is not None]
    result = concat(parts, axis=axis) if len(parts) > 1 else unchanged(x)
    for _ in range(n):
        result = result[later] - result[earlier]
    return result
