"""Forwards the Worker service, undecoded, for clients that can reach only the coordinator."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from eagerly_core.errors import FailedPreconditionError, UnavailableError, error_class
from eagerly_core.transport.protocol import RELAY_BUSY, RELAY_REFUSED, RELAY_UNKNOWN, WORKER_SERVICE
from eagerly_core.transport.pulse import process_runs
from eagerly_core.transport.rpc import RELAY_HEADER, Server, Stub, until_ended
from eagerly_core.transport.security import Security

_LONGEST_CALL = 3600.0


def add_relay(server: Server, security: Security, resolve: Callable[[str], str | None]) -> None:
    """`resolve` gives the address to dial for the one that a client names, or None if that is no member."""

    def forward(method: str, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        named = dict(call.invocation_metadata()).get(RELAY_HEADER)
        if not isinstance(named, str):
            raise FailedPreconditionError("this is a coordinator, not a worker; give its address alone to connect()")
        if (address := resolve(named)) is None:
            raise UnavailableError(f"{RELAY_REFUSED} {named} {RELAY_UNKNOWN}")
        # A connection for each call: one client's full window then never holds up another's. Each side is
        # read only when the other has taken the last message, which is the back-pressure.
        with Stub(WORKER_SERVICE, address, security) as stub:
            # Time is left to find out why a worker is silent.
            patience = min(call.time_remaining(), _LONGEST_CALL) / 2 if method == "OpenLink" else None
            responses = stub.stream(method, until_ended(requests), patience)
            if not call.add_callback(responses.cancel):
                return
            try:
                yield from responses
            except grpc.RpcError:
                details = responses.details() or ""
                silent = responses.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                if silent and patience and process_runs(address, security, patience / 2):
                    raise UnavailableError(f"{RELAY_BUSY} {named} runs, but has not answered yet") from None
                unreached = responses.code() == grpc.StatusCode.UNAVAILABLE and "failed to connect" in details
                message = f"{RELAY_REFUSED} {named}: {details.rpartition('last error: ')[2]}" if unreached else details
                raise error_class(responses.code().value[0])(message) from None

    def forward_one(method: str, request: bytes, call: grpc.ServicerContext) -> bytes:
        return b"".join(forward(method, iter([request]), call))

    handlers: dict[str, Any] = {
        method.name: functools.partial(forward if method.server_streaming else forward_one, method.name)
        for method in WORKER_SERVICE.methods
    }
    server.add(WORKER_SERVICE, handlers, raw=handlers.keys())
