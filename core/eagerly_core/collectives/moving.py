"""The routines that move a split tensor's elements: by ranges, and by index."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.collectives.routines import Exchanging, Member, routine
from eagerly_core.dtypes import Array
from eagerly_core.library.arranging.slicing import along, detached
from eagerly_core.library.indexing.gather import add_at, as_positions
from eagerly_core.ops.shape_rules import BadIndexError

# The start and stop of a range, for each member.
Runs = Sequence[Sequence[int]]


def _overlap(a: Sequence[int], b: Sequence[int]) -> tuple[int, int]:
    return max(a[0], b[0]), min(a[1], b[1])


def _neighbours(rank: int, plan: Mapping[str, Any]) -> list[int] | None:
    if plan["source_axis"] != plan["target_axis"]:
        return None
    have, want = plan["have"], plan["want"]
    pairs = ((_overlap(have[rank], want[other]), _overlap(have[other], want[rank])) for other in range(len(have)))
    return [other for other, both in enumerate(pairs) if any(start < stop for start, stop in both)]


@routine("move", _neighbours)
def move(
    member: Member, x: Array, *, source_axis: int, have: Runs, target_axis: int, want: Runs, rounds: int
) -> Exchanging[list[Array]]:
    """Each member has a range of one axis, and ends with a range of the same axis or of another."""
    rank = member.rank

    def within(array: Array, axis: int, own: Sequence[int], other: Sequence[int]) -> Array:
        """The part of an array that lies in the range `other` of an axis. `own` is its range, if on that axis."""
        start, stop = other if source_axis != target_axis else (end - own[0] for end in _overlap(own, other))
        part: Array = array[along(axis, array.ndim, slice(start, max(start, stop)))]
        return part

    given = {other: within(x, target_axis, have[rank], run) for other, run in enumerate(want)}
    shape = list(x.shape)
    shape[source_axis] = have[-1][1]
    shape[target_axis] = want[rank][1] - want[rank][0]
    if given[rank].shape == tuple(shape):
        result, places = detached(given.pop(rank), x), {}
    else:
        result = member.runtime.allocate(tuple(shape), x.dtype)
        places = {other: within(result, source_axis, want[rank], run) for other, run in enumerate(have)}
    for turn in range(rounds):
        sent, filled = (
            {other: chunk for other, block in blocks.items() if (chunk := _chunk(block, turn, rounds)).size}
            for blocks in (given, places)
        )
        received = yield sent, filled
        for other, place in filled.items():
            place[...] = received.pop(other)
    return [result]


def _chunk(block: Array, turn: int, rounds: int) -> Array:
    axis = next((axis for axis, size in enumerate(block.shape) if size >= rounds), int(np.argmax(block.shape)))
    size = block.shape[axis]
    chunk: Array = block[along(axis, block.ndim, slice(size * turn // rounds, size * (turn + 1) // rounds))]
    return chunk


def _flat_positions(coordinates: Sequence[Array], sizes: Sequence[int]) -> Array:
    flat: Any = 0
    for coordinate, size in zip(coordinates, sizes, strict=True):
        index = as_positions(coordinate).astype(np.int64, copy=False)
        if (wrong := (index < -size) | (index >= size)).any():
            raise BadIndexError(f"index {index[wrong][0]} is out of range for an axis of size {size}")
        flat = flat * size + np.where(index < 0, index + size, index)
    positions: Array = flat
    return positions


def _by_owner(positions: Array, starts: Array) -> tuple[list[Array], list[Array]]:
    """For each member: which of the positions it holds, in their order, and where those are in its piece."""
    owners = np.searchsorted(starts[1:], positions, "right").astype(np.uint16)
    chosen = np.split(np.argsort(owners, stable=True), np.bincount(owners, minlength=len(starts)).cumsum()[:-1])
    return chosen, [positions[which] - start for which, start in zip(chosen, starts, strict=True)]


def _key(positions: Array, shape: Sequence[int]) -> tuple[Array, ...]:
    return (positions,) * len(shape) if len(shape) == 1 or not positions.size else np.unravel_index(positions, shape)


@routine("take")
def take(
    member: Member, x: Array, *coordinates: Array, sizes: Sequence[int], bounds: Sequence[int], rounds: int
) -> Exchanging[list[Array]]:
    """`x[coordinates]`, for `x` split on its first axis. Each member asks the owners for what its coordinates name."""
    starts, rest = np.array(bounds[:-1]) * math.prod(sizes[1:]), x.shape[len(sizes) :]
    result = member.runtime.allocate((coordinates[0].size, *rest), x.dtype)
    chunks = (np.array_split(each, rounds) for each in (result, *map(np.ravel, coordinates)))
    for place, *chunk in zip(*chunks, strict=True):
        chosen, wanted = _by_owner(_flat_positions(chunk, sizes), starts)
        asked = yield from member.all_to_all(wanted)
        answers = yield from member.all_to_all([x[_key(each, x.shape[: len(sizes)])] for each in asked])
        for which, rows in zip(chosen, answers, strict=True):
            place[which] = rows
    return [result.reshape(*coordinates[0].shape, *rest)]


@routine("put")
def put(
    member: Member, x: Array, values: Array, *coordinates: Array, sizes: Sequence[int], bounds: Sequence[int], how: str
) -> Exchanging[list[Array]]:
    """`x` after `x[coordinates] = values`, or after the ufunc named `how` has combined them.

    Coordinates are vectors, and the members' follow one another.
    """
    result = member.runtime.allocate(x.shape, x.dtype)
    result[...] = x
    member.runtime.host.reserve(2 * values.nbytes + 32 * len(values))
    chosen, wanted = _by_owner(_flat_positions(coordinates, sizes), np.array(bounds[:-1]) * math.prod(sizes[1:]))
    places = yield from member.all_to_all(wanted)
    arrived = yield from member.all_to_all([values[which] for which in chosen])
    for positions, rows in zip(places, arrived, strict=True):
        key = _key(positions, x.shape[: len(sizes)])
        if how == "add":
            add_at(result, key, rows)
        elif how in ("maximum", "minimum"):
            getattr(np, how).at(result, key, rows)
        else:
            result[key] = rows
    return [result]
