"""NumPy's functions, as eagerly's. Each takes NumPy's parameters, and leaves out those that it cannot honour."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly import fft, linalg
from eagerly._indexing import sized
from eagerly._math.arguments import operand, tensor
from eagerly._math.einsum import einsum
from eagerly._math.manipulation import flattened
from eagerly._numpy.namespace import awaited
from eagerly._numpy.ufuncs import floating
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, ReadOnly, Tensor
from eagerly_core import dtypes

FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class Lacking(Exception):
    """eagerly has the function, but not for these arguments."""


def _as(*numpys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(ours: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(numpys, ours))
        return ours

    return register


def _require(condition: bool) -> None:
    if not condition:
        raise Lacking


def _read_only(x: Tensor) -> Tensor:
    return ReadOnly(x._value)


def _along(a: Any, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, NumPy works on the flattened array."""
    return (flattened(tensor(a)), 0) if axis is None else (tensor(a), axis)


def _cast(a: Any, dtype: Any) -> Any:
    return a if dtype is None else eg.astype(a, dtype, copy=False)


# Reductions


def _reduction(ours: Any) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: ours(a, axis=axis, keepdims=keepdims)


def _typed_reduction(ours: Any) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False: ours(a, axis=axis, dtype=dtype, keepdims=keepdims)


def _spread(ours: Any) -> Callable[..., Any]:
    def spread(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
        _require(tensor(a).dtype not in dtypes.COMPLEX)
        return ours(_cast(a, dtype), axis=axis, correction=ddof, keepdims=keepdims)

    return spread


def _scan(ours: Any) -> Callable[..., Any]:
    def scan(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        x, axis = _along(a, axis)
        return ours(x, axis=axis, dtype=dtype)

    return scan


for _name in ("max", "min", "all", "any", "argmax", "argmin", "count_nonzero", "median"):
    _as(getattr(np, _name))(_reduction(getattr(eg, _name)))
FUNCTIONS |= {
    np.amax: FUNCTIONS[np.max],
    np.amin: FUNCTIONS[np.min],
    np.ptp: _reduction(lambda a, **how: eg.max(a, **how) - eg.min(a, **how)),
    np.sum: _typed_reduction(eg.sum),
    np.prod: _typed_reduction(eg.prod),
    np.mean: _typed_reduction(lambda a, dtype, **how: eg.mean(_cast(a, dtype), **how)),
    np.var: _spread(eg.var),
    np.std: _spread(eg.std),
    np.cumsum: _scan(eg.cumulative_sum),
    np.cumprod: _scan(eg.cumulative_prod),
}


# Shapes


@_as(np.reshape)
def _reshape(a: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    return eg.reshape(a, shape, copy=copy)


@_as(np.ravel)
def _ravel(a: Any) -> Tensor:
    """Unlike `reshape`, it gives a view only of contiguous elements."""
    return eg.reshape(a, -1, copy=None if operand(a)._is_contiguous else True)


@_as(np.transpose)
def _transpose(a: Any, axes: Sequence[int] | None = None) -> Tensor:
    return eg.permute_dims(a, range(a.ndim)[::-1] if axes is None else axes)


@_as(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    _require(all(-a.ndim <= axis < a.ndim for axis in (axis1, axis2)))
    axes = list(range(a.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return eg.permute_dims(a, axes)


@_as(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Tensor:
    _require(axis is not None or a.size is not None)
    return eg.squeeze(a, [at for at, size in enumerate(a.shape) if size == 1] if axis is None else axis)


def _at_least(rank: int, a: Any) -> Any:
    a = a if isinstance(a, Operand) else tensor(a)
    return eg.expand_dims(a, range(rank - a.ndim)) if a.ndim < rank else a


@_as(np.hstack)
def _hstack(tup: Sequence[Any]) -> Tensor:
    parts = [_at_least(1, each) for each in tup]
    return eg.concat(parts, axis=min(parts[0].ndim - 1, 1))


@_as(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Tensor:
    return eg.concat([each if np.ndim(each) > 1 else eg.reshape(each, (-1, 1)) for each in tup], axis=1)


@_as(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    _require(ary.size is not None and -ary.ndim <= axis < ary.ndim and not isinstance(indices_or_sections, Operand))
    cuts = indices_or_sections
    if np.ndim(cuts) == 0:
        _require(cuts > 0)
        size, longer = divmod(ary.shape[axis], int(cuts))
        cuts = [at * size + min(at, longer) for at in range(1, int(cuts))]
    before = [slice(None)] * (axis % ary.ndim)
    return [ary[(*before, slice(*ends))] for ends in zip([0, *cuts], [*cuts, None], strict=True)]


@_as(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts: list[Tensor] = _array_split(ary, indices_or_sections, axis)
    _require(np.ndim(indices_or_sections) > 0 or len({part.shape for part in parts}) == 1)
    return parts


# Products


@_as(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if 0 in (np.ndim(a), np.ndim(b)):
        return eg.multiply(a, b)
    return eg.matmul(a, b) if np.ndim(b) <= 2 else eg.tensordot(a, b, axes=((-1,), (-2,)))


@_as(np.einsum)
def _einsum(equation: Any, *operands: Any, optimize: Any = None) -> Tensor:
    _require(isinstance(equation, str))
    result = einsum(equation, *operands)
    given, _, kept = equation.partition("->")
    # NumPy gives a view if there is nothing to multiply or to sum.
    is_view = len(operands) == 1 and (set(given) <= {*kept, " "} or result.ndim == operands[0].ndim)
    return _read_only(result) if is_view else result


@_as(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return eg.multiply(a, b) if 0 in (np.ndim(a), np.ndim(b)) else eg.tensordot(a, b, axes=((-1,), (-1,)))


@_as(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = floating(x)
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    _require(len(axes) == 2)
    norm = linalg.matrix_norm(eg.moveaxis(x, axes, (-2, -1)), ord=ord)
    return eg.expand_dims(norm, axes) if keepdims else norm


@_as(np.diag)
def _diag(v: Any, k: int = 0) -> Tensor:
    if v.ndim == 2:
        return _read_only(linalg.diagonal(v, offset=k))
    _require(v.ndim == 1 and k == 0 and v.size is not None)
    return eg.where(eg.eye(v.size, dtype=dtypes.bool_, device=v.device), v, False)


def _on_matrices(ours: Any) -> Callable[..., Any]:
    """NumPy's `trace` and `diagonal` take the first two axes by default, and the standard's the last two."""
    return lambda a, offset=0, axis1=0, axis2=1: ours(eg.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


# Elements


@_as(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    _require(len(choices) in (0, 2))
    return eg.where(eg.astype(condition, dtypes.bool_, copy=False), *choices) if choices else _nonzero(condition)


@_as(np.nonzero)
def _nonzero(a: Any) -> tuple[Tensor, ...]:
    found = eg.nonzero(a)
    for each in found:
        sized(each._value)
    return found


@_as(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """Unlike the standard's, it promotes: integers that are clipped at 0.5 become floats."""
    for choose, bound in ((eg.maximum, a_min), (eg.maximum, min), (eg.minimum, a_max), (eg.minimum, max)):
        a = a if bound is None else choose(a, bound)
    return eg.asarray(a, copy=True)


@_as(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Tensor:
    _require(decimals == 0 or a.dtype in (dtypes.float32, dtypes.float64))
    if decimals == 0:
        return eg.round(a)
    scale = 10.0 ** abs(decimals)
    return eg.round(a * scale) / scale if decimals > 0 else eg.round(a / scale) * scale


def _sorting(ours: Any) -> Callable[..., Any]:
    def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
        x, axis = _along(a, axis)
        return ours(x, axis=axis)

    return sort


@_as(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = _along(a, axis)
    return eg.take(x, indices, axis=axis)


@_as(np.shape)
def _shape(a: Any) -> Any:
    _require(a.size is not None or SCOPE.get().tracer is not None)
    return a.shape


def _unique_floats(ar: Tensor) -> Tensor:
    """NumPy keeps one NaN, where the standard keeps all."""
    values = eg.unique_values(ar)
    return values[: len(values) - max(int(eg.count_nonzero(eg.isnan(values))) - 1, 0)]


def _lstsq(a: Tensor, b: Tensor, rcond: Any = None) -> tuple[Tensor, ...]:
    """NumPy gives residuals only for a tall matrix of full rank."""
    solution, residuals, rank, singular = linalg.lstsq(a, b, rcond)
    has_residuals = len(a) > a.shape[1] and (SCOPE.get().tracer is not None or int(rank) == a.shape[1])
    return solution, residuals if has_residuals else residuals[:0], eg.astype(rank, dtypes.int32), singular


def _like(ours: Any) -> Callable[..., Any]:
    return lambda a, dtype=None: ours(a, dtype=dtype)


def _of_floats(ours: Callable[..., Any], *, count: int = 1) -> Callable[..., Any]:
    """A function whose first arguments may be integers in NumPy."""

    @functools.wraps(ours)
    def call(*args: Any, **keywords: Any) -> Any:
        return ours(*map(floating, args[:count]), *args[count:], **keywords)

    return call


def _transform(ours: Any) -> Callable[..., Any]:
    def transform(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
        x = floating(a)
        if ours is not fft.rfft and x.dtype not in dtypes.COMPLEX:
            x = x + 0j
        return ours(x, n=n, axis=axis, norm=norm or "backward")

    return transform


def _plane_transform(ours: Any) -> Callable[..., Any]:
    def transform(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None) -> Any:
        x = floating(a)
        if ours is not fft.rfftn and x.dtype not in dtypes.COMPLEX:
            x = x + 0j
        return ours(x, s=s, axes=axes, norm=norm or "backward")

    return transform


FUNCTIONS |= {
    np.unique: lambda ar: eg.unique_values(ar) if ar.dtype not in dtypes.INEXACT else _unique_floats(ar),
    np.unique_all: eg.unique_all,
    np.linalg.lstsq: _of_floats(_lstsq, count=2),
    np.linalg.matrix_rank: lambda A: linalg.matrix_rank(floating(A)),
    **{
        getattr(np.fft, f"{name}2"): _plane_transform(getattr(fft, f"{name}n"))
        for name in ("fft", "ifft", "rfft", "irfft")
    },
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: math.prod(_shape(a)) if axis is None else _shape(a)[axis],
    np.iscomplexobj: lambda x: x.dtype in dtypes.COMPLEX,
    np.isrealobj: lambda x: x.dtype not in dtypes.COMPLEX,
    np.result_type: lambda *given: np.result_type(*(x.dtype if isinstance(x, Operand) else x for x in given)),
    np.astype: lambda x, dtype, /, *, copy=True: eg.astype(x, dtype, copy=copy),
    np.copy: lambda a: eg.asarray(a, copy=True),
    np.zeros_like: _like(eg.zeros_like),
    np.ones_like: _like(eg.ones_like),
    np.empty_like: _like(eg.empty_like),
    np.full_like: lambda a, fill_value, dtype=None: eg.full_like(a, fill_value, dtype=dtype),
    np.real: lambda val: _read_only(eg.real(val)) if val.dtype in dtypes.COMPLEX else val,
    np.imag: lambda val: _read_only(eg.imag(val)) if val.dtype in dtypes.COMPLEX else eg.zeros_like(val),
    np.expand_dims: lambda a, axis: eg.expand_dims(a, axis),
    np.moveaxis: lambda a, source, destination: eg.moveaxis(a, source, destination),
    np.matrix_transpose: eg.matrix_transpose,
    np.broadcast_to: lambda array, shape: _read_only(eg.broadcast_to(array, shape)),
    np.broadcast_arrays: eg.broadcast_arrays,
    np.meshgrid: eg.meshgrid,
    np.atleast_1d: lambda a: _at_least(1, a),
    np.atleast_2d: lambda a: _at_least(2, a),
    np.concatenate: lambda arrays, /, axis=0: eg.concat(list(arrays), axis=axis),
    np.stack: lambda arrays, axis=0: eg.stack(list(arrays), axis=axis),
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
    np.diff: lambda a, n=1, axis=-1: eg.diff(a, n=n, axis=axis),
    np.cumulative_sum: eg.cumulative_sum,
    np.cumulative_prod: eg.cumulative_prod,
    np.sort: _sorting(eg.sort),
    np.argsort: _sorting(eg.argsort),
    np.searchsorted: lambda a, v, side="left", sorter=None: eg.searchsorted(a, v, side=side, sorter=sorter),
    np.take_along_axis: lambda arr, indices, axis=-1: eg.take_along_axis(arr, indices, axis=axis),
    np.isin: lambda element, test_elements, *, invert=False: eg.isin(element, test_elements, invert=invert),
    np.bincount: eg.bincount,
    np.outer: lambda a, b: linalg.outer(flattened(tensor(a)), flattened(tensor(b))),
    np.vdot: lambda a, b: eg.vecdot(flattened(tensor(a)), flattened(tensor(b))),
    np.tensordot: lambda a, b, axes=2: eg.tensordot(a, b, axes=axes),
    np.hsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1)),
    np.vsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections),
    np.trace: _on_matrices(linalg.trace),
    np.diagonal: _on_matrices(lambda x, offset: _read_only(linalg.diagonal(x, offset=offset))),
    np.linalg.solve: _of_floats(awaited(linalg.solve), count=2),
    np.linalg.inv: _of_floats(awaited(linalg.inv)),
    np.linalg.cholesky: _of_floats(awaited(linalg.cholesky)),
    np.linalg.svd: lambda a, full_matrices=True: linalg.svd(floating(a), full_matrices=full_matrices),
    np.linalg.qr: lambda a: linalg.qr(floating(a)),
    np.linalg.pinv: lambda a: linalg.pinv(floating(a), rtol=1e-15),
    np.linalg.matrix_power: linalg.matrix_power,
    **{getattr(np.fft, name): _transform(getattr(fft, name)) for name in ("fft", "ifft", "rfft", "irfft")},
    **{
        getattr(np.linalg, name): _of_floats(getattr(linalg, name))
        for name in ("det", "eigh", "eigvalsh", "matrix_norm", "slogdet", "svdvals", "vector_norm")
    },
}
