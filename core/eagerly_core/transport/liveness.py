"""Liveness: when to ping, when to try another lane, and when to give up. Time is passed in, and nothing does I/O."""

import enum

from eagerly_protos.v1.worker_pb2 import ContextOptions

_REFUSED_SECONDS = 0.5  # A port that refuses for this long has no process behind it.


class Verdict(enum.Enum):
    WAIT = enum.auto()
    PING = enum.auto()
    # The silence may be the fault of this connection alone.
    CUT_LANE = enum.auto()
    DEAD = enum.auto()


class FailureDetector:
    """Judges the worker at the other end of a link that this process dialed."""

    def __init__(self, options: ContextOptions) -> None:
        self._limit = options.failure_seconds
        self._ping_seconds = min(1.0, options.failure_seconds / 10, (options.lease_seconds or 4) / 4)
        self._since_ping = self._silence = self._lane_silence = 0.0
        self._refused_for: float | None = None

    def tick(self, elapsed: float, *, heard: bool, watched: bool, has_lane: bool) -> Verdict:
        """`heard` says that bytes have arrived since the last tick, and `watched` that silence matters now."""
        if heard or not watched:
            self._silence = self._lane_silence = 0
        else:
            self._silence += elapsed
            self._lane_silence += elapsed
        if self._refused_for is not None:
            self._refused_for += elapsed
        self._since_ping += elapsed
        if self._silence >= self._limit:
            return Verdict.DEAD
        if self._lane_silence >= self._limit / 3 and has_lane:
            self._lane_silence = 0
            return Verdict.CUT_LANE
        if self._since_ping >= self._ping_seconds and watched:
            self._since_ping = 0
            return Verdict.PING
        return Verdict.WAIT

    def dialed(self, refused: bool) -> Verdict:
        """Takes the outcome of an attempt to connect."""
        self._refused_for = (self._refused_for or 0.0) if refused else None
        return Verdict.DEAD if (self._refused_for or 0) >= _REFUSED_SECONDS else Verdict.WAIT
