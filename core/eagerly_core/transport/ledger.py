"""Ordering and resuming: the numbers of a link's frames. Nothing here does I/O.

Each frame has a number, and tells the other end the last number that was received. A frame is kept until it has been
acknowledged in that way, and is sent again on a new lane. The receiver drops one that it already has.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.transport.outbox import Outbox
from eagerly_core.transport.protocol import WORD_WORK
from eagerly_protos.v1.worker_pb2 import Frame

# A frame's number, its bytes, and the arrays that follow it.
Numbered: TypeAlias = tuple[int, bytes, Sequence[Array]]

_ACK_EVERY = 64


class Ledger:
    __slots__ = ("_told", "acked", "bytes_sent", "received", "sent", "unacked", "work_sent")

    def __init__(self) -> None:
        self.sent = self.acked = self.received = 0
        self.work_sent = self.bytes_sent = 0
        self.unacked: deque[Numbered] = deque()
        self._told = 0  # The last acknowledgement that was sent.

    def number(self, outbox: Outbox, fields: dict[str, Any]) -> Numbered:
        """Makes the next frame of what is in the outbox, and keeps it."""
        attached, nbytes, words, templates, values, returned = outbox.load(fields)
        seq, ack = self.sent + 1, self.received
        frame = (seq, Frame(seq=seq, ack=ack, **fields).SerializeToString(), attached)
        # Python delivers Ctrl-C only at calls and loops, so these lines happen together or not at all.
        del outbox.code[:words], outbox.templates[:templates], outbox.values[:values], outbox.returned[:returned]
        self.sent, self._told = seq, ack
        self.work_sent += words * WORD_WORK + nbytes
        self.bytes_sent += nbytes
        self.unacked.append(frame)
        return frame

    def acknowledgement(self, **fields: Any) -> bytes:
        """A frame with no number, which is not kept and so may be lost."""
        self._told = self.received
        return Frame(ack=self._told, **fields).SerializeToString()

    def acknowledged(self, ack: int) -> bool:
        """Takes the other end's last number, and says whether that is news."""
        if not self.acked < ack <= self.sent:
            return False
        unacked = self.unacked
        while unacked and unacked[0][0] <= ack:
            unacked.popleft()
        self.acked = ack
        return True

    def is_next(self, seq: int) -> bool:
        """False for a frame that is repeated, or has no number."""
        if seq > self.received + 1:
            raise InvalidArgumentError(f"frame {seq} arrived after frame {self.received}")
        return seq > self.received

    def handled(self, seq: int) -> bool:
        """Notes that a frame has been dealt with, and says whether the other end should now be told."""
        self.received = seq
        return seq - self._told >= _ACK_EVERY
