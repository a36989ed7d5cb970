"""A link: an ordered, exactly-once stream of frames each way, over lanes that may come and go.

This module does the I/O. The decisions are made elsewhere: `outbox` batches, `ledger` numbers and acknowledges,
`liveness` judges silence, `loans` lends shared memory, and `reading` chooses the thread that reads.

Ctrl-C may strike a thread while it reads or writes. The lane is then cut, since its position is unknown, and the link
resumes on a new one as after any other cut. So handlers must tolerate a repeated frame.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, FailedPreconditionError, to_status
from eagerly_core.specs import LARGE
from eagerly_core.transport import pump
from eagerly_core.transport.framing import Attached, FrameReader
from eagerly_core.transport.lanes import Lane, SocketLane, StreamLane
from eagerly_core.transport.ledger import Ledger
from eagerly_core.transport.loans import Loans
from eagerly_core.transport.outbox import MOST_WORDS, Outbox
from eagerly_core.transport.reading import LONGEST_SECONDS, Reading
from eagerly_core.transport.shared_memory import Borrower, Pool
from eagerly_core.transport.values import copy_status, encode
from eagerly_protos.v1.worker_pb2 import Frame, Status

T = TypeVar("T")

FORKED = to_status(
    FailedPreconditionError(
        "this context belongs to the parent of this forked process; connect again in a process that was "
        "started with the 'spawn' method"
    )
)

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_inherited: list[Lane | None] = []


class _Reentered(FailedPreconditionError):
    def __init__(self, message: str = "", **where: Any) -> None:
        super().__init__(
            message
            or "a signal handler used a context in the middle of another call on it; have the handler set a flag, "
            "or start a thread",
            **where,
        )


class Link:
    """Subclasses say what frames mean (`on_frame`), and what the link's end does (`on_death`)."""

    tend_seconds = 0.001
    # The arrays that it receives are handed to the user's code.
    receives_for_users = False

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.lane: Lane | None = None
        self.error: Status | None = None  # Set once, when the link ends.
        self.heard = False  # Bytes have arrived since the last tick.

        self.outbox, self.ledger, self.reading = Outbox(), Ledger(), Reading()
        # Callers append to these lists of the outbox directly, once for every op.
        self.code, self.templates, self.values = self.outbox.code, self.outbox.templates, self.outbox.values
        self._loans = Loans(pool)
        self._sending: Any = threading.RLock()  # So that a signal handler can tell that it has interrupted a send.
        self.hot = False  # The pump looks every `tend_seconds`.
        _links.add(self)

    def on_frame(self, frame: Frame, attachments: list[Attached]) -> None:
        """Takes each numbered frame, in order. It must not block."""

    def on_ack(self) -> None:
        pass

    def on_death(self, status: Status) -> None:
        pass

    def reserve(self, nbytes: int) -> None:
        """May refuse an attachment with ResourceExhaustedError."""

    def place(self, frame: Frame) -> Array | None:
        """The bytes where the frame's one attachment belongs, if that is known already."""
        return None

    def wake(self) -> None:
        if self.error is not FORKED:
            pump.wake(self)

    # Sending

    def post(self, tensor: Any, **fields: Any) -> None:
        """Queues a Value that holds a tensor, a Status, or with None neither. The tensor must not change."""
        attached = None
        if tensor is not None:
            if getattr(tensor, "nbytes", 0) >= LARGE and self.can_share(tensor) and not self.pool.locate(tensor):
                tensor = self.pool.copy(tensor)
            attached = encode(fields, tensor)
        self.values.append((fields, attached, len(fields.get("content", b"")) if attached is None else attached.size))

    def can_share(self, array: Array) -> bool:
        lane = self.lane
        return lane is not None and lane.shares_memory and not array.dtype.hasobject

    def flush(self, **fields: Any) -> None:
        """Sends the outbox, and any further fields of a Frame, without waiting."""
        if self._sending._is_owned():
            raise _Reentered
        with self._sending:
            outbox = self.outbox
            while len(outbox.code) > MOST_WORDS and self.error is None:
                self._send({})
            if self.error is None and (fields or outbox.code or outbox.values or outbox.returned):
                self._send(fields)

    def _send(self, fields: dict[str, Any]) -> None:
        lane = self.lane
        try:
            _, frame, attached = self.ledger.number(self.outbox, fields)
            if lane is None or (self._write(lane, frame, attached) if attached else lane.write(frame)):
                self.wake()
        except BaseException as error:
            self._broke(lane, error)

    def _write(self, lane: Lane, frame: bytes, arrays: Sequence[Array]) -> bool:
        return lane.write(*self._loans.attach(frame, arrays, lane.shares_memory))

    def signal(self, **fields: Any) -> None:
        """Sends an acknowledgement, in a frame that is not numbered and so may be lost."""
        if self._sending._is_owned():
            raise _Reentered
        with self._sending:
            lane = self.lane
            try:
                if lane is not None and lane.write(self.ledger.acknowledgement(**fields)):
                    self.wake()
            except BaseException as error:
                self._broke(lane, error)

    def drain(self, lane: SocketLane) -> None:
        with self._sending:
            try:
                lane.drain()
            except BaseException as error:
                self._broke(lane, error)

    # Receiving

    def _accept(self, frame: Frame, attachments: list[Attached]) -> None:
        ledger, seq = self.ledger, frame.seq
        if ledger.acknowledged(frame.ack):
            self.on_ack()
        if ledger.is_next(seq):
            for loan in frame.returned:
                self._loans.end(loan)
            self.on_frame(frame, attachments)
            # The sender holds on to the bytes that followed a frame until it hears that they have arrived.
            if ledger.handled(seq) or (attachments and not all(each.loan for each in frame.attachments)):
                self.signal()
        elif frame.HasField("fatal"):
            self.close(copy_status(frame.fatal))
        elif frame.ping:
            self.signal()

    def wait(self, pending: Callable[[], bool], block: Callable[[], T], timeout: float = LONGEST_SECONDS) -> T:
        """Returns `block()`, which must wait until frames of this link, or its death, make `pending` false.

        Unless another thread is reading, the caller first reads for itself, for no longer than `timeout`.
        """
        reading, lane = self.reading, self.lane
        if reading.lock._is_owned() or self._sending._is_owned():
            raise _Reentered
        if isinstance(lane, SocketLane):
            is_reader = False
            try:
                if reading.lock.acquire(False):
                    is_reader = reading.now = reading.lately = True
                    if not self.hot:
                        self.wake()
                    seconds = timeout if timeout < LONGEST_SECONDS else LONGEST_SECONDS
                    reading.read_while(pending, lane, self._read, seconds)
            finally:
                if is_reader:
                    reading.now = False
                try:  # noqa: SIM105 (entering a context manager would be one more place for Ctrl-C)
                    reading.lock.release()
                except RuntimeError:
                    pass
                if reading.sleepers:
                    self.wake()
        if not pending():
            return block()
        try:
            self.expect()
            return block()
        finally:
            self.expected()

    def expect(self) -> None:
        """Someone is waiting who does not read, so the pump must, until `expected` is called."""
        self.reading.sleepers.append(None)
        if not isinstance(self.lane, StreamLane):
            self.wake()

    def expected(self) -> None:
        del self.reading.sleepers[-1:]

    def _read(self, lane: SocketLane) -> bool:
        """Passes on what has arrived, and says whether the lane is still this link's."""
        try:
            if lane is self.lane:
                lane.read()
                self.heard = True
        except BaseException as error:
            self._broke(lane, error)
        return lane is self.lane

    def read_if_free(self, lane: SocketLane) -> None:
        if self.reading.lock.acquire(False):
            try:
                self._read(lane)
            finally:
                self.reading.lock.release()

    def read_stream(self, lane: StreamLane, messages: Iterator[bytes]) -> None:
        """Reads a gRPC lane until it ends."""
        try:
            for message in messages:
                with self.reading.lock:
                    if lane is not self.lane:
                        break
                    self.heard = True
                    lane.take(message)
        except (EagerlyError, ConnectionError) as error:
            self._broke(lane, error)
        finally:
            self.cut(lane)

    # What the pump asks

    def tend(self) -> bool:
        """Called every `tend_seconds` while the link is in use, and returns whether it still is."""
        was_read = self.reading.next_period()
        if self.code or self.values or self.outbox.returned:
            self.flush()
            return True
        return was_read

    def tick(self, elapsed: float) -> None:
        """Called a few times a second, with the time for which this process has been running since."""

    # Lanes

    def attach(self, lane: Lane, ack: int, greet: bool = False) -> None:
        """Goes on over a new lane. `ack` is the last frame that the other end has."""
        if (old := self.lane) is not None:
            self.cut(old)
        borrower = Borrower(self.outbox.returned, self.receives_for_users) if lane.shares_memory else None
        lane.reader = FrameReader(self._accept, self.reserve, borrower, self.place)
        with self.reading.lock:
            if self.ledger.acknowledged(ack):
                self.on_ack()
        with self._sending:
            if self.error is not None:
                return lane.close()
            self._loans.give_up()
            self.lane, self.heard = lane, True
            try:
                if greet:
                    lane.write(self.ledger.acknowledgement())
                for _, frame, arrays in list(self.ledger.unacked):
                    self._write(lane, frame, arrays)
            except BaseException as error:
                self._broke(lane, error)
        return self.wake()

    def cut(self, lane: Lane) -> None:
        if self.lane is lane:
            self.lane = None
        lane.close()
        self.wake()

    def _broke(self, lane: Lane | None, error: BaseException) -> None:
        if isinstance(error, EagerlyError) and not isinstance(error, _Reentered):
            return self.close(to_status(error))
        if lane is not None:
            self.cut(lane)
        # An OSError with no number did not come from the socket: a signal handler raised it.
        if not isinstance(error, ConnectionError) and getattr(error, "errno", None) is None:
            raise error
        return None

    def close(self, status: Status) -> None:
        """Ends the link for good, and tells the other end if it can."""
        with self._sending:
            if self.error is not None:
                return
            self.error, self.hot = status, False
        self.signal(fatal=status)
        if (lane := self.lane) is not None:
            self.cut(lane)
        self._loans.give_up()
        self.on_death(status)
        self.ledger.unacked = deque()
        self.outbox.clear()

    def _abandon(self) -> None:
        """Ends a forked child's copy of the link, without disturbing the parent's."""
        _inherited.append(self.lane)  # Kept alive, because gRPC's destructors can hang in a child.
        if isinstance(self.lane, SocketLane):
            self.lane.socket.close()
        self.error, self.hot, self.lane = FORKED, False, None
        self._sending, self.reading.lock = threading.RLock(), threading.RLock()


def _abandon_links() -> None:
    for link in list(_links):
        link._abandon()


os.register_at_fork(after_in_child=_abandon_links)
