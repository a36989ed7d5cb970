"""Two ways to run the exchanges that an op has begun, and will wait for later.

Both take them in order, and neither leaves one undone while the op waits for a peer. So members cannot deadlock,
whichever way each has chosen.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from eagerly_core.errors import CancelledError, EagerlyError, as_error
from eagerly_core.stages import Stages, finish

_THREADS = 2  # One exchange fills the link while the other waits for an answer.
T = TypeVar("T")


class Background:
    """Runs them in threads, while the op computes. `abort` must end all the op's waits with an error."""

    def __init__(self, abort: Callable[[EagerlyError], None]) -> None:
        self._abort = abort
        self._threads = ThreadPoolExecutor(_THREADS, "eagerly-exchange")

    def add(self, work: Stages[T]) -> Callable[[], T]:
        return self._threads.submit(self._run, work).result

    def _run(self, work: Stages[T]) -> T:
        try:
            with np.errstate(all="ignore"):
                return finish(work)
        except Exception as exception:
            self._abort(as_error(exception))
            raise

    def catch_up(self) -> None:
        pass

    def stop(self) -> None:
        self._abort(CancelledError("the op has ended"))
        self._threads.shutdown(cancel_futures=True)


class Deferred:
    """Runs them together when the op first waits.

    Shared memory has no wire to wait for, so threads would only take cores and caches from the kernels.
    """

    def __init__(self) -> None:
        self._queue: list[tuple[Future[Any], Stages[Any]]] = []

    def add(self, work: Stages[T]) -> Callable[[], T]:
        future = Future[T]()
        self._queue.append((future, work))

        def wait() -> T:
            if not future.done():
                self.catch_up()
            return future.result()

        return wait

    def catch_up(self) -> None:
        """Each is a stage ahead of the next, so what a stage receives has mostly arrived already."""
        queue, self._queue = self._queue, []
        for turn in range(len(queue) + 2 if queue else 0):
            for at in (turn, turn - 1):
                if 0 <= at < len(queue):
                    next(queue[at][1])
            if turn >= 2:
                future, work = queue[turn - 2]
                future.set_result(finish(work))

    def stop(self) -> None:
        self._queue.clear()
