"""Membership on a simulated clock and network. A failure replays from the seed in its test's name."""

import heapq
import itertools
import random
from dataclasses import dataclass

import pytest

from eagerly_core.errors import AlreadyExistsError
from eagerly_core.names import parse_task, task_name
from eagerly_protos.v1.worker_pb2 import WorkerStatus
from eagerly_server.coordinator.membership import Membership

FAILURE, SETTLE, SLOTS, CHAOS_ENDS = 10, 1.5, 4, 60


@dataclass
class Worker:
    address: str
    incarnation: int
    index: int | None = None
    put_off_at: float | None = None
    running: bool = True


class Simulation:
    """Each slot runs one worker at a time, which joins and is watched as the real ones are."""

    def __init__(self, seed, drop, longest_delay, coordinator_restarts):
        self.random = random.Random(seed)
        self.drop, self.longest_delay = drop, longest_delay
        self.now, self.events, self.serial = 0.0, [], itertools.count(1)
        self.vanished = set()  # Addresses that stay silent, as a removed container's does.
        self.renamed = []
        self.restart_coordinator()
        self.workers = [self.start(f"host{slot}:1") for slot in range(SLOTS)]
        self.watch()
        for _ in range(12):
            self.after(self.random.uniform(0, CHAOS_ENDS), self.replace, self.random.randrange(SLOTS))
        for _ in range(coordinator_restarts):
            self.after(self.random.uniform(0, CHAOS_ENDS), self.restart_coordinator)

    def after(self, delay, action, *arguments):
        heapq.heappush(self.events, (self.now + delay, next(self.serial), action, arguments))

    def send(self, action, *arguments):
        if self.now > CHAOS_ENDS:
            self.after(0.01, action, *arguments)
        elif self.random.random() >= self.drop:
            self.after(self.random.random() ** 4 * self.longest_delay, action, *arguments)

    def restart_coordinator(self):
        self.membership = Membership(FAILURE, self.now + SETTLE)

    def start(self, address):
        worker = Worker(address, next(self.serial))
        self.after(self.random.uniform(0, 2), self.ask, worker)
        return worker

    def replace(self, slot):
        old = self.workers[slot]
        old.running = False
        if self.random.random() < 0.3:
            self.send(lambda: self.membership.left(old.incarnation))
        moves = self.random.random() < 0.5
        if moves and self.random.random() < 0.5:
            self.vanished.add(old.address)
        self.workers[slot] = self.start(f"host{next(self.serial)}:2" if moves else old.address)

    def probe(self, address):
        for worker in self.workers:
            if worker.address == address:
                return WorkerStatus(incarnation=worker.incarnation)
        return "silent" if address in self.vanished else "refused"

    def watch(self):
        membership, asked = self.membership, self.now
        for address in membership.watched().values():
            lost = self.now < CHAOS_ENDS and self.random.random() < self.drop
            self.send(membership.probed, {address: "silent" if lost else self.probe(address)}, asked)
        self.after(1, self.watch)

    def ask(self, worker):
        if worker.running:
            waited = 0 if worker.put_off_at is None else self.now - worker.put_off_at
            self.send(self.verify, worker, worker.index, waited)
            self.after(0.2 if worker.index is None else 1, self.ask, worker)

    def verify(self, worker, index, waited):
        status = self.probe(worker.address)
        if status == WorkerStatus(incarnation=worker.incarnation):
            self.send(self.admit, self.membership, worker, (status, "worker", index, False, waited, self.now))

    def admit(self, membership, worker, request):
        task = membership.joined(worker.address, *request)
        if membership is self.membership:
            self.send(self.hear, worker, task)

    def hear(self, worker, task):
        if task is None:
            worker.put_off_at = worker.put_off_at or self.now
        elif worker.running:
            if worker.index not in (None, parse_task(task)[1]):
                self.renamed.append((self.now, worker))
            worker.index, worker.put_off_at = parse_task(task)[1], None

    def run(self):
        while self.now < CHAOS_ENDS + FAILURE + self.longest_delay + 5:
            self.now, _, action, arguments = heapq.heappop(self.events)
            membership, before = self.membership, self.membership.view
            action(*arguments)
            view, seats = membership.view, membership.seats.values()
            assert view.number > before.number or view == before
            assert len({member.incarnation for member in view.members.values()}) == len(view.members)
            assert len({seat.address for seat in seats}) == len(seats)
        members = {task: (each.address, each.incarnation) for task, each in self.membership.view.members.items()}
        assert members == {task_name("worker", each.index): (each.address, each.incarnation) for each in self.workers}
        assert len(members) == SLOTS


@pytest.mark.parametrize("seed", range(30))
def test_every_running_worker_ends_with_one_name_whatever_is_dropped_delayed_or_restarted(seed):
    Simulation(seed, drop=0.25, longest_delay=8, coordinator_restarts=3).run()


@pytest.mark.parametrize("seed", range(30))
def test_on_a_sound_network_no_worker_is_renamed_and_no_name_is_lost(seed):
    simulation = Simulation(seed, drop=0, longest_delay=0.05, coordinator_restarts=3)
    simulation.run()
    assert simulation.renamed == []
    assert sorted(worker.index for worker in simulation.workers) == list(range(SLOTS))


def join(membership, address, incarnation, at, index=None, insist=False, waited=0):
    task = membership.joined(address, WorkerStatus(incarnation=incarnation), "worker", index, insist, waited, at)
    return task and parse_task(task)[1]


def test_a_newcomer_waits_until_a_silent_task_is_known_to_be_dead():
    membership = Membership(FAILURE)
    assert join(membership, "a:1", 1, at=0) == 0
    membership.probed({"a:1": "silent"}, FAILURE - 1)
    assert join(membership, "b:1", 2, at=FAILURE - 1, waited=5) is None
    membership.probed({"a:1": "silent"}, FAILURE)
    assert join(membership, "b:1", 2, at=FAILURE, waited=6) == 0


def test_a_listed_name_is_kept_for_the_worker_at_its_address():
    membership = Membership()
    membership.listed({task_name("worker", 0): "a:1"}, {}, 0)
    assert join(membership, "b:1", 2, at=1) == 1
    assert join(membership, "a:1", 1, at=1) == 0


def test_a_worker_that_joined_under_another_spelling_of_its_listed_address_gets_the_listed_name():
    membership = Membership()
    membership.listed({task_name("worker", 0): "localhost:1"}, {}, 0)
    assert join(membership, "127.0.0.1:1", 1, at=1) == 1
    membership.probed({"localhost:1": WorkerStatus(incarnation=1), "127.0.0.1:1": WorkerStatus(incarnation=1)}, 2)
    assert list(membership.view.members) == [task_name("worker", 0)]


def test_a_live_name_is_never_given_to_another_worker():
    membership = Membership()
    assert join(membership, "a:1", 1, at=0, index=3) == 3
    with pytest.raises(AlreadyExistsError, match="a:1"):
        join(membership, "b:1", 2, at=0, index=3, insist=True)
    assert join(membership, "b:1", 2, at=0, index=3) == 0


def test_late_messages_do_not_bring_back_a_worker_that_left():
    membership = Membership()
    join(membership, "a:1", 1, at=0)
    membership.left(1)
    membership.probed({"a:1": WorkerStatus(incarnation=1)}, 1)
    assert join(membership, "a:1", 1, at=1, index=0) is None
    assert membership.view.members == {}
