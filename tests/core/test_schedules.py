"""The schedules of collectives, checked without processes or data."""

import collections
import math

import pytest

from eagerly_core.collectives import schedules
from eagerly_core.collectives.schedules import even_split

ITEM = 4
SMALL, LARGE = 1000, 5_000_003
KINDS = ["all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all"]


def schedule(kind, rank, size, length):
    """One member's steps, and the length of its output. `length` is that of the whole tensor."""
    blocks = even_split(length, size)
    if kind == "all_reduce":
        return list(schedules.all_reduce(rank, size, length, ITEM)), length
    if kind == "broadcast":
        return list(schedules.broadcast(rank, size, size // 3, length, ITEM)), length
    if kind == "all_to_all":
        return list(schedules.all_to_all(rank, blocks, [blocks[rank]] * size, ITEM)), blocks[rank] * size
    return list(getattr(schedules, kind)(rank, blocks, ITEM)), length if kind == "all_gather" else blocks[rank]


def elements(step):
    span = step.take or step.put or slice(0, 0)
    return span.stop - span.start


def elements_sent(steps):
    return sum(elements(step) * len(step.send) for step in steps)


def play(kind, size, length):
    """Matches each receive with its send, and returns the longest chain of messages."""
    plans = [schedule(kind, rank, size, length) for rank in range(size)]
    order = sorted(((rank, step) for rank in range(size) for step in plans[rank][0]), key=lambda entry: entry[1].time)
    channels, hops = collections.defaultdict(collections.deque), [0] * size
    for rank, step in order:
        if step.receive is not None:
            sent, depth = channels[step.receive, rank].popleft()
            assert sent.time < step.time
            assert elements(sent) == elements(step) or not (step.take or step.put)
            hops[rank] = max(hops[rank], depth + 1)
        for target in step.send:
            channels[rank, target].append((step, hops[rank]))
    assert not any(channels.values())
    if kind != "all_to_all":
        assert all(b in schedules.partners(a, size) and a in schedules.partners(b, size) for a, b in channels)
    for steps, output in plans:
        assert [step.time for step in steps] == sorted(step.time for step in steps)
        # What has been sent must never change, so each element of the output is written once.
        written = sorted((s.put.start, s.put.stop) for s in steps if s.put and (s.take or s.receive is not None))
        assert [0, *(stop for _, stop in written)] == [*(start for start, _ in written), output]
    return max(hops)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [0, 1, SMALL, LARGE])
def test_every_send_meets_a_later_receive_of_the_same_size(kind, length):
    for size in [*range(2, 14), 31, 32]:
        play(kind, size, length)


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("size", [2, 3, 8, 100, 1023, 1024])
def test_small_tensors_take_logarithmically_many_hops(kind, size):
    assert play(kind, size, SMALL) <= math.ceil(math.log2(size)) + 1


def test_a_small_all_to_all_takes_one_hop():
    assert play("all_to_all", 64, SMALL) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 3, 8, 100, 1023, 1024])
def test_a_member_sends_at_most_twice_a_large_tensor_in_bounded_chunks(kind, size):
    for rank in {0, 1, size // 3, size - 1}:
        steps, _ = schedule(kind, rank, size, LARGE)
        assert elements_sent(steps) <= (2 if kind == "all_reduce" else 1) * LARGE
        assert max(elements(step) for step in steps if step.send or step.receive is not None) * ITEM <= 4 << 20


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("late", range(3))
def test_a_late_member_finds_only_a_few_chunks_waiting(kind, late):
    queues = {rank: collections.deque(schedule(kind, rank, 3, 20 * LARGE)[0]) for rank in range(3) if rank != late}
    waiting = collections.Counter()
    for _ in range(100):
        for rank, steps in queues.items():
            if steps and (steps[0].receive is None or waiting[steps[0].receive, rank]):
                step = steps.popleft()
                waiting[step.receive, rank] -= 1
                waiting.update((rank, target) for target in step.send)
    assert sum(waiting[source, late] for source in queues) <= 2 * schedules.IN_FLIGHT
