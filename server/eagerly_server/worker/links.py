"""A worker's links: those that clients and peers open to it, and those that it opens to peers."""

import threading
import time
from collections.abc import Callable
from typing import Any

from eagerly_core.dtypes import Array
from eagerly_core.errors import AbortedError, ResourceExhaustedError, from_status, to_status
from eagerly_core.specs import LARGE
from eagerly_core.transport.dialed_link import DialedLink
from eagerly_core.transport.framing import Attached
from eagerly_core.transport.link import Link
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_core.transport.values import decode
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, Frame, Status

_ROOM_SECONDS = 0.25
# A worker flushes as it goes, so the pump need only take over the reading, and each look interrupts the kernels.
# Small frames can wait in the socket. Large tensors should arrive, and loans end, while the worker computes.
_SLOW_TEND_SECONDS, _BULK_TEND_SECONDS = 0.02, 0.005
_BULK_LASTS_SECONDS = 2.0


class AcceptedLink(Link):
    """It answers pings and waits to be resumed, until `patience` seconds of silence end it (0: never)."""

    tend_seconds = _SLOW_TEND_SECONDS

    def __init__(self, pool: Pool, patience: float, reserve: Callable[[int], None]) -> None:
        super().__init__(pool)
        self.epoch = 0
        self.ticket = b""
        self.bytes_received = 0
        self._reserve = reserve
        self._patience = patience
        self._silence = self._since_bulk = 0.0
        self._short_since = (-1, 0.0)  # After which frame, and when, there was first no room.

    @property
    def absent_seconds(self) -> float:
        """For how long the other end has had no connection. A process that is only paused still has one."""
        return self._silence if self.lane is None else 0

    def reserve(self, nbytes: int) -> None:
        """A release that was issued first may still be on its way, so a frame is turned away before it is refused."""
        self.note_size(nbytes)
        try:
            self._reserve(nbytes)
        except ResourceExhaustedError:
            if self._short_since[0] != self.ledger.received:
                self._short_since = (self.ledger.received, time.monotonic())
            if time.monotonic() < self._short_since[1] + _ROOM_SECONDS:
                raise ConnectionAbortedError from None
            raise

    def note_size(self, nbytes: int) -> None:
        if nbytes < LARGE:
            return
        self._since_bulk = 0
        if self.tend_seconds != _BULK_TEND_SECONDS:
            self.tend_seconds = _BULK_TEND_SECONDS
            self.wake()

    def tend(self) -> bool:
        # It stays in use through a long wait, since the end of that does not wake the pump.
        return super().tend() or self.reading.now

    def tick(self, elapsed: float) -> None:
        self._since_bulk += elapsed
        if self._since_bulk > _BULK_LASTS_SECONDS:
            self.tend_seconds = _SLOW_TEND_SECONDS
        lane = self.lane
        if self.heard and lane is not None and lane.reader.in_attachment:
            self.signal()  # The sender's pings are stuck behind its own bytes.
        self._silence = 0 if self.heard or self.excused else self._silence + elapsed
        self.heard = False
        if 0 < self._patience <= self._silence:
            self.close(to_status(self.expiry(self._patience)))

    @property
    def excused(self) -> bool:
        return False

    def expiry(self, seconds: float) -> AbortedError:
        return AbortedError(f"the link was silent for {seconds:g} s")


class InboundLink(AcceptedLink):
    """From another worker, which pings only while it has deliveries outstanding."""

    def __init__(
        self,
        pool: Pool,
        patience: float,
        reserve: Callable[[int], None],
        deliver: Callable[[int, str, Any], None],
        next_place: Callable[[int, str], Array | None] = lambda op_id, key: None,
    ) -> None:
        super().__init__(pool, patience, reserve)
        self._deliver, self._next_place = deliver, next_place

    def place(self, frame: Frame) -> Array | None:
        # A repeated frame holds a value that has had its place.
        if frame.seq != self.ledger.received + 1 or not len(frame.values) == len(frame.attachments) == 1:
            return None
        return self._next_place(frame.values[0].id, frame.values[0].key)

    @property
    def excused(self) -> bool:
        return self.lane is not None

    def on_frame(self, frame: Frame, attachments: list[Attached]) -> None:
        for value, tensor, size in decode(frame, attachments):
            self.bytes_received += size
            self.note_size(size)
            if tensor is not None:
                self._deliver(value.id, value.key, tensor)


class OutboundLink(DialedLink):
    """To another worker. It is watched only while that matters, so n workers do not exchange n² heartbeats."""

    def __init__(
        self,
        target: Endpoint,
        options: ContextOptions,
        security: Security,
        pool: Pool,
        source: str,
        report: Callable[[Endpoint, set[int], Status], None],
    ) -> None:
        super().__init__(target, options, security, pool, source_task=source)
        self.watchers: list[None] = []  # One for each op that wants to know if the peer dies.
        self.was_idle = False  # It ended only because it was cut while nothing needed it.
        self._report = report
        self._deliveries: list[tuple[int, int]] = []  # Frame number and op id, until acknowledged.
        self._lock = threading.RLock()

    @property
    def watched(self) -> bool:
        return bool(self.ledger.unacked or self.values or self.watchers)

    def deliver(self, op_id: int, key: str, tensor: Any) -> bool:
        """Returns False if the link had ended already."""
        with self._lock:
            if self.error is not None:
                return False
            self.post(tensor, id=op_id, key=key)
            self.flush()
            self._deliveries.append((self.ledger.sent, op_id))
            if self.error is not None:
                self._report(self.target, {op_id}, self.error)
        return True

    def tick(self, elapsed: float) -> None:
        super().tick(elapsed)
        if self._lock.acquire(False):
            try:
                self._deliveries = self._outstanding()
                if self.lane is None and not (self.watched or self.dialing):
                    # The peer forgets a link that stays cut, so the next delivery opens another.
                    self.was_idle = True
                    self.close(to_status(AbortedError("the link was idle")))
            finally:
                self._lock.release()

    def _outstanding(self) -> list[tuple[int, int]]:
        oldest = next(iter(list(self.ledger.unacked)), (self.ledger.sent + 1,))[0]
        return [each for each in self._deliveries if each[0] >= oldest]

    def on_death(self, status: Status) -> None:
        self._report(self.target, {op_id for _, op_id in self._outstanding()}, status)


class PeerWatch:
    """Keeps a link to a peer under the failure detector, which needs seconds of unbroken watching."""

    def __init__(self, address: str, link_to_peer: Callable[[], OutboundLink]) -> None:
        self.address = address
        self._link_to_peer = link_to_peer
        self._link: OutboundLink | None = None

    def check(self) -> None:
        if self._link is None or self._link.was_idle:
            self._link = self._link_to_peer()
            self._link.watchers.append(None)
            self._link.wake()
        elif self._link.error is not None:
            raise from_status(self._link.error)

    def close(self) -> None:
        if self._link is not None:
            self._link.watchers.pop()
