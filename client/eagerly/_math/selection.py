"""Picking elements by position, order or value."""

from typing import Literal, NamedTuple

import numpy as np

from eagerly._indexing import sized
from eagerly._math.arguments import ArrayLike, cast, integer, public, rank_of, require_dtype, run, tensor, tensors
from eagerly._math.manipulation import flattened
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.indexing.advanced_indexing import take_along
from eagerly_core.ops.gradient_tools import size_along
from eagerly_core.specs import normalize_axis


def _sized(x: Tensor) -> Tensor:
    return Tensor(sized(x._value))


def _positions(indices: ArrayLike) -> Tensor:
    empty = isinstance(indices, list | tuple) and not indices
    return require_dtype(tensor(np.empty(0, int) if empty else indices), dtypes.INTEGER, "integer indices")


@public
def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    x = tensor(x)
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"needs an axis, unless the input is a vector; it is {x._spec}")
    return _sized(run("GatherV2", x, _positions(indices), integer(axis or 0, "axis")))


@public
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Tensor:
    x, indices = tensor(x), _positions(indices)
    if rank_of(x) != rank_of(indices):
        raise InvalidArgumentError(
            f"the input and the indices must have one rank, but are {x._spec} and {indices._spec}"
        )
    taken: Tensor = take_along(raw_ops, x, indices, normalize_axis(axis, x.ndim))
    return taken


@public
def repeat(x: ArrayLike, repeats: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    x = flattened(tensor(x)) if axis is None else tensor(x)
    axis = normalize_axis(integer(axis or 0, "axis"), rank_of(x))
    device = x.device if x._value.backend.pull else None
    positions = raw_ops._RepeatedPositions(size_along(raw_ops, x, axis), _positions(repeats), device=device)
    return take(x, positions, axis=axis)


@public
def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """It does not wait, so the length of each result is None until that is fetched."""
    x = tensor(x)
    if not rank_of(x):
        raise InvalidArgumentError("needs at least one axis")
    return tuple(raw_ops.Unpack(run("Where", x), num=x.ndim, axis=1))


@public
def sort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return run("Sort", tensor(x), axis=axis, descending=descending, stable=stable)


@public
def argsort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return run("ArgSort", tensor(x), axis=axis, descending=descending, stable=stable)


@public
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: Literal["left", "right"] = "left", sorter: ArrayLike | None = None
) -> Tensor:
    return run("SearchSorted", *tensors((x1 if sorter is None else take(x1, sorter), x2), exact=True), side=side)


@public
def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    return run("IsIn", *tensors((x1, x2), exact=True), invert=invert)


class _UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class _UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class _UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@public
def unique_all(x: ArrayLike, /) -> _UniqueAll:
    found = _UniqueAll(*raw_ops.UniqueAll(tensor(x)))
    shape = _sized(found.values).shape
    for each in (found.indices, found.counts):
        each._value.spec = each._spec._replace(shape=shape)
    return found


@public
def unique_counts(x: ArrayLike, /) -> _UniqueCounts:
    found = unique_all(x)
    return _UniqueCounts(found.values, found.counts)


@public
def unique_inverse(x: ArrayLike, /) -> _UniqueInverse:
    found = unique_all(x)
    return _UniqueInverse(found.values, found.inverse_indices)


@public
def unique_values(x: ArrayLike, /) -> Tensor:
    return _sized(run("UniqueValues", tensor(x)))


@public
def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2... occurs, or the sum of its weights. Weights that are not floats sum as float64."""
    x = tensor(x)
    summed = [] if weights is None else [require_dtype(tensor(weights), dtypes.REAL | {dtypes.bool_}, "real weights")]
    summed = [each if each.dtype in dtypes.FLOAT else cast(each, dtypes.float64) for each in summed]
    counted = cast(x, dtypes.int64) if x.dtype == dtypes.bool_ else x
    return _sized(run("_BinCount", counted, summed, minlength=integer(minlength, "minlength")))
