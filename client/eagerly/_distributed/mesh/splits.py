"""The arithmetic of splits. None stands for a tensor that is whole on every member."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from eagerly._runtime.composite import Split
from eagerly_core.collectives.schedules import even_split
from eagerly_core.specs import Spec

# From this many bytes, a new tensor is split.
SPLIT_FROM = 1 << 20
# An op that cannot run on pieces may gather this much on every member.
GATHER_LIMIT = 256 << 20
# An operand that every member needs is brought in blocks of this size, if it is over twice that.
BLOCK_BYTES = 24 << 20
# From this size, a sum of the members' results is left split.
SCATTERED_FROM = 8 << 20
# A routine moves about this much in one exchange, which bounds the memory that messages take.
ROUND_BYTES = 8 << 20


def of_sizes(axis: int, sizes: Iterable[int]) -> Split:
    return Split(axis, tuple(itertools.accumulate(sizes, initial=0)))


def even(axis: int, length: int, members: int) -> Split:
    return of_sizes(axis, even_split(length, members))


def best_axis(shape: Sequence[int], members: int) -> int:
    """The first that shares out about evenly, or else the longest."""
    fair = (axis for axis, size in enumerate(shape) if size >= 4 * members or (size and not size % members))
    return next(fair, shape.index(max(shape)))


def is_large(spec: Spec) -> bool:
    return (spec.nbytes or 0) >= SPLIT_FROM


def automatic(spec: Spec, members: int) -> Split | None:
    """How a tensor is laid out when nothing else decides."""
    shape: Any = spec.shape
    return even(axis := best_axis(shape, members), shape[axis], members) if is_large(spec) else None


def with_size(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def clipped(bounds: Sequence[int], start: int, stop: int) -> tuple[int, ...]:
    """The bounds of the positions from `start` to `stop`, counted from `start`."""
    return tuple(min(max(bound, start), stop) - start for bound in bounds)
