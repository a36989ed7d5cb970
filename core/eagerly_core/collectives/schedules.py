"""Who sends what to whom. A schedule is one member's steps over a flat input and a flat output.

Nothing here touches data. Every schedule keeps one rule: a value is sent at an earlier `time` than it
is received. So a task that runs all its members' steps in order of time never waits on itself.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Up to this size a message costs more than its bytes, so schedules save hops instead of traffic.
SMALL_BYTES = 64 << 10
# One lap of a ring moves this much, as one chunk from each member.
LAP_BYTES = 8 << 20
LEAST_CHUNK_BYTES = 256 << 10
# How many chunks a member keeps on their way, so that the wire and the arithmetic overlap.
IN_FLIGHT = 2

_NOTHING = slice(0, 0)


class Step(NamedTuple):
    """Makes one value, stores it at `put` in the output, and sends it to the ranks in `send`.

    The value is what `receive` sends, or the `take` range of the input, or the two merged. With neither,
    it is what the output already holds at `put`.
    """

    time: int
    receive: int | None = None
    take: slice | None = None
    put: slice | None = None
    send: tuple[int, ...] = ()
    # `take` is a range of the previous step's value, not of the input.
    carry: bool = False
    # This merge is the one after which the value covers every member.
    completes: bool = False


def even_split(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def ranges(sizes: Sequence[int], start: int = 0) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=start))))


def distances(size: int) -> list[int]:
    """The powers of two below `size`."""
    return [1 << power for power in range((size - 1).bit_length())]


def partners(rank: int, size: int) -> set[int]:
    """The members that any schedule but `all_to_all` may pair with this one. The relation is mutual."""
    return {(rank + sign * distance) % size for distance in distances(size) for sign in (1, -1)}


def all_reduce(rank: int, size: int, length: int, itemsize: int) -> Iterator[Step]:
    if length * itemsize <= SMALL_BYTES:
        return _doubling(rank, size, slice(0, length))
    laps = []
    for chunks in _laps(even_split(length, size), itemsize):
        *reducing, last = _reducing_lap(rank, chunks)
        first, *gathering = _gathering_lap(rank, chunks)
        laps.append([*reducing, last._replace(put=first.put, send=first.send), *gathering])
    return _overlapped(laps)


def reduce_scatter(rank: int, blocks: Sequence[int], itemsize: int) -> Iterator[Step]:
    """The input is every member's block; the output is this member's."""
    mine = ranges(blocks)[rank]
    if sum(blocks) * itemsize <= SMALL_BYTES:
        steps = [step._replace(put=None) for step in _doubling(rank, len(blocks), slice(0, sum(blocks)))]
        return iter([*steps, Step(steps[-1].time, take=mine, put=slice(0, blocks[rank]), carry=True)])
    laps = []
    for chunks in _laps(blocks, itemsize):
        *reducing, last = _reducing_lap(rank, chunks)
        laps.append([*reducing, last._replace(put=_shifted(chunks[rank], -mine.start))])
    return _overlapped(laps)


def all_gather(rank: int, blocks: Sequence[int], itemsize: int) -> Iterator[Step]:
    """The input is this member's block; the output is every member's."""
    if sum(blocks) * itemsize <= SMALL_BYTES:
        return _bruck(rank, blocks)
    start, laps = sum(blocks[:rank]), []
    for chunks in _laps(blocks, itemsize):
        first, *gathering = _gathering_lap(rank, chunks)
        laps.append([first._replace(take=_shifted(chunks[rank], -start)), *gathering])
    return _overlapped(laps)


def broadcast(rank: int, size: int, root: int, length: int, itemsize: int) -> Iterator[Step]:
    place = (rank - root) % size
    if length * itemsize > SMALL_BYTES:
        yield from _chain(rank, size, place, _chunks(slice(0, length), _chunk_count(length, size, itemsize)))
        return
    # A binomial tree: in each round, everyone who has the value passes it on.
    whole = slice(0, length)
    children = tuple((rank + far) % size for far in distances(size) if place < far < size - place)
    if place == 0:
        yield Step(0, take=whole, put=whole, send=children)
    else:
        yield Step(place.bit_length(), (rank - (1 << place.bit_length() - 1)) % size, put=whole, send=children)


def all_to_all(rank: int, outgoing: Sequence[int], incoming: Sequence[int], itemsize: int) -> Iterator[Step]:
    """Block i of the input goes to member i, and block i of the output comes from it."""
    size, takes, puts = len(outgoing), ranges(outgoing), ranges(incoming)
    steps = [Step(0, take=takes[rank], put=puts[rank])]
    for shift in range(1, size):
        to, source = (rank + shift) % size, (rank - shift) % size
        for index, take in enumerate(_chunks(takes[to], _chunk_count(outgoing[to], size, itemsize))):
            steps.append(Step(2 * index, take=take, send=(to,)))
        for index, put in enumerate(_chunks(puts[source], _chunk_count(incoming[source], size, itemsize))):
            steps.append(Step(2 * index + 1, source, put=put))
    return iter(sorted(steps, key=lambda step: step.time))


def _doubling(rank: int, size: int, whole: slice) -> Iterator[Step]:
    """Recursive doubling. Each member past the last power of two leaves its work to one before it."""
    core = 1 << size.bit_length() - 1
    mates = [rank ^ distance for distance in distances(core)]
    if rank >= core:
        yield Step(0, take=whole, send=(rank - core,))
        yield Step(len(mates) + 2, rank - core, put=whole)
        return
    guest = (rank + core,) if rank + core < size else ()
    yield Step(1, guest[0] if guest else None, whole, send=(mates[0],))
    for time, (mate, following) in enumerate(itertools.pairwise(mates), start=2):
        yield Step(time, mate, whole, send=(following,), carry=True)
    yield Step(len(mates) + 1, mates[-1], whole, whole, guest, carry=True, completes=True)


def _bruck(rank: int, blocks: Sequence[int]) -> Iterator[Step]:
    """Each round doubles the run of blocks, from its own onwards, that a member has."""
    size, bounds = len(blocks), [0, *itertools.accumulate(blocks)]

    def run(first: int, count: int) -> list[slice]:
        wrapped = [slice(0, bounds[first + count - size])] if first + count > size else []
        return [slice(bounds[first], bounds[min(first + count, size)]), *wrapped]

    yield Step(0, take=slice(0, blocks[rank]), put=run(rank, 1)[0])
    for time, distance in enumerate(distances(size)):
        count, source = min(distance, size - distance), (rank + distance) % size
        yield from (Step(time, put=held, send=((rank - distance) % size,)) for held in run(rank, count))
        yield from (Step(time + 1, source, put=missing) for missing in run(source, count))


def _chain(rank: int, size: int, place: int, chunks: Sequence[slice]) -> Iterator[Step]:
    """Chunks pass down a line. Empty receipts pass back up it, so that no member is flooded."""
    before = (rank - 1) % size if place else None
    after = ((rank + 1) % size,) if place < size - 1 else ()
    for index, chunk in enumerate(chunks):
        if after and index >= IN_FLIGHT:
            yield Step(place + index, after[0])
        yield Step(place + index, before, chunk if before is None else None, chunk, after)
        if before is not None and index + IN_FLIGHT < len(chunks):
            yield Step(place + index, take=_NOTHING, send=(before,))


def _reducing_lap(rank: int, chunks: Sequence[slice]) -> Iterator[Step]:
    """Chunk i goes once round the ring, gathering each member's share, and ends at member i."""
    size = len(chunks)
    before, after = (rank - 1) % size, ((rank + 1) % size,)
    for hop in range(size - 1):
        yield Step(0, before if hop else None, chunks[rank - 1 - hop], send=after)
    yield Step(0, before, chunks[rank], completes=True)


def _gathering_lap(rank: int, chunks: Sequence[slice]) -> Iterator[Step]:
    """Chunk i goes once round the ring from member i, and everyone keeps it."""
    size = len(chunks)
    before, after = (rank - 1) % size, ((rank + 1) % size,)
    for hop in range(size):
        yield Step(0, before if hop else None, put=chunks[rank - hop], send=after if hop < size - 1 else ())


def _overlapped(laps: Sequence[Sequence[Step]]) -> Iterator[Step]:
    """Laps take turns, a few at a time, and their steps get times. All members' laps are equally long."""
    batches = (laps[start : start + IN_FLIGHT] for start in range(0, len(laps), IN_FLIGHT))
    steps = (step for batch in batches for turn in zip(*batch, strict=True) for step in turn)
    return (step._replace(time=time) for time, step in enumerate(steps))


def _laps(blocks: Sequence[int], itemsize: int) -> Iterator[tuple[slice, ...]]:
    """For each lap, a chunk of every block."""
    count = _chunk_count(max(blocks), len(blocks), itemsize)
    return zip(*(_chunks(block, count) for block in ranges(blocks)), strict=True)


def _chunk_count(length: int, size: int, itemsize: int) -> int:
    return max(1, -(-length * itemsize // max(LAP_BYTES // size, LEAST_CHUNK_BYTES)))


def _chunks(block: slice, count: int) -> list[slice]:
    return ranges(even_split(block.stop - block.start, count), block.start)


def _shifted(chunk: slice, by: int) -> slice:
    return slice(chunk.start + by, chunk.stop + by)
