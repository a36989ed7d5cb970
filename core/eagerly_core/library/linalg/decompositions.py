"""Cholesky, QR, singular value and eigenvalue decompositions, over stacks of matrices.

A decomposition's vectors are arbitrary where values repeat, and so are their phases. A gradient that would depend on
that choice raises an error.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.library.elementwise.unary import REAL_PART
from eagerly_core.library.linalg.matrices import (
    LAPACK,
    adjoint_of,
    dagger,
    shorter,
    split,
    split_square,
    square_shape,
    stacked,
)
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import MATRICES
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import DOUBLE, noise
from eagerly_core.ops.gradient_tools import cast, rank_of, real_part, size_along, vector_of
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.specs import Shape, Spec


def _diagonal(f: OpBuilder, x: Any) -> Any:
    return f.MatrixBandPart(x, 0, 0)


def _half_lower(f: OpBuilder, x: Any) -> Any:
    return f.MatrixBandPart(x, -1, 0) - 0.5 * _diagonal(f, x)


def _onto_lower(f: OpBuilder, dx: Any) -> Any:
    """The gradient by a Hermitian matrix of which only the lower triangle was read."""
    return _half_lower(f, dx + dagger(f, dx))


def _as_diagonal(f: OpBuilder, values: Any) -> Any:
    return f.Einsum([values], equation="...i->...ii")


def _gaps(f: OpBuilder, values: Any) -> Any:
    return f.ExpandDims(values, -2) - f.ExpandDims(values, -1)


def _first_columns(f: OpBuilder, x: Any, count: Any) -> Any:
    rank = rank_of(x, "Svd")
    return f.Slice(x, (0,) * rank, vector_of(f, [*[-1] * (rank - 1), count]))


def _or_zeros(f: OpBuilder, gradient: Any, like: Any) -> Any:
    return f.ZerosLike(like) if gradient is None else gradient


def _size(f: OpBuilder, x: Any) -> Any:
    return f.ComplexAbs(x, Tout=REAL_PART[x.dtype]) if x.dtype.kind == "c" else f.Abs(x)


def _largest(f: OpBuilder, x: Any, axes: tuple[int, ...]) -> Any:
    """The largest size, or zero if there is no element."""
    size = _size(f, x)
    return f.Sum(size, axes, keep_dims=True) if 0 in (x.shape or ()) else f.Max(size, axes, keep_dims=True)


def _is_noise(f: OpBuilder, x: Any, scale: Any) -> Any:
    """Whether `x` is no more than the rounding error of numbers of the size `scale`."""
    # NumPy decomposes in double precision, in many steps, and then rounds to the dtype.
    return f.LessEqual(_size(f, x), scale * float(256 * np.finfo(float).eps + 4 * np.finfo(x.dtype).eps))


def _is_used(f: OpBuilder, dvalues: Any, *dvectors: Any) -> Any:
    """For each value, as a row: whether the loss depends on it or on one of its vectors."""
    moved = [f.Any(f.NotEqual(each, 0), -2) for each in dvectors]
    return f.ExpandDims(functools.reduce(f.LogicalOr, moved, f.NotEqual(dvalues, 0)), -2)


def _over_gaps(f: OpBuilder, x: Any, values: Any, used: Any) -> Any:
    """`x` over the differences of the values, with zeros on the diagonal."""
    gaps = _gaps(f, values)
    tied = _is_noise(f, gaps, f.ExpandDims(_largest(f, values, (-1,)), -1))
    repeated = f.Greater(f.Sum(cast(f, tied, dtypes.int64), -2, keep_dims=True), 1)
    message = (
        "the vectors of a decomposition have no gradient where its values repeat, because they are arbitrary there; "
        "use the values alone, or add noise to the matrix to part them"
    )
    return f.DivNoNan(f._Unless(x, f.LogicalAnd(repeated, used), message=message), f.SelectV2(tied, 0, gaps))


def _unless_turned(f: OpBuilder, x: Any, turn: Any, dvectors: Any, freedom: str = "the phase of a vector") -> Any:
    """`x`, unless `turn` shows that the loss changes with something that the decomposition chose at will."""
    wrong = f.Greater(_size(f, turn), _largest(f, dvectors, (-2, -1)) * float(np.finfo(turn.dtype).eps) ** (1 / 3))
    return f._Unless(x, wrong, message=f"the loss has no gradient, because it depends on {freedom}, which is arbitrary")


def _cholesky_samples() -> list[Sample]:
    factors = [np.tril(noise(3, 3, imaginary=imaginary), -1) + np.diag([2, 3, 4]) for imaginary in (False, True)]
    return [Sample(factor @ adjoint_of(factor), expect=factor) for factor in factors]


@op(
    "Cholesky",
    "input: T -> output: T",
    LAPACK,
    axes=MATRICES,
    shape=square_shape,
    scratch=scratch.lapack(1),
    samples=_cholesky_samples,
)
def cholesky(x: Array) -> Array:
    return np.linalg.cholesky(x)


@cholesky.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    (factor,), times = node.outputs, f.BatchMatMulV2
    inverse = f.MatrixInverse(factor)
    middle = _half_lower(f, times(factor, dy, adj_x=True))
    return [_onto_lower(f, times(inverse, times(middle, inverse), adj_x=True))]


def _qr_shape(x: Spec, *, full_matrices: bool) -> list[Shape]:
    stack, rows, columns = split(x)
    inner = rows if full_matrices else shorter(rows, columns)
    return [stacked(stack, rows, inner), stacked(stack, inner, columns)]


def _by_reflections(x: Array) -> list[Array]:
    q, inner = np.eye(len(x)), min(x.shape)
    for k in range(min(len(x) - 1, inner)):
        normal = np.where(np.arange(len(x)) < k, 0, (q.T @ x)[:, k])
        normal[k] += np.sign(normal[k]) * np.linalg.norm(normal)
        q = q - 2 * np.outer(q @ normal, normal) / (normal @ normal)
    return [q[:, :inner], np.triu(q.T @ x)[:inner]]


@op(
    "Qr",
    "input: T -> q: T, r: T",
    f"full_matrices: bool = False; {LAPACK}",
    axes=MATRICES,
    shape=_qr_shape,
    scratch=scratch.lapack(2, stacks=1),
    samples=lambda: [Sample(noise(*shape), expect=_by_reflections) for shape in [(3, 2), (2, 3)]],
)
def qr(x: Array, *, full_matrices: bool) -> Any:
    return np.linalg.qr(x, "complete" if full_matrices else "reduced")


@qr.gradient
def _(f: OpBuilder, node: Node, dq: Any, dr: Any) -> list[Any]:
    (x,), (q, r), times = node.inputs, node.outputs, f.BatchMatMulV2
    _, rows, columns = split(Spec(r.dtype, r.shape))
    if rows is not None and columns is not None and rows > columns:
        raise UnimplementedError("the complete QR decomposition of a tall matrix has no gradient; use the reduced one")
    diagonal = f.Sum(_diagonal(f, r), -2, keep_dims=True)
    leading = f.Any(f.NotEqual(_diagonal(f, f.OnesLike(r)), 0), -2, keep_dims=True)
    message = "the QR decomposition has no gradient where a column is a combination of those before it"
    x = f._Unless(x, f.LogicalAnd(leading, _is_noise(f, diagonal, _largest(f, r, (-2,)))), message=message)
    # The terms below nearly cancel, the more so as the columns are alike, so they are found in double precision.
    q, r = f.Qr(cast(f, x, DOUBLE.get(x.dtype, x.dtype)), full_matrices=node.attrs["full_matrices"])
    dq, dr = cast(f, _or_zeros(f, dq, q), q.dtype), cast(f, _or_zeros(f, dr, r), r.dtype)
    inside = times(q, dq, adj_x=True)
    mixed = inside - times(dr, r, adj_y=True)
    turned = dq + times(q, _half_lower(f, mixed - dagger(f, mixed)) - inside)
    # Only the first columns of a wide matrix decide q. This cuts them out, and pads their gradient again.
    first = _diagonal(f, f.OnesLike(r))
    inverse = f.MatrixInverse(times(r, first, adj_y=True))
    return [cast(f, times(turned, times(inverse, first, adj_x=True)) + times(q, dr), x.dtype)]


def _svd_shape(x: Spec, *, compute_uv: bool, full_matrices: bool) -> list[Shape]:
    stack, rows, columns = split(x)
    inner = shorter(rows, columns)
    vectors = [stacked(stack, n, n if full_matrices else inner) if compute_uv else (0,) for n in (rows, columns)]
    return [stacked(stack, inner), *vectors]


def _from_gram(x: Array) -> list[Array]:
    """The decomposition by way of the eigenvectors of x'x. Only their signs are taken from LAPACK's."""
    squares, v = (each[..., ::-1][..., : min(x.shape)] for each in np.linalg.eigh(x.T @ x))
    v = v * np.sign(v[0] * np.linalg.svd(x, full_matrices=False).Vh[:, 0])
    return [np.sqrt(squares), x @ v / np.sqrt(squares), v]


@op(
    "Svd",
    "input: T -> s: T, u: T, v: T",
    f"compute_uv: bool = True; full_matrices: bool = False; {LAPACK}",
    axes=lambda _, attrs: "...__->..._,...__,...__" if attrs["compute_uv"] else "...__->..._,_,_",
    shape=_svd_shape,
    scratch=scratch.lapack(2, squares=4),
    samples=lambda: [Sample(noise(*shape), expect=_from_gram) for shape in [(3, 2), (2, 3)]],
)
def svd(x: Array, *, compute_uv: bool, full_matrices: bool) -> list[Array]:
    if not compute_uv:
        return [np.linalg.svdvals(x).astype(x.dtype), np.empty(0, x.dtype), np.empty(0, x.dtype)]
    u, singular, vh = np.linalg.svd(x, full_matrices=full_matrices)
    return [singular.astype(x.dtype), u, adjoint_of(vh)]


@svd.gradient
def _(f: OpBuilder, node: Node, ds: Any, du: Any, dv: Any) -> list[Any]:
    (x,), times = node.inputs, f.BatchMatMulV2
    ds = real_part(f, _or_zeros(f, ds, node.outputs[0]))
    if not node.attrs["compute_uv"] or (du is None and dv is None):
        reduced = node.attrs["compute_uv"] and not node.attrs["full_matrices"]
        _, u, v = node.outputs if reduced else f.Svd(x)
        return [times(u * f.ExpandDims(ds, -2), v, adj_y=True)]
    s = node.outputs[0]
    across, down = f.ExpandDims(s, -2), f.ExpandDims(s, -1)
    is_zero = _is_noise(f, across, _largest(f, across, (-1,)))

    def parts(whole: Any, dwhole: Any) -> tuple[Any, Any, Any, Any]:
        """The vectors that have a value, their gradient, how it turns them within their span, and how out of it."""
        dwhole = _or_zeros(f, dwhole, whole)
        vectors, dvectors = whole, dwhole
        if node.attrs["full_matrices"]:
            vectors, dvectors = (_first_columns(f, each, size_along(f, s, -1)) for each in (whole, dwhole))
            spare = times(whole, dwhole, adj_y=True) - times(vectors, dvectors, adj_y=True)
            spare = spare - times(times(spare, vectors), vectors, adj_y=True)
            dwhole = _unless_turned(f, dwhole, spare - dagger(f, spare), dwhole, "the choice of the extra vectors")
        within = times(vectors, dvectors, adj_x=True)
        pull = dvectors - times(whole, times(dwhole, vectors, adj_x=True))
        outward = pull - times(vectors, times(vectors, pull, adj_x=True))
        return vectors, dvectors, within - dagger(f, within), f.DivNoNan(outward, f.SelectV2(is_zero, 0, across))

    (u, du, turn_u, out_u), (v, dv, turn_v, out_v) = parts(node.outputs[1], du), parts(node.outputs[2], dv)
    used = _is_used(f, ds, du, dv)
    middle = _over_gaps(f, f.DivNoNan(turn_u * across + down * turn_v, across + down), s, used) + _as_diagonal(f, ds)
    if x.dtype.kind == "c":
        middle = middle + f.DivNoNan(_diagonal(f, turn_u), 2 * across)
        middle = _unless_turned(f, middle, _diagonal(f, turn_u + turn_v), f.ConcatV2([du, dv], -2))
    # The vectors of a zero are arbitrary too, unless real and square matrices leave them only one direction.
    vanished = f.LogicalAnd(used, is_zero)
    if x.dtype.kind != "c":
        vanished = f.LogicalAnd(vanished, f.NotEqual(size_along(f, x, -2), size_along(f, x, -1)))
    middle = f._Unless(middle, vanished, message="the vectors of a singular value of zero have no gradient")
    return [times(times(u, middle) + out_u, v, adj_y=True) + times(u, out_v, adj_y=True)]


def _eigen_shape(x: Spec, *, compute_v: bool) -> list[Shape]:
    stack, size = split_square(x)
    return [stacked(stack, size), stacked(stack, size, size) if compute_v else (0,)]


def _eigen_sample(vectors: Array, solver: Any, dtype: type, **attrs: Any) -> Sample:
    """A matrix with these unit eigenvectors. Only their signs are taken from LAPACK's."""
    x = vectors @ np.diag([1.0, 3.0]) @ np.linalg.inv(vectors)
    signed = vectors * np.sign(vectors[0] * solver(x)[1][0])
    return Sample(x, expect=[np.array([1, 3], dtype), signed.astype(dtype)], **attrs)


def _eigen_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    return "...__->..._,...__" if attrs["compute_v"] else "...__->..._,_"


@op(
    "SelfAdjointEigV2",
    "input: T -> e: T, v: T",
    f"compute_v: bool = True; {LAPACK}",
    axes=_eigen_axes,
    shape=_eigen_shape,
    scratch=scratch.lapack(1, squares=2),
    samples=lambda: [_eigen_sample(np.array([[0.8, -0.6], [0.6, 0.8]]), np.linalg.eigh, float)],
)
def eigh(x: Array, *, compute_v: bool) -> list[Array]:
    values, vectors = np.linalg.eigh(x) if compute_v else (np.linalg.eigvalsh(x), np.empty(0, x.dtype))
    return [values.astype(x.dtype), vectors]


@eigh.gradient
def _(f: OpBuilder, node: Node, de: Any, dv: Any) -> list[Any]:
    e, v = node.outputs if node.attrs["compute_v"] else f.SelfAdjointEigV2(node.inputs[0])
    times, middle = f.BatchMatMulV2, _as_diagonal(f, de := _or_zeros(f, de, e))
    if dv is not None and node.attrs["compute_v"]:
        within = times(v, dv, adj_x=True)
        if v.dtype.kind == "c":
            within = _unless_turned(f, within, _diagonal(f, within - f.Conj(within)), dv)
        middle = middle + _over_gaps(f, within, e, _is_used(f, de, dv))
    return [_onto_lower(f, times(v, times(middle, v, adj_y=True)))]


def _general_eigen_shape(x: Spec, *, compute_v: bool, Tout: DType) -> list[Shape]:
    if Tout != np.result_type(x.dtype, np.complex64):
        raise InvalidArgumentError(f"Tout must be {np.result_type(x.dtype, np.complex64)}")
    return _eigen_shape(x, compute_v=compute_v)


@op(
    "Eig",
    "input: T -> e: Tout, v: Tout",
    f"compute_v: bool = True; {LAPACK}; Tout: {{complex}}",
    axes=_eigen_axes,
    shape=_general_eigen_shape,
    scratch=scratch.lapack(2, squares=2.5),
    samples=lambda: [
        _eigen_sample(np.array([[0.96, 0.6], [0.28, 0.8]]), np.linalg.eig, complex, Tout=np.dtype(complex))
    ],
)
def eig(x: Array, *, compute_v: bool, Tout: DType) -> list[Array]:
    return [each.astype(Tout) for each in (np.linalg.eig(x) if compute_v else (np.linalg.eigvals(x), np.empty(0)))]


@eig.gradient
def _(f: OpBuilder, node: Node, de: Any, dv: Any) -> list[Any]:
    (x,), times = node.inputs, f.BatchMatMulV2
    e, v = node.outputs if node.attrs["compute_v"] else f.Eig(x, Tout=node.attrs["Tout"])
    middle = _as_diagonal(f, de := _or_zeros(f, de, e))
    if dv is not None and node.attrs["compute_v"]:
        within = times(v, dv, adj_x=True)
        turn = _diagonal(f, within - f.Conj(within))
        if x.dtype.kind != "c":
            # The vector of a real value stays real, so it has no phase.
            turn = f.SelectV2(f.ExpandDims(f.Equal(e, f.Conj(e)), -2), 0, turn)
        within = _unless_turned(f, within, turn, dv)
        # The vectors have unit length, so the part of the gradient that would stretch them is removed.
        within = within - times(v, times(v, real_part(f, _diagonal(f, within))), adj_x=True)
        middle = middle + _over_gaps(f, within, f.Conj(e), _is_used(f, de, dv))
    dx = f.MatrixSolve(v, times(middle, v, adj_y=True), adjoint=True)
    return [dx if x.dtype.kind == "c" else f.Real(dx, Tout=x.dtype)]
