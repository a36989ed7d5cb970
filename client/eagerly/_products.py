"""The `@` operator, whose op depends on the ranks of its operands."""

from eagerly._operands import cast_value, static_ints
from eagerly._runtime.backend import Value
from eagerly._runtime.dispatch import execute
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging.shapes import expand_dims, squeeze
from eagerly_core.library.linalg.matmul import batch_matmul, matmul


def matrix_product(a: Value, b: Value) -> Value:
    """A vector is taken as a row on the left and as a column on the right, and that axis is dropped again."""
    ranks = a.spec.rank, b.spec.rank
    if 0 in ranks:
        raise InvalidArgumentError(f"operands need at least one axis, but are {a.spec} and {b.spec}; use * to scale")
    if a.spec.dtype == dtypes.bool_:  # Whether any pair is true. A sum of ones may be rounded, but never to 0.
        return cast_value(matrix_product(*(cast_value(each, dtypes.float32) for each in (a, b))), dtypes.bool_)
    added = tuple(axis for axis, rank in zip((-2, -1), ranks, strict=True) if rank == 1)
    a, b = (_with_axis(each, axis) if axis in added else each for each, axis in ((a, -2), (b, -1)))
    (product,) = execute(matmul if a.spec.rank == b.spec.rank == 2 else batch_matmul, (a, b))
    return execute(squeeze, (product,), (("squeeze_dims", added),))[0] if added else product


def _with_axis(vector: Value, axis: int) -> Value:
    return execute(expand_dims, (vector, static_ints(axis)))[0]
