"""Pieces of shape rules that many ops share."""

import functools
from collections.abc import Iterable

from eagerly_core.errors import BadIndexError as BadIndexError
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import MAX_RANK, Shape, Spec, broadcast_shapes, compatible, format_shape, normalize_axis


def same_shape(first: Spec, *others: Spec) -> Shape:
    return first.shape


def scalar_shape(*inputs: Spec) -> Shape:
    return ()


def broadcast_shape(*inputs: Spec) -> Shape:
    return functools.reduce(broadcast_shapes, (spec.shape for spec in inputs))


def of_rank(rank: int | None) -> Shape:
    """A shape of which at most the rank is known."""
    if rank is not None and rank > MAX_RANK:
        raise InvalidArgumentError(f"the result would have more than {MAX_RANK} axes")
    return None if rank is None else (None,) * rank


def require_rank(spec: Spec, rank: int, name: str) -> tuple[int | None, ...]:
    """The sizes of an input that must have exactly this rank."""
    if spec.rank not in (rank, None):
        raise InvalidArgumentError(f"{name} must have rank {rank}, but its shape is {format_shape(spec.shape)}")
    return spec.shape or (None,) * rank


def require_broadcast_to(shape: Shape, target: Shape) -> None:
    if shape is None or target is None:
        return
    tail = target[max(len(target) - len(shape), 0) :]
    if not compatible(tuple(None if size == 1 else size for size in shape), tail):
        raise InvalidArgumentError(
            f"shape {format_shape(shape)} does not broadcast to {format_shape(target)}: counting from the "
            "last axis, each size must be the target's or 1"
        )


def ints_in(spec: Spec, name: str) -> tuple[int, ...] | None:
    """The elements of a static input that is a scalar or a vector, if they are known."""
    if (spec.rank or 0) > 1:
        raise InvalidArgumentError(f"{name} must be a scalar or a vector, but its shape is {format_shape(spec.shape)}")
    return spec.value if spec.value is None or spec.rank else (spec.value,)


def shape_in(spec: Spec, name: str = "the shape") -> Shape:
    """The shape that a static vector of sizes describes."""
    require_rank(spec, 1, name)
    if spec.value is None:
        return of_rank(spec.size)
    if any(size < 0 for size in spec.value):
        raise InvalidArgumentError(f"sizes cannot be negative, but {name} is {list(spec.value)}")
    return tuple(spec.value)


def axis_in(spec: Spec, rank: int | None) -> int | None:
    """The axis that a static scalar names, counted from the front, if that is known."""
    require_rank(spec, 0, "the axis")
    return None if spec.value is None or rank is None else normalize_axis(spec.value, rank)


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normalized)) < len(normalized):
        raise InvalidArgumentError(f"axes {list(normalized)} name one axis twice")
    return normalized


def spliced(shape: Shape, axis: int, sizes: Shape) -> Shape:
    """`shape` with `sizes` in place of one axis, which is counted from the front."""
    return None if shape is None or sizes is None else (*shape[:axis], *sizes, *shape[axis + 1 :])
