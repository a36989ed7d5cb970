"""The client's link to one worker: requests and their replies, the window, and the link's end."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from eagerly._cluster.prefetch import Prefetcher
from eagerly_core.errors import EagerlyError, UnavailableError, to_status
from eagerly_core.transport.dialed_link import DialedLink
from eagerly_core.transport.framing import Attached
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.transport.protocol import ABORT_KEY, WINDOW, WORKER_SERVICE, restarted
from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_core.transport.values import copy_status, decode
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, Frame, GetStatusRequest, Status

_PROBE_SECONDS = 0.25
_MOST_TEND_PERIODS = 4
_is_positive = (0).__lt__


class LinkOwner(Protocol):
    """What a link needs of the `Router` that it belongs to."""

    options: ContextOptions
    security: Security
    pool: Pool
    mailbox: Mailbox
    links: dict["WorkerLink", None]
    cancellations: int

    @property
    def ids(self) -> Iterator[int]: ...
    def flush(self) -> None: ...
    def failed(self, status: Status) -> None: ...
    def seen(self, status: Status) -> EagerlyError: ...
    def lose(self, dead: "WorkerLink", status: Status) -> None: ...
    def check_not_cancelled(self, cancellations: int) -> None: ...


class WorkerLink(DialedLink):
    receives_for_users = True

    def __init__(self, router: LinkOwner, target: Endpoint, relay: str | None) -> None:
        super().__init__(target, router.options, router.security, router.pool, relay)
        self.router = router
        self.relay = relay
        self.task = target.task
        # By request id: what takes the answer, which is an array, a dict of statistics or a Status.
        self.pending: dict[int, Callable[[Any], object]] = {}
        self.leaving = False
        self.tend_seconds = DialedLink.tend_seconds
        self.prefetcher = Prefetcher(self)
        self._done = self._sent_when_tended = 0
        self._last_word = self._last_answer = 0
        self._bells: list[queue.SimpleQueue[None]] = []

    def wake(self) -> None:
        if self.error is None:
            self.router.links[self] = None
        super().wake()

    def flush(self, **fields: Any) -> None:
        if self.code:
            self._last_word = next(filter(_is_positive, reversed(self.code)), self._last_word)
        super().flush(**fields)

    @property
    def has_work(self) -> bool:
        """Whether a wait should flush it. Releases alone are left to the pump."""
        return bool(self.values) or any(map(_is_positive, reversed(self.code)))

    @property
    def has_unconfirmed_work(self) -> bool:
        """A request's id is the last word of its instruction, and its answer confirms all that came before."""
        return next(filter(_is_positive, reversed(self.code)), self._last_word) != self._last_answer

    def ask(self, words: tuple[int, ...], take: Callable[[Any], object]) -> None:
        """Queues an instruction that has an answer. `take` is called at least once, from any thread."""
        request = next(self.router.ids)
        self.pending[request] = take
        self.code.extend((*words, request))
        if not self.hot:
            self.wake()
            if self.error is not None:
                self.pending.pop(request, None)
                take(self.current_error())

    def on_frame(self, frame: Frame, attachments: list[Attached]) -> None:
        router = self.router
        for failure in frame.failures:
            router.failed(copy_status(failure))
        for value, tensor, _ in decode(frame, attachments):
            request = value.id
            if value.key:
                router.mailbox.put(request, self.task, value.key, tensor)
            elif (take := self.pending.get(request)) is not None:
                self._last_answer = request
                take(dict(value.stats) if tensor is None else tensor)
                self.pending.pop(request, None)
        if frame.done:
            self._done = frame.done
            self.on_ack()
        for report in frame.undelivered:
            for link in list(router.links):
                if link.target.context == report.context:
                    for op_id in report.op_ids:
                        link.post(copy_status(report.error), id=op_id, key=ABORT_KEY)
                    link.flush()

    def on_ack(self) -> None:
        for bell in self._bells[:]:
            bell.put(None)

    def tend(self) -> bool:
        # Each look takes the interpreter from the program, which needs fewer the more often it flushes by itself.
        flushes = self.ledger.sent - self._sent_when_tended
        self.tend_seconds = DialedLink.tend_seconds * max(1, min(flushes, _MOST_TEND_PERIODS))
        in_use = super().tend()
        self._sent_when_tended = self.ledger.sent
        return in_use

    def tick(self, elapsed: float) -> None:
        super().tick(elapsed)
        self.pool.trim(elapsed / max(1, len(self.router.links)))

    def fail_requests(self, status: Status) -> None:
        for request, take in list(self.pending.items()):
            take(status)
            self.pending.pop(request, None)

    def on_death(self, status: Status) -> None:
        self.router.lose(self, status)
        self.fail_requests(status)
        self.on_ack()

    def current_error(self) -> Status:
        """Why the link ended. A worker that was unreachable may be known by now to have restarted."""
        assert self.error is not None
        if self.error.code == UnavailableError.code.value[0]:
            stub = Stub(WORKER_SERVICE, self.target.address, self.router.security, self.relay)
            with stub, contextlib.suppress(EagerlyError):
                if stub.call("GetStatus", GetStatusRequest(), _PROBE_SECONDS).incarnation != self.target.incarnation:
                    self.error = to_status(restarted(self.task))
        return self.error

    def check(self) -> None:
        if self.error is not None:
            self.outbox.clear()
            raise self.router.seen(self.current_error())

    def is_full(self) -> bool:
        return self.ledger.work_sent - self._done > WINDOW

    def wait_while(self, pending: Callable[[], bool]) -> None:
        """For conditions that an acknowledgement, a report of progress or a new lane ends."""
        bell, cancellations = queue.SimpleQueue[None](), self.router.cancellations

        def block() -> None:
            while pending() and self.error is None:
                self.router.check_not_cancelled(cancellations)
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=0.25)

        self.router.flush()
        try:
            self._bells.append(bell)
            self.wait(pending, block)
        finally:
            with contextlib.suppress(ValueError):
                self._bells.remove(bell)
        self.check()

    def dial_succeeded(self) -> None:
        super().dial_succeeded()
        self.on_ack()
