"""Which thread reads a link's socket.

Handing a reply from one thread to another costs more than a small op. So a thread that waits for one reads the socket
itself, and the pump reads only when no thread has done so lately.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from eagerly_core.transport.lanes import SocketLane

LONGEST_SECONDS = 0.05  # After a wait this long, the cost of a second thread no longer matters.
# Long enough to cover several wake-ups, or waits that are slow only because they slept would never count as quick.
_SPIN_SECONDS = 0.001
_QUICK_WAITS = 3  # In a row, before a wait spins. On a crowded core spinning is slow, which ends the row.
_clock = time.monotonic


class Reading:
    __slots__ = ("_quick_waits", "before", "lately", "lock", "now", "sleepers")

    def __init__(self) -> None:
        # Held by whoever reads. An RLock knows its owner, so releasing it is safe wherever Ctrl-C has struck.
        self.lock: Any = threading.RLock()
        # Whether a waiting thread reads now, has read since the pump last looked, or did in the period before that.
        self.now = self.lately = self.before = False
        # An item for each thread that waits without reading.
        self.sleepers: list[None] = []
        self._quick_waits = 0

    @property
    def needs_pump(self) -> bool:
        return not self.now and (bool(self.sleepers) or not (self.lately or self.before))

    def next_period(self) -> bool:
        """Called at each look of the pump. Says whether a waiting thread has read since the last."""
        self.before, self.lately = self.lately, False
        return self.before

    def read_while(
        self, pending: Callable[[], bool], lane: SocketLane, read: Callable[[SocketLane], bool], seconds: float
    ) -> None:
        """Reads for up to `seconds`, or until `read` says that the lane is no longer the link's.

        Waking a sleeping core costs more than a small op, so after several short waits the next begins by spinning.
        """
        began = now = _clock()
        spin_until, deadline = began + _SPIN_SECONDS * (self._quick_waits >= _QUICK_WAITS), began + seconds
        while now <= deadline and pending():  # With no time at all, it still looks once.
            if not lane.poll(0 if now < spin_until else 1000 * (deadline - now)):
                os.sched_yield()  # Whoever is to answer may need this core.
            elif not read(lane):
                break
            now = _clock()
        self._quick_waits = self._quick_waits + 1 if now - began < _SPIN_SECONDS else 0
