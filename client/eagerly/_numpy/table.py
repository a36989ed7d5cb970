"""The table of what stands for each of NumPy's functions, and what the entries share.

An entry takes NumPy's parameters, and leaves out those that it cannot honour.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._indexing import sized
from eagerly._math.arguments import integers, tensor
from eagerly._math.manipulation import flattened
from eagerly._operands import holds_tensors
from eagerly._tensor import Operand, ReadOnly, Tensor
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging import slicing
from eagerly_core.ops.shape_rules import normalize_axes
from eagerly_core.specs import normalize_axis

FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class Lacking(Exception):
    """eagerly has the function, but not for these arguments."""


def stands_for(*numpys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(ours: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(numpys, ours))
        return ours

    return register


def require(condition: bool) -> None:
    if not condition:
        raise Lacking


def check(condition: bool, complaint: str) -> None:
    if not condition:
        raise InvalidArgumentError(complaint)


def read_only(x: Tensor) -> Tensor:
    return ReadOnly(x._value)


def array(a: Any) -> Any:
    """A tensor whose shape is known. Python data gets the dtype that NumPy would give it."""
    x = tensor(a) if isinstance(a, Operand) else eg.asarray(a) if holds_tensors(a) else tensor(np.asarray(a))
    require(x.size is not None or x._value.backend.pull > 0)
    return x if x.size is not None else _waited_for(x)


def _waited_for(x: Tensor) -> Tensor:
    require(sized(x._value).spec.size is not None)
    return x


def vector(a: Any) -> Any:
    return flattened(array(a))


def along(a: Any, axis: int | None) -> tuple[Any, int]:
    """With no axis, NumPy works on the flattened array."""
    x = tensor(a)
    return (flattened(x), 0) if axis is None else (x, axis if x.ndim is None else normalize_axis(axis, x.ndim))


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    return normalize_axes(range(x.ndim) if axis is None else integers(axis, "an axis"), x.ndim)


def part(x: Any, axis: int, start: int | None, stop: int | None = None) -> Any:
    return x[slicing.along(axis, x.ndim, slice(start, stop))]


def lying_along(line: Any, axis: int, rank: int) -> Any:
    """A vector, in a shape that broadcasts along one axis."""
    return eg.reshape(line, [-1 if each == axis % rank else 1 for each in range(rank)])


def cast(a: Any, dtype: Any) -> Any:
    return a if dtype is None else eg.astype(a, dtype, copy=False)


def inexact(a: Any) -> Any:
    """Integers and bools as float64."""
    x = array(a)
    return x if x.dtype in dtypes.INEXACT else cast(x, dtypes.float64)


def averaged(a: Any) -> Any:
    """Integers and bools as a weak float64, whose mean has NumPy's digits and leaves a float32 model as it is."""
    if (x := tensor(a)).dtype not in dtypes.INTEGER | {dtypes.bool_}:
        return x
    x = cast(x, dtypes.float64)
    x._value.weak = True
    return x


def beside(x: Any, like: Any) -> Any:
    """`x` on the device of `like`, unless that is host data."""
    return eg.asarray(x, device=like.device) if like._value.backend.pull else x


def counting(stop: int, like: Any) -> Any:
    return eg.arange(stop, device=like.device if like._value.backend.pull else None)
