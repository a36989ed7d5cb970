"""Collectives whose members are separate clients."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import eagerly as eg
from collective_answers import expected
from eagerly.collectives import Group, all_reduce
from eagerly.errors import AbortedError, CancelledError, DeadlineExceededError, InvalidArgumentError, UnavailableError
from faults import freeze
from support import LOCAL, T0, T1, T2, TASKS, free_port

PEER = """
import sys
import eagerly as eg

rank = int(sys.argv[2])
with eg.connect(sys.argv[1], job="worker", task=rank):
    group = eg.collectives.Group("m", size=2, rank=rank)
    print(eg.collectives.all_reduce(eg.asarray([[1.0, 2.0], [3.0, 4.0]]), group=group).numpy().tolist())
    eg.collectives.barrier(group=group)
    print(eg.collectives.all_reduce(eg.ones(3_000_000), group=group)[-1].item())
"""


class Client:
    """A context of its own that drives one worker. Calls only queue work, so one thread can play several."""

    def __init__(self, context, device):
        self.context = context
        self.device = next(each for each in context.devices if str(each) == device)

    def put(self, value):
        return eg.asarray(value, device=self.device)


@contextlib.contextmanager
def opened(connect, devices):
    with contextlib.ExitStack() as stack:
        yield [Client(stack.enter_context(connect()), device) for device in devices]


@pytest.fixture
def clients(cluster):
    with opened(lambda: eg.connect(cluster), [T2, T0, T1]) as clients:
        yield clients


@pytest.fixture
def key(request):
    return request.node.name


def reduce(clients, key, values, **options):
    size = len(values)
    return [all_reduce(clients[r].put(values[r]), group=Group(key, size, r), **options) for r in range(size)]


def assert_the_next_one_works(clients, key, size=2):
    assert [total.item() for total in reduce(clients, key, [100] * size)] == [100 * size] * size


def test_two_peer_processes_each_host_their_own_task():
    cluster = json.dumps({"cluster": {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}})
    with contextlib.ExitStack() as stack:
        commands = [[sys.executable, "-c", PEER, cluster, str(rank)] for rank in range(2)]
        peers = [stack.enter_context(subprocess.Popen(each, stdout=subprocess.PIPE, text=True)) for each in commands]
        for peer in peers:
            stack.callback(peer.kill)
        assert [peer.communicate()[0] for peer in peers] == ["[[2.0, 4.0], [6.0, 8.0]]\n2.0\n"] * 2
        assert [peer.returncode for peer in peers] == [0, 0]


def test_every_collective_matches_numpy_over_each_transport(connect, key):
    with opened(connect, [T1, T2, T0]) as clients:
        for size, length in [(1, 4), (2, 4), (3, 4), (3, 100_001)]:
            groups = [Group(f"{key} of {size}", size, rank) for rank in range(size)]
            for kind in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"):
                arrays = [
                    np.arange(length + rank * (kind in ("all_gather", "all_to_all"))) + rank for rank in range(size)
                ]
                run = getattr(eg.collectives, kind)
                results = [run({"x": clients[r].put(arrays[r])}, group=groups[r]) for r in range(size)]
                for result, answer in zip(results, expected(kind, arrays), strict=True):
                    np.testing.assert_array_equal(result["x"].numpy(), answer, strict=True)


def test_calls_match_by_key_and_order_and_leave_the_device_free(clients, key):
    first, second, _ = clients
    calls = [(f"{key} {index % 2}", index) for index in range(10)]
    early = [all_reduce(first.put(index), group=Group(name, 2, 0)) for name, index in calls]
    assert (first.put(1) + 1).item() == 2
    late = {
        index: all_reduce(second.put(100 * index), group=Group(name, 2, 1))
        for name, index in sorted(calls)[5:] + sorted(calls)[:5]
    }
    assert [total.item() for total in early] == [late[index].item() for index in range(10)] == list(range(0, 1010, 101))


def test_a_finished_key_can_be_used_by_other_members(clients, key):
    for members in (clients[:2], clients[1:], clients, clients[::-2]):
        assert_the_next_one_works(members, key, len(members))


@pytest.mark.parametrize(
    ("value", "options", "size", "shown"),
    [
        ([1.0, 2.0], {}, 2, r"float32\[1\].*float32\[2\]"),
        ([1], {}, 2, r"float32\[1\].*int64\[1\]"),
        ([1.0], {"op": "max"}, 2, "op='sum'.*op='max'"),
        ([1.0], {}, 3, "rank 0 of size 2.*rank 1 of size 3"),
    ],
    ids=["shape", "dtype", "op", "size"],
)
def test_members_that_disagree_all_see_each_ones_view(clients, key, value, options, size, shown):
    results = [
        all_reduce(clients[0].put([1.0]), group=Group(key, 2, 0)),
        all_reduce(clients[1].put(value), group=Group(key, size, 1), **options),
    ]
    for result in results:
        with pytest.raises(InvalidArgumentError, match=f"(?s){shown}"):
            result.numpy()
    assert_the_next_one_works(clients, key)


def test_two_members_cannot_have_one_rank(clients, key):
    for result in [all_reduce(client.put(1), group=Group(key, 2, 0)) for client in clients[:2]]:
        with pytest.raises(InvalidArgumentError, match=r"(?s)task:0: rank 0 of size 2.*task:2: rank 0 of size 2"):
            result.numpy()
    assert_the_next_one_works(clients, key)


def test_a_member_that_never_arrives_is_named_and_the_call_is_withdrawn(clients, key):
    results = [all_reduce(clients[rank].put(1), group=Group(key, 3, rank), timeout=0.5) for rank in (0, 1)]
    queued_behind = all_reduce(clients[0].put(2), group=Group(key, 3, 0))
    for result in (*results, queued_behind):
        with pytest.raises(DeadlineExceededError, match=f"member 2 of group .* nothing came from .*{TASKS[1]}"):
            result.numpy()
    assert_the_next_one_works(clients, key, 3)


def test_a_cancelled_call_is_withdrawn(clients, key):
    waiting = all_reduce(clients[0].put(1), group=Group(key, 2, 0))
    assert clients[0].put(1).item() == 1
    clients[0].context.cancel()
    with pytest.raises(CancelledError):
        waiting.numpy()
    assert_the_next_one_works(clients, key)


def test_a_call_left_behind_by_an_interrupted_client_meets_nobody(cluster, clients, key):
    with contextlib.suppress(KeyboardInterrupt), eg.connect(cluster) as context:
        interrupted = Client(context, T0)
        # A first call opens the links, so the second is announced before the client goes.
        assert_the_next_one_works([clients[0], interrupted], key)
        all_reduce(interrupted.put(1), group=Group(key, 2, 1))
        interrupted.put(1).item()
        raise KeyboardInterrupt
    with pytest.raises(DeadlineExceededError, match="member 1 of group"):
        all_reduce(clients[0].put(1), group=Group(key, 2, 0), timeout=0.2).numpy()
    assert_the_next_one_works(clients, key)


def test_a_member_whose_input_failed_gives_the_others_its_error(clients, key):
    failed = eg.take(clients[0].put([1]), clients[0].put([7]))
    for result in [all_reduce(x, group=Group(key, 2, rank)) for rank, x in enumerate([failed, clients[1].put([1])])]:
        with pytest.raises(InvalidArgumentError, match="7") as caught:
            result.numpy()
        assert caught.value.task == TASKS[2]
    assert_the_next_one_works(clients, key)


def test_a_member_that_dies_fails_the_rest_whatever_the_timeout(key):
    with eg.LocalCluster(workers=3) as cluster, opened(lambda: eg.connect(cluster), [T0, T1]) as clients:
        results = [all_reduce(clients[rank].put(1), group=Group(key, 3, rank), timeout=3600) for rank in (0, 1)]
        os.kill(cluster.pids[TASKS[2]], signal.SIGKILL)
        for result in results:
            with pytest.raises(UnavailableError, match=TASKS[2]):
                result.numpy()
        assert_the_next_one_works(clients, key)


@pytest.mark.parametrize("compiled", [lambda function: function, eg.function], ids=["eager", "traced"])
def test_gradients_are_exchanged_between_the_clients(clients, key, compiled):
    def gradient(x, rank):
        with eg.GradientTape() as tape:
            tape.watch(x)
            shared = eg.collectives.broadcast(x, root=1, group=Group(key, 2, rank))
            loss = eg.sum(eg.collectives.all_gather(x, group=Group(key, 2, rank)) ** 2) + (rank + 1) * eg.sum(shared)
        return tape.gradient(loss, x)

    found = [compiled(gradient)(clients[rank].put([3.0 + rank]), rank) for rank in (0, 1)]
    assert [each.item() for each in found] == [4 * 3, 4 * 4 + 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Group("", 2, 0), "key"),
        (lambda: Group("k", 0, 0), "size is an int from 1"),
        (lambda: Group("k", 2, 2), "ranks of this group are 0 to 1"),
        (lambda: all_reduce(eg.asarray(1.0), group="k"), "eg.collectives.Group"),
        (lambda: all_reduce(eg.asarray(1.0, device=LOCAL), group=Group("k", 2, 0)), "connect with job= and task="),
    ],
)
def test_bad_groups_are_refused(ctx, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_member_that_is_lost_during_the_wait_is_noticed_among_several_that_are_late(key, fault):
    with eg.LocalCluster(workers=5) as cluster, opened(lambda: eg.connect(cluster, failure_timeout=2), [T0]) as [first]:
        result = all_reduce(first.put(1), group=Group(key, 5, 0), timeout=20)
        time.sleep(1.5)  # Until every task has acknowledged the call, so that only the waiting watches it.
        os.kill(cluster.pids[TASKS[2]], fault)
        try:
            with pytest.raises(UnavailableError, match=TASKS[2]):
                result.numpy()
        finally:
            os.kill(cluster.pids[TASKS[2]], signal.SIGKILL)


DOOMED = """
import json, sys
import eagerly as eg

jobs, token, key, size, met, failure_timeout = json.loads(sys.argv[1])
ctx = eg.connect(jobs, token=token, failure_timeout=failure_timeout)
group = eg.collectives.Group(key, size, 0)
with eg.device("/job:worker/task:0"):
    totals = [eg.collectives.all_reduce(eg.asarray(1000), group=group) for _ in range(met + 2)]
    eg.asarray(0).item()
print(flush=True)
totals[-1].item()
"""


@contextlib.contextmanager
def waiting_client(cluster, key, size, met=0, failure_timeout=10):
    """A process with rank 0 on task 0. It has queued two calls more than the `met` that it will get through."""
    arguments = json.dumps([cluster.server_def.jobs, cluster.token, key, size, met, failure_timeout])
    with subprocess.Popen([sys.executable, "-c", DOOMED, arguments], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("fault", "size"), [(signal.SIGKILL, 2), (signal.SIGKILL, 3), (signal.SIGSTOP, 2)])
def test_the_next_job_meets_nothing_that_a_dead_client_left(cluster, key, fault, size):
    with waiting_client(cluster, key, size) as doomed:
        freeze(doomed.pid)  # To its worker, this looks like the death of its machine.
        if fault == signal.SIGKILL:
            doomed.kill()
        for devices in ([T0, T1], [T2, T1]):
            with opened(lambda: eg.connect(cluster), devices) as clients:
                groups = [Group(key, 2, rank) for rank in (0, 1)]
                with pytest.raises(DeadlineExceededError, match="member 0 of group"):
                    all_reduce(clients[1].put(1), group=Group(key, 2, 1), timeout=0.2).item()
                for step in range(3):
                    totals = [all_reduce(clients[r].put(step + r), group=groups[r], timeout=20) for r in (1, 0)]
                    assert [total.item() for total in totals] == [2 * step + 1] * 2


def test_a_survivor_meets_the_replacement_of_a_dead_member_and_not_its_last_calls(cluster, key):
    with opened(lambda: eg.connect(cluster), [T0, T1]) as (replacement, survivor):
        group = Group(key, 2, 1)
        with waiting_client(cluster, key, 2, met=1):
            assert all_reduce(survivor.put(1), group=group).item() == 1001
        totals = [
            all_reduce(survivor.put(2), group=Group(key, 2, 1)),
            all_reduce(replacement.put(3), group=Group(key, 2, 0)),
        ]
        assert [total.item() for total in totals] == [5, 5]


@pytest.mark.parametrize("then", [1, 2], ids=["repeats", "goes on"])
def test_a_late_member_meets_a_repeated_call_but_not_the_next(clients, key, then):
    groups = [Group(key, 2, rank) for rank in (0, 1)]

    def call(rank, step, timeout=20):
        return all_reduce(clients[rank].put(step * 10**rank), group=groups[rank], timeout=timeout)

    with pytest.raises(DeadlineExceededError):
        call(0, 1, timeout=0.1).item()
    waiting = call(0, then)
    if then == 2:
        with pytest.raises(DeadlineExceededError, match="too late"):
            call(1, 1).item()
    assert [call(1, then).item(), waiting.item()] == [11 * then] * 2
    assert [total.item() for total in [call(0, 3), call(1, 3)]] == [33, 33]


def test_members_do_not_wait_for_one_whose_client_has_closed(cluster, clients, key):
    groups = [Group(key, 3, rank) for rank in range(3)]
    with opened(lambda: eg.connect(cluster), [T1]) as [leaver]:
        totals = [all_reduce(each.put(1), group=groups[rank]) for rank, each in enumerate([*clients[:2], leaver])]
        assert [total.item() for total in totals] == [3] * 3
        early = all_reduce(clients[0].put(1), group=groups[0])
    for total in (early, all_reduce(clients[1].put(1), group=groups[1])):
        with pytest.raises(AbortedError, match=f"client of the member on {TASKS[1]}"):
            total.item()
    assert_the_next_one_works(clients, key)


def test_a_member_does_not_wait_for_one_whose_client_was_killed(cluster, key):
    with opened(lambda: eg.connect(cluster), [T1]) as [survivor]:
        group = Group(key, 2, 1)
        with waiting_client(cluster, key, 2, met=1, failure_timeout=2):
            assert all_reduce(survivor.put(1), group=group).item() == 1001
        with pytest.raises(AbortedError, match=f"client of the member on {TASKS[0]}"):
            all_reduce(survivor.put(1), group=group).item()
