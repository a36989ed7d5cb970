"""Sorting a split vector. A sample of all pieces decides which range of values each member sorts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core.collectives.routines import Exchanging, Member, routine
from eagerly_core.dtypes import Array
from eagerly_core.library.statistics.sorting import arg_sort, search_sorted, sort

_SAMPLES_FOR_EACH = 64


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

    values, carried = ordered(x[way], np.arange(*bounds[member.rank : member.rank + 2])[way] if positions else None)
    step = max(1, bounds[-1] // (_SAMPLES_FOR_EACH * member.size**2))
    cuts = _cuts(values, (yield from exchange([values[::step]] * member.size)), place, step)
    values = np.concatenate((yield from exchange(np.split(values, cuts))))
    if positions:
        carried = np.concatenate((yield from exchange(np.split(carried, cuts))))
    values, carried = ordered(values, carried)
    result = carried if positions else values
    # The sample gave each member about its share. What is too much goes to its neighbours.
    counts = np.concatenate((yield from exchange([np.array([len(result)])] * member.size)))
    cuts = np.clip(lengths.cumsum()[:-1] - counts[:place].sum(), 0, len(result))
    return [np.concatenate((yield from exchange(np.split(result, cuts))))[way]]


def _cuts(values: Array, samples: Sequence[Array], place: int, step: int) -> Any:
    """Where to cut sorted values into a run for each member. Equal ones are ordered by member and then by position."""
    pooled = np.concatenate(samples)
    order = arg_sort.kernel(pooled, axis=0, descending=False, stable=True)
    chosen = order[np.arange(1, len(samples)) * len(order) // len(samples)]
    first = sum(map(len, samples[:place]))
    left, right = (search_sorted.kernel(values, pooled[chosen], side=side) for side in ("left", "right"))
    own = np.where(chosen >= first + len(samples[place]), right, (chosen - first) * step)
    return np.where(chosen < first, left, own)
