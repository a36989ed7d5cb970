"""Sorting a split vector. A sample of all pieces decides which range of values each member sorts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.collectives.routines import Exchanging, Member, routine
from eagerly_core.dtypes import Array
from eagerly_core.library.statistics.sorting import arg_sort, search_sorted, sort

_SAMPLES_FOR_EACH = 256
_FEW = 4


@routine("sort")
def sample_sort(
    member: Member, x: Array, *, bounds: Sequence[int], descending: bool, stable: bool, positions: bool
) -> Exchanging[list[Array]]:
    """The member's range of the sorted vector or, with `positions`, of the order that sorts it."""
    member.runtime.host.reserve(2 * x.nbytes + 24 * x.size * positions)
    # A descending sort is an ascending one from the far end of the vector, which keeps equal values in their order.
    way = slice(None, None, -1 if descending else 1)
    place, lengths = range(member.size)[way].index(member.rank), np.diff(bounds)[way]

    def exchange(arrays: Sequence[Array]) -> Exchanging[list[Array]]:
        return (yield from member.all_to_all(arrays[way]))[way]

    def ordered(values: Array, carried: Any) -> tuple[Array, Any]:
        if not positions:
            return sort.kernel(values, axis=0, descending=False, stable=stable), None
        order = arg_sort.kernel(values, axis=0, descending=False, stable=stable)
        return values[order], carried[order]

    carried: Any
    values, carried = x[way], np.arange(*bounds[member.rank : member.rank + 2])[way] if positions else None
    # For a few cuts, partitioning is quicker than sorting. It loses the order of equal values, if that can be seen.
    partitions = member.size <= _FEW and not positions and x.dtype.kind in "fiu" and not np.signbit(x[x == 0]).any()
    if not partitions:
        values, carried = ordered(values, carried)
    step = max(1, bounds[-1] // (_SAMPLES_FOR_EACH * member.size**2))
    samples = yield from exchange([values[::step]] * member.size)
    cuts = _cuts(values, samples, place, _count_below if partitions else search_sorted.kernel)
    if partitions and (inner := [cut for cut in cuts if 0 < cut < len(values)]):
        values = np.partition(values, inner[0] if len(inner) == 1 else inner)
    values = np.concatenate((yield from exchange(np.split(values, cuts))))
    if positions:
        carried = np.concatenate((yield from exchange(np.split(carried, cuts))))
    values, carried = ordered(values, carried)
    result = carried if positions else values
    # The sample gave each member about its share. What is too much goes to its neighbours.
    counts = np.concatenate((yield from exchange([np.array([len(result)])] * member.size)))
    cuts = np.clip(lengths.cumsum()[:-1] - counts[:place].sum(), 0, len(result))
    return [np.concatenate((yield from exchange(np.split(result, cuts))))[way]]


def _cuts(values: Array, samples: Sequence[Array], place: int, count_below: Callable[..., Any]) -> Any:
    """How many values go to the members before each. Those that equal a sample are ordered by their members."""
    pooled = np.concatenate(samples)
    order = arg_sort.kernel(pooled, axis=0, descending=False, stable=True)
    chosen = order[np.arange(1, len(samples)) * len(order) // len(samples)]
    is_later = chosen >= sum(map(len, samples[: place + 1]))
    return np.where(is_later, *(count_below(values, pooled[chosen], side=side) for side in ("right", "left")))


def _count_below(values: Array, limits: Array, side: str) -> list[Any]:
    """`searchsorted` for values that are not sorted."""
    numbers, is_below = np.count_nonzero(values == values), np.less if side == "left" else np.less_equal
    return [np.count_nonzero(is_below(values, limit)) if limit == limit else numbers for limit in limits]
