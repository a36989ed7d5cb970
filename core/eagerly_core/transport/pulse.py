"""Telling a worker whose kernel holds Python's lock from a frozen one: grpcio's own threads still shake hands."""

import contextlib
import socket
import ssl

from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.security import Security

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def process_runs(address: str, security: Security, timeout: float) -> bool:
    try:
        with socket.create_connection(split_address(address), timeout) as probe:
            probe.sendall(_HTTP2_PREFACE if security.tls is None else _tls_hello())
            return bool(probe.recv(1))
    except OSError:
        return False


def _tls_hello() -> bytes:
    """It names no server, since gRPC logs an error for a name that is not its own. The answer is never read."""
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()
