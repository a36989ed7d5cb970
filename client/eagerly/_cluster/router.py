"""What one context's links share: ids, the issue order, errors, and waits that concern them all."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from eagerly._cluster.unseen_errors import UnseenErrors
from eagerly._cluster.worker_link import WorkerLink
from eagerly_core.errors import CancelledError, EagerlyError, from_status, to_status
from eagerly_core.library.control.identity import recv_from, send_to, to_device
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_protos.v1.worker_pb2 import FETCH, FIRST_ID, FORGIVE, SYNC, ContextOptions, Status

_OTHERS_SHOWN = 5
_GOODBYE_SECONDS = 2.0
_Answers: type[queue.SimpleQueue[Any]] = queue.SimpleQueue


class Router:
    def __init__(self, options: ContextOptions, security: Security, synchronous: bool) -> None:
        self.options = options
        self.security = security
        self.synchronous = synchronous
        self.ids = itertools.count(FIRST_ID)
        # Held from taking the id of an op that spans tasks until all its parts are queued.
        self.order = threading.RLock()
        self.pool = Pool()
        self.errors = UnseenErrors(self.ids)
        self.links: dict[WorkerLink, None] = {}  # Those that have been used and have not ended.
        self.local_parts: set[int] = set()  # The ops whose part on the client is running.
        self.mailbox = Mailbox(self.local_parts.__contains__)
        self.cancellations = 0
        self.failed_copies = 0

    @staticmethod
    def append_to_all(codes: Iterable[list[int]], words: Iterable[Sequence[int]]) -> None:
        """One call into C, so Ctrl-C cannot leave an op on some links and not on others."""
        deque(map(list.extend, codes, words), 0)

    def flush(self) -> None:
        """Starts every link's queued ops."""
        for link in list(self.links):
            if link.has_work:
                link.flush()

    def fetch(self, link: WorkerLink, handle: int) -> Any:
        answers = link.prefetcher.claim(handle)
        if answers is None:
            answers = _Answers()
            link.ask((FETCH, handle), answers.put)
        for each in (link, *self.links) if len(self.links) > 1 else (link,):
            if each.prefetcher.last_op is not None:
                each.prefetcher.before_wait()
            if each.has_work:
                each.flush()
        answer = link.wait(answers.empty, answers.get)
        if type(answer) is Status:
            raise self.seen(answer)
        return answer

    def request_all(self, links: Iterable[WorkerLink], instruction: int) -> list[Any]:
        """Each link's answer, which is a Status if the link ended or the wait was cancelled."""
        asked = [(link, queue.SimpleQueue[Any]()) for link in links]
        for link, answers in asked:
            link.ask((instruction,), answers.put)
        self.flush()
        return [link.wait(answers.empty, answers.get) for link, answers in asked]

    def drain(self, links: Iterable[WorkerLink] | None = None) -> None:
        """Waits until queued work has finished or failed."""
        for answer in self.request_all(list(self.links) if links is None else links, SYNC):
            if isinstance(answer, Status) and answer.code == CancelledError.code.value[0]:
                raise from_status(answer)

    def failed(self, status: Status) -> None:
        """Takes a worker's report of an error that started there."""
        self.errors.add(status)
        self._count_if_copy(status)

    def _count_if_copy(self, status: Status) -> None:
        if status.op_id and status.op in ("", send_to.name, recv_from.name, to_device.name):  # An upload has no op.
            self.failed_copies += 1

    def seen(self, status: Status) -> EagerlyError:
        """The exception to raise. From here on neither `sync` nor a variable raises this error."""
        self.errors.see(status)
        self._count_if_copy(status)
        if status.op_id:
            for op_id in self.errors.see_call(status) or [status.op_id]:
                self.forgive(op_id)
        return from_status(status)

    def forgive(self, op_id: int) -> None:
        for link in list(self.links):
            link.code.extend((FORGIVE, op_id))

    def raise_unseen(self, op_id: int | None = None) -> None:
        errors = [self.seen(status) for status in self.errors.listed(op_id)]
        if errors:
            for other in errors[1 : 1 + _OTHERS_SHOWN]:
                errors[0].add_note(f"Also: {type(other).__name__}: {other}")
            if len(errors) > 1 + _OTHERS_SHOWN:
                errors[0].add_note(f"And {len(errors) - 1 - _OTHERS_SHOWN} more errors.")
            raise errors[0]

    def cancel(self) -> None:
        self.cancellations += 1
        status = to_status(CancelledError("the wait was cancelled"))
        with self.order:
            for link in list(self.links):
                link.fail_requests(status)
                link.flush(cancel=True)
                link.on_ack()
        self.mailbox.ring()

    def check_not_cancelled(self, cancellations: int) -> None:
        """Raises if `cancel` was called since `self.cancellations` had this value."""
        if self.cancellations != cancellations:
            raise CancelledError("the wait was cancelled")

    def lose(self, dead: WorkerLink, status: Status) -> None:
        """Tells the other workers, so that none waits for what the dead one would have sent."""
        self.links.pop(dead, None)
        if not dead.leaving and dead.has_unconfirmed_work:
            self.errors.add(status)
        for link in list(self.links):
            if not link.leaving:
                link.flush(lost_contexts={dead.target.context: status})
        self.mailbox.ring()

    def say_goodbye(self, reasons: Mapping[object, Status]) -> None:
        """Frees the workers' contexts behind these links. One that does not answer is left to its lease."""
        leaving = [link for link in list(self.links) if link in reasons]
        for link in leaving:
            link.leaving = True
        deadline, wait = time.monotonic() + _GOODBYE_SECONDS, 0.0005
        while (left := [link for link in leaving if link in self.links]) and time.monotonic() < deadline:
            for link in left:
                link.signal(fatal=reasons[link])
            time.sleep(wait := min(2 * wait, 0.05))
