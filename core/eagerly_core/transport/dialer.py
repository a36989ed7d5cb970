"""Opening one lane to a worker: the fastest that works, and gRPC if no other does."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Iterator

import grpc

from eagerly_core.errors import DeadlineExceededError, EagerlyError, UnavailableError
from eagerly_core.transport import shared_memory
from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.framing import LENGTH, parse_frame
from eagerly_core.transport.lanes import Lane, SocketLane, StreamLane
from eagerly_core.transport.protocol import RELAY_BUSY, RELAY_REFUSED, RELAY_UNKNOWN, WORKER_SERVICE
from eagerly_core.transport.pulse import process_runs
from eagerly_core.transport.rpc import Stub, rpc_error, until_ended
from eagerly_core.transport.security import Security
from eagerly_core.transport.tls import Session, TlsLane
from eagerly_protos.v1.worker_pb2 import TRANSPORT_AUTO, TRANSPORT_GRPC, Frame, OpenLinkRequest, OpenLinkResponse

LONGEST_GREETING = 64
HANDSHAKE_PIECE = 16 << 10
_TCP_CONNECT_SECONDS = 0.5  # A firewall may drop what is sent to the lane's port.


class Refused(UnavailableError):
    """Nothing listens at the worker's address."""


class Busy(UnavailableError):
    """The worker's process runs, but cannot answer yet."""


class Dialer:
    def __init__(self, address: str, security: Security, transport: int, relay: str | None) -> None:
        self._address = address
        self._security = security
        self._transport = TRANSPORT_GRPC if relay else transport
        self._relay = relay

    def open(self, request: OpenLinkRequest, timeout: float) -> tuple[Lane, int, Iterator[bytes]]:
        """A lane, the last frame that the worker has, and for a gRPC lane the messages to read."""
        # A new channel each time: the old one's connection may be the one that went silent.
        stub = Stub(WORKER_SERVICE, self._address, self._security, self._relay)
        try:
            offer = stub.call("OpenLink", request, timeout)
            greeting = Frame(ticket=offer.ticket).SerializeToString()
            connection = self._connect(offer)
            if connection is None:
                return self._open_stream(stub, greeting, timeout)
            stub.close()
            return self._greet(connection, greeting, timeout)
        except EagerlyError as error:
            stub.close()
            raise self._classified(error, timeout) from None

    def _classified(self, error: EagerlyError, timeout: float) -> EagerlyError:
        silent = isinstance(error, DeadlineExceededError)
        if silent and not self._relay and process_runs(self._address, self._security, timeout):
            return Busy(error.message)
        if isinstance(error, UnavailableError) and RELAY_UNKNOWN not in error.message:
            if (RELAY_REFUSED if self._relay else "refused") in error.message:
                return Refused(error.message)
            return Busy(error.message) if RELAY_BUSY in error.message else error
        return error

    def _connect(self, offer: OpenLinkResponse) -> socket.socket | None:
        if self._transport == TRANSPORT_AUTO and offer.unix_socket and shared_memory.AVAILABLE:
            connection = socket.socket(socket.AF_UNIX)
            with contextlib.suppress(OSError):
                connection.settimeout(_TCP_CONNECT_SECONDS)
                connection.connect(b"\0" + offer.unix_socket)
                if same_user(connection):
                    return connection
            connection.close()
        if self._transport != TRANSPORT_GRPC and offer.tcp_port:
            with contextlib.suppress(OSError, OverflowError):
                return socket.create_connection((split_address(self._address)[0], offer.tcp_port), _TCP_CONNECT_SECONDS)
        return None

    def _greet(self, connection: socket.socket, greeting: bytes, timeout: float) -> tuple[Lane, int, Iterator[bytes]]:
        try:
            connection.settimeout(timeout)
            session = self._secure(connection)
            data = LENGTH.pack(len(greeting)) + greeting
            connection.sendall(data if session is None else session.encrypt(data))
            (length,) = LENGTH.unpack(_receive(connection, session, LENGTH.size))
            ack = parse_frame(_receive(connection, session, min(length, LONGEST_GREETING))).ack
        except (OSError, EagerlyError) as error:
            connection.close()
            if not isinstance(error, ConnectionError):
                # TLS failed, or what listens there is not the worker, as behind a tunnel. gRPC does reach it.
                self._transport = TRANSPORT_GRPC
            raise UnavailableError(f"a direct lane failed: {error}") from None
        return SocketLane(connection) if session is None else TlsLane(connection, session), ack, iter(())

    def _secure(self, connection: socket.socket) -> Session | None:
        """The ticket is sent only to a server that has shown its certificate."""
        tls, context = self._security.tls, self._security.lane_context(server=False)
        if tls is None or context is None or connection.family == socket.AF_UNIX:
            return None
        session = Session(context, tls.server_name or split_address(self._address)[0])
        while not session.shake_hands():
            connection.sendall(session.outgoing.read())
            session.incoming.write(_some(connection, HANDSHAKE_PIECE))
        return session

    def _open_stream(self, stub: Stub, greeting: bytes, timeout: float) -> tuple[Lane, int, Iterator[bytes]]:
        lane = StreamLane()
        lane.write(greeting)
        call = stub.stream("Stream", lane.outgoing())
        lane.on_close = call.cancel
        timer = threading.Timer(timeout, call.cancel)
        timer.start()
        try:
            return lane, parse_frame(next(call)).ack, _until_end(call, stub)
        except (grpc.RpcError, StopIteration) as failure:
            cancelled = call.cancelled()
            lane.close()
            if cancelled or isinstance(failure, StopIteration):
                raise DeadlineExceededError("the stream did not open") from None
            raise rpc_error(failure, self._address) from None
        finally:
            timer.cancel()


def _until_end(call: Iterator[bytes], stub: Stub) -> Iterator[bytes]:
    with stub:
        yield from until_ended(call)


def _receive(connection: socket.socket, session: Session | None, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if session is None:
            data += _some(connection, size - len(data))
        elif more := session.decrypt(size - len(data)):
            data += more
        else:
            session.incoming.write(_some(connection, HANDSHAKE_PIECE))
    return data


def _some(connection: socket.socket, most: int) -> bytes:
    if not (data := connection.recv(most)):
        raise ConnectionResetError("the connection was closed")
    return data


def same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
