"""Diagonals and bands of stacks of matrices. Diagonal `k` lies `k` places above the main one."""

from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.library.linalg.matrices import split, stacked
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise
from eagerly_core.ops.gradient_tools import cast, size_along, with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.specs import Shape, Spec, compatible, format_shape, spec_of

_ATTRS = "T: {numeric, bool}; align: {'LEFT_RIGHT', 'RIGHT_LEFT', 'LEFT_LEFT', 'RIGHT_RIGHT'} = 'RIGHT_LEFT'"


@op(
    "MatrixBandPart",
    "input: T, num_lower: Tindex, num_upper: Tindex -> band: T",
    "T: {numeric, bool}; Tindex: {index} = int64",
    axes="...__->...__",
    scratch=scratch.arrays(indices=2, widens=False),
    shape=lambda x, lower, upper: stacked(*split(x)),
    samples=lambda: [Sample(noise(3, 3), np.array(0), np.array(1), expect=lambda x, *_: np.triu(np.tril(x, 1)))],
)
def band_part(x: Array, lower: Array, upper: Array) -> Array:
    """Keeps this many diagonals below and above the main one; a negative count keeps all."""
    above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(((lower < 0) | (-above <= lower)) & ((upper < 0) | (above <= upper)), x, np.zeros((), x.dtype))


@band_part.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [f.MatrixBandPart(dy, *node.inputs[1:])]


def _offset(k: Spec) -> int | None:
    if k.value is None:
        return None
    offset, *others = set(np.ravel(k.value).tolist())
    if others:
        raise UnimplementedError("k must name one diagonal, not a band")
    return int(offset)


def _length(rows: int, columns: int, k: int) -> int:
    return max(min(rows + min(k, 0), columns - max(k, 0)), 0)


def _diagonal_shape(x: Spec, k: Spec, padding: Spec) -> Shape:
    (stack, rows, columns), offset = split(x), _offset(k)
    return stacked(stack, None if rows is None or columns is None or offset is None else _length(rows, columns, offset))


@op(
    "MatrixDiagPartV3",
    "input: T, k: int32, padding_value: T -> diagonal: T",
    _ATTRS,
    shape=_diagonal_shape,
    static=["k"],
    samples=lambda: [Sample(noise(2, 3), np.int32(1), np.array(0.0), expect=noise(2, 3)[[0, 1], [1, 2]])],
)
def diagonal_part(x: Array, k: Array, padding: Array) -> Array:
    return np.diagonal(x, _offset(spec_of(k, static=True)) or 0, -2, -1).copy()


@diagonal_part.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    x, k, _ = node.inputs
    sides = [size_along(f, x, axis) for axis in (-2, -1)]
    sides = [side if isinstance(side, int) else cast(f, side, k.dtype) for side in sides]
    return [with_shape(f, f.MatrixDiagV3(dy, k, *sides, 0), x.shape)]


def _matrix_shape(diagonal: Spec, k: Spec, rows: Spec, columns: Spec, padding: Spec) -> Any:
    """A side of -1 is as short as the diagonal allows; if both are, the matrix is square."""
    if diagonal.shape is None:
        return None
    if not diagonal.shape:
        raise InvalidArgumentError("the diagonal needs at least one axis")
    *stack, length = diagonal.shape
    offset, sides = _offset(k), [rows.value, columns.value]
    if length is None or offset is None or None in sides:
        return (*stack, *(None if side == -1 else side for side in sides))
    least = [length + abs(offset)] * 2 if sides == [-1, -1] else [length - min(offset, 0), length + max(offset, 0)]
    height, width = (shortest if side == -1 else side for side, shortest in zip(sides, least, strict=True))
    if min(height, width) < 0 or _length(height, width, offset) != length:
        raise InvalidArgumentError(f"diagonal {offset} of a {height} by {width} matrix does not have {length} elements")
    return (*stack, height, width)


@op(
    "MatrixDiagV3",
    "diagonal: T, k: int32, num_rows: int32, num_cols: int32, padding_value: T -> output: T",
    _ATTRS,
    shape=_matrix_shape,
    static=["k", "num_rows", "num_cols"],
    samples=lambda: [
        Sample(noise(2), *map(np.int32, (-1, -1, -1)), np.array(0.0), expect=np.diag(noise(2), -1)),
    ],
)
def diagonal_matrix(diagonal: Array, k: Array, rows: Array, columns: Array, padding: Array) -> Array:
    specs = [spec_of(each, static=True) for each in (k, rows, columns, padding)]
    return _put_diagonal(np.full(_matrix_shape(spec_of(diagonal), *specs), padding), diagonal, specs[0])


def _put_diagonal(matrix: Array, diagonal: Array, k: Spec) -> Array:
    steps, offset = np.arange(diagonal.shape[-1]), _offset(k) or 0
    matrix[..., steps - min(offset, 0), steps + max(offset, 0)] = diagonal
    return matrix


@diagonal_matrix.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    along = f.MatrixDiagPartV3(dy, node.inputs[1], 0)
    return [along, None, None, None, lambda: total(f, dy) - total(f, along)]


def _changed_shape(x: Spec, diagonal: Spec, k: Spec) -> Shape:
    if not compatible(diagonal.shape, expected := _diagonal_shape(x, k, diagonal)):
        raise InvalidArgumentError(f"the diagonal must have the shape {format_shape(expected)}")
    return x.shape


@op(
    "MatrixSetDiagV3",
    "input: T, diagonal: T, k: int32 -> output: T",
    _ATTRS,
    shape=_changed_shape,
    static=["k"],
    samples=lambda: [Sample(noise(2, 3), noise(2), np.int32(1), expect=_with_upper_diagonal)],
)
def set_diagonal(x: Array, diagonal: Array, k: Array) -> Array:
    _changed_shape(spec_of(x), spec_of(diagonal), place := spec_of(k, static=True))
    return _put_diagonal(x.copy(), diagonal, place)


def _with_upper_diagonal(x: Array, diagonal: Array, _: Array) -> Array:
    return np.array([[x[0, 0], diagonal[0], x[0, 2]], [*x[1, :2], diagonal[1]]])


@set_diagonal.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    _, diagonal, k = node.inputs
    return [lambda: f.MatrixSetDiagV3(dy, f.ZerosLike(diagonal), k), lambda: f.MatrixDiagPartV3(dy, k, 0)]


def total(f: OpBuilder, x: Any) -> Any:
    """The sum of all elements."""
    return f.Sum(f.Reshape(x, (-1,)), 0)
