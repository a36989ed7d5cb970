"""One client's state on a worker. It is the link from that client, and lives exactly as long."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.errors import AbortedError, EagerlyError, InternalError, ResourceExhaustedError, as_error, to_status
from eagerly_core.names import LOCAL_TASK
from eagerly_core.ops.room import this_thread
from eagerly_core.transport.framing import Attached
from eagerly_core.transport.lanes import StreamLane
from eagerly_core.transport.protocol import WINDOW, WORD_WORK
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_core.transport.values import copy_status, decode
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, Frame, Status
from eagerly_server.heap import trim_heap
from eagerly_server.worker.executor import Batch, Executor
from eagerly_server.worker.host import WorkerHost
from eagerly_server.worker.links import AcceptedLink, InboundLink
from eagerly_server.worker.lookahead import releases
from eagerly_server.worker.peers import PeerRuntime

MOST_QUEUED_WORDS = 1 << 24  # Far past the window, since releases do not wait for room in it.

_log = logging.getLogger("eagerly.worker")
_RELEASE_SECONDS = 0.002


class WorkerContext(AcceptedLink):
    def __init__(
        self,
        name: Endpoint,
        options: ContextOptions,
        host: WorkerHost,
        security: Security,
        ended: Callable[["WorkerContext", Status], None],
        give_up: Callable[[int, Status], None],
    ) -> None:
        super().__init__(Pool(host.memory.can_spare), options.lease_seconds, host.memory.reserve_to_receive)
        self.id = name.context
        self.client_link_id: int | None = None
        self.runtime = PeerRuntime(host, name.task, options, security, self)
        self.executor = Executor(self.runtime, self)
        self.inbound: dict[int, InboundLink] = {}
        self.thread = threading.Thread(target=self._run, name="eagerly-context", daemon=True)
        self._ended = ended
        self._give_up = give_up
        self._batches: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._peeked: list[Batch | None] = []  # The next batch, if it has been taken from the queue early.
        self._words_received = self._words_run = 0
        self._last_run = 0
        self._done = self._done_reported = 0

    def has_finished(self, seq: int) -> bool:
        """Whether the work up to this frame is done, and what it sent has arrived."""
        done = self._last_run >= seq and all(each.done() for each in list(self.executor.parked.values()))
        return self.error is not None or (done and self.runtime.confirm_deliveries())

    def link_from(self, source_task: str) -> InboundLink:
        mailbox = self.runtime.mailbox
        link = InboundLink(
            self.pool,
            0,
            self.runtime.host.memory.reserve_to_receive,
            lambda op_id, key, tensor: mailbox.put(op_id, source_task, key, tensor),
            lambda op_id, key: mailbox.next_place(op_id, source_task, key),
        )
        self.runtime.inbound[source_task] = link
        return link

    def on_frame(self, frame: Frame, attachments: list[Attached]) -> None:
        code, stored = frame.code, []
        work = len(code) * WORD_WORK
        if frame.values:
            for value, tensor, size in decode(frame, attachments):
                work += size
                self.bytes_received += size
                self.note_size(size)
                if tensor is not None and value.key:
                    self.runtime.mailbox.put(value.id, LOCAL_TASK, value.key, tensor)
                elif tensor is not None:
                    stored.append((value.id, tensor, value.constant))
        if frame.cancel:
            self.runtime.cancel(frame.seq)
        for context in frame.lost_contexts:
            status = copy_status(frame.lost_contexts[context])
            self.runtime.lose(context, status)
            self._give_up(context, status)
        self._words_received += len(code)
        if self._words_received - self._words_run > MOST_QUEUED_WORDS:
            raise ResourceExhaustedError(f"a client may queue at most {MOST_QUEUED_WORDS} words of code")
        self._batches.put(Batch(frame.seq, frame.templates, stored, code, work))

    def _run(self) -> None:
        np.seterr(all="ignore")
        self.runtime.host.share_cores()
        self.runtime.host.share_memory()
        this_thread.host = self.runtime.host
        batches = self._batches
        try:
            while self.error is None:
                if self._peeked:
                    self._finish(self._peeked.pop())
                    continue
                queued = batches.qsize()
                self.reading.lately |= queued == 1  # This thread will soon read again, so the pump need not.
                self._finish(batches.get() if queued else self.wait(batches.empty, batches.get))
        except EagerlyError as error:
            self.close(to_status(error))
        except BaseException as error:
            _log.exception("a context failed")
            self.close(to_status(InternalError(f"the context failed on the worker: {error!r}")))
        finally:
            self._peeked.clear()
            while not batches.empty():
                batches.get()
            self.executor.settle_all()
            self.executor.clear()
            self.runtime.close(self._gone())
            trim_heap()

    def _finish(self, batch: Batch | None) -> None:
        if batch is None:
            return
        self.executor.run(batch)
        self._last_run = batch.seq
        self._words_run += len(batch.code)
        self._done += batch.work
        if self.outbox.returned or self._done - self._done_reported >= WINDOW // 4:
            self._done_reported = self._done
            self.flush(done=self._done)

    def next_releases(self) -> list[int]:
        """What the next frame begins by releasing. An op that no fetch follows can wait a little to learn that."""
        if not self._peeked:
            self.wait(self._batches.empty, lambda: None, _RELEASE_SECONDS)
            with contextlib.suppress(queue.Empty):
                self._peeked.append(self._batches.get(block=False))
        return releases(self._peeked[0].code, 0) if self._peeked and self._peeked[0] else []

    def answer(self, request: int, tensor: Any, **fields: Any) -> None:
        try:
            self.runtime.make_room_to_send(tensor)
            self.post(tensor, id=request, **fields)
        except Exception as exception:
            self.post(to_status(as_error(exception)), id=request)
        self.flush()

    def report(self, failure: Status) -> None:
        if not failure.skipped_write:
            self.runtime.host.recent_errors.append(failure)
        self.flush(failures=[failure])

    def counters(self) -> dict[str, int]:
        from_peers = sum(link.bytes_received for link in list(self.inbound.values()))
        to_peers = self.runtime.bytes_sent
        return {
            "ops": self.executor.ops,
            "frames_received": self.ledger.received,
            "bytes_sent": self.ledger.bytes_sent + to_peers,
            "bytes_received": self.bytes_received + from_peers,
            "peer_bytes_sent": to_peers,
            "peer_bytes_received": from_peers,
            "grpc_links": 0 if self.error else sum(isinstance(lane, StreamLane) for lane in self.runtime.lanes()),
        }

    def tick(self, elapsed: float) -> None:
        super().tick(elapsed)
        self.pool.trim(elapsed)
        self.runtime.host.common_mailbox.expire()
        if self.runtime.client_has_gone():
            self.runtime.say_farewells()

    def expiry(self, seconds: float) -> AbortedError:
        task = self.runtime.task
        return AbortedError(
            f"the context on {task} expired after {seconds:g} s without word from its client, and its tensors "
            "are gone; call recover(), or connect with a longer lease",
            task=task,
        )

    def _gone(self) -> Status:
        return to_status(AbortedError(f"the context on {self.runtime.task} has ended", task=self.runtime.task))

    def on_death(self, status: Status) -> None:
        self._ended(self, status)
        self.runtime.stop()
        for link in list(self.inbound.values()):
            link.close(self._gone())
        self.pool.close()
        self._batches.put(None)
