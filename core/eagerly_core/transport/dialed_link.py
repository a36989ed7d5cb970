"""The end of a link that dials: it opens lanes, resumes after a cut, and decides when the worker is dead."""

import secrets
import threading
import time

from eagerly_core.errors import CancelledError, DeadlineExceededError, EagerlyError, UnavailableError, to_status
from eagerly_core.transport.dialer import Busy, Dialer, Refused
from eagerly_core.transport.lanes import StreamLane
from eagerly_core.transport.link import Link
from eagerly_core.transport.liveness import FailureDetector, Verdict
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_core.transport.tls import TlsLane
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, OpenLinkRequest

_RETRY_SECONDS = 0.05


def random_id() -> int:
    return secrets.randbelow(2**63 - 1) + 1


class DialedLink(Link):
    """It connects when it is first woken."""

    def __init__(
        self,
        target: Endpoint,
        options: ContextOptions,
        security: Security,
        pool: Pool,
        relay: str | None = None,
        source_task: str = "",
    ) -> None:
        super().__init__(pool)
        self.target = target
        self.options = options
        self.dialing = False
        self._dialer = Dialer(target.address, security, options.transport, relay)
        self._request = OpenLinkRequest(target=target, options=options, link=random_id(), source_task=source_task)
        self._detector = FailureDetector(options)
        self._problem = "it did not answer"

    @property
    def watched(self) -> bool:
        """Whether silence matters now."""
        return True

    def tend(self) -> bool:
        if self.lane is None and self.error is None and not self.dialing and self.watched:
            self.dialing = True
            self.dial()
        return super().tend()

    def tick(self, elapsed: float) -> None:
        heard, self.heard, lane = self.heard, False, self.lane
        verdict = self._detector.tick(elapsed, heard=heard, watched=self.watched, has_lane=lane is not None)
        if verdict is Verdict.DEAD:
            self.give_up(f"it has been silent for {self.options.failure_seconds:g} s ({self._problem})")
        elif verdict is Verdict.CUT_LANE and lane is not None:
            self.cut(lane)
        elif verdict is Verdict.PING:
            self.signal(ping=True)

    def give_up(self, reason: str) -> None:
        name = f"{self.target.task} at {self.target.address}" if self.target.task else self.target.address
        message = f"{name} is unavailable: {reason}. Writes that were pending there may or may not have happened"
        self.close(to_status(UnavailableError(message, task=self.target.task)))

    def dial_failed(self, error: EagerlyError) -> None:
        """Takes the outcome of one attempt."""
        self.heard |= isinstance(error, Busy)
        if self._detector.dialed(refused=isinstance(error, Refused)) is Verdict.DEAD:
            self.give_up("its process is gone, since connections are refused")
        elif isinstance(error, UnavailableError | DeadlineExceededError | CancelledError):
            self._problem = "it did not answer" if isinstance(error, DeadlineExceededError) else error.message
        else:
            error.task = self.target.task
            self.close(to_status(error))

    def dial_succeeded(self) -> None:
        self._detector.dialed(refused=False)
        self._request.resume, self._problem = True, "it did not answer"
        self.dialing = False

    def dial(self) -> None:
        threading.Thread(target=self._dial_until_open, name="eagerly-link", daemon=True).start()

    def _dial_until_open(self) -> None:
        patience = self.options.failure_seconds / 4
        while self.error is None:
            self._request.epoch += 1
            try:
                lane, ack, messages = self._dialer.open(self._request, patience)
            except EagerlyError as error:
                self.dial_failed(error)
                time.sleep(_RETRY_SECONDS)
                continue
            self.attach(lane, ack)
            self.dial_succeeded()
            if isinstance(lane, StreamLane):
                self.read_stream(lane, messages)
            elif isinstance(lane, TlsLane):
                # Frames that arrived with the greeting have left the socket, so nothing else would notice them.
                with self.reading.lock:
                    self._read(lane)
            return
