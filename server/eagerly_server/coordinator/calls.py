"""One call to each of many addresses, from one waiting thread."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor

from eagerly_core.errors import (
    CancelledError,
    DeadlineExceededError,
    EagerlyError,
    InvalidArgumentError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from eagerly_core.transport.rpc import Stub, rpc_error
from eagerly_core.transport.security import Security

# grpcio runs a thread for each channel that has a call in flight.
MOST_IN_FLIGHT = 32
LONGEST_WAIT = 1e8
_RETRY_SECONDS = 0.1
_SHORTEST_ATTEMPT = 0.25


def seconds(timeout: float | None) -> float:
    """Checks a user's timeout. None means no limit."""
    if timeout is None:
        return LONGEST_WAIT
    if isinstance(timeout, bool) or not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidArgumentError(f"a timeout is a number of seconds from 0, or None; got {timeout!r}")
    return min(timeout, LONGEST_WAIT)


def call_all(
    service: ServiceDescriptor,
    method: str,
    requests: Mapping[str, Any],
    security: Security,
    timeout: float,
    cancelled: Callable[[], bool],
    *,
    insist: bool = False,
    grace: float = 0,
    idle: dict[str, Stub] | None = None,
    demanding: set[str] | None = None,
) -> dict[str, Any]:
    """The response or the EagerlyError of each address. Every address is tried at least once.

    With `insist`, unreachable addresses are retried until the timeout, and any other error but UNIMPLEMENTED
    ends the round at once, leaving out those that have not answered. Each call may take `grace` seconds past the
    timeout. `idle` keeps connections from one round to the next. With `demanding`, the token goes only to the
    addresses that have refused a call without it, which that set remembers.
    """
    deadline = time.monotonic() + timeout
    waiting = deque((address, 0.0) for address in requests)
    flying: dict[str, tuple[Stub, Any, bool]] = {}
    landed: queue.SimpleQueue[str] = queue.SimpleQueue()
    outcomes: dict[str, Any] = {}
    try:
        while waiting or flying:
            if cancelled():
                raise CancelledError("the call was cancelled, or the coordinator closed")
            now = time.monotonic()
            while waiting and len(flying) < MOST_IN_FLIGHT and waiting[0][1] <= now:
                # Silent addresses must leave time for those that queue behind them.
                share = (deadline - now) / math.ceil((len(waiting) + len(flying)) / MOST_IN_FLIGHT)
                address, _ = waiting.popleft()
                if address in outcomes and now >= deadline:
                    continue
                reused = idle.pop(address, None) if idle else None
                with_token = demanding is None or address in demanding
                stub = reused or Stub(service, address, security if with_token else Security(tls=security.tls))
                future = stub.future(method, requests[address], max(share, _SHORTEST_ATTEMPT) + grace)
                flying[address] = stub, future, reused is not None
                future.add_done_callback(lambda _, address=address: landed.put(address))
            try:
                address = landed.get(timeout=_RETRY_SECONDS / 2)
            except queue.Empty:
                continue
            stub, future, was_reused = flying.pop(address)
            failure = future.exception()
            outcome = outcomes[address] = rpc_error(failure, address) if failure else future.result()
            if idle is not None and not failure:
                idle[address] = stub
            else:
                stub.close()
            # The end of an old connection says nothing of who listens there now.
            again = isinstance(outcome, UnavailableError) and was_reused
            if demanding is not None and isinstance(outcome, UnauthenticatedError):
                again = address not in demanding
                demanding.add(address)
            elif demanding is not None and isinstance(outcome, UnavailableError):
                demanding.discard(address)
            if again:
                del outcomes[address]
                waiting.appendleft((address, 0.0))
            elif isinstance(outcome, DeadlineExceededError) or (insist and isinstance(outcome, UnavailableError)):
                if (retry_at := time.monotonic() + _RETRY_SECONDS) < deadline:
                    waiting.append((address, retry_at))
            elif insist and isinstance(outcome, EagerlyError) and not isinstance(outcome, UnimplementedError):
                break
    finally:
        for stub, _, _ in flying.values():
            stub.close()
    return outcomes


def cause(error: EagerlyError) -> str:
    """Why an address did not answer, in a few words."""
    if isinstance(error, DeadlineExceededError):
        return "no answer"
    if not isinstance(error, UnavailableError):
        return error.message
    text = error.message.lower()
    for sign, meaning in (
        ("refused", "connection refused"),
        ("errors resolving", "the name does not resolve"),
        ("lookup failed", "the name does not resolve"),
        ("hostname verification", "its TLS certificate is for another name; set the TLS server name"),
        ("handshake", f"the TLS handshake failed: {error.message.rpartition('andshake')[2][-160:].strip(' :')}"),
        ("socket closed", "it closed the connection; do the TLS settings of both sides agree?"),
    ):
        if sign in text:
            return meaning
    return error.message[-200:]
