"""A link: an ordered, exactly-once stream of frames each way, over lanes that may come and go.

Ctrl-C may strike a thread while it reads or writes. The lane is then cut, since its position is unknown,
and the link resumes on a new one as after any other cut. So handlers must tolerate a repeated frame.
"""

import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, FailedPreconditionError, InvalidArgumentError, to_status
from eagerly_core.specs import LARGE
from eagerly_core.transport import pump
from eagerly_core.transport.framing import Attached, FrameReader
from eagerly_core.transport.lanes import MOST_LOANS, Lane, SocketLane, StreamLane
from eagerly_core.transport.protocol import WORD_WORK
from eagerly_core.transport.shared_memory import Borrower, Pool, Segment
from eagerly_core.transport.values import copy_status, encode
from eagerly_protos.v1.worker_pb2 import Attachment, Frame, Status, Template

T = TypeVar("T")

_ACK_EVERY = 64
_MOST_WORDS = 200_000
# Long enough to cover several wake-ups, or waits that are slow only because they slept would never count as quick.
_SPIN_SECONDS = 0.001
_QUICK_WAITS = 3  # In a row, before a wait spins. On a crowded core spinning is slow, which ends the row.
_clock = time.monotonic
_ATTEND_SECONDS = 0.05  # A wait this long no longer minds a thread hop.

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

        # The outbox. Any thread, and any destructor, appends without a lock; `flush` takes from the front.
        self.code: list[int] = []
        self.templates: list[Template] = []
        self.values: list[tuple[dict[str, Any], Array | None, int]] = []
        self.returned: list[int] = []

        self.sent = 0
        self.acked = 0
        self.received = 0
        self.work_sent = 0
        self.bytes_sent = 0
        self.unacked: deque[tuple[int, bytes, Sequence[Array]]] = deque()
        self._ack_sent = 0
        self._loans: dict[int, tuple[Segment, Array]] = {}
        self._loan_numbers = itertools.count(1)
        self._sending: Any = threading.RLock()  # So that a signal handler can tell that it has interrupted a send.

        # The reader role. It is an RLock because that knows its owner, so releasing it is safe at any point.
        self._role: Any = threading.RLock()
        self._attending = False  # A waiting thread has the role,
        self._attended = False  # or has had it since the pump last looked,
        self._attended_before = False  # or had it in the period before that.
        self._quick_waits = 0
        self._sleepers: list[None] = []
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
            code = self.code
            while len(code) > _MOST_WORDS and self.error is None:
                # Only releases pile up like this, and a frame may end before any of them.
                self._send(next((at for at in range(_MOST_WORDS, len(code)) if code[at] < 0), len(code)), {})
            if self.error is None and (fields or code or self.values or self.returned):
                self._send(len(code), fields)

    def _send(self, words: int, fields: dict[str, Any]) -> None:
        # The code was measured first, so every template and value that it names is here already.
        templates, values, returned = self.templates[:], self.values[:], self.returned[:]
        attached, size = [], 0
        if words:
            fields["code"] = self.code[:words]
        if templates:
            fields["templates"] = templates
        if returned:
            fields["returned"] = returned
        if values:
            fields["values"] = listed = []
            for value, array, nbytes in values:
                listed.append(value)
                size += nbytes
                if array is not None:
                    attached.append(array)
        seq, ack = self.sent + 1, self.received
        entry = (seq, Frame(seq=seq, ack=ack, **fields).SerializeToString(), attached)
        template_count, value_count, returned_count = len(templates), len(values), len(returned)
        lane = self.lane
        try:
            # Python delivers signals only at calls and loops, so this block happens whole or not at all.
            del self.code[:words], self.templates[:template_count]
            del self.values[:value_count], self.returned[:returned_count]
            self.sent, self._ack_sent = seq, ack
            self.work_sent += words * WORD_WORK + size
            self.bytes_sent += size
            self.unacked.append(entry)

            if lane is None or (self._write(lane, entry[1], attached) if attached else lane.write(entry[1])):
                self.wake()
        except BaseException as error:
            self._broke(lane, error)

    def _write(self, lane: Lane, frame: bytes, arrays: Sequence[Array]) -> bool:
        """How an attachment travels is decided for each lane anew. Fields appended to a message join it."""
        described, following, fds = [], [], list[int]()
        for array in arrays:
            shared = self.pool.locate(array) if lane.shares_memory and len(fds) < MOST_LOANS else None
            if shared is None:
                described.append(Attachment(size=array.size))
                following.append(array)
            else:
                loan = next(self._loan_numbers)
                self._loans[loan] = (shared[0], array)
                described.append(Attachment(size=array.size, loan=loan, offset=shared[1]))
                fds.append(shared[0].fd)
        return lane.write(frame + Frame(attachments=described).SerializeToString(), following, fds)

    def signal(self, **fields: Any) -> None:
        """Sends an acknowledgement, in a frame that is not numbered and so may be lost."""
        if self._sending._is_owned():
            raise _Reentered
        with self._sending:
            lane = self.lane
            try:
                self._ack_sent = self.received
                if lane is not None and lane.write(Frame(ack=self._ack_sent, **fields).SerializeToString()):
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
        self._acknowledge(frame.ack)
        seq = frame.seq
        if seq == self.received + 1:
            for loan in frame.returned:
                self._end_loan(abs(loan), reusable=loan > 0)
            self.on_frame(frame, attachments)
            self.received = seq
            if seq - self._ack_sent >= _ACK_EVERY or (attachments and not all(a.loan for a in frame.attachments)):
                self.signal()
        elif seq > self.received:
            raise InvalidArgumentError(f"frame {seq} arrived after frame {self.received}")
        elif frame.HasField("fatal"):
            self.close(copy_status(frame.fatal))
        elif frame.ping:
            self.signal()

    def _acknowledge(self, ack: int) -> None:
        unacked = self.unacked
        if self.acked < ack <= self.sent:
            while unacked and unacked[0][0] <= ack:
                unacked.popleft()
            self.acked = ack
            self.on_ack()

    def _end_loan(self, loan: int, reusable: bool) -> None:
        if not reusable and (lent := self._loans.get(loan)):
            lent[0].retired = True
        self._loans.pop(loan, None)

    def wait(self, pending: Callable[[], bool], block: Callable[[], T], timeout: float = _ATTEND_SECONDS) -> T:
        """Returns `block()`, which must wait until frames of this link, or its death, make `pending` false.

        A thread hop costs more than a small op, so the caller reads for itself at first, if no other is, for no
        longer than `timeout`.
        """
        if self._role._is_owned() or self._sending._is_owned():
            raise _Reentered
        lane = self.lane
        if isinstance(lane, SocketLane):
            reading = False
            try:
                if self._role.acquire(False):
                    reading = self._attending = self._attended = True
                    if not self.hot:
                        self.wake()
                    self._attend(lane, pending, timeout if timeout < _ATTEND_SECONDS else _ATTEND_SECONDS)
            finally:
                if reading:
                    self._attending = False
                try:  # noqa: SIM105 (entering a context manager would be one more place for Ctrl-C)
                    self._role.release()
                except RuntimeError:
                    pass
                if self._sleepers:
                    self.wake()
        if not pending():
            return block()
        try:
            self.expect()
            return block()
        finally:
            self.expected()

    def _attend(self, lane: SocketLane, pending: Callable[[], bool], seconds: float) -> None:
        """Waking a sleeping core costs more than a small op, so after short waits the next begins by spinning."""
        began = now = _clock()
        spin_until, deadline = began + _SPIN_SECONDS * (self._quick_waits >= _QUICK_WAITS), began + seconds
        while now <= deadline and pending() and lane is self.lane:  # With no time at all, it still looks once.
            if lane.poll(0 if now < spin_until else 1000 * (deadline - now)):
                self._read(lane)
            else:
                os.sched_yield()  # Whoever is to answer may need this core.
            now = _clock()
        self._quick_waits = self._quick_waits + 1 if now - began < _SPIN_SECONDS else 0

    def expect(self) -> None:
        """Someone is waiting who does not read, so the pump must, until `expected` is called."""
        self._sleepers.append(None)
        if not isinstance(self.lane, StreamLane):
            self.wake()

    def expected(self) -> None:
        del self._sleepers[-1:]

    def _read(self, lane: SocketLane) -> None:
        try:
            lane.read()
            self.heard = True
        except BaseException as error:
            self._broke(lane, error)

    def read_if_free(self, lane: SocketLane) -> None:
        if self._role.acquire(False):
            try:
                if lane is self.lane:
                    self._read(lane)
            finally:
                self._role.release()

    def read_stream(self, lane: StreamLane, messages: Iterator[bytes]) -> None:
        """Reads a gRPC lane until it ends."""
        try:
            for message in messages:
                with self._role:
                    if lane is not self.lane:
                        break
                    self.heard = True
                    lane.take(message)
        except (EagerlyError, ConnectionError) as error:
            self._broke(lane, error)
        finally:
            self.cut(lane)

    # What the pump asks

    @property
    def wants_reader(self) -> bool:
        return not self._attending and (bool(self._sleepers) or not (self._attended or self._attended_before))

    def tend(self) -> bool:
        """Called every `tend_seconds` while the link is in use, and returns whether it still is."""
        self._attended_before, self._attended = self._attended, False
        if self.code or self.values or self.returned:
            self.flush()
            return True
        return self._attended_before

    def tick(self, elapsed: float) -> None:
        """Called a few times a second, with the time for which this process has been running since."""

    # Lanes

    def attach(self, lane: Lane, ack: int, greet: bool = False) -> None:
        """Goes on over a new lane. `ack` is the last frame that the other end has."""
        if (old := self.lane) is not None:
            self.cut(old)
        borrower = Borrower(self.returned, self.receives_for_users) if lane.shares_memory else None
        lane.reader = FrameReader(self._accept, self.reserve, borrower)
        with self._role:
            self._acknowledge(ack)
        with self._sending:
            if self.error is not None:
                return lane.close()
            self._retire_loans()
            self.lane, self.heard = lane, True
            try:
                if greet:
                    lane.write(Frame(ack=self.received).SerializeToString())
                for _, frame, arrays in list(self.unacked):
                    self._write(lane, frame, arrays)
            except BaseException as error:
                self._broke(lane, error)
        return self.wake()

    def _retire_loans(self) -> None:
        """After a cut, nobody knows which loans arrived."""
        for loan in list(self._loans):
            self._end_loan(loan, reusable=False)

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
        self._retire_loans()
        self.on_death(status)
        self.unacked = deque()
        del self.code[:], self.templates[:], self.values[:]

    def _abandon(self) -> None:
        """Ends a forked child's copy of the link, without disturbing the parent's."""
        _inherited.append(self.lane)  # Kept alive, because gRPC's destructors can hang in a child.
        if isinstance(self.lane, SocketLane):
            self.lane.socket.close()
        self.error, self.hot, self.lane = FORKED, False, None
        self._sending, self._role = threading.RLock(), threading.RLock()


def _abandon_links() -> None:
    for link in list(_links):
        link._abandon()


os.register_at_fork(after_in_child=_abandon_links)
