"""How a context's long loop shares a worker with other contexts.

A loop of small ops never lets go of Python's interpreter lock. Left alone, it would make each op of another context
wait several of the interpreter's switch intervals.
"""

import itertools
import time
from collections.abc import Callable

# A client that has had no connection for this long may be dead, although its lease has not ended.
GONE_SECONDS = 2.0
_TURN_SECONDS = 0.001
# A context counts as busy for this long after its last frame.
_BUSY_SECONDS = 0.05
_AWAY_POLL_SECONDS = 0.05


class Traffic:
    """Numbers the frames that a worker's contexts begin, so that each can tell whether others are busy."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.latest = 0


class Turns:
    def __init__(self, traffic: Traffic, absent_seconds: Callable[[], float], check: Callable[[], None]) -> None:
        self._traffic, self._absent_seconds, self._check = traffic, absent_seconds, check
        self._seen = 0
        self._turn_ends = self._others_busy_until = 0.0

    def begin_frame(self) -> None:
        traffic = self._traffic
        self._seen = traffic.latest = next(traffic.numbers)

    def between_iterations(self) -> None:
        """Gives others every other millisecond while they are busy, and waits while this context's client is gone."""
        self._check()
        now = time.monotonic()
        if now < self._turn_ends:
            return
        while self._absent_seconds() >= GONE_SECONDS:
            time.sleep(_AWAY_POLL_SECONDS)
            self._check()
        if self._traffic.latest != self._seen:
            self._seen, self._others_busy_until = self._traffic.latest, now + _BUSY_SECONDS
        if now < self._others_busy_until:
            time.sleep(_TURN_SECONDS)
        self._turn_ends = time.monotonic() + _TURN_SECONDS
