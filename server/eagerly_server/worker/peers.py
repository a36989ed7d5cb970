"""The runtime that a worker's kernels see: peers, shared memory and cancellation."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import CancelledError, DeadlineExceededError, EagerlyError, from_status, to_status
from eagerly_core.names import LOCAL_TASK
from eagerly_core.runtime import Runtime, Watch
from eagerly_core.specs import LARGE
from eagerly_core.stages import Stages
from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.lanes import Lane
from eagerly_core.transport.link import Link
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.transport.protocol import ABORT_KEY
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, Status, Undelivered
from eagerly_server.worker.background import Background, Deferred
from eagerly_server.worker.host import WorkerHost
from eagerly_server.worker.links import AcceptedLink, OutboundLink, PeerWatch
from eagerly_server.worker.spilling import Spilled
from eagerly_server.worker.steps import Step
from eagerly_server.worker.turns import Traffic, Turns

_LINGER_SECONDS = 60.0
T = TypeVar("T")


class _ParkedThread(threading.local):
    seq: int | None = None  # Of the frame that this thread's op came in.


class PeerRuntime(Runtime):
    host: WorkerHost

    def __init__(
        self, host: WorkerHost, task: str, options: ContextOptions, security: Security, client: AcceptedLink
    ) -> None:
        super().__init__(host, task)
        self.pool: Pool = client.pool
        self.mailbox = Mailbox(lambda op_id: op_id > self._finished)
        self.inbound: dict[str, Link] = {LOCAL_TASK: client}  # By the task that dialled.
        self.careful = False  # Every op must take the general path.
        self._options = options
        self._security = security
        self._client = client
        self._outbound: dict[tuple[str, int], OutboundLink] = {}
        self._dialing = threading.Lock()
        self._lost: dict[int, Status] = {}
        self._bytes_sent = 0
        self._seq = 0
        self._cancelled: float = 0  # Frames up to this one.
        self._op_id = 0
        self._peers: dict[str, Endpoint] = {}
        self._finished: float = 0  # Ops with peers come in rising order, so mail for this one or less is stale.
        self._parked = _ParkedThread()
        self._begun: Background | Deferred | None = None  # What the running op has left to `in_background`.
        self._turns = Turns(host.state(Traffic), lambda: client.absent_seconds, self.check_cancelled)

    # What the executor tells it

    def begin_batch(self, seq: int, careful: bool) -> None:
        # In this order, so that a `cancel` from another thread is never overwritten.
        self._seq, self.careful = seq, careful
        self._turns.begin_frame()
        if seq <= self._cancelled or self.timeline is not None:
            self.careful = True

    def begin_op(self, op_id: int, step: Step) -> None:
        self._op_id, self._peers = op_id, step.peers

    def end_op(self) -> None:
        if self._peers:
            if self._begun is not None:
                self._begun.stop()
                self._begun = None
            if self._op_id > self._finished:
                self._finished = self._op_id
            self.mailbox.discard(self._op_id)

    def abort_peers(self, status: Status) -> None:
        for task, peer in self._peers.items():
            # The part where the error started has stopped already.
            if peer.context not in self._lost and (task, self._op_id) != (status.task, status.op_id):
                self.send(task, ABORT_KEY, status)

    def carried_over(self, finish: Callable[[], Any]) -> Callable[[], Any]:
        """`finish`, for another thread, where it can still be cancelled with the op that made it."""
        seq = self._seq

        def run() -> Any:
            self._parked.seq = seq
            return finish()

        return run

    # What the links tell it

    def cancel(self, through: float) -> None:
        self._cancelled = max(self._cancelled, through)
        self.careful = True
        self.mailbox.ring()
        self.host.common_mailbox.ring()

    def lose(self, context: int, status: Status) -> None:
        self._lost[context] = status
        self.mailbox.ring()
        for link in list(self._outbound.values()):
            if link.target.context == context:
                link.close(status)

    def say_farewells(self) -> None:
        farewells, self.farewells = self.farewells, set()
        for farewell in list(farewells):
            farewell(self)

    def stop(self) -> None:
        self._finished = math.inf
        self.cancel(math.inf)
        self.mailbox.clear()

    def close(self, status: Status) -> None:
        """Call it when no op runs. Other clients may still be owed what was posted to them, so that goes first."""
        self.say_farewells()
        self._state.clear()
        links, self._outbound = list(self._outbound.values()), {}
        deadline = time.monotonic() + _LINGER_SECONDS
        for link in sorted(links, key=lambda each: not each.target.context):
            while (
                not link.target.context and link.ledger.unacked and link.error is None and time.monotonic() < deadline
            ):
                link.signal(ping=True)
                time.sleep(0.005)
            link.close(status)

    @property
    def bytes_sent(self) -> int:
        return self._bytes_sent + sum(link.ledger.bytes_sent for link in list(self._outbound.values()))

    def sending(self) -> int:
        """How many large arrays are on their way through sockets."""
        links: list[Link] = [*list(self._outbound.values()), *[self._client] * self.client_is_connected()]
        arrays = (array for link in links for _, _, attached in list(link.ledger.unacked) for array in attached)
        return sum(array.nbytes >= LARGE and not self.pool.locate(array) for array in arrays)

    def make_room_to_send(self, value: Any) -> None:
        """A view with gaps is sent as a copy."""
        if isinstance(value, np.ndarray) and value.nbytes >= LARGE and not value.flags.c_contiguous:
            self.host.reserve(value.nbytes)

    def lanes(self) -> list[Lane | None]:
        """To the client, and to each peer that this context has sent to."""
        return [link.lane for link in (self._client, *self._outbound.values())]

    def confirm_deliveries(self) -> bool:
        """Whether peers have all that was sent to them. Asks those that have not said so."""
        waiting = [link for link in list(self._outbound.values()) if link.ledger.unacked]
        for link in waiting:
            link.signal(ping=True)
        return not waiting

    # What kernels ask

    def check_cancelled(self) -> None:
        if (self._parked.seq or self._seq) <= self._cancelled:
            raise CancelledError("the op was cancelled")
        if self._peers and self._parked.seq is None:
            self.mailbox.check_not_aborted(self._op_id)

    def between_iterations(self) -> None:
        self._turns.between_iterations()

    def allocate(self, shape: tuple[int, ...], dtype: DType, to_send: bool = False) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < LARGE:
            return np.empty(shape, dtype)
        if not self.host.memory.is_granted(nbytes):
            self.host.reserve(nbytes)
        # What is made to be sent tends to be made again at each step, and reused pages need no clearing.
        if not dtype.hasobject and (to_send or any(lane is not None and lane.shares_memory for lane in self.lanes())):
            return self.pool.allocate(shape, dtype, to_send)
        return np.empty(shape, dtype)

    def send(self, task: str, key: str, value: Any) -> None:
        self.make_room_to_send(value)
        peer = self._peers.get(task)
        if peer is None:
            super().send(task, key, value)
        elif not peer.address:
            self._client.post(value, id=self._op_id, key=key)
            self._client.flush()
        elif peer.context not in self._lost:
            self._deliver(peer, self._op_id, key, value)

    def receive(self, task: str, key: str, timeout: float | None = None) -> Any:
        peer = self._peers.get(task)
        if peer is None:
            return super().receive(task, key, timeout)
        if self._begun is not None:
            self._begun.catch_up()

        def check() -> None:
            self.check_cancelled()
            if peer.context in self._lost:
                raise from_status(self._lost[peer.context])

        value = self.mailbox.take(self._op_id, task, key, timeout, check, self.inbound.get(task))
        return value.load() if type(value) is Spilled else value

    def expect(self, task: str, key: str, places: Sequence[Array | None]) -> None:
        self.mailbox.expect(self._op_id, task, key, [each if each is None else each.view(np.uint8) for each in places])

    def in_background(self, work: Callable[[Runtime], Stages[T]]) -> Callable[[], T]:
        if not self._peers:
            return super().in_background(work)
        if self._begun is None:
            # Where GPUs compute, the cores are free for threads.
            defers = self._shares_memory_with_peers() and not self.engine.gpus()
            self._begun = Deferred() if defers else Background(self._abort)
        return self._begun.add(work(self) if self.timeline is None else self.timeline.carried_over(work(self)))

    def _shares_memory_with_peers(self) -> bool:
        """It has links only to those that it has sent to, so the others are judged by their addresses."""
        peers = [peer for peer in self._peers.values() if peer.address]
        lanes = [link.lane for peer in peers if (link := self._outbound.get((peer.address, peer.context)))]
        hosts = {split_address(peer.address)[0] for peer in peers}
        return len(hosts) == 1 and bool(lanes) and all(lane is not None and lane.shares_memory for lane in lanes)

    def _abort(self, error: EagerlyError) -> None:
        """Ends every wait of the running op on this task."""
        self.mailbox.put(self._op_id, self.task, ABORT_KEY, to_status(error))

    def post(self, address: str, key: str, value: Any) -> None:
        if isinstance(value, EagerlyError):
            value = to_status(value)
            value.op_id = 0  # It means nothing in another client's context.
        self._deliver(Endpoint(address=address), 0, key, value)

    def watch(self, address: str) -> Watch:
        return PeerWatch(address, lambda: self._link_to(Endpoint(address=address)))

    def collect(self, key: str, source: Watch, timeout: float | None = None) -> Any:
        def check() -> None:
            self.check_cancelled()
            source.check()

        try:
            return self.host.common_mailbox.take(key, timeout, check)
        except DeadlineExceededError as error:
            if error.op is None and error.task is None:
                raise DeadlineExceededError(f"nothing arrived from {source.address} within {timeout:g} s") from None
            raise

    def client_is_connected(self) -> bool:
        return self._client.lane is not None

    def client_has_gone(self) -> bool:
        return self._client.absent_seconds >= self._options.failure_seconds

    def call_client(self) -> Callable[[float], bool]:
        link = self._client
        link.flush(ping=True)  # A numbered frame, so that only an acknowledgement from after now covers it.
        seq = link.ledger.sent
        link.signal(ping=True)

        def has_answered(seconds: float) -> bool:
            deadline = time.monotonic() + seconds

            def block() -> bool:
                while link.ledger.acked < seq and time.monotonic() < deadline:
                    time.sleep(0.001)
                return link.ledger.acked >= seq

            return link.ledger.acked >= seq or link.wait(lambda: link.ledger.acked < seq, block, seconds)

        return has_answered

    def _deliver(self, peer: Endpoint, op_id: int, key: str, value: Any) -> None:
        while not self._link_to(peer).deliver(op_id, key, value):
            pass

    def _link_to(self, peer: Endpoint) -> OutboundLink:
        name = (peer.address, peer.context)
        link = self._outbound.get(name)
        if link is not None and link.error is None:
            return link
        with self._dialing:
            for old_name, old in list(self._outbound.items()):
                if old.error is not None:
                    self._bytes_sent += self._outbound.pop(old_name).ledger.bytes_sent
            if name not in self._outbound:
                link = OutboundLink(peer, self._options, self._security, self.pool, self.task, self._undelivered)
                self._outbound[name] = link
            return self._outbound[name]

    def _undelivered(self, peer: Endpoint, op_ids: set[int], status: Status) -> None:
        if not peer.context:
            self.host.common_mailbox.ring()
        elif op_ids and peer.context not in self._lost:
            error = from_status(status)
            error.message = f"{self.task} could not deliver a tensor: {error.message}"
            self._client.flush(undelivered=[Undelivered(context=peer.context, op_ids=op_ids, error=to_status(error))])
