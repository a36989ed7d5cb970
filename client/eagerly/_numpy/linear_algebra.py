"""Products, and `np.linalg`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly import _math as eg
from eagerly import linalg
from eagerly._math.arguments import tensor
from eagerly._math.einsum import einsum
from eagerly._math.manipulation import flattened
from eagerly._numpy.namespace import awaited
from eagerly._numpy.table import FUNCTIONS, array, averaged, check, read_only, require, stands_for
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly_core import dtypes


@stands_for(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if 0 in (np.ndim(a), np.ndim(b)):
        return eg.multiply(a, b)
    return eg.matmul(a, b) if np.ndim(b) <= 2 else eg.tensordot(a, b, axes=((-1,), (-2,)))


@stands_for(np.einsum)
def _einsum(equation: Any, *operands: Any, optimize: Any = None) -> Tensor:
    require(isinstance(equation, str))
    result = einsum(equation, *operands)
    given, _, kept = equation.partition("->")
    # NumPy gives a view if there is nothing to multiply or to sum.
    is_view = len(operands) == 1 and (set(given) <= {*kept, " "} or result.ndim == operands[0].ndim)
    return read_only(result) if is_view else result


@stands_for(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return eg.multiply(a, b) if 0 in (np.ndim(a), np.ndim(b)) else eg.tensordot(a, b, axes=((-1,), (-1,)))


@stands_for(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = averaged(x)
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    require(len(axes) == 2)
    norm = linalg.matrix_norm(eg.moveaxis(x, axes, (-2, -1)), ord=ord)
    return eg.expand_dims(norm, axes) if keepdims else norm


@stands_for(np.diag)
def _diag(v: Any, k: int = 0) -> Tensor:
    if v.ndim == 2:
        return read_only(linalg.diagonal(v, offset=k))
    require(v.ndim == 1 and v.size is not None)
    columns = np.pad(v, (max(k, 0), max(-k, 0))) if k else v
    return eg.where(eg.eye(columns.size, k=k, dtype=dtypes.bool_, device=v.device), columns, False)


def _on_matrices(ours: Any) -> Callable[..., Any]:
    """NumPy's `trace` and `diagonal` take the first two axes by default, and the standard's the last two."""
    return lambda a, offset=0, axis1=0, axis2=1: ours(eg.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


def _lstsq(a: Tensor, b: Tensor, rcond: Any = None) -> tuple[Tensor, ...]:
    """NumPy gives residuals only for a tall matrix of full rank."""
    solution, residuals, rank, singular = linalg.lstsq(a, b, rcond)
    has_residuals = len(a) > a.shape[1] and (SCOPE.get().tracer is not None or int(rank) == a.shape[1])
    return solution, residuals if has_residuals else residuals[:0], eg.astype(rank, dtypes.int32), singular


def _of_floats(ours: Callable[..., Any], *, count: int = 1) -> Callable[..., Any]:
    """A function whose first arguments may be integers in NumPy."""

    @functools.wraps(ours)
    def call(*args: Any, **keywords: Any) -> Any:
        return ours(*map(averaged, args[:count]), *args[count:], **keywords)

    return call


@stands_for(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return linalg.svd(averaged(a), full_matrices=full_matrices) if compute_uv else linalg.svdvals(averaged(a))


@stands_for(np.linalg.qr)
def _qr(a: Any, mode: Any = "reduced") -> Any:
    require(mode != "raw")
    return linalg.qr(averaged(a)).R if mode == "r" else linalg.qr(averaged(a), mode=mode)


@stands_for(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, *, rtol: Any = 1e-15) -> Any:
    return linalg.pinv(averaged(a), rtol=rtol if rcond is None else rcond)


@stands_for(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Any:
    if tol is None:
        return linalg.matrix_rank(averaged(np.atleast_2d(A)), rtol=rtol)
    return eg.count_nonzero(linalg.svdvals(averaged(A)) > array(tol)[..., None], axis=-1)


@stands_for(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    x = averaged(x)
    if p not in (None, 2, -2):
        return linalg.matrix_norm(x, ord=p) * linalg.matrix_norm(np.linalg.inv(x), ord=p)
    sizes = linalg.svdvals(x)
    return sizes[..., -1] / sizes[..., 0] if p == -2 else sizes[..., 0] / sizes[..., -1]


def _real_if_all_are(values: Any, *others: Any, like: Any) -> list[Any]:
    """For a real matrix NumPy gives real eigenvalues if it can. A trace cannot know, and keeps them complex."""
    stays = like.dtype in dtypes.COMPLEX or SCOPE.get().tracer is not None or eg.any(eg.imag(values))
    return [each if stays else eg.real(each) for each in (values, *others)]


@stands_for(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Any]) -> Any:
    """It takes next the neighbours whose product is smallest."""
    check(len(factors := list(map(array, arrays))) > 1, "needs at least two arrays")
    while len(factors) > 1:
        sizes = [math.prod(a.shape[:-1] + b.shape[1:]) for a, b in itertools.pairwise(factors)]
        at = sizes.index(min(sizes))
        factors[at : at + 2] = [factors[at] @ factors[at + 1]]
    return factors[0]


@stands_for(np.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    pair = [eg.moveaxis(array(each), axis, -1) for each in (a, b)]
    require(all(each.shape[-1] != 2 for each in pair))
    return eg.moveaxis(linalg.cross(*pair), -1, axis)


@stands_for(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (eg.expand_dims(array(each), range(rank - np.ndim(each))) for each in (a, b))
    products = eg.expand_dims(a, range(1, 2 * rank, 2)) * eg.expand_dims(b, range(0, 2 * rank, 2))
    return eg.reshape(products, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


FUNCTIONS |= {
    np.linalg.eig: lambda a: linalg.EigResult(*_real_if_all_are(*linalg.eig(averaged(a)), like=a)),
    np.linalg.eigvals: lambda a: _real_if_all_are(linalg.eigvals(averaged(a)), like=a)[0],
    **{
        getattr(np.linalg, name): getattr(linalg, name)
        for name in ("cross", "matmul", "matrix_transpose", "outer", "tensordot", "trace", "vecdot")
    },
    np.linalg.diagonal: lambda x, /, *, offset=0: read_only(linalg.diagonal(x, offset=offset)),
    np.linalg.lstsq: _of_floats(_lstsq, count=2),
    np.outer: lambda a, b: linalg.outer(flattened(tensor(a)), flattened(tensor(b))),
    np.vdot: lambda a, b: eg.vecdot(flattened(tensor(a)), flattened(tensor(b))),
    np.tensordot: lambda a, b, axes=2: eg.tensordot(a, b, axes=axes),
    np.trace: _on_matrices(linalg.trace),
    np.diagonal: _on_matrices(lambda x, offset: read_only(linalg.diagonal(x, offset=offset))),
    np.linalg.solve: _of_floats(awaited(linalg.solve), count=2),
    np.linalg.inv: _of_floats(awaited(linalg.inv)),
    np.linalg.cholesky: _of_floats(awaited(linalg.cholesky)),
    np.linalg.matrix_power: linalg.matrix_power,
    **{
        getattr(np.linalg, name): _of_floats(getattr(linalg, name))
        for name in ("det", "eigh", "eigvalsh", "matrix_norm", "slogdet", "svdvals", "vector_norm")
    },
}
