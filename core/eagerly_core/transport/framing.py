"""Putting frames and their attachments back together from bytes, with no I/O."""

import os
import struct
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, InvalidArgumentError, ResourceExhaustedError
from eagerly_core.transport.protocol import LARGEST_FRAME
from eagerly_core.transport.shared_memory import Borrower
from eagerly_protos.v1.worker_pb2 import Frame

# An attachment's bytes, or the reason why there was no room for them.
Attached: TypeAlias = Array | EagerlyError

LENGTH = struct.Struct("<I")


def parse_frame(data: bytes) -> Frame:
    try:
        return Frame.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("a frame is malformed") from None


class FrameReader:
    """Calls `deliver(frame, attachments)` for each whole frame. Malformed input raises an EagerlyError.

    `place(frame)` may give the memory for the frame's attachment, if it has only one.
    """

    def __init__(
        self,
        deliver: Callable[[Frame, list[Attached]], None],
        reserve: Callable[[int], None],
        borrower: Borrower | None = None,
        place: Callable[[Frame], Array | None] = lambda frame: None,
    ) -> None:
        self.fds: deque[int] = deque()  # Received, and not yet claimed by a frame.
        self.in_attachment = False
        self._deliver = deliver
        self._reserve = reserve
        self._borrower = borrower
        self._place = place
        self._partial = bytearray()
        self._waiting: tuple[Frame, list[Attached]] | None = None
        # What is still to be filled. A number stands for that many bytes to be thrown away.
        self._gaps: deque[memoryview | int] = deque()

    def feed(self, data: bytes) -> None:
        """Takes any piece of a stream in which each frame follows its length."""
        if self._partial:
            self._partial += data
            if len(self._partial) < LENGTH.size or len(self._partial) < LENGTH.size + _length_at(self._partial, 0):
                return
            data, self._partial = bytes(self._partial), bytearray()
        position, end = 0, len(data)
        while position < end:
            if self.in_attachment:
                position += self.fill(memoryview(data)[position:])
                continue
            start = position + LENGTH.size
            if start > end or (stop := start + _length_at(data, position)) > end:
                self._partial += data[position:]
                return
            self.begin(parse_frame(data[start:stop]))
            position = stop

    def begin(self, frame: Frame) -> None:
        """Takes a parsed frame, whose attached bytes are to follow."""
        attached: list[Attached] = []
        for each in frame.attachments:
            if each.loan:
                attached.append(self._borrow(each.loan, each.offset, each.size))
            elif (place := self._place(frame)) is not None and 0 < place.size == each.size:
                self._gaps.append(place.data)
                attached.append(place)
            else:
                attached.append(self._allocate(each.size))
        if self._gaps:
            self._waiting, self.in_attachment = (frame, attached), True
        else:
            self._deliver(frame, attached)

    def _borrow(self, loan: int, offset: int, size: int) -> Attached:
        if self._borrower is None or not self.fds:
            raise ResourceExhaustedError("a shared segment did not arrive; the process may have too many open files")
        fd = self.fds.popleft()
        try:
            try:
                self._reserve(size)
            except ResourceExhaustedError as error:
                self._borrower.borrow(fd, loan, offset, size)  # Dropping it ends the loan.
                return ResourceExhaustedError(f"no room to receive {size:,} bytes: {error}")
            return self._borrower.borrow(fd, loan, offset, size)
        finally:
            os.close(fd)

    def _allocate(self, size: int) -> Attached:
        try:
            self._reserve(size)
            array = np.empty(size, np.uint8)
        except (ResourceExhaustedError, MemoryError, ValueError) as error:
            self._gaps.append(size)
            return ResourceExhaustedError(f"no room to receive {size:,} bytes: {error}")
        if size:
            self._gaps.append(array.data)
        return array

    def gap(self) -> memoryview | None:
        """Where the next bytes belong, if they can be received in place. Call `advance` afterwards."""
        return self._gaps[0] if self._gaps and not isinstance(self._gaps[0], int) else None

    def fill(self, data: memoryview) -> int:
        """Takes attached bytes, and returns how many."""
        gap = self._gaps[0]
        count = min(len(data), gap if isinstance(gap, int) else len(gap))
        if not isinstance(gap, int):
            gap[:count] = data[:count]
        self.advance(count)
        return count

    def advance(self, count: int) -> None:
        gap = self._gaps.popleft()
        if rest := gap - count if isinstance(gap, int) else gap[count:]:
            self._gaps.appendleft(rest)
        elif not self._gaps and self._waiting is not None:
            whole, self._waiting, self.in_attachment = self._waiting, None, False
            self._deliver(*whole)


def _length_at(data: bytes | bytearray, position: int) -> int:
    length: int = LENGTH.unpack_from(data, position)[0]
    if length > LARGEST_FRAME:
        raise ResourceExhaustedError(f"a frame of {length:,} bytes is over the limit of {LARGEST_FRAME:,}")
    return length
