"""What a worker's contexts share: its memory, its cores, and its totals."""

import contextvars
import copy
import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import threadpoolctl

from eagerly_core.runtime import Host
from eagerly_server.monitoring.failures import RecentErrors
from eagerly_server.worker.capacity import cgroup_name, share_of_memory, usable_cores
from eagerly_server.worker.common_mailbox import CommonMailbox
from eagerly_server.worker.listener import workers_on_this_host
from eagerly_server.worker.memory import Claim, Memory

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_TILES_FOR_A_THREAD = 4
T = TypeVar("T")
_limiting = threading.Lock()


class WorkerHost(Host):
    def __init__(
        self,
        allow_code: bool,
        allowed_paths: tuple[str, ...] | None,
        memory_limit: int | None,
        spill_dir: str | None,
        threads: int | None,
    ) -> None:
        super().__init__(allow_code=allow_code, allowed_paths=allowed_paths)
        self.memory_limit = memory_limit or None  # Only one that was given.
        self.memory = Memory(self, memory_limit or 0, spill_dir)
        # Only Linux tells how much memory a process uses now.
        self._takes_share = memory_limit is None and sys.platform == "linux"
        self.finished = Counter[str]()  # The counters of contexts that have ended.
        self.recent_errors = RecentErrors()
        self.common_mailbox = CommonMailbox()
        self._fixed_threads = threads
        self._threads = [1]  # In a list, which copies of this host share.
        self._helpers = ThreadPoolExecutor(usable_cores(), "eagerly-kernel")

    def reserve(self, nbytes: int) -> None:
        self.memory.reserve(nbytes)

    def has_room(self, nbytes: int) -> bool:
        return self.memory.is_granted(nbytes)

    def claim(self, nbytes: int, perhaps: int = 0) -> Claim:
        return self.memory.claim(nbytes, perhaps)

    def check_after(self, nbytes: int) -> None:
        if not self.memory.is_granted(nbytes):
            self.memory.reserve(0)

    @property
    def threads(self) -> int:
        return self._threads[0]

    def in_parallel(self, work: Callable[[Iterable[T]], object], items: Sequence[T], multiplies: bool = False) -> None:
        count = min(self.threads, len(items) // (1 if multiplies else _TILES_FOR_A_THREAD))
        if count < 2:
            work(items)
        elif multiplies:
            try:
                self._share_out(functools.partial(_without_blas_threads, work), iter(items), count)
            finally:
                _limit(_blas(), self.threads)
        else:
            self._share_out(work, iter(items), count)

    def _share_out(self, work: Callable[[Iterable[T]], object], items: Iterator[T], count: int) -> None:
        # A copy of the context carries NumPy's error state along.
        futures = [self._helpers.submit(contextvars.copy_context().run, work, items) for _ in range(count - 1)]
        try:
            work(items)
        finally:
            futures = [future for future in futures if not future.cancel()]
            wait(futures)
        for future in futures:
            future.result()

    def with_all_rights(self) -> "WorkerHost":
        """The same host, for a context that may load any module and use any file."""
        host = copy.copy(self)
        host.allow_code, host.allowed_paths = True, None
        return host

    def share_memory(self) -> None:
        """Unless told otherwise, the limit is this worker's share among the workers now on its host."""
        if self._takes_share:
            self.memory.limit = share_of_memory(workers_on_this_host(), workers_on_this_host(cgroup_name()))

    def share_cores(self) -> None:
        """Unless told otherwise, BLAS gets this worker's share of the cores among the workers now on its host.

        Some libraries keep a limit for each thread, so call it in the one that will compute.
        """
        if self._fixed_threads is None and any(name in os.environ for name in _THREAD_VARIABLES):
            return
        cores = usable_cores()
        threads = min(self._fixed_threads or max(1, cores // workers_on_this_host()), cores)
        self._threads[0] = threads
        self.engine.use_threads(threads)
        _limit(threadpoolctl.ThreadpoolController(), threads)


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _without_blas_threads(work: Callable[[Iterable[T]], object], items: Iterable[T]) -> None:
    """Ours would take turns with them. Some libraries keep a limit for each thread, so each sets it."""
    _limit(_blas(), 1)
    work(items)


def _limit(libraries: threadpoolctl.ThreadpoolController, threads: int) -> None:
    # From threadpoolctl 3.8 on, only one live thread may set OpenBLAS's limit, and others are ignored.
    release = getattr(threadpoolctl.OpenBLASController, "clear_controlling_thread", lambda force: None)
    with _limiting:
        release(force=True)
        libraries.limit(limits=threads)
        release(force=True)
