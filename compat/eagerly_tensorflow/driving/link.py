"""One context on one stock server: a pipelined stream of requests, a heartbeat, and the end of both.

A request that fails ends the server's stream, and the requests behind it do not run. Each request is one op of
the user's, so the first that has no reply is the one that failed. The rest go out again on a new stream.
"""

import contextlib
import math
import os
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from eagerly._cluster.router import Router
from eagerly_core.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    EagerlyError,
    UnavailableError,
    from_status,
    to_status,
)
from eagerly_core.names import parse_device
from eagerly_core.server_def import ServerDef
from eagerly_core.transport.link import FORKED
from eagerly_core.transport.protocol import WINDOW
from eagerly_core.transport.rpc import Stub, rpc_error
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.v1.worker_pb2 import Endpoint, Status
from eagerly_server.coordinator.calls import cause
from eagerly_tensorflow.protocol import EAGER_SERVICE

# A tensor is one message, and an error's text is metadata.
_OPTIONS = {"grpc.max_receive_message_length": -1, "grpc.max_metadata_size": 1 << 20}
_REQUEST_WORK = WINDOW // 512
_LONGEST_BEAT = 1.0
_GOODBYE_SECONDS = 2.0
_SILENCE = (UnavailableError, DeadlineExceededError, CancelledError)


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor on the server, which `exists` while the request that makes it has been sent and has not failed."""

    op_id: int
    port: int
    exists: bool = False
    error: Status | None = None
    # For a variable: the error that made a write be skipped. Its uses raise that until the user has seen it.
    missed: Status | None = None


@dataclass(eq=False, slots=True)
class Request:
    """`origin` has the op's id, name, device and source, for its error. `take` gets the reply, or a Status."""

    items: list[pb.QueueItem] = field(default_factory=list)
    origin: Status | None = None
    reads: list[Slot] = field(default_factory=list)
    makes: list[Slot] = field(default_factory=list)
    writes: Sequence[Slot] = ()
    take: Callable[[Any], object] | None = None
    releases: list[Slot] = field(default_factory=list)


def _release(slot: Slot) -> pb.QueueItem:
    return pb.QueueItem(handle_to_decref=pb.RemoteTensorHandle(op_id=slot.op_id, output_num=slot.port))


class StockLink:
    """Users' threads only append to `waiting` and wake the sender, so Ctrl-C cannot leave the link half changed."""

    def __init__(self, router: Router, target: Endpoint, device: str) -> None:
        """`device` is the server's own name for its CPU. Its context holds no other task, so any name will do."""
        self.router, self.target, self.task, self.device = router, target, target.task, device
        self.error: Status | None = None
        # Releases queue behind requests, so none overtakes one that reads its tensor.
        self.waiting: deque[Request | Slot] = deque()
        self.counters = dict.fromkeys(("bytes_received", "bytes_sent", "ops", "tensors"), 0)
        self._flying: deque[Request] = deque()
        self._lock = threading.RLock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # Wakes the sender. Each stream has its own.
        self._ended = threading.Event()
        self._stub: Stub | None = None
        self._threads: list[threading.Thread] = []
        self._pid = os.getpid()
        self._work = 0
        self._mark: queue.SimpleQueue[Any] | None = None

    # For the user's threads

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise from_status(FORKED)
        if self.error is not None:
            self._abandon(self.error)
            raise self.router.seen(self.error)

    def submit(self, request: Request, nbytes: int = 0) -> None:
        """Queues a request, and waits if the server is too far behind."""
        self.check()
        if self._stub is None:
            self._start()
        self.waiting.append(request)
        self._bell.put(None)
        if self.error is not None:
            self._abandon(self.error)
        self._work += nbytes + _REQUEST_WORK * (request.take is None)
        if self._work > WINDOW:
            self._work = 0
            earlier, self._mark = self._mark, self.ask(Request())
            if earlier is not None:
                self.answer(earlier)

    def ask(self, request: Request) -> queue.SimpleQueue[Any]:
        answers = queue.SimpleQueue[Any]()
        request.take = answers.put
        self.submit(request)
        return answers

    def answer(self, answers: queue.SimpleQueue[Any]) -> Any:
        self.router.flush()
        answer = answers.get()
        if isinstance(answer, Status):
            raise self.router.seen(answer)
        return answer

    def drain(self) -> None:
        """Waits until queued work has finished or failed. It raises none of that work's errors."""
        if self._stub is None or self.error is not None:
            return
        answers = queue.SimpleQueue[Any]()
        self.waiting.append(Request(take=answers.put))
        self._bell.put(None)
        if self.error is None and isinstance(answers.get(), Status) and self.error is None:
            raise CancelledError("the wait was cancelled")

    def cancel(self) -> None:
        """Ends every wait, and drops what has not been sent. The protocol cannot stop the rest."""
        status = to_status(CancelledError("the op or the wait was cancelled"))
        self._mark = None
        with self._lock:
            for request in self._flying:
                take, request.take = request.take, None
                if take is not None:
                    take(status)
            for waiting in list(self.waiting):
                if isinstance(waiting, Request):
                    self._skip(waiting, status)

    def close(self, reason: Status) -> None:
        """Frees the context. If the server does not answer, it frees the context when its lease ends."""
        was_alive, self.error = self.error is None, reason
        self._ended.set()
        if self._stub is not None:
            self._abandon(reason)
            if was_alive:
                with contextlib.suppress(EagerlyError, ValueError):
                    goodbye = pb.CloseContextRequest(context_id=self.target.context)
                    self._stub.call("CloseContext", goodbye, _GOODBYE_SECONDS)
            self._stub.close()
        for thread in self._threads:
            thread.join(_GOODBYE_SECONDS)

    def _start(self) -> None:
        with self._lock:
            if self._stub is None:
                # A stock server has no use for the token, so it is not given it.
                stub = Stub(
                    EAGER_SERVICE, self.target.address, Security(tls=self.router.security.tls), options=_OPTIONS
                )
                self._stub = stub
                self._spawn(self._run, stub)

    def _spawn(self, loop: Callable[[Stub], None], stub: Stub) -> None:
        def run() -> None:
            try:
                loop(stub)
            except Exception as exception:  # A closed channel raises ValueError.
                self._die(exception)

        thread = threading.Thread(target=run, name="eagerly-tensorflow", daemon=True)
        thread.start()
        self._threads.append(thread)

    # The link's own threads

    def _run(self, stub: Stub) -> None:
        options, name = self.router.options, parse_device(self.device)
        alone = ServerDef({name.job: {name.task: self.target.address}}, name.job, name.task)  # type: ignore[dict-item]
        create = pb.CreateContextRequest(
            context_id=self.target.context, keep_alive_secs=math.ceil(options.lease_seconds)
        )
        create.server_def.ParseFromString(alone.to_proto().SerializeToString())
        create.server_def.protocol = "grpc"
        stub.call("CreateContext", create, options.failure_seconds)
        self._spawn(self._beat, stub)
        while self.error is None:
            try:
                for reply in stub.stream("StreamingEnqueue", self._outgoing(self._bell)):
                    self._replied(reply)
                raise UnavailableError("it ended the stream")
            except grpc.RpcError as failure:
                error = rpc_error(failure, self.target.address)
            # After a cut connection nobody knows which requests ran.
            if isinstance(error, UnavailableError | CancelledError):
                raise error
            self._keep_alive(stub, options.failure_seconds)
            self._failed(error, stub)

    def _keep_alive(self, stub: Stub, timeout: float) -> None:
        stub.call("KeepAlive", pb.KeepAliveRequest(context_id=self.target.context), timeout)

    def _beat(self, stub: Stub) -> None:
        options, missed = self.router.options, False
        while not self._ended.wait(min(_LONGEST_BEAT, options.failure_seconds / 5, (options.lease_seconds or 9) / 3)):
            self._bell.put(None)  # Releases do not wake the sender, so send any that wait.
            try:
                self._keep_alive(stub, options.failure_seconds / 2)
                missed = False
            except DeadlineExceededError:
                # One call may have timed out because this process was stopped.
                if missed:
                    raise
                missed = True

    def _outgoing(self, bell: queue.SimpleQueue[None]) -> Iterator[bytes]:
        while True:
            with self._lock:
                if bell is not self._bell or self.error is not None:
                    return
                request = self._next()
                if request is not None:
                    self._flying.append(request)
                    items = [*[_release(slot) for slot in request.releases if slot.exists], *request.items]
            if request is None:
                bell.get()
                continue
            message = pb.EnqueueRequest(context_id=self.target.context, queue=items).SerializeToString()
            self.counters["bytes_sent"] += len(message)
            yield message

    def _next(self) -> Request | None:
        """The next request, with the releases that stand before it. One that has a failed input is emptied."""
        releases: list[Slot] = []
        while self.waiting and isinstance(self.waiting[0], Slot):
            releases.append(self.waiting.popleft())  # type: ignore[arg-type]
        if not self.waiting or isinstance(self.waiting[0], Slot):
            return Request(releases=releases) if releases else None
        request: Request = self.waiting.popleft()  # type: ignore[assignment]
        request.releases += releases
        if (error := next(filter(None, map(self._error_of, request.reads)), None)) is not None:
            self._skip(request, error)
        for slot in request.makes:
            slot.exists = True
        return request

    def _error_of(self, slot: Slot) -> Status | None:
        if slot.missed is not None and not self.router.errors.listed(slot.missed.op_id):
            slot.missed = None
        return slot.error or slot.missed

    def _replied(self, reply: bytes) -> None:
        with self._lock:
            if self.error is not None:
                return
            request = self._flying.popleft()
        self.counters["tensors"] += len(request.makes) - sum(slot.exists for slot in request.releases)
        self.counters["bytes_received"] += len(reply)
        self.counters["ops"] += bool(request.items) and request.take is None
        if request.take is not None:
            request.take(pb.EnqueueResponse.FromString(reply))

    def _failed(self, error: EagerlyError, stub: Stub) -> None:
        with self._lock:
            if not self._flying:
                raise error
            old, self._bell = self._bell, queue.SimpleQueue()
            old.put(None)
            for request in self._flying:
                for slot in request.makes:
                    slot.exists = False
            failed, *behind = self._flying
            self.counters["tensors"] -= sum(slot.exists for slot in failed.releases)
            self._flying.clear()
            self.waiting.extendleft(reversed(behind))
            made = failed.makes
            status = to_status(type(error)(_own_words(error.message), task=self.task))
            if failed.origin is not None:
                status.MergeFrom(failed.origin)
                self.router.failed(status)
            self._skip(failed, status)
        # The failed request's first ops may have run, so release their outputs. The server stops at the first
        # tensor that it does not have.
        with contextlib.suppress(EagerlyError):
            leftovers = pb.EnqueueRequest(context_id=self.target.context, queue=map(_release, made))
            stub.call("Enqueue", leftovers, self.router.options.failure_seconds)

    def _skip(self, request: Request, status: Status) -> None:
        for slot in request.makes:
            slot.error = status
        if request.writes and request.origin is not None and status.op_id:
            missed = Status.FromString(status.SerializeToString())
            missed.skipped_write = request.origin.op_id
            self.router.errors.add(missed)
            for slot in request.writes:
                slot.missed = missed
        take = request.take
        request.items, request.reads, request.makes, request.writes, request.take = [], [], [], (), None
        if take is not None:
            take(status)

    def _die(self, exception: Exception) -> None:
        where = f"{self.task} at {self.target.address}"
        if isinstance(exception, AbortedError):
            error: EagerlyError = AbortedError(
                f"{where} has restarted or its lease has ended, and its tensors are gone"
            )
        elif isinstance(exception, EagerlyError) and not isinstance(exception, _SILENCE):
            error = type(exception)(f"{where} refused this context: {exception.message}")
        else:
            why = cause(exception) if isinstance(exception, EagerlyError) else repr(exception)
            error = UnavailableError(
                f"{where} cannot be reached ({why}); its pending writes may or may not have happened"
            )
        error.task = self.task
        with self._lock:
            if self.error is not None:
                return
            status = to_status(error)
            if any(isinstance(each, Request) and each.items for each in [*self._flying, *list(self.waiting)]):
                self.router.errors.add(status)
            self.error = status
        self._ended.set()
        self._abandon(status)

    def _abandon(self, status: Status) -> None:
        with self._lock:
            for pending in (self._flying, self.waiting):
                with contextlib.suppress(IndexError):
                    while True:
                        if isinstance(request := pending.popleft(), Request):
                            self._skip(request, status)
        self._bell.put(None)


def _own_words(message: str) -> str:
    """TensorFlow's message, without its wrapper function's name and its untrue warning that later ops are lost."""
    return re.sub(r"\{\{function_node [^}]*\}\} *|Encountered when executing an op.*", "", message).strip()
