"""The worker's end of the direct lanes: it accepts sockets and reads their tickets."""

import contextlib
import re
import secrets
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from eagerly_core.errors import EagerlyError
from eagerly_core.transport import shared_memory
from eagerly_core.transport.dialer import HANDSHAKE_PIECE, LONGEST_GREETING, same_user
from eagerly_core.transport.framing import LENGTH, parse_frame
from eagerly_core.transport.lanes import Lane, SocketLane
from eagerly_core.transport.tls import Session, TlsLane
from eagerly_protos.v1.worker_pb2 import Frame
from eagerly_server.worker.capacity import cgroup_name

_NAME_PREFIX = "eagerly-worker-"
_GREETING_SECONDS = 5.0
_MOST_STRANGERS = 512  # Connections that have shown no ticket yet.


def workers_on_this_host(cgroup: str = "") -> int:
    """All of them, or those that have this `cgroup_name`."""
    try:
        sockets = Path("/proc/net/unix").read_bytes()
    except OSError:
        return 1
    return max(1, len(set(re.findall(rf"@{_NAME_PREFIX}{cgroup}\w+".encode(), sockets))))


class _Stranger(NamedTuple):
    deadline: float
    greeting: bytearray
    session: Session | None


class LaneListener:
    """`admit(lane, greeting)` raises an EagerlyError for a bad ticket. With `tls`, the TCP port takes nothing else."""

    def __init__(self, host: str, tls: ssl.SSLContext | None, admit: Callable[[Lane, Frame], object]) -> None:
        self.unix_socket = b""
        self.tcp_port = 0
        self._admit, self._tls = admit, tls
        self._listeners: list[socket.socket] = []
        self._strangers: dict[socket.socket, _Stranger] = {}
        self._selector = selectors.DefaultSelector()
        self._bell, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="eagerly-lanes", daemon=True)
        # A lane that cannot listen is just not offered.
        if shared_memory.AVAILABLE:
            name = (_NAME_PREFIX + cgroup_name() + secrets.token_hex(12)).encode()
            with contextlib.suppress(OSError):
                self._listeners.append(socket.create_server(b"\0" + name, family=socket.AF_UNIX, backlog=1024))
                self.unix_socket = name
        with contextlib.suppress(OSError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family, backlog=1024, dualstack_ipv6=host == "::")
            self._listeners.append(listener)
            self.tcp_port = listener.getsockname()[1]
        for each in (self._bell, *self._listeners):
            each.setblocking(False)
            self._selector.register(each, selectors.EVENT_READ, each)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopper.close()
        if self._thread.is_alive():
            self._thread.join()
        for each in (self._bell, *self._listeners, *self._strangers):
            each.close()
        self._selector.close()

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select(1 if self._strangers else None):
                if key.data is self._bell:
                    return
                if key.data in self._listeners:
                    self._accept(key.data)
                else:
                    self._read_greeting(key.data)
            for connection, (deadline, *_) in list(self._strangers.items()):
                if len(self._strangers) > _MOST_STRANGERS or deadline < time.monotonic():
                    self._forget(connection).close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:
            return time.sleep(0.01)  # Out of descriptors, and the listener stays readable.
        if connection.family == socket.AF_UNIX and not same_user(connection):
            return connection.close()
        connection.setblocking(False)
        session = None if self._tls is None or connection.family == socket.AF_UNIX else Session(self._tls)
        self._strangers[connection] = _Stranger(time.monotonic() + _GREETING_SECONDS, bytearray(), session)
        self._selector.register(connection, selectors.EVENT_READ, connection)
        return None

    def _read_greeting(self, connection: socket.socket) -> None:
        _, data, session = self._strangers[connection]
        try:
            data += _more_of_greeting(connection, session)
        except OSError:
            return self._forget(connection).close()
        if len(data) > LONGEST_GREETING:
            self._forget(connection).close()
        elif len(data) >= LENGTH.size and len(data) >= LENGTH.size + LENGTH.unpack_from(data)[0]:
            self._forget(connection)
            try:
                lane = SocketLane(connection) if session is None else TlsLane(connection, session)
                self._admit(lane, parse_frame(bytes(data[LENGTH.size :])))
            except (EagerlyError, OSError):
                connection.close()
        return None

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._strangers[connection]
        return connection


def _more_of_greeting(connection: socket.socket, session: Session | None) -> bytes:
    if not (data := connection.recv(LONGEST_GREETING if session is None else HANDSHAKE_PIECE)):
        raise ConnectionResetError
    if session is None:
        return data
    session.incoming.write(data)
    try:
        return session.decrypt(LONGEST_GREETING + 1) if session.shake_hands() else b""
    finally:
        # The next step of the handshake, or the reason for refusing it. Either fits in a new socket's buffer.
        connection.sendall(session.outgoing.read())
