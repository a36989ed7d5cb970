"""The resume logic and the failure detector, on a simulated network and clock. A failing seed replays."""

import heapq
import itertools
import random

import numpy as np
import pytest

from eagerly_core.errors import DeadlineExceededError, error_class
from eagerly_core.transport.dialed_link import DialedLink
from eagerly_core.transport.dialer import Refused
from eagerly_core.transport.framing import LENGTH
from eagerly_core.transport.lanes import Lane
from eagerly_core.transport.protocol import restarted
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_core.transport.values import decode
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint
from eagerly_server.worker.links import AcceptedLink

TICK, FAILURE, LEASE, OPS = 0.1, 10, 40, 60


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.events = []
        self.order = itertools.count()
        self.dark_until = 0.0  # Until then every packet is dropped.
        self.worker_state = "running"
        self.worker, self.client = Worker(), Client(self)

    def after(self, delay, action):
        heapq.heappush(self.events, (self.now + delay, next(self.order), action))

    def latency(self):
        return self.random.choice([0.001, 0.01, 0.2]) * self.random.random()

    def tick(self):
        for link in [self.client, self.worker] if self.worker_state == "running" else [self.client]:
            if link.error is None:
                link.tick(TICK)
                link.tend()
        self.after(TICK, self.tick)

    def run_until(self, finished, deadline):
        while not finished():
            self.now, _, action = heapq.heappop(self.events)
            assert self.now < deadline, "a wait never ended"
            action()

    def cut(self):
        if self.client.lane is not None:
            self.client.lane.close()
            self.client.lane.other.close()

    def darken(self, seconds):
        self.dark_until = self.now + seconds


class SimulatedLane(Lane):
    """Bytes arrive in order, late and in pieces. After one is lost, none arrives."""

    def __init__(self, world, link):
        self.world, self.link = world, link
        self.arrived, self.last_arrival, self.ended, self.lost = b"", 0.0, False, False

    def write(self, frame, attached=(), fds=()):
        data = LENGTH.pack(len(frame)) + frame + b"".join(attached)
        split = self.world.random.randrange(len(data))
        for piece in filter(None, (data[:split], data[split:])):
            self.send(piece)
        return False

    def send(self, piece):
        world = self.world
        self.last_arrival = max(self.last_arrival, world.now + world.latency()) + 1e-9
        world.after(self.last_arrival - world.now, lambda: self.other.arrive(piece))

    def arrive(self, piece):
        world = self.world
        self.lost |= world.now < world.dark_until or (self.link is world.worker and world.worker_state != "running")
        if not self.lost:
            self.arrived = b"" if self.ended else piece
            self.link.read_if_free(self)

    def read(self):
        if not self.arrived:
            raise ConnectionResetError
        self.reader.feed(self.arrived)

    def close(self):
        if not self.ended:
            self.ended = True
            self.send(b"")


class Worker(AcceptedLink):
    def __init__(self):
        super().__init__(Pool(), LEASE, lambda nbytes: None)
        self.ran = []

    def wake(self):
        pass

    def on_frame(self, frame, attachments):
        for value, tensor, _ in decode(frame, attachments):
            self.ran.append(value.id)
            self.post(tensor + 1, id=value.id)
        self.flush()


class Client(DialedLink):
    def __init__(self, world):
        options = ContextOptions(lease_seconds=LEASE, failure_seconds=FAILURE)
        super().__init__(Endpoint(task="the task", address="nowhere:1"), options, Security(), Pool())
        self.world, self.answers = world, []

    def wake(self):
        pass

    def on_frame(self, frame, attachments):
        for value, tensor, _ in decode(frame, attachments):
            assert (tensor == value.id + 1).all()
            self.answers.append(value.id)

    def dial(self):
        self.world.after(self.world.latency(), self.attempt)

    def attempt(self):
        world = self.world
        if world.now < world.dark_until or world.worker_state == "frozen":
            world.after(FAILURE / 4, lambda: self.retry(DeadlineExceededError("no answer")))
        elif world.worker_state != "running":
            self.retry(Refused("refused") if world.worker_state == "killed" else restarted("the task"))
        else:
            mine, theirs = SimulatedLane(world, self), SimulatedLane(world, world.worker)
            mine.other, theirs.other = theirs, mine
            world.worker.attach(theirs, 0, greet=True)
            self.attach(mine, 0)
            self.dial_succeeded()

    def retry(self, error):
        self.dial_failed(error)
        if self.error is None:
            self.world.after(0.05, self.attempt)


def start(seed):
    """Ops at random times, among cuts and outages that a link must outlast."""
    world = World(seed)
    rng = world.random
    for number, at in enumerate(sorted(rng.uniform(0, 30) for _ in range(OPS)), 1):
        payload = np.full(rng.choice([1, 1, 3000]), number)
        world.after(at, lambda number=number, payload=payload: world.client.post(payload, id=number))
    for _ in range(rng.randrange(25)):
        world.after(rng.uniform(0, 30), world.cut)
    for at in (rng.uniform(0, 8), rng.uniform(20, 28)):
        world.after(at, lambda: world.darken(rng.uniform(0, FAILURE / 2)))
    world.tick()
    return world


@pytest.mark.parametrize("seed", range(100))
def test_no_op_is_lost_repeated_or_reordered(seed):
    world = start(seed)
    world.run_until(lambda: len(world.client.answers) == OPS or world.client.error, deadline=60)
    assert world.client.error is None
    assert world.worker.ran == world.client.answers == list(range(1, OPS + 1))
    world.run_until(
        lambda: not world.client.ledger.unacked and not world.worker.ledger.unacked, deadline=world.now + FAILURE
    )


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize(("fate", "error"), [("killed", "UNAVAILABLE"), ("frozen", "UNAVAILABLE"), ("new", "ABORTED")])
def test_every_wait_ends_when_the_worker_does(seed, fate, error):
    world = start(seed)
    moment = world.random.uniform(0, 30)
    world.run_until(lambda: world.now > moment, deadline=60)
    world.worker_state = fate
    if fate != "frozen":
        world.cut()
    world.run_until(lambda: world.client.error, deadline=world.now + FAILURE + 1)
    assert error_class(world.client.error.code).code.name == error
    ran, answers = world.worker.ran, world.client.answers
    assert ran == list(range(1, len(ran) + 1)) and answers == ran[: len(answers)]


@pytest.mark.parametrize("seed", range(10))
def test_a_partition_that_lasts_ends_both_sides(seed):
    world = start(seed)
    world.run_until(lambda: world.now > 31, deadline=60)
    world.darken(1000)
    world.run_until(lambda: world.client.error, deadline=world.now + FAILURE + 1)
    assert world.worker.error is None
    world.run_until(lambda: world.worker.error, deadline=world.now + LEASE)
