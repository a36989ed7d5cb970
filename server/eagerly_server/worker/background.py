"""Two ways to run the exchanges that an op has begun, and will wait for later.

Both take them in order, and neither leaves one undone while the op waits for a peer. So members cannot deadlock,
whichever way each has chosen.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from eagerly_core.errors import CancelledError, EagerlyError, as_error

_THREADS = 2  # One exchange fills the link while the other waits for an answer.
T = TypeVar("T")


class Background:
    """Runs them in threads, while the op computes. `abort` must end all the op's waits with an error."""

    def __init__(self, abort: Callable[[EagerlyError], None]) -> None:
        self._abort = abort
        self._threads = ThreadPoolExecutor(_THREADS, "eagerly-exchange")

    def add(self, work: Callable[[], T]) -> Callable[[], T]:
        return self._threads.submit(self._run, work).result

    def _run(self, work: Callable[[], T]) -> T:
        try:
            with np.errstate(all="ignore"):
                return work()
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
        self._queue: list[tuple[Future[Any], Callable[[], Any]]] = []

    def add(self, work: Callable[[], T]) -> Callable[[], T]:
        future = Future[T]()
        self._queue.append((future, work))

        def wait() -> T:
            if not future.done():
                self.catch_up()
            return future.result()

        return wait

    def catch_up(self) -> None:
        queue, self._queue = self._queue[::-1], []
        while queue:
            future, work = queue.pop()  # Each lets go of its inputs before the next begins.
            future.set_result(work())

    def stop(self) -> None:
        self._queue.clear()
