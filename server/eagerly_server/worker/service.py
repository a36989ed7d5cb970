"""The worker's gRPC service: it admits links and keeps the table of contexts."""

import logging
import math
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from eagerly_core.engines import engine_named
from eagerly_core.errors import (
    AbortedError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    from_status,
    to_status,
)
from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.dialed_link import random_id
from eagerly_core.transport.framing import parse_frame
from eagerly_core.transport.lanes import Lane, StreamLane
from eagerly_core.transport.protocol import OLDEST_REVISION, REVISION, WORKER_SERVICE, restarted
from eagerly_core.transport.rpc import Server, until_ended
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_protos.v1 import worker_pb2 as pb
from eagerly_server import keys, tensorflow_switch
from eagerly_server.worker.capacity import resident_bytes
from eagerly_server.worker.context import WorkerContext
from eagerly_server.worker.host import WorkerHost
from eagerly_server.worker.links import AcceptedLink, InboundLink
from eagerly_server.worker.listener import LaneListener
from eagerly_server.worker.turns import GONE_SECONDS

MOST_CONTEXTS = 256
MOST_PEER_LINKS = 4096  # For each context, and for the common mailbox.
_REMEMBERED_ENDS = 4096
_PEER_PATIENCE = 60.0

_log = logging.getLogger("eagerly.worker")


class Worker:
    """It holds its port from construction, and serves from `start`.

    A `memory_limit` of None stands for its share of the memory, and 0 for no limit.
    """

    def __init__(
        self,
        listen: str,
        security: Security,
        *,
        task: str = "",
        advertise: str | None = None,
        allow_code: bool = False,
        allowed_paths: Iterable[str] | None = (),
        memory_limit: int | None = None,
        gpu_memory_limit: int | None = None,
        spill_dir: str | None = None,
        threads: int | None = None,
        engine: str = "numpy",
        insecure: bool = False,
        tensorflow: bool = False,
    ) -> None:
        if advertise is not None:
            split_address(advertise)
        self.task = task
        self.incarnation = random_id()
        paths = None if allowed_paths is None else tuple(allowed_paths)
        self.host = WorkerHost(allow_code, paths, memory_limit, spill_dir, threads)
        self.host.engine = engine_named(engine)
        for gpu in self.host.engine.gpus():
            gpu.limit_memory(gpu_memory_limit or 0)
        self._tensorflow = None
        if tensorflow:
            service = tensorflow_switch.service_class()
            self._tensorflow = service(listen, security, insecure, self.host, task, self.incarnation)
        self.server = self._tensorflow.server if self._tensorflow else Server(listen, security, insecure)
        self.address = advertise or self.server.address
        self._security = security
        self.own_contexts: set[int] = set()  # Of a client in this process, which has the process's own rights.
        self._view = 0
        self._started = time.monotonic()
        self._stopping = False
        self._lock = threading.RLock()
        self._contexts: dict[int, WorkerContext] = {}
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # Of ended contexts too.
        self._ends: dict[int, pb.Status] = {}  # Why recent contexts ended, oldest first.
        self._common_links: dict[int, InboundLink] = {}
        self._tickets: dict[bytes, AcceptedLink] = {}
        self._lanes = LaneListener(self.server.host, security.lane_context(server=True), self._admit)
        handlers: dict[str, Any] = {"GetStatus": self._get_status, "Commit": self._commit, "OpenLink": self._open_link}
        self.server.add(WORKER_SERVICE, {**handlers, "Stream": self._stream}, raw={"Stream"})
        self._keys = keys.add_to(self.server)

    def start(self) -> None:
        self.host.share_cores()
        self._lanes.start()
        self.host.share_memory()
        self.server.start()
        if self._tensorflow:
            self._tensorflow.start()

    def stop(self, grace: float = 0) -> None:
        """Takes no new contexts, gives queued work up to `grace` seconds, and frees the port."""
        self._stopping = True
        self.server.stop_serving()
        deadline = time.monotonic() + grace
        queued = {context: context.ledger.received for context in list(self._contexts.values())}
        while time.monotonic() < deadline and not all(each.has_finished(seq) for each, seq in queued.items()):
            time.sleep(0.02)
        if self._tensorflow:
            self._tensorflow.drain(deadline)
            self._tensorflow.stop()
        with self._lock:
            contexts, links = list(self._contexts.values()), list(self._common_links.values())
            threads = list(self._threads)
        for context in contexts:
            task = context.runtime.task
            context.close(to_status(UnavailableError(f"{task} at {self.address} was stopped", task=task)))
        for link in links:
            link.close(to_status(UnavailableError(f"the worker at {self.address} was stopped")))
        self.host.memory.close()
        self._keys.stop()
        self._lanes.stop()
        self.server.stop(0.2)
        for context in contexts:
            # A kernel cannot be interrupted, and its thread does not keep the process alive.
            context.thread.join(max(0, deadline + 1 - time.monotonic()))
        deadline = min(deadline, time.monotonic()) + 1
        for thread in threads:  # One that is still freeing torch's tensors would abort the process at its exit.
            thread.join(max(0, deadline - time.monotonic()))

    def counters(self) -> dict[str, int]:
        with self._lock:
            contexts, totals = list(self._contexts.values()), Counter(self.host.finished)
        for context in contexts:
            totals.update(context.counters())
        if self._tensorflow:
            totals.update(self._tensorflow.counters())
        return (
            dict.fromkeys(("ops", "bytes_sent", "bytes_received"), 0)
            | totals
            | {
                "contexts": len(contexts),
                "errors": self.host.recent_errors.total,
                "uptime_ms": int(1000 * (time.monotonic() - self._started)),
                "tensors": sum(len(context.executor.values) + len(context.executor.spilled) for context in contexts),
                "memory_bytes": resident_bytes(),
                "memory_limit_bytes": self.host.memory.limit,
                "spilled_bytes": self.host.memory.folder.nbytes,
            }
        )

    def _get_status(self, request: pb.GetStatusRequest, call: grpc.ServicerContext) -> pb.WorkerStatus:
        if self._stopping:
            raise UnavailableError("the worker is stopping")
        # Together, since a reader takes the rise in the count as the number of listed errors that are new.
        total, errors = self.host.recent_errors.read()
        return pb.WorkerStatus(
            incarnation=self.incarnation,
            devices=["/device:CPU:0", *(f"/device:GPU:{index}" for index in range(len(self.host.engine.gpus())))],
            task=self.task,
            view=self._view,
            counters=self.counters() | {"errors": total},
            recent_errors=errors,
            oldest_revision=OLDEST_REVISION,
            revision=REVISION,
        )

    def _commit(self, request: pb.CommitRequest, call: grpc.ServicerContext) -> pb.CommitResponse:
        self._check_incarnation(request.incarnation, request.task)
        self.task, self._view = request.task[:200], request.view
        return pb.CommitResponse()

    def _check_incarnation(self, expected: int, task: str) -> None:
        if expected not in (0, self.incarnation):
            raise restarted(task[:200])

    def _open_link(self, request: pb.OpenLinkRequest, call: grpc.ServicerContext) -> pb.OpenLinkResponse:
        self._check_incarnation(request.target.incarnation, request.target.task)
        with self._lock:
            link = self._find_link(request)
            if request.epoch <= link.epoch:
                raise UnavailableError("a later attempt has opened this link")
            self._tickets.pop(link.ticket, None)
            link.epoch, link.ticket = request.epoch, secrets.token_bytes(16)
            self._tickets = {ticket: each for ticket, each in self._tickets.items() if each.error is None}
            self._tickets[link.ticket] = link
            link.wake()
            unix_socket = self._lanes.unix_socket
            return pb.OpenLinkResponse(ticket=link.ticket, unix_socket=unix_socket, tcp_port=self._lanes.tcp_port)

    def _find_link(self, request: pb.OpenLinkRequest) -> AcceptedLink:
        context = self._find_context(request) if request.target.context else None
        if context is not None and not request.source_task:
            if context.client_link_id not in (None, request.link):
                raise AbortedError("this context belongs to another link")
            context.client_link_id = request.link
            return context
        links = self._common_links if context is None else context.inbound
        if request.link in links and links[request.link].error is None:
            return links[request.link]
        if request.resume:
            raise AbortedError(f"the worker at {self.address} no longer knows this link; it may have restarted")
        if len(links) >= MOST_PEER_LINKS:
            for number in [number for number, link in links.items() if link.error is not None or link.lane is None]:
                links.pop(number).close(to_status(AbortedError("the link was cut, and its place was needed")))
        if len(links) >= MOST_PEER_LINKS:
            raise ResourceExhaustedError(f"a worker takes at most {MOST_PEER_LINKS} links from peers")
        links[request.link] = self._common_link() if context is None else context.link_from(request.source_task)
        return links[request.link]

    def _common_link(self) -> InboundLink:
        mailbox, reserve = self.host.common_mailbox, self.host.memory.reserve_to_receive
        return InboundLink(Pool(), _PEER_PATIENCE, reserve, lambda _, key, tensor: mailbox.put(key, tensor))

    def _find_context(self, request: pb.OpenLinkRequest) -> WorkerContext:
        name, options = request.target, request.options
        if name.context in self._contexts:
            return self._contexts[name.context]
        if name.context in self._ends:
            end = self._ends[name.context]
            raise AbortedError(end.message) if request.source_task else from_status(end)
        if request.resume:
            raise AbortedError(f"the context on {name.task[:200]} has expired, and its tensors are gone")
        if self._stopping:
            raise UnavailableError("the worker is stopping")
        if len(self._contexts) >= MOST_CONTEXTS:
            self._make_room()
        if not (0 <= options.lease_seconds < math.inf and 0 < options.failure_seconds < math.inf):
            raise InvalidArgumentError("lease_seconds must be 0 or more, and failure_seconds more than 0")
        host = self.host.with_all_rights() if name.context in self.own_contexts else self.host
        context = WorkerContext(name, options, host, self._security, self._ended, self._give_up)
        self._contexts[name.context] = context
        _log.debug("a context opened", extra={"task": name.task, "contexts": len(self._contexts)})
        context.thread.start()
        self._threads.add(context.thread)
        context.wake()
        return context

    def _make_room(self) -> None:
        """Ends the context whose client has been gone longest, so that dead clients cannot lock others out."""
        absent = max(self._contexts.values(), key=lambda each: each.absent_seconds)
        if absent.absent_seconds >= GONE_SECONDS:
            task = absent.runtime.task
            reason = f"the context on {task} was ended to make room for another while its client was away"
            return absent.close(to_status(AbortedError(reason, task=task)))
        # A caller tries again after UnavailableError, and by then that client may count as gone.
        kind = UnavailableError if absent.absent_seconds else ResourceExhaustedError
        raise kind(f"{self.address} has the {MOST_CONTEXTS} contexts that a worker allows")

    def _give_up(self, number: int, status: pb.Status) -> None:
        if (context := self._contexts.get(number)) is not None:
            context.close(status)

    def _ended(self, context: WorkerContext, status: pb.Status) -> None:
        with self._lock:
            del self._contexts[context.id]
            self.host.finished.update(context.counters())
            self._ends[context.id] = status
            fields = {"task": context.runtime.task, **context.counters()}
            _log.debug("a context ended: %s", status.message, extra=fields)
            if len(self._ends) > _REMEMBERED_ENDS:
                del self._ends[next(iter(self._ends))]

    def _admit(self, lane: Lane, greeting: pb.Frame) -> AcceptedLink:
        with self._lock:
            link = self._tickets.pop(greeting.ticket, None)
        if link is None:
            raise UnauthenticatedError("the first frame must hold an unused ticket from OpenLink")
        link.attach(lane, greeting.ack, greet=True)
        return link

    def _stream(self, messages: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        lane = StreamLane()
        link = self._admit(lane, parse_frame(next(messages, b"")))
        call.add_callback(lane.close)
        reading = (lane, until_ended(messages))
        threading.Thread(target=link.read_stream, args=reading, name="eagerly-link", daemon=True).start()
        return lane.outgoing()
