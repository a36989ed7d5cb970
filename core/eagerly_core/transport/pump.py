"""The one background thread that serves every link of a process. It never blocks on any of them.

It reads the sockets that no waiting thread is reading, sends what a full socket left over, flushes
queued work, and keeps time for the failure detector. It runs only while there are links.
"""

import contextlib
import logging
import os
import selectors
import threading
import time
from collections import deque
from typing import Protocol

from eagerly_core.errors import InternalError, to_status
from eagerly_core.transport.lanes import Lane, SocketLane
from eagerly_core.transport.reading import Reading
from eagerly_protos.v1.worker_pb2 import Status

_TICK_SECONDS = 0.1
_COOL_AFTER = 1  # Looks that find nothing to do.
# A longer gap between ticks means that this process was paused, and the others are not to blame.
_LONGEST_TICK = 0.5

_log = logging.getLogger("eagerly")


class Link(Protocol):
    """What the pump needs of a link."""

    lane: Lane | None
    error: Status | None
    reading: Reading
    hot: bool
    tend_seconds: float

    def drain(self, lane: SocketLane) -> None: ...
    def read_if_free(self, lane: SocketLane) -> None: ...
    def tend(self) -> bool: ...
    def tick(self, elapsed: float) -> None: ...
    def close(self, status: Status) -> None: ...


class _Pump:
    def __init__(self) -> None:
        self.woken: deque[Link] = deque()
        self.links: dict[Link, tuple[SocketLane | None, int]] = {}  # With what the selector watches for each.
        self.bell_in, self.bell_out = os.pipe()
        os.set_blocking(self.bell_out, False)
        self.thread = threading.Thread(target=self._run, name="eagerly-pump", daemon=True)
        self._hot: dict[Link, int] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.bell_in, selectors.EVENT_READ)

    def _run(self) -> None:
        tended = ticked = time.monotonic()
        while self.links or not self._retire():
            period = min((link.tend_seconds for link in self._hot), default=_TICK_SECONDS)
            self._poll((tended + period if self._hot else ticked + period) - time.monotonic())
            now = time.monotonic()
            if not self._hot:
                tended = now  # Whoever has just begun to queue work gets a period in which to finish.
            while self.woken:
                self._warm(self.woken.popleft())
            if now - tended >= period:
                tended = now
                for link in list(self._hot):
                    self._tend(link)
            if now - ticked >= _TICK_SECONDS:
                elapsed, ticked = min(now - ticked, _LONGEST_TICK), now
                for link in list(self.links):
                    self._tend(link, elapsed)
                link = None  # type: ignore[assignment]

    def _poll(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            if key.data is None:
                os.read(self.bell_in, 4096)
                continue
            link, lane = key.data
            try:
                if events & selectors.EVENT_WRITE:
                    link.drain(lane)
                if events & selectors.EVENT_READ:
                    link.read_if_free(lane)
            except Exception as error:
                _fail(link, error)
            self._watch(link)

    def _warm(self, link: Link) -> None:
        self.links.setdefault(link, (None, 0))
        self._hot[link] = 0
        link.hot = link.error is None
        self._watch(link)

    def _tend(self, link: Link, elapsed: float = 0) -> None:
        try:
            if elapsed:
                link.tick(elapsed)
                if link in self._hot:
                    return self._watch(link)
            if self._hot.get(link, 0) >= _COOL_AFTER:
                # Cleared before the last look: work queued after that look finds it clear, and wakes us.
                link.hot = False
                del self._hot[link]
            if link.tend():
                self._warm(link)
            elif link in self._hot:
                self._hot[link] += 1
        except Exception as error:
            _fail(link, error)
        return self._watch(link)

    def _watch(self, link: Link) -> None:
        lane = link.lane if isinstance(link.lane, SocketLane) and link.error is None else None
        events = 0
        if lane is not None:
            events = selectors.EVENT_READ * link.reading.needs_pump | selectors.EVENT_WRITE * bool(lane.backlog)
        old_lane, old_events = self.links.get(link, (None, 0))
        if (lane, events) != (old_lane, old_events):
            if old_lane is not None and old_events:
                self._selector.unregister(old_lane.socket)
            if lane is not None and events:
                self._selector.register(lane.socket, events, (link, lane))
            self.links[link] = (lane, events)
        if link.error is not None:
            link.hot = False
            self.links.pop(link, None)
            self._hot.pop(link, None)

    def _retire(self) -> bool:
        global _pump
        with _lock:
            if self.woken:
                return False
            _pump = None
        self._selector.close()
        os.close(self.bell_in)
        os.close(self.bell_out)
        return True


def _fail(link: Link, error: Exception) -> None:
    _log.exception("a link failed")
    link.close(to_status(InternalError(f"a link failed: {error!r}")))


_pump: _Pump | None = None
_lock = threading.RLock()


def wake(link: Link) -> None:
    """Has the pump look at a link now, and serve it from then on until it ends."""
    global _pump
    with _lock:
        if _pump is None:
            _pump = _Pump()
        link.hot = link.error is None  # First, or it might undo the pump's cooling of the link.
        _pump.woken.append(link)
        if _pump.thread.ident is None:
            with contextlib.suppress(RuntimeError):  # Started already, by a call that Ctrl-C cut short.
                _pump.thread.start()
        if len(_pump.woken) == 1:  # Otherwise it has been rung, and goes on until none is left.
            with contextlib.suppress(BlockingIOError):
                os.write(_pump.bell_out, b"!")


def _forget_after_fork() -> None:
    global _pump, _lock
    _pump, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)
