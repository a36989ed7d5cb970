"""The `linalg` extension of the array API standard, and `lstsq`. Matrices are the last two axes of a tensor."""

import math
import numbers
from typing import Any, Literal, NamedTuple

from eagerly import _math as xp
from eagerly._math import matmul, matrix_transpose, tensordot, vecdot
from eagerly._math.arguments import ArrayLike, cast, integer, public, run, tensor, tensors
from eagerly._math.statistics import length
from eagerly._operands import promote
from eagerly._tensor import Operand, Tensor, raw_ops, unchanged
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.numpy_errors import LinAlgError
from eagerly_core.ops.floats import DOUBLE
from eagerly_core.ops.gradient_tools import conj
from eagerly_core.specs import compatible, format_shape

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve",
    "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

_LAPACK = dtypes.COMPLEX | {dtypes.float32, dtypes.float64}


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@public
def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The triangular factor of a positive definite matrix, of which only the lower triangle is read."""
    lower = run("Cholesky", _square(x))
    return _adjoint(lower) if upper else lower


@public
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three elements. `axis` counts from the end."""
    x1, x2 = tensors([tensor(x1), tensor(x2)])
    if any(x.shape is not None and not (-x.ndim <= axis < 0 and x.shape[axis] in (3, None)) for x in (x1, x2)):
        raise InvalidArgumentError(
            f"needs a negative axis along which both sizes are 3, not axis {axis} of "
            f"{format_shape(x1.shape)} and {format_shape(x2.shape)}"
        )

    def turned(x: Tensor) -> Tensor:
        return xp.roll(x, -1, axis=axis)

    # The products may be too large for the dtype, or nearly cancel.
    a, b = (cast(x, DOUBLE.get(x.dtype, x.dtype)) for x in (x1, x2))
    return cast(turned(a * turned(b) - turned(a) * b), x1.dtype)


@public
def det(x: ArrayLike, /) -> Tensor:
    """The determinant."""
    return run("MatrixDeterminant", _square(x))


@public
def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """The main diagonal, or the one that is `offset` above it."""
    x = _matrix(x, dtypes.NUMERIC | {dtypes.bool_})
    return run("MatrixDiagPartV3", x, integer(offset, "offset"), 0)


@public
def eig(x: ArrayLike, /) -> EigResult:
    """The eigenvalues, and unit eigenvectors as columns. Both are complex."""
    return EigResult(*_eig(_square(x), True))


@public
def eigvals(x: ArrayLike, /) -> Tensor:
    """The eigenvalues, as complex numbers."""
    return _eig(_square(x), False)[0]


@public
def eigh(x: ArrayLike, /) -> EigResult:
    """The rising eigenvalues, and eigenvectors as columns, of a Hermitian matrix given by its lower triangle."""
    values, vectors = raw_ops.SelfAdjointEigV2(_square(x))
    return EigResult(xp.real(values), vectors)


@public
def eigvalsh(x: ArrayLike, /) -> Tensor:
    """The rising eigenvalues of a Hermitian matrix given by its lower triangle."""
    return xp.real(raw_ops.SelfAdjointEigV2(_square(x), compute_v=False)[0])


@public
def inv(x: ArrayLike, /) -> Tensor:
    """The inverse."""
    return run("MatrixInverse", _square(x))


@public
def lstsq(a: ArrayLike, b: ArrayLike, /, rcond: Any = None) -> LstsqResult:
    """The shortest `solution` that brings `a @ solution` nearest to `b`, which is a vector or a matrix of columns.

    Singular values of at most `rcond` times the largest count as zero. `residuals` holds each column's sum of
    squared errors, whatever the rank.
    """
    a, columns, is_vector = _system(_matrix(a), b)
    solution, rank, singular = raw_ops._LeastSquares(a, columns, _tolerance(rcond))
    residuals = xp.sum(_squared(a @ solution - columns), axis=-2)
    return LstsqResult(xp.squeeze(solution, axis=-1) if is_vector else solution, residuals, rank, xp.real(singular))


@public
def matrix_norm(
    x: ArrayLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    """The Frobenius or nuclear norm, or the norm that the vector norm `ord` induces; a negative one is the minimum."""
    x = _matrix(x, dtypes.INEXACT)
    if ord in ("fro", None):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = xp.sum(xp.abs(x), axis=-2 if ord in (1, -1) else -1)
    else:
        raise InvalidArgumentError(f"ord cannot be {ord!r}; use 'fro', 'nuc', 1, 2, inf, -1, -2 or -inf")
    norm = vector_norm(sizes, axis=-1, ord=1 if isinstance(ord, str) else math.copysign(math.inf, ord or 0))
    return norm[..., None, None] if keepdims else norm


@public
def matrix_power(x: ArrayLike, n: int, /) -> Tensor:
    """The product of `n` copies of a matrix, or of its inverse if `n` is negative."""
    x, n = _square(x), integer(n, "n")
    if n == 0:
        return run("MatrixBandPart", xp.ones_like(x), 0, 0)
    power = base = inv(x) if n < 0 else unchanged(x)
    for digit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if digit == "1" else power @ power
    return power


@public
def matrix_rank(x: ArrayLike, /, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest."""
    return run("_MatrixRank", _matrix(x), _tolerance(rtol))


@public
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix of all products of two vectors' elements."""
    x1, x2 = tensor(x1), tensor(x2)
    if {x1.ndim, x2.ndim} - {1, None}:
        raise InvalidArgumentError(f"takes two vectors, not {format_shape(x1.shape)} and {format_shape(x2.shape)}")
    return xp.multiply(xp.expand_dims(x1, axis=-1), x2)


@public
def pinv(x: ArrayLike, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse. Singular values of at most `rtol` times the largest count as zero."""
    return run("_PseudoInverse", _matrix(x), _tolerance(rtol))


@public
def qr(x: ArrayLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns `Q` and an upper triangle `R` whose product is `x`."""
    if mode not in ("reduced", "complete"):
        raise InvalidArgumentError(f"mode cannot be {mode!r:.80}; use 'reduced' or 'complete'")
    return QRResult(*raw_ops.Qr(_matrix(x), full_matrices=mode == "complete"))


@public
def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size."""
    sign, logarithm = raw_ops.LogMatrixDeterminant(_square(x))
    return SlogdetResult(sign, xp.real(logarithm))


@public
def solve(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The `y` for which `x1 @ y` is `x2`, which is a vector or a matrix of columns."""
    matrix, columns, is_vector = _system(_square(x1), x2)
    solution = raw_ops.MatrixSolve(matrix, columns)
    return xp.squeeze(solution, axis=-1) if is_vector else solution


@public
def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with the values `S` falling."""
    singular, u, v = raw_ops.Svd(_matrix(x), full_matrices=full_matrices)
    return SVDResult(u, xp.real(singular), _adjoint(v))


@public
def svdvals(x: ArrayLike, /) -> Tensor:
    """The singular values, falling."""
    return xp.real(raw_ops.Svd(_matrix(x), compute_uv=False)[0])


@public
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of the main diagonal, or of the one that is `offset` above it."""
    return xp.sum(diagonal(_matrix(x, dtypes.NUMERIC), offset=offset), axis=-1, dtype=dtype)


@public
def vector_norm(
    x: ArrayLike, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """sum(abs(x) ** ord) ** (1 / ord), or its limit for an infinite `ord`. The order 0 counts what is not zero."""
    x = _typed(x, dtypes.INEXACT)
    if not isinstance(ord, numbers.Real):
        raise InvalidArgumentError(f"ord must be a number, not {ord!r:.80}")
    over: dict[str, Any] = {"axis": axis, "keepdims": keepdims}
    if ord == 2:
        return xp.real(length(x, axis, keepdims))
    sizes = xp.abs(x)
    if ord == 0:
        return xp.sum(xp.astype(sizes != 0, sizes.dtype), **over)
    if ord == 1 or (ord == math.inf and x.size == 0):
        return xp.sum(sizes, **over)
    if math.isinf(ord):
        return (xp.max if ord > 0 else xp.min)(sizes, **over)
    wide, unit = cast(sizes, dtypes.float64), 1.0
    if x.size != 0:
        # In units of the element that counts most, no power overflows.
        most = raw_ops.StopGradient(vector_norm(wide, axis=axis, keepdims=True, ord=math.copysign(math.inf, ord)))
        unit = xp.where((most > 0) & (most < math.inf), most, 1)
    powers = xp.sum((wide / unit) ** float(ord), axis=axis, keepdims=True)
    # No gradient passes a zero, where that of the root is infinite.
    norm = xp.where(powers == 0, 0, powers) ** float(1 / ord) * unit
    return cast(norm if keepdims else xp.sum(norm, axis=axis), sizes.dtype)


def _typed(x: ArrayLike, allowed: frozenset[dtypes.DType]) -> Tensor:
    checked = tensor(x)
    if checked.dtype not in allowed:
        raise InvalidArgumentError(f"takes {dtypes.names(allowed)}, not {dtypes.name(checked.dtype)}")
    return checked


def _matrix(x: ArrayLike, allowed: frozenset[dtypes.DType] = _LAPACK) -> Tensor:
    checked = _typed(x, allowed)
    if checked.ndim in (0, 1):
        raise LinAlgError(f"takes a matrix or a stack of them, not {format_shape(checked.shape)}")
    return checked


def _square(x: ArrayLike) -> Tensor:
    checked = _matrix(x)
    if checked.shape is not None and not compatible(checked.shape[-2:-1], checked.shape[-1:]):
        raise LinAlgError(f"takes square matrices, not {format_shape(checked.shape)}")
    return checked


def _system(matrix: Any, rhs: Any) -> tuple[Tensor, Tensor, bool]:
    """Both sides in one dtype, with a vector as a column, and whether it was a vector."""
    matrix, rhs = tensors([matrix, rhs])
    return matrix, xp.expand_dims(rhs, axis=-1) if rhs.ndim == 1 else rhs, rhs.ndim == 1


def _tolerance(rtol: Any) -> Any:
    """The ops take a negative tolerance for their default."""
    if rtol is None:
        return -1.0
    return rtol if isinstance(rtol, Operand) else dtypes.to_array(rtol, dtypes.float64)


def _eig(x: ArrayLike, vectors: bool) -> list[Tensor]:
    parts: list[Tensor] = raw_ops.Eig(x, compute_v=vectors, Tout=promote(x.dtype, dtypes.complex64))
    return parts


def _adjoint(x: Tensor) -> Tensor:
    return matrix_transpose(conj(raw_ops, x))


def _squared(x: Tensor) -> Tensor:
    return xp.real(x * xp.conj(x)) if x.dtype in dtypes.COMPLEX else xp.square(x)
