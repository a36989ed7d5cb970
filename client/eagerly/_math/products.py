"""Products of matrices, vectors and tensors."""

import math
from collections.abc import Sequence

from eagerly._math.arguments import ArrayLike, cast, integer, integers, operand, public, rank_of, run, tensors
from eagerly._math.manipulation import moveaxis
from eagerly._tensor import Tensor, matrix_multiply, raw_ops
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import conj, size_along, vector_of, with_shape
from eagerly_core.ops.shape_rules import normalize_axes
from eagerly_core.specs import compatible, format_shape


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    return matrix_multiply(x1, x2)


@public
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    return operand(x).mT


@public
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    a, b = (x if axis == -1 and x.ndim else moveaxis(x, axis, -1) for x in tensors((x1, x2)))
    _require_same_sizes(a.shape[-1:], b.shape[-1:])
    wide = WIDER.get(a.dtype, a.dtype)
    return cast(run("Sum", conj(raw_ops, cast(a, wide)) * cast(b, wide), -1), a.dtype)


@public
def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    a, b = tensors((x1, x2))
    if not isinstance(axes, Sequence):
        if integer(axes, "axes") < 0:
            raise InvalidArgumentError(f"axes is {axes}, but cannot be negative")
        axes = (range(-axes, 0), range(axes))
    if len(axes) != 2:
        raise InvalidArgumentError("axes is an int, or a pair of sequences of axes")
    inner_a, inner_b = (
        normalize_axes(integers(each, "an axis"), rank_of(x)) for each, x in zip(axes, (a, b), strict=True)
    )
    _require_same_sizes(tuple(a.shape[axis] for axis in inner_a), tuple(b.shape[axis] for axis in inner_b))
    outer_a = tuple(axis for axis in range(a.ndim) if axis not in inner_a)
    outer_b = tuple(axis for axis in range(b.ndim) if axis not in inner_b)
    product = run("MatMul", _as_matrix(a, outer_a, inner_a), _as_matrix(b, inner_b, outer_b))
    kept = [(a, axis) for axis in outer_a] + [(b, axis) for axis in outer_b]
    shaped = run("Reshape", product, vector_of(raw_ops, [size_along(raw_ops, x, axis) for x, axis in kept]))
    result: Tensor = with_shape(raw_ops, shaped, tuple(x.shape[axis] for x, axis in kept))
    return result


def _as_matrix(x: Tensor, rows: tuple[int, ...], columns: tuple[int, ...]) -> Tensor:
    sizes = [math.prod(size_along(raw_ops, x, axis) for axis in axes) for axes in (rows, columns)]
    return run("Reshape", run("Transpose", x, rows + columns), vector_of(raw_ops, sizes))


def _require_same_sizes(a: tuple[int | None, ...], b: tuple[int | None, ...]) -> None:
    if not compatible(a, b):
        raise InvalidArgumentError(
            f"the summed axes must have equal sizes, not {format_shape(a)} and {format_shape(b)}"
        )
