"""A bounded cache of file blocks in RAM. fsspec's caches belong to one open file, and have no age."""

import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeAlias

from eagerly_core.errors import InternalError, InvalidArgumentError, OutOfRangeError

# Gives `size` bytes at `offset`, or fewer where the file ends.
Fetch: TypeAlias = Callable[[int, int], bytes]


@dataclass
class _File:
    version: Hashable
    since: float
    blocks: dict[int, Future[bytes]] = field(default_factory=dict)


class BlockCache:
    """Keeps the most recently used blocks, `capacity` bytes at most.

    A file's blocks go together, `staleness` seconds after the first was fetched; 0 means never.
    """

    def __init__(
        self,
        block_size: int = 2 << 20,
        capacity: int = 32 << 20,
        staleness: float = 60,
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if min(block_size, capacity, staleness) < 0:
            raise InvalidArgumentError("a cache's block_size, capacity and staleness cannot be negative")
        self.block_size = block_size
        self.capacity = capacity
        self.staleness = staleness
        self._clock = clock
        self._start_empty()
        _caches.add(self)

    def _start_empty(self) -> None:
        self._lock = threading.RLock()
        self._files: dict[str, _File] = {}
        self._sizes: OrderedDict[tuple[str, int], int] = OrderedDict()  # Fetched blocks, least recently used first.
        self._nbytes = 0
        self._pruner: threading.Timer | None = None

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def read(self, name: str, offset: int, size: int, fetch: Fetch, version: Hashable = None) -> bytes:
        """These bytes, or fewer where the file ends. A new `version` drops what was kept of the file."""
        if size == 0:
            return b""
        if self.block_size == 0 or size > self.capacity:
            return fetch(offset, size)
        pieces = []
        for start in range(offset - offset % self.block_size, offset + size, self.block_size):
            block = self._block(name, start, fetch, version)
            if offset >= start + len(block):
                raise OutOfRangeError(f"cannot read at {offset} of {name}: it ends by {start + len(block)}")
            pieces.append(memoryview(block)[max(0, offset - start) : offset + size - start])
            if len(block) < self.block_size:
                break
        return b"".join(pieces)

    def drop(self, name: str) -> None:
        """Forgets one file."""
        with self._lock:
            for start in list(self._files[name].blocks) if name in self._files else ():
                self._remove(name, start)

    def flush(self) -> None:
        """Forgets every file."""
        with self._lock:
            for name in list(self._files):
                self.drop(name)

    def _block(self, name: str, start: int, fetch: Fetch, version: Hashable) -> bytes:
        mine: Future[bytes] = Future()
        with self._lock:
            if name in self._files and (self._files[name].version != version or self._is_stale(name)):
                self.drop(name)
            file = self._files.setdefault(name, _File(version, self._clock()))
            block = file.blocks.setdefault(start, mine)
            if (name, start) in self._sizes:
                self._sizes.move_to_end((name, start))
        if block is not mine:
            return block.result()
        try:
            data = fetch(start, self.block_size)
            with self._lock:
                if file.blocks.get(start) is mine:  # Else the file was dropped meanwhile.
                    self._keep(name, start, len(data))
            mine.set_result(data)
        except BaseException as error:
            with self._lock:
                if file.blocks.get(start) is mine:
                    self._remove(name, start)
            mine.set_exception(error)
            raise
        return data

    def _keep(self, name: str, start: int, size: int) -> None:
        if size < self.block_size and any(
            at > start and self._sizes.get((name, at)) for at in self._files[name].blocks
        ):
            self.drop(name)
            raise InternalError(f"{name} ends at {start + size}, yet a later block of it was read; has it changed?")
        if size == 0:
            return self._remove(name, start)  # Empty blocks weigh nothing, so nothing would bound their number.
        self._sizes[name, start] = size
        self._nbytes += size
        while self._nbytes > self.capacity:
            self._remove(*next(iter(self._sizes)))
        self._schedule_pruning()

    def _remove(self, name: str, start: int) -> None:
        self._nbytes -= self._sizes.pop((name, start), 0)
        del self._files[name].blocks[start]
        if not self._files[name].blocks:
            del self._files[name]
        if not self._files and self._pruner is not None:
            self._pruner.cancel()
            self._pruner = None

    def _is_stale(self, name: str) -> bool:
        return 0 < self.staleness < self._clock() - self._files[name].since

    def _schedule_pruning(self) -> None:
        """The thread lives only while there is something to forget."""
        if self.staleness and self._files and self._pruner is None:
            self._pruner = threading.Timer(min(1, self.staleness), self._prune)
            self._pruner.daemon = True
            self._pruner.start()

    def _prune(self) -> None:
        with self._lock:
            if self._pruner is threading.current_thread():
                self._pruner = None
                for name in [name for name in self._files if self._is_stale(name)]:
                    self.drop(name)
                self._schedule_pruning()


def _after_fork() -> None:
    """A child lacks the threads that held a lock or were fetching a block."""
    for cache in _caches:
        cache._start_empty()


_caches = weakref.WeakSet[BlockCache]()
os.register_at_fork(after_in_child=_after_fork)
