"""The end of a link that dials: it opens lanes, resumes after a cut, and decides when the worker is dead."""

import secrets
import threading
import time

from eagerly_core.errors import CancelledError, DeadlineExceededError, EagerlyError, UnavailableError, to_status
from eagerly_core.transport.dialer import Busy, Dialer, Refused
from eagerly_core.transport.lanes import StreamLane
from eagerly_core.transport.link import Link
from eagerly_core.transport.security import Security
from eagerly_core.transport.shared_memory import Pool
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, OpenLinkRequest

_REFUSED_SECONDS = 0.5  # A port that refuses for this long has no process behind it.
_RETRY_SECONDS = 0.05


def random_id() -> int:
    return secrets.randbelow(2**63 - 1) + 1


class DialedLink(Link):
    """It connects when it is first woken. Its decisions depend only on events and on `tick`'s time."""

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
        self._ping_seconds = min(1.0, options.failure_seconds / 10, (options.lease_seconds or 4) / 4)
        self._since_ping = 0.0
        self._silence = 0.0
        self._lane_silence = 0.0
        self._refused_for: float | None = None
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
        if self.heard or not self.watched:
            self.heard, self._silence, self._lane_silence = False, 0, 0
        else:
            self._silence += elapsed
            self._lane_silence += elapsed
        if self._refused_for is not None:
            self._refused_for += elapsed
        self._since_ping += elapsed
        limit = self.options.failure_seconds
        if self._silence >= limit:
            self.give_up(f"it has been silent for {limit:g} s ({self._problem})")
        elif self._lane_silence >= limit / 3 and (lane := self.lane) is not None:
            # The fault may be this connection's alone.
            self._lane_silence = 0
            self.cut(lane)
        elif self._since_ping >= self._ping_seconds and self.watched:
            self._since_ping = 0
            self.signal(ping=True)

    def give_up(self, reason: str) -> None:
        name = f"{self.target.task} at {self.target.address}" if self.target.task else self.target.address
        message = f"{name} is unavailable: {reason}. Writes that were pending there may or may not have happened"
        self.close(to_status(UnavailableError(message, task=self.target.task)))

    def dial_failed(self, error: EagerlyError) -> None:
        """Takes the outcome of one attempt."""
        self.heard |= isinstance(error, Busy)
        if isinstance(error, Refused):
            self._refused_for = self._refused_for or 0.0
            if self._refused_for >= _REFUSED_SECONDS:
                self.give_up("its process is gone, since connections are refused")
        elif isinstance(error, UnavailableError | DeadlineExceededError | CancelledError):
            self._refused_for = None
            self._problem = "it did not answer" if isinstance(error, DeadlineExceededError) else error.message
        else:
            error.task = self.target.task
            self.close(to_status(error))

    def dial_succeeded(self) -> None:
        self._request.resume, self._refused_for, self._problem = True, None, "it did not answer"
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
            return
