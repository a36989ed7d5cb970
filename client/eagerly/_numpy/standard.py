"""The functions that the array API standard has too, under other names or with other parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly._indexing import sized
from eagerly._math.arguments import integers, operand, tensor
from eagerly._numpy.table import FUNCTIONS, along, cast, read_only, require, stands_for
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, Tensor
from eagerly_core import dtypes
from eagerly_core.specs import normalize_axis

# Shapes


@stands_for(np.reshape)
def _reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    require(order in ("C", "F"))
    if order == "F":
        return _transpose(eg.reshape(_transpose(a), integers(shape, "a size")[::-1], copy=copy))  # type: ignore[no-any-return]
    return eg.reshape(a, shape, copy=copy)


@stands_for(np.ravel)
def _ravel(a: Any, order: str = "C") -> Tensor:
    """Unlike `reshape`, it gives a view only of contiguous elements."""
    require(order in ("C", "F"))
    a = _transpose(a) if order == "F" else a
    return eg.reshape(a, -1, copy=None if operand(a)._is_contiguous else True)


@stands_for(np.transpose)
def _transpose(a: Any, axes: Sequence[int] | None = None) -> Tensor:
    return eg.permute_dims(a, range(a.ndim)[::-1] if axes is None else axes)


@stands_for(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    axis1, axis2 = (normalize_axis(axis, a.ndim) for axis in (axis1, axis2))
    axes = list(range(a.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return eg.permute_dims(a, axes)


@stands_for(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Tensor:
    require(axis is not None or a.size is not None)
    return eg.squeeze(a, [at for at, size in enumerate(a.shape) if size == 1] if axis is None else axis)


def _at_least(rank: int, a: Any) -> Any:
    a = a if isinstance(a, Operand) else tensor(a)
    return eg.expand_dims(a, range(rank - a.ndim)) if a.ndim < rank else a


@stands_for(np.hstack)
def _hstack(tup: Sequence[Any]) -> Tensor:
    parts = [_at_least(1, each) for each in tup]
    return eg.concat(parts, axis=min(parts[0].ndim - 1, 1))


@stands_for(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Tensor:
    return eg.concat([each if np.ndim(each) > 1 else eg.reshape(each, (-1, 1)) for each in tup], axis=1)


@stands_for(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    require(ary.size is not None and -ary.ndim <= axis < ary.ndim and not isinstance(indices_or_sections, Operand))
    cuts = indices_or_sections
    if np.ndim(cuts) == 0:
        require(cuts > 0)
        size, longer = divmod(ary.shape[axis], int(cuts))
        cuts = [at * size + min(at, longer) for at in range(1, int(cuts))]
    before = [slice(None)] * (axis % ary.ndim)
    return [ary[(*before, slice(*ends))] for ends in zip([0, *cuts], [*cuts, None], strict=True)]


@stands_for(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts: list[Tensor] = _array_split(ary, indices_or_sections, axis)
    require(np.ndim(indices_or_sections) > 0 or len({part.shape for part in parts}) == 1)
    return parts


# Elements


@stands_for(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    require(len(choices) in (0, 2))
    if not choices:
        return _nonzero(condition)
    if {type(each) for each in choices} in ({float}, {int, float}):
        choices = tuple(map(np.float64, choices))  # These are weak, and keep all their digits.
    return eg.where(eg.astype(condition, dtypes.bool_, copy=False), *choices)


@stands_for(np.nonzero)
def _nonzero(a: Any) -> tuple[Tensor, ...]:
    found = eg.nonzero(a)
    for each in found:
        sized(each._value)
    return found


@stands_for(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """Unlike the standard's, it promotes: integers that are clipped at 0.5 become floats."""
    for choose, bound in ((eg.maximum, a_min), (eg.maximum, min), (eg.minimum, a_max), (eg.minimum, max)):
        a = a if bound is None else choose(a, bound)
    return eg.asarray(a, copy=True)


@stands_for(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Tensor:
    require(decimals == 0 or a.dtype in (dtypes.float32, dtypes.float64))
    if decimals == 0:
        return eg.round(a)
    scale = 10.0 ** abs(decimals)
    return eg.round(a * scale) / scale if decimals > 0 else eg.round(a / scale) * scale


def _sorting(ours: Any) -> Callable[..., Any]:
    def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
        x, axis = along(a, axis)
        return ours(x, axis=axis)

    return sort


@stands_for(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = along(a, axis)
    return eg.take(x, indices, axis=axis)


@stands_for(np.shape)
def _shape(a: Any) -> Any:
    require(a.size is not None or SCOPE.get().tracer is not None)
    return a.shape


def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    if shape is None:
        return eg.full_like(a, fill_value, dtype=dtype)
    return eg.full(shape, fill_value, dtype=a.dtype if dtype is None else dtype, device=a.device)


def _like(fill_value: bool) -> Callable[..., Any]:
    return lambda a, dtype=None, order="K", *, shape=None: _full_like(a, fill_value, dtype, shape=shape)


FUNCTIONS |= {
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: math.prod(_shape(a)) if axis is None else _shape(a)[axis],
    np.iscomplexobj: lambda x: x.dtype in dtypes.COMPLEX,
    np.isrealobj: lambda x: x.dtype not in dtypes.COMPLEX,
    np.result_type: lambda *given: np.result_type(*(x.dtype if isinstance(x, Operand) else x for x in given)),
    np.astype: lambda x, dtype, /, *, copy=True: eg.astype(x, dtype, copy=copy),
    np.copy: lambda a, order="K": eg.asarray(a, copy=True),
    np.zeros_like: _like(False),
    np.ones_like: _like(True),
    np.empty_like: _like(False),
    np.full_like: _full_like,
    np.real: lambda val: read_only(eg.real(val)) if val.dtype in dtypes.COMPLEX else val,
    np.imag: lambda val: read_only(eg.imag(val)) if val.dtype in dtypes.COMPLEX else eg.zeros_like(val),
    np.expand_dims: lambda a, axis: eg.expand_dims(a, axis),
    np.moveaxis: lambda a, source, destination: eg.moveaxis(a, source, destination),
    np.matrix_transpose: eg.matrix_transpose,
    np.broadcast_to: lambda array, shape: read_only(eg.broadcast_to(array, shape)),
    np.broadcast_arrays: eg.broadcast_arrays,
    np.meshgrid: eg.meshgrid,
    np.atleast_1d: lambda a: _at_least(1, a),
    np.atleast_2d: lambda a: _at_least(2, a),
    np.concatenate: lambda arrays, /, axis=0, *, dtype=None: cast(eg.concat(list(arrays), axis=axis), dtype),
    np.stack: lambda arrays, axis=0, *, dtype=None: cast(eg.stack(list(arrays), axis=axis), dtype),
    np.vstack: lambda tup: eg.concat([_at_least(2, each) for each in tup]),
    np.append: lambda arr, values, axis=None: eg.concat([arr, values], axis=axis),
    np.unstack: eg.unstack,
    np.flip: lambda m, axis=None: eg.flip(m, axis=axis),
    np.flipud: lambda m: eg.flip(m, axis=0),
    np.fliplr: lambda m: eg.flip(m, axis=1),
    np.roll: lambda a, shift, axis=None: eg.roll(a, shift, axis=axis),
    np.tile: lambda A, reps: eg.tile(A, reps),
    np.repeat: lambda a, repeats, axis=None: eg.repeat(a, repeats, axis=axis),
    np.tril: lambda m, k=0: eg.tril(m, k=k),
    np.triu: lambda m, k=0: eg.triu(m, k=k),
    np.cumulative_sum: eg.cumulative_sum,
    np.cumulative_prod: eg.cumulative_prod,
    np.sort: _sorting(eg.sort),
    np.argsort: _sorting(eg.argsort),
    np.searchsorted: lambda a, v, side="left", sorter=None: eg.searchsorted(a, v, side=side, sorter=sorter),
    np.take_along_axis: lambda arr, indices, axis=-1: eg.take_along_axis(arr, indices, axis=axis),
    np.isin: lambda element, test_elements, *, invert=False: eg.isin(element, test_elements, invert=invert),
    np.bincount: eg.bincount,
    np.hsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1)),
    np.dsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2),
    np.vsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections),
}
