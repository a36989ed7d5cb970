"""The connections that a link's frames can travel on: a socket, or a gRPC stream."""

import abc
import array
import contextlib
import os
import queue
import select
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.tensor_codec import read_varint, varint
from eagerly_core.transport.framing import LENGTH, FrameReader, parse_frame
from eagerly_protos.v1.worker_pb2 import Frame

MOST_LOANS = 64  # In one frame. A message can pass only so many file descriptors.

_READ_SIZE = 64 << 10
TURN = 4 << 20  # Bytes moved for one link before the others get their turn.
_CHUNK = 2 << 20
_CHUNK_TAG = bytes([Frame.CHUNK_FIELD_NUMBER << 3 | 2])
_FD_SPACE = socket.CMSG_SPACE(4 * MOST_LOANS)
_FD_FLAGS = getattr(socket, "MSG_CMSG_CLOEXEC", 0)


class Lane(abc.ABC):
    """One connection. Writing never blocks. A broken lane raises ConnectionError, or just ends."""

    kind: str
    reader: FrameReader  # Set by the link.
    shares_memory = False

    @abc.abstractmethod
    def write(self, frame: bytes, attached: Sequence[Array] = (), fds: Sequence[int] = ()) -> bool:
        """Returns whether some bytes had to be left for the pump to send."""

    @abc.abstractmethod
    def close(self) -> None: ...


class SocketLane(Lane):
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.shares_memory = connection.family == socket.AF_UNIX
        self.kind = "unix" if self.shares_memory else "tcp"
        self.backlog: deque[tuple[memoryview, Sequence[int]]] = deque()
        connection.setblocking(False)
        if not self.shares_memory:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        self.poll = poller.poll

    def write(self, frame: bytes, attached: Sequence[Array] = (), fds: Sequence[int] = ()) -> bool:
        data = LENGTH.pack(len(frame)) + frame
        if not (self.backlog or attached or fds):
            try:
                sent = self.socket.send(data)
            except BlockingIOError:
                sent = 0
            if sent == len(data):
                return False
            data = data[sent:]
        self.backlog.append((memoryview(data), fds))
        self.backlog.extend((each.data, ()) for each in attached if each.size)
        return self.drain()

    def drain(self) -> bool:
        """Sends what the socket will take, and returns whether more is left."""
        budget = TURN
        with contextlib.suppress(BlockingIOError):
            while self.backlog and budget > 0:
                data, fds = self.backlog[0]
                sent = socket.send_fds(self.socket, [data], fds) if fds else self.socket.send(data[:TURN])
                budget -= sent
                if sent == len(data):
                    self.backlog.popleft()
                else:
                    self.backlog[0] = (data[sent:], ())
        return bool(self.backlog)

    def read(self) -> None:
        """Passes on what has arrived, without waiting."""
        reader = self.reader
        try:
            if reader.in_attachment and (gap := reader.gap()) is not None:
                if count := self.socket.recv_into(gap[:TURN]):
                    return reader.advance(count)
                data = b""
            elif self.shares_memory:
                data, ancillary, _, _ = self.socket.recvmsg(_READ_SIZE, _FD_SPACE, _FD_FLAGS)
                for _, _, fds in ancillary:
                    reader.fds.extend(array.array("i", fds))
                    if len(reader.fds) > 2 * MOST_LOANS:
                        raise InvalidArgumentError("file descriptors arrived that no frame claims")
            else:
                data = self.socket.recv(_READ_SIZE)
        except BlockingIOError:
            return None
        if not data:
            raise ConnectionResetError
        return reader.feed(data)

    def close(self) -> None:
        # The descriptor stays open until no thread can be using it, or its number might be another's by then.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self.socket.close()
        for fd in self.reader.fds if hasattr(self, "reader") else ():
            os.close(fd)


class StreamLane(Lane):
    """A gRPC stream. gRPC sends what `outgoing` yields, and a thread passes each message to `take`."""

    kind = "grpc"

    def __init__(self) -> None:
        self.on_close: Callable[[], object] | None = None
        self._queue: queue.SimpleQueue[tuple[bytes, Sequence[Array]] | None] = queue.SimpleQueue()

    def write(self, frame: bytes, attached: Sequence[Array] = (), fds: Sequence[int] = ()) -> bool:
        self._queue.put((frame, attached))
        return False

    def outgoing(self) -> Iterator[bytes]:
        while item := self._queue.get():
            yield item[0]
            yield from _chunks(item[1])
            del item

    def take(self, message: bytes) -> None:
        reader = self.reader
        if not reader.in_attachment:
            return reader.begin(parse_frame(message))
        # A chunk is read from the message's own bytes, since parsing would copy it twice more.
        size, start = read_varint(message, 1)
        if message[:1] != _CHUNK_TAG or start + size != len(message):
            raise InvalidArgumentError("a frame arrived where a chunk was due")
        while start < len(message):
            if not reader.in_attachment:
                raise InvalidArgumentError("a chunk is longer than its attachments")
            start += reader.fill(memoryview(message)[start:])
        return None

    def close(self) -> None:
        self._queue.put(None)
        if self.on_close is not None:
            self.on_close()


def _chunks(attached: Sequence[Array]) -> Iterator[bytes]:
    for each in attached:
        for start in range(0, len(each), _CHUNK):
            piece = each[start : start + _CHUNK].data
            yield b"".join((_CHUNK_TAG, varint(len(piece)), piece))
