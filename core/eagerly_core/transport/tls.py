"""A TCP lane under TLS.

Python's `ssl` sockets make two system calls for each record of 16 KB. Here OpenSSL works on memory buffers, and the
socket is read and written in large pieces.
"""

import socket
import ssl
import threading
from collections.abc import Sequence

from eagerly_core.dtypes import Array
from eagerly_core.transport.framing import LENGTH
from eagerly_core.transport.lanes import TURN, SocketLane

# Bytes that are encrypted or received at once. They should stay in the processor's cache until they are used.
_PIECE = 256 << 10
_RECORD = 16 << 10
# In a lane's backlog, this takes the place of the descriptors beside bytes that have been encrypted already.
_ENCRYPTED: Sequence[int] = [-1]


class Session:
    """One end of a TLS connection, with no I/O. A client gives the name that it expects in the server's certificate."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_name is None, server_name)

    def shake_hands(self) -> bool:
        """Goes on with the handshake as far as `incoming` allows, and says whether it is complete."""
        try:
            self.tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes | memoryview) -> bytes:
        done = self.tls.write(data)
        while done < len(data):
            done += self.tls.write(data[done:])
        return self.outgoing.read()

    def decrypt(self, most: int) -> bytes:
        """Empty if no whole record has arrived."""
        try:
            data = self.tls.read(most)
        except ssl.SSLWantReadError:
            return b""
        if not data:
            raise ConnectionResetError
        return data

    def decrypt_into(self, gap: memoryview) -> int:
        filled, size, read = 0, len(gap), self.tls.read
        try:
            while filled < size:
                count: int = read(_RECORD, gap[filled:])  # type: ignore[assignment]
                if not count:
                    raise ConnectionResetError
                filled += count
        except ssl.SSLWantReadError:
            pass
        return filled


class TlsLane(SocketLane):
    def __init__(self, connection: socket.socket, session: Session) -> None:
        super().__init__(connection)
        self.kind = "tls"
        self._session = session
        # One thread may read while another writes, and OpenSSL allows only one call at a time.
        self._using = threading.RLock()

    def write(self, frame: bytes, attached: Sequence[Array] = (), fds: Sequence[int] = ()) -> bool:
        data = LENGTH.pack(len(frame)) + frame
        if self.backlog or attached or len(data) > _PIECE:
            self.backlog.extend((piece, ()) for piece in (memoryview(data), *(each.data for each in attached)) if piece)
            return self.drain()
        with self._using:
            data = self._session.encrypt(data)
        return self._send(data)

    def _send(self, encrypted: bytes | memoryview) -> bool:
        """Leaves what the socket does not take at the front of the backlog, and says whether there is any."""
        try:
            sent = self.socket.send(encrypted)
        except BlockingIOError:
            sent = 0
        if sent < len(encrypted):
            self.backlog.appendleft((memoryview(encrypted)[sent:], _ENCRYPTED))
        return sent < len(encrypted)

    def drain(self) -> bool:
        backlog = self.backlog
        for _ in range(TURN // _PIECE):
            if not backlog:
                break
            piece: bytes | memoryview
            piece, state = backlog.popleft()
            if state is not _ENCRYPTED:
                if len(piece) > _PIECE:
                    backlog.appendleft((memoryview(piece)[_PIECE:], ()))
                with self._using:
                    piece = self._session.encrypt(piece[:_PIECE])
            if self._send(piece):
                break
        return bool(backlog)

    def read(self) -> None:
        """Passes on all that it decrypts, since polling the socket does not show what has been received already."""
        session, reader = self._session, self.reader
        for _ in range(TURN // _PIECE):
            try:
                data = self.socket.recv(_PIECE if reader.in_attachment else _RECORD)
            except BlockingIOError:
                data = None
            if data == b"":
                raise ConnectionResetError
            self._pass_on(session, data or b"")
            if data is None or not reader.in_attachment:
                return

    def _pass_on(self, session: Session, data: bytes) -> None:
        reader = self.reader
        with self._using:
            session.incoming.write(data)
        while True:
            gap = reader.gap() if reader.in_attachment else None
            with self._using:
                if not (session.incoming.pending or session.tls.pending()):
                    return
                got = session.decrypt(_RECORD) if gap is None else session.decrypt_into(gap)
            if not got:
                return
            if isinstance(got, int):
                reader.advance(got)
            else:
                reader.feed(got)
