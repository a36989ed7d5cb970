"""Where pushed values wait for the op that will ask for them."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from eagerly_core.dtypes import Array
from eagerly_core.errors import DeadlineExceededError, from_status
from eagerly_core.transport.link import Link
from eagerly_core.transport.protocol import ABORT_KEY
from eagerly_protos.v1.worker_pb2 import Status

_CHECK_SECONDS = 0.25  # In case the cause of a failure rings no bell.
_MOST_PROMPT = 256  # More waiters than this check less often, or their checks would leave no time for work.


class Mailbox:
    """Values by op id, source and key. Those for an op that `wanted` denies are dropped."""

    def __init__(self, wanted: Callable[[Any], bool]) -> None:
        self._wanted = wanted
        self._boxes: dict[Hashable, dict[tuple[str, str], deque[Any]]] = {}
        self._aborted: dict[Hashable, Status] = {}
        # For the values that are yet to arrive, in order, the memory that each should be received into.
        self._places: dict[Hashable, dict[tuple[str, str], deque[Array | None]]] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._sleepers = self._to_wake = 0

    def put(self, op_id: Hashable, source: str, key: str, value: Any) -> None:
        with self._lock:
            if self._wanted(op_id):
                if key == ABORT_KEY and isinstance(value, Status):
                    self._aborted.setdefault(op_id, value)
                else:
                    self._boxes.setdefault(op_id, {}).setdefault((source, key), deque()).append(value)
                    if self._places and (places := self._places.get(op_id, {}).get((source, key))):
                        places.popleft()
                if self._sleepers:
                    self._wake(self._sleepers)

    def _wake(self, count: int) -> None:
        """Wakes the longest sleeper, which wakes the next. Thousands woken at once would only fight for the GIL."""
        self._to_wake = count - 1
        self._changed.notify()

    def expect(self, op_id: Hashable, source: str, key: str, places: Sequence[Array | None]) -> None:
        """Takes a place for each of the next values that will be taken, some of which may be here already."""
        with self._lock:
            if self._wanted(op_id):
                arrived = len(self._boxes.get(op_id, {}).get((source, key), ()))
                self._places.setdefault(op_id, {})[source, key] = deque(places[arrived:])

    def next_place(self, op_id: Hashable, source: str, key: str) -> Array | None:
        with self._lock:
            return next(iter(self._places.get(op_id, {}).get((source, key), ())), None)

    def holds(self, op_id: Hashable) -> bool:
        return op_id in self._boxes

    def waiting(self) -> list[tuple[Any, Callable[[Any, Any], None]]]:
        """Each value, with a function that takes it and another, and puts the other in its place if it still waits."""
        with self._lock:
            queues = [queue for box in self._boxes.values() for queue in box.values()]
            return [(value, functools.partial(self._replace, queue)) for queue in queues for value in queue]

    def _replace(self, queue: deque[Any], old: Any, new: Any) -> None:
        with self._lock:
            for position in [position for position, value in enumerate(queue) if value is old]:
                queue[position] = new

    def check_not_aborted(self, op_id: Hashable) -> None:
        if op_id in self._aborted:
            raise from_status(self._aborted[op_id])

    def ring(self) -> None:
        """Makes every waiter run its check."""
        with self._lock:
            self._wake(self._sleepers)

    def discard(self, op_id: Hashable) -> None:
        """Call it once `wanted` denies the op."""
        with self._lock:
            self._boxes.pop(op_id, None)
            self._aborted.pop(op_id, None)
            self._places.pop(op_id, None)

    def clear(self) -> None:
        with self._lock:
            self._boxes.clear()
            self._aborted.clear()
            self._places.clear()

    def take(
        self,
        op_id: Hashable,
        source: str,
        key: str,
        timeout: float | None,
        check: Callable[[], None],
        link: Link | None,
    ) -> Any:
        """Waits for a value. `check` raises when none can come; `link` is where it is expected to arrive."""
        slot, boxes, aborted = (source, key), self._boxes, self._aborted
        seconds = math.inf if timeout is None else timeout
        deadline = time.monotonic() + seconds

        def pending() -> bool:
            return not ((box := boxes.get(op_id)) and box.get(slot)) and op_id not in aborted

        def block() -> Any:
            with self._lock:
                while pending():
                    check()
                    left = deadline - time.monotonic()
                    if left <= 0:
                        raise DeadlineExceededError(f"nothing arrived from {source} within {timeout:g} s")
                    self._sleepers += 1
                    try:
                        self._changed.wait(min(left, _CHECK_SECONDS * max(1, self._sleepers / _MOST_PROMPT)))
                    finally:
                        self._sleepers -= 1
                        if self._to_wake > 0:
                            self._wake(self._to_wake)
                box = boxes.get(op_id, {})
                if slot not in box:
                    return aborted[op_id]
                value = box[slot].popleft()
                if not box[slot]:
                    del box[slot]
                    if not box:
                        del boxes[op_id]
                return value

        value = link.wait(pending, block, seconds) if link is not None and pending() else block()
        if isinstance(value, Status):
            raise from_status(value)
        return value
