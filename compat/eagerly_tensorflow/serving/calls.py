"""TensorFlow's gRPC calls on a worker's port: their limits, their counters, and the wait for them at shutdown."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError, as_error
from eagerly_core.transport import rpc
from eagerly_server.worker.capacity import resident_bytes
from eagerly_server.worker.host import WorkerHost
from eagerly_tensorflow.protocol import LARGEST_MESSAGE

MOST_CONNECTIONS = 4096
# Each call holds a thread, and with several thousand that end at once, the fight for the GIL stalls the worker.
MOST_CALLS = 1024
_SHARE = 8  # grpcio and protobuf copy a message several times, so it may hold only this part of a memory limit.
_COPIES = 3  # How many of them exist at once, before it is parsed.
_LARGE = 1 << 20
_WATCH_SECONDS = 0.02
_HEADROOM = 48 << 20  # More than a fast network delivers in `_WATCH_SECONDS`.
_PAUSE_SECONDS = 0.05
_TURN_SECONDS = 1.0
_WITH_TENSORS = ("Enqueue", "RunComponentFunction")  # The calls with one request that may be large.


@dataclass(eq=False, slots=True)
class Call:
    """`grpc.is_active()` turns false when the client cancels or its deadline passes."""

    grpc: grpc.ServicerContext
    busy: bool  # Whether a stopping worker should wait for it.
    size: int = 0  # Of its last request.


# Takes a parsed request, and gives the reply as a message or as bytes.
Handler: TypeAlias = Callable[[Any, Call], Any]


def server_options(memory_limit: int | None) -> dict[str, int]:
    options = {
        "grpc.max_receive_message_length": _largest(memory_limit),
        "grpc.max_allowed_incoming_connections": MOST_CONNECTIONS,
    }
    if memory_limit is not None:  # What gRPC takes in for a call before it is read. All calls get a quarter together.
        options["grpc.http2.lookahead_bytes"] = min(memory_limit // (4 * MOST_CALLS), rpc.WINDOW)
    return options


def _largest(memory_limit: int | None) -> int:
    """A tensor is a single message, so the port has to take much larger ones than eagerly's own protocol sends."""
    if memory_limit is None:
        return LARGEST_MESSAGE
    return min(max(memory_limit // _SHARE, rpc.LARGEST_MESSAGE), LARGEST_MESSAGE)


class _Turn:
    """Held by one call at a time. One that keeps it for long loses it, as its client may have frozen."""

    def __init__(self) -> None:
        self._holder: Call | None = None
        self._until = 0.0
        self._passed = threading.Condition()

    def take(self, call: Call) -> None:
        with self._passed:
            while self._holder is not None and (left := self._until - time.monotonic()) > 0:
                self._passed.wait(left)
            self._holder, self._until = call, time.monotonic() + _TURN_SECONDS

    def pass_on(self, call: Call) -> None:
        with self._passed:
            if self._holder is call:
                self._holder = None
                self._passed.notify()


class Calls:
    def __init__(self, host: WorkerHost) -> None:
        # No function is called inside a `+=` of these, so a switch of threads cannot lose an update.
        self.bytes_sent = self.bytes_received = self.running = self._replies = 0
        self._host = host
        self._open: set[Call] = set()
        self._places = threading.Semaphore(MOST_CALLS)
        self._readers = ThreadPoolExecutor(MOST_CALLS, "eagerly-tensorflow")
        self._turn = _Turn()
        self._stopped = False

    def handler(self, method: MethodDescriptor, handle: Handler) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Requests are always taken as a stream, because grpcio would read a unary one before any limit is checked."""
        kind, streams = message_factory.GetMessageClass(method.input_type), method.client_streaming
        takes_turns = self._host.memory_limit is not None and method.name in _WITH_TENSORS

        def serve_one(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with self._serving(context, busy=True) as call:
                read = self._read_in_turn if takes_turns else self._read
                return self._answer(handle, read(kind, messages, call, required=True), call)

        def serve_stream(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._serving(context, busy=False) as call:
                while (request := self._read(kind, messages, call, required=False)) is not None:
                    call.busy = True
                    yield self._answer(handle, request, call)
                    call.busy, request = False, None

        if streams:
            return grpc.stream_stream_rpc_method_handler(serve_stream)
        return grpc.stream_unary_rpc_method_handler(serve_one)

    def drain(self, deadline: float) -> None:
        """Waits until every request has had its reply. Only a pause shows that the sockets hold no more."""
        quiet_at = None
        while self._open and time.monotonic() < deadline:
            replies = None if any(call.busy for call in list(self._open)) else self._replies
            if replies is not None and replies == quiet_at:
                return
            quiet_at = replies
            time.sleep(_PAUSE_SECONDS)

    def stop(self) -> None:
        """From now on a call that fails reports that the worker has gone, which is the error clients recover from."""
        self._stopped = True
        self._readers.shutdown(wait=False)

    @contextlib.contextmanager
    def _serving(self, context: grpc.ServicerContext, busy: bool) -> Iterator[Call]:
        """Counts the call against the limit, and ends it with the status of any error."""
        if not self._places.acquire(blocking=False):
            rpc.abort(context, ResourceExhaustedError(f"a worker takes {MOST_CALLS} of TensorFlow's calls at once"))
        call = Call(context, busy)
        self._open.add(call)
        if not context.add_callback(lambda: self._open.discard(call)):
            self._open.discard(call)
        self.running += 1
        try:
            yield call
        except Exception as exception:
            error = UnavailableError("the worker is stopping") if self._stopped else as_error(exception)
            # The traceback is part of a reference cycle, which would keep the request and the op's inputs in memory.
            exception.__traceback__ = exception.__context__ = exception.__cause__ = None
            rpc.abort(context, error)
        finally:
            self.running -= 1
            self._places.release()

    def _read_in_turn(self, kind: Any, messages: Iterator[bytes], call: Call, required: bool) -> Any:
        """A request's size is not known until it is here, and several large ones arrive faster than they are seen."""
        self._turn.take(call)
        if not call.grpc.add_callback(lambda: self._turn.pass_on(call)):
            self._turn.pass_on(call)
        request = self._read(kind, messages, call, required)
        # A large one keeps the turn until its reply has gone, unless there is room to serve it beside the next.
        needed = _COPIES * (_largest(self._host.memory_limit) + call.size)
        if call.size <= _LARGE or self._host.memory.can_spare(needed):
            self._turn.pass_on(call)
        return request

    def _read(self, kind: Any, messages: Iterator[bytes], call: Call, required: bool) -> Any:
        """The next request, or None at the end of the stream."""
        limited = self._host.memory_limit is not None
        message = self._next_within_limit(messages, required) if limited else next(messages, None)
        if message is None:
            if required:
                raise InvalidArgumentError("this method takes exactly one message")
            return None
        call.size = size = len(message)
        self.bytes_received += size
        if size > _LARGE:  # Small requests pass even on a full worker, since they may be releases.
            self._host.reserve(size)
        try:
            return kind.FromString(message)
        except DecodeError:
            raise InvalidArgumentError(f"the request is not a {kind.DESCRIPTOR.name}") from None

    def _next_within_limit(self, messages: Iterator[bytes], is_coming: bool) -> bytes | None:
        """grpcio does not tell the size of a message that is still arriving. So another thread waits for it, and this
        one gives up if the process grows to near its limit meanwhile."""
        before, reading = resident_bytes(), self._readers.submit(next, messages, None)
        while wait([reading], _WATCH_SECONDS).not_done:
            if (growth := resident_bytes() - before) > _LARGE:
                # A message needs room for its copies too. But a stream may be idle, while other calls cause the growth.
                copies = min(_COPIES * growth, _COPIES * _largest(self._host.memory_limit) - growth) if is_coming else 0
                self._host.reserve(_HEADROOM + max(copies, 0))
        return reading.result()

    def _answer(self, handle: Handler, request: Any, call: Call) -> bytes:
        response = handle(request, call)
        reply: bytes = response if isinstance(response, bytes) else response.SerializeToString()
        size = len(reply)
        self.bytes_sent += size
        self._replies += 1
        return reply
