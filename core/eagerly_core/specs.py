"""What is known of a tensor before it is computed."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.numpy_errors import BadAxisError

# None stands for an unknown size, and in place of the tuple for an unknown rank.
Shape: TypeAlias = tuple[int | None, ...] | None

MAX_RANK = 32
# From this many bytes a tensor is checked against the memory limit, and sent through shared memory.
LARGE = 256 << 10


class Spec(NamedTuple):
    dtype: DType
    shape: Shape
    # The elements, as a Python scalar or nested tuples. Only for an op's static inputs, when known.
    value: Any = None
    # For a resource: the spec of the variable's value.
    held: "Spec | None" = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements, if it is known."""
        if self.shape is None or None in self.shape:
            return None
        return math.prod(self.shape)  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int | None:
        size = self.size
        return None if size is None else size * self.dtype.itemsize

    def __str__(self) -> str:
        return dtypes.name(self.dtype) + format_shape(self.shape)


def total_bytes(specs: Iterable[Spec]) -> int:
    """A variable counts as its value, and an unknown size as nothing."""
    return sum((spec.held or spec).nbytes or 0 for spec in specs)


_LARGEST_STATIC = 4 * MAX_RANK


def spec_of(value: Any, static: bool = False) -> Spec:
    """The spec of what a kernel takes or gives: an array, a NumPy scalar, or a resource."""
    if value.dtype is dtypes.resource:
        return Spec(dtypes.resource, (), held=value.held)
    if static and value.size <= _LARGEST_STATIC:
        return Spec(value.dtype, value.shape, _frozen(value.tolist()))
    return Spec(value.dtype, value.shape)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def format_shape(shape: Shape) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def compatible(a: Shape, b: Shape) -> bool:
    """Whether one tensor could have both shapes."""
    if a is None or b is None or a == b:
        return True
    return len(a) == len(b) and all(m is None or n is None or m == n for m, n in zip(a, b, strict=True))


def merge_shapes(a: Shape, b: Shape) -> Shape:
    """All that two descriptions of one shape say together."""
    if not compatible(a, b):
        raise InvalidArgumentError(f"shapes {format_shape(a)} and {format_shape(b)} must be equal")
    if a is None or b is None:
        return b if a is None else a
    return tuple(n if m is None else m for m, n in zip(a, b, strict=True))


def common_shape(a: Shape, b: Shape) -> Shape:
    """What is known of a tensor that has one of two shapes."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    if a is None or b is None:
        return None
    rank = max(len(a), len(b))
    sizes = []
    for m, n in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True):
        if m is not None and n is not None and m != n and 1 not in (m, n):
            raise InvalidArgumentError(
                f"shapes {format_shape(a)} and {format_shape(b)} do not broadcast: counting from the "
                "last axis, sizes must be equal or 1"
            )
        sizes.append(n if m == 1 or (m is None and n != 1) else m)
    return tuple(sizes)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        valid = f"valid axes are {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise BadAxisError(f"axis {axis} is out of range for rank {rank}: {valid}")
    return axis % rank
