"""Inverses, determinants and linear systems, over stacks of matrices."""

import sys
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import MATRICES
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import DOUBLE, noise
from eagerly_core.ops.gradient_tools import cast, conj, real_part, size_along, unbroadcast, with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.specs import Shape, Spec, broadcast_shapes, compatible

LAPACK = "T: {float32, float64, complex}"
_TOLERANT = f"{LAPACK}; Trtol: {{float32, float64}} = float64"


def split(x: Spec) -> tuple[Shape, int | None, int | None]:
    """The shape of a stack, and the rows and columns of its matrices."""
    if x.shape is None:
        return None, None, None
    if len(x.shape) < 2:
        raise InvalidArgumentError("a matrix, or a stack of them, needs at least two axes")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def split_square(x: Spec) -> tuple[Shape, int | None]:
    stack, rows, columns = split(x)
    if not compatible((rows,), (columns,)):
        raise InvalidArgumentError(f"the matrix must be square, but is {rows} by {columns}")
    return stack, columns if rows is None else rows


def stacked(stack: Shape, *sizes: int | None) -> Shape:
    return None if stack is None else stack + sizes


def square_shape(x: Spec) -> Shape:
    stack, size = split_square(x)
    return stacked(stack, size, size)


def shorter(rows: int | None, columns: int | None) -> int | None:
    return None if rows is None or columns is None else min(rows, columns)


def adjoint_of(x: Array) -> Array:
    return x.mT.conj() if x.dtype.kind == "c" else x.mT


def dagger(f: OpBuilder, x: Any) -> Any:
    """The conjugate transpose, in ops."""
    return f.Einsum([conj(f, x)], equation="...ij->...ji")


def _doubled(x: Array) -> Array:
    return x.astype(DOUBLE.get(x.dtype, x.dtype), copy=False)


def _per_matrix(f: OpBuilder, x: Any) -> Any:
    return f.ExpandDims(f.ExpandDims(x, -1), -1)


def _inverse_2_by_2(x: Array) -> Any:
    return (np.trace(x) * np.eye(2) - x) / _determinant_2_by_2(x)


def _determinant_2_by_2(x: Array) -> Any:
    return x[..., 0, 0] * x[..., 1, 1] - x[..., 0, 1] * x[..., 1, 0]


@op(
    "MatrixInverse",
    "input: T -> output: T",
    f"adjoint: bool = False; {LAPACK}",
    axes=MATRICES,
    shape=square_shape,
    scratch=scratch.lapack(2),
    samples=lambda: [
        Sample(noise(2, 2), expect=_inverse_2_by_2),
        Sample(noise(2, 2, imaginary=True), adjoint=True, expect=lambda x: _inverse_2_by_2(x).T.conj()),
    ],
)
def inverse(x: Array, *, adjoint: bool) -> Array:
    return np.linalg.inv(adjoint_of(x) if adjoint else x)


@inverse.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    (y,) = node.outputs
    dx = f.Neg(f.BatchMatMulV2(y, f.BatchMatMulV2(dy, y, adj_y=True), adj_x=True))
    return [dagger(f, dx) if node.attrs["adjoint"] else dx]


@op(
    "MatrixDeterminant",
    "input: T -> output: T",
    LAPACK,
    axes="...__->...",
    shape=lambda x: split_square(x)[0],
    scratch=scratch.lapack(1),
    samples=lambda: [Sample(x, expect=_determinant_2_by_2) for x in (noise(3, 2, 2), noise(2, 2, imaginary=True))],
)
def determinant(x: Array) -> Any:
    return np.linalg.det(x)


determinant.gradient(lambda f, node, dy: [_per_matrix(f, dy) * f._Cofactors(conj(f, node.inputs[0]))])


@op(
    "_Cofactors",
    "input: T -> output: T",
    LAPACK,
    axes=MATRICES,
    shape=square_shape,
    scratch=scratch.lapack(2, squares=4, stacks=3),
    samples=lambda: [
        Sample(x, expect=lambda x: x[..., ::-1, ::-1] * [[1, -1], [-1, 1]])
        for x in (np.array([noise(2, 2), [[1, 2], [2, 4]]]), np.array([[1j, 2], [2j, 4]]))
    ],
)
def cofactors(x: Array) -> Array:
    """The determinant's derivative by each element."""
    wide = _doubled(x)
    determinants, result = np.asarray(np.linalg.det(wide)), np.full_like(wide, np.nan)
    regular = np.isfinite(determinants) & (np.abs(determinants) >= sys.float_info.min)
    result[regular] = determinants[regular][:, None, None] * np.linalg.inv(wide[regular]).mT
    # The others have no inverse, or a determinant out of range. With x = u s v', it is that of s that is needed.
    if (rest := ~np.isfinite(result).all((-2, -1)) & np.isfinite(wide).all((-2, -1))).any():
        u, singular, vh = np.linalg.svd(wide[rest])
        others = np.where(np.eye(x.shape[-1], dtype=bool), 1, singular[:, None]).prod(-1, np.longdouble)
        result[rest] = np.linalg.det(u @ vh)[:, None, None] * ((u * others[:, None].astype(float)) @ vh).conj()
    return result.astype(x.dtype, copy=False)


@cofactors.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    """sum(dy * cofactors) is the sum of the determinants of x with one row at a time replaced by that of dy."""
    x = conj(f, node.inputs[0])
    rows = f.Range(0, size_along(f, x, -1), 1, Tidx=dtypes.int64)
    replaced = f.ExpandDims(f.Equal(f.ExpandDims(rows, -1), rows), -1)
    each = f._Cofactors(f.SelectV2(replaced, f.ExpandDims(dy, -3), f.ExpandDims(x, -3)))
    return [with_shape(f, f.Sum(f.SelectV2(replaced, 0, each), -3), x.shape)]


@op(
    "LogMatrixDeterminant",
    "input: T -> sign: T, log_abs_determinant: T",
    LAPACK,
    axes="...__->...,...",
    shape=lambda x: [split_square(x)[0]] * 2,
    scratch=scratch.lapack(1),
    samples=lambda: [
        Sample(x, expect=[np.sign(_determinant_2_by_2(x)), np.log(abs(_determinant_2_by_2(x))).astype(x.dtype)])
        for x in (noise(3, 2, 2), noise(2, 2, imaginary=True))
    ],
)
def log_determinant(x: Array) -> list[Any]:
    sign, logarithm = np.linalg.slogdet(x)
    return [sign, logarithm.astype(x.dtype)]


@log_determinant.gradient
def _(f: OpBuilder, node: Node, dsign: Any, dlog: Any) -> list[Any]:
    sign = node.outputs[0]
    weight = f.ZerosLike(sign) if dlog is None else real_part(f, dlog)
    if dsign is not None and sign.dtype.kind == "c":
        turn = dsign * f.Conj(sign)
        weight = weight + turn - real_part(f, turn)
    return [_per_matrix(f, weight) * f.MatrixInverse(node.inputs[0], adjoint=True)]


def _solution_shape(matrix: Spec, rhs: Spec) -> Shape:
    (stack, rows, columns), (other_stack, other_rows, count) = split(matrix), split(rhs)
    if not compatible((rows,), (other_rows,)):
        raise InvalidArgumentError(f"the matrix has {rows} rows, but the right-hand side has {other_rows}")
    return stacked(broadcast_shapes(stack, other_stack), columns, count)


@op(
    "MatrixSolve",
    "matrix: T, rhs: T -> output: T",
    f"adjoint: bool = False; {LAPACK}",
    axes="...__,..._j->..._j",
    shape=lambda matrix, rhs: _solution_shape(Spec(matrix.dtype, square_shape(matrix)), rhs),
    scratch=scratch.lapack(1),
    samples=lambda: [
        Sample(noise(2, 2), noise(2, 3), expect=lambda a, b: _inverse_2_by_2(a) @ b),
        Sample(noise(2, 2), noise(2, 1), adjoint=True, expect=lambda a, b: _inverse_2_by_2(a.T) @ b),
    ],
)
def solve(matrix: Array, rhs: Array, *, adjoint: bool) -> Array:
    return np.linalg.solve(adjoint_of(matrix) if adjoint else matrix, rhs)


@solve.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    (matrix, rhs), (y,), adjoint = node.inputs, node.outputs, node.attrs["adjoint"]
    drhs = f.MatrixSolve(matrix, dy, adjoint=not adjoint)
    factors = (y, drhs) if adjoint else (drhs, y)
    return [
        lambda: unbroadcast(f, f.Neg(f.BatchMatMulV2(*factors, adj_y=True)), matrix),
        lambda: unbroadcast(f, drhs, rhs),
    ]


def _significant(singular: Array, x: Array, rtol: Array) -> Any:
    """Which singular values exceed `rtol` times the largest. A negative `rtol` stands for the rounding error."""
    rtol = np.where(rtol < 0, max(x.shape[-2:]) * np.finfo(x.dtype).eps, rtol)
    return singular > rtol[..., None] * singular[..., :1]


def _inverted_factors(x: Array, rtol: Array) -> tuple[Array, Array, Array]:
    """Two factors of the pseudo-inverse, and the singular values, in double precision."""
    u, singular, vh = np.linalg.svd(_doubled(x), full_matrices=False)
    reciprocal = np.where(_significant(singular, x, rtol), 1 / singular, 0)
    return adjoint_of(vh) * reciprocal[..., None, :], adjoint_of(u), singular


def _tolerant(x: Spec, rtol: Spec) -> tuple[Shape, int | None, int | None]:
    stack, rows, columns = split(x)
    if not compatible(broadcast_shapes(stack, rtol.shape), stack):
        raise InvalidArgumentError("rtol must be one number, or one for each matrix")
    return stack, rows, columns


def _pseudo_inverse_shape(x: Spec, rtol: Spec) -> Shape:
    stack, rows, columns = _tolerant(x, rtol)
    return stacked(stack, columns, rows)


@op(
    "_MatrixRank",
    "input: T, rtol: Trtol -> rank: int64",
    _TOLERANT,
    axes="...__,...->...",
    shape=lambda x, rtol: _tolerant(x, rtol)[0],
    scratch=scratch.lapack(1),
    differentiable=False,
    samples=lambda: [Sample(np.outer(noise(3), noise(2)), np.array(-1.0), expect=np.array(1))],
)
def rank(x: Array, rtol: Array) -> Any:
    return _significant(np.linalg.svdvals(_doubled(x)), x, rtol).sum(-1, dtypes.int64)


@op(
    "_PseudoInverse",
    "input: T, rtol: Trtol -> output: T",
    _TOLERANT,
    axes="...__,...->...__",
    shape=_pseudo_inverse_shape,
    scratch=scratch.lapack(0, squares=5, stacks=2),
    samples=lambda: [
        Sample(noise(3, 2), np.array(-1.0), expect=lambda x, _: _inverse_2_by_2(x.T @ x) @ x.T),
        Sample(noise(2, 3), np.array(-1.0), expect=lambda x, _: x.T @ _inverse_2_by_2(x @ x.T)),
    ],
)
def pseudo_inverse(x: Array, rtol: Array) -> Any:
    left, right, _ = _inverted_factors(x, rtol)
    return (left @ right).astype(x.dtype)


def _through_pseudo_inverse(f: OpBuilder, x: Any, y: Any, dy: Any) -> Any:
    """Golub and Pereyra's derivative, which holds while the rank does not change."""
    if x.shape and None not in x.shape[-2:] and x.shape[-2] < x.shape[-1]:
        # The products below are square in the columns, so those should be the shorter side.
        return dagger(f, _through_pseudo_inverse(f, dagger(f, x), dagger(f, y), dagger(f, dy)))
    if x.dtype in DOUBLE:
        # The products below may be out of range, or nearly cancel.
        return cast(f, _through_pseudo_inverse(f, *(cast(f, each, DOUBLE[x.dtype]) for each in (x, y, dy))), x.dtype)
    times = f.BatchMatMulV2
    gram, square = times(y, y, adj_y=True), times(y, dy, adj_y=True)
    inner = square - times(square, times(y, x)) - dagger(f, square)
    return times(y, inner, adj_x=True) + times(dagger(f, dy) - times(x, square), gram)


@pseudo_inverse.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [_through_pseudo_inverse(f, node.inputs[0], node.outputs[0], dy)]


def _least_squares_shape(matrix: Spec, rhs: Spec, rtol: Spec) -> list[Any]:
    stack, rows, columns = _tolerant(matrix, rtol)
    return [_solution_shape(matrix, rhs), stack, stacked(stack, shorter(rows, columns))]


def _normal_equations(a: Array, b: Array, rtol: Array) -> list[Any]:
    return [_inverse_2_by_2(a.T @ a) @ a.T @ b, np.array(2), np.sqrt(np.linalg.eigvalsh(a.T @ a))[::-1]]


@op(
    "_LeastSquares",
    "matrix: T, rhs: T, rtol: Trtol -> solution: T, rank: int64, s: T",
    _TOLERANT,
    shape=_least_squares_shape,
    scratch=scratch.lapack(1, squares=3, stacks=2),
    samples=lambda: [Sample(noise(3, 2), noise(3, 1), np.array(-1.0), expect=_normal_equations)],
)
def least_squares(matrix: Array, rhs: Array, rtol: Array) -> list[Any]:
    left, right, singular = _inverted_factors(matrix, rtol)
    kept = _significant(singular, matrix, rtol).sum(-1, dtypes.int64)
    return [(left @ (right @ rhs)).astype(rhs.dtype), kept, singular.astype(matrix.dtype)]


@least_squares.gradient
def _(f: OpBuilder, node: Node, dy: Any, drank: Any, ds: Any) -> list[Any]:
    matrix, rhs, rtol = node.inputs
    dy = f.ZerosLike(node.outputs[0]) if dy is None else dy
    inverted = f._PseudoInverse(matrix, rtol)

    def by_matrix() -> Any:
        dinverted = unbroadcast(f, f.BatchMatMulV2(dy, rhs, adj_y=True), inverted)
        dx = _through_pseudo_inverse(f, matrix, inverted, dinverted)
        if ds is None:
            return dx
        _, u, v = f.Svd(matrix)
        return dx + f.BatchMatMulV2(u * f.ExpandDims(real_part(f, ds), -2), v, adj_y=True)

    return [by_matrix, lambda: unbroadcast(f, f.BatchMatMulV2(inverted, dy, adj_x=True), rhs)]
