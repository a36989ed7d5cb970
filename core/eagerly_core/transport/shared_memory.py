"""Arrays in sealed memfds, which cross a Unix socket without being copied.

The owner writes a segment once and lends it. It is reused only after the last array over it is gone,
here and in every borrower. Fresh pages cost several times as much as reused ones, hence the pool.
"""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import resource
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError

AVAILABLE = sys.platform == "linux" and hasattr(os, "memfd_create")

_SPARE_BYTES = 256 << 20
_SPARE_SECONDS = 5.0
_CACHED_MAPPINGS = 64
_HUGE_PAGE = 2 << 20
_SLICE = 32 << 20
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25

# The mmap module would keep a file descriptor open for each borrowed array.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()
_forks = 0


class _InUse:
    """The shared memory that arrays of this process cover, apart from what it keeps only for a borrower."""

    nbytes = 0


IN_USE = _InUse()
_mappings: "weakref.WeakValueDictionary[int, _Mapping]" = weakref.WeakValueDictionary()


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Mapping:
    def __init__(self, fd: int, size: int, protection: int, sharing: int = mmap.MAP_SHARED) -> None:
        self.size = size
        self.counted: list[int] = []  # What its windows have added to IN_USE.
        # Huge pages need an aligned address, so a little more is reserved and the file is mapped inside that.
        reserved = _map(None, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc.munmap, reserved, size + _HUGE_PAGE).atexit = False
        self.address = _map(_round_up(reserved, _HUGE_PAGE), size, protection, sharing | _MAP_FIXED, fd)
        if sharing == mmap.MAP_SHARED:
            _mappings[self.address] = self

    def uncount(self) -> None:
        """Takes one window out of IN_USE, if any is still in it."""
        with contextlib.suppress(IndexError):
            size = self.counted.pop()
            IN_USE.nbytes -= size

    def forget_pages(self, start: int, size: int) -> None:
        """Shared pages keep their content, but no longer count as this process's memory."""
        _libc.madvise(self.address + start, min(size, self.size - start), mmap.MADV_DONTNEED)


def _map(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


class Segment(_Mapping):
    def __init__(self, pool: "Pool", size: int) -> None:
        self.fd = os.memfd_create("eagerly", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, size)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        super().__init__(self.fd, size, mmap.PROT_READ | mmap.PROT_WRITE)
        self.pool = pool
        self.idle_seconds = 0.0
        self.lent = False  # Since it was last allocated.
        self.retired = False  # A borrower may still read it, and will never say when it has stopped.

    def use_huge_pages(self, start: int, size: int) -> None:
        """They are made seven times as fast as small ones. Linux 6.1 and later merge them on request."""
        end = min(start + size, self.size)
        for offset in range(start, end - _HUGE_PAGE + 1, _HUGE_PAGE):
            ctypes.memset(self.address + offset, 0, 1)
        _libc.madvise(self.address + start, end - start, _MADV_COLLAPSE)

    def discard(self) -> None:
        """Frees the pages now, although borrowers still cache their mappings."""
        _libc.madvise(self.address, self.size, mmap.MADV_REMOVE)


class _Window:
    """The base of every array over some shared bytes. It dies with the last of them."""

    def __init__(self, mapping: _Mapping, offset: int, size: int, done: Callable[[bool], None]) -> None:
        self.mapping = mapping
        self._done = done
        self._forks = _forks
        mapping.counted.append(size)
        IN_USE.nbytes += size
        read_only = not isinstance(mapping, Segment)
        data = (mapping.address + offset, read_only)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}

    def __del__(self) -> None:
        self.mapping.uncount()
        # A child forked meanwhile has these arrays too, and cannot tell us when it drops them.
        self._done(self._forks == _forks)


def give_back(held: Iterable[Array]) -> None:
    """Frees spare segments, and unmaps the pages that only other processes need. `held` own what this one needs."""
    bases: list[object] = [array.base for array in held]
    needed = {base.mapping for base in bases if isinstance(base, _Window)}
    mappings = [mapping for reference in _mappings.valuerefs() if (mapping := reference())]
    for pool in {mapping.pool for mapping in mappings if isinstance(mapping, Segment)}:
        pool.trim()
    for mapping in mappings:
        if isinstance(mapping, Segment) and mapping.lent and mapping not in needed:
            mapping.uncount()
        if not mapping.counted:
            mapping.forget_pages(0, mapping.size)


class Pool:
    """The segments of one context. Contexts never share one, since a borrower can read all of it.

    `can_spare` says whether the process has room for so many more bytes.
    """

    def __init__(self, can_spare: Callable[[int], bool] = lambda nbytes: True) -> None:
        self._can_spare = can_spare
        self._free: list[Segment] = []  # Destructors append without the lock.
        self._lock = threading.Lock()
        self._closed = False

    def allocate(self, shape: tuple[int, ...], dtype: DType, to_send: bool) -> Array:
        """An uninitialised array, which is shared if a segment is spare.

        Only one that is `to_send` gets a new segment. So a program that sends nothing pays nothing, and in one
        that keeps sending its results, they come to be born in the segments that earlier ones were copied to.
        """
        size = math.prod(shape) * dtype.itemsize
        segment = self._reuse(size)
        if segment is None and to_send and (segment := self._make(size)):
            segment.use_huge_pages(0, segment.size)
        return np.empty(shape, dtype) if segment is None else self._array(segment, size).view(dtype).reshape(shape)

    def copy(self, array: Array) -> Array:
        """A copy to lend: shared if a segment can be had, else private. With no room for one, the array itself."""
        size = array.nbytes
        if not self._can_spare(size):
            return array
        if size <= 2 * _SLICE or not array.flags.c_contiguous:
            copy = self.allocate(array.shape, array.dtype, to_send=True)
            np.copyto(copy, array)
            return copy
        reused = self._reuse(size)
        segment = reused or self._make(size)
        if segment is None:
            return array.copy()
        # The copy is the borrower's tensor, so this process keeps only a slice of it resident at a time.
        source, copy = array.reshape(-1).view(np.uint8), self._array(segment, size)
        for start in range(0, size, _SLICE):
            if reused is None:
                segment.use_huge_pages(start, _SLICE)
            copy[start : start + _SLICE] = source[start : start + _SLICE]
            segment.forget_pages(start, _SLICE)
        return copy.view(array.dtype).reshape(array.shape)

    def _array(self, segment: Segment, size: int) -> Array:
        def done(reusable: bool) -> None:
            if reusable and not segment.retired and not self._closed:
                segment.idle_seconds = 0
                self._free.append(segment)

        segment.lent = False
        return np.asarray(_Window(segment, 0, size, done))

    def _reuse(self, size: int) -> Segment | None:
        with self._lock:
            for position in reversed(range(len(self._free))):
                if size <= self._free[position].size <= size * 1.25:
                    return self._free.pop(position)
        return None

    def _make(self, size: int) -> Segment | None:
        # Each segment holds a file descriptor, and most of those are left for other uses.
        if not AVAILABLE or len(_segments) >= min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096):
            return None
        # Unlike a private allocation, shared pages are never refused: too many just get the process killed.
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise ResourceExhaustedError(f"a tensor of {size:,} bytes is larger than this machine's memory")
        with self._lock:
            while sum(segment.size for segment in self._free) > _SPARE_BYTES:
                self._free.pop(0).discard()
        step = min(max(1 << size.bit_length() >> 4, mmap.PAGESIZE), _HUGE_PAGE)
        try:
            segment = Segment(self, _round_up(size, step))
        except OSError:
            return None
        _segments.add(segment)
        return segment

    def locate(self, array: Array) -> tuple[Segment, int] | None:
        """The segment of this pool that holds a contiguous array, and the array's offset in it."""
        base: Any = array
        while isinstance(base, np.ndarray):
            base = base.base
        segment = base.mapping if isinstance(base, _Window) else None
        if not isinstance(segment, Segment) or segment.pool is not self or not array.flags.c_contiguous:
            return None
        return segment, array.__array_interface__["data"][0] - segment.address

    def trim(self, elapsed: float = math.inf) -> None:
        """Frees the segments that have been idle for a while, or with no argument all that are."""
        with self._lock:
            for segment in list(self._free):
                segment.idle_seconds += elapsed
                if segment.idle_seconds > _SPARE_SECONDS:
                    self._free.remove(segment)
                    segment.discard()

    def close(self) -> None:
        self._closed = True
        self.trim()


class Borrower:
    """Maps the segments that one connection lends. `returned` gets each loan's number when it ends.

    With `for_users`, each loan has a copy-on-write mapping to itself. Some libraries write to an array in spite of its
    read-only flag, which must neither crash the process nor change the lender's tensor.
    """

    def __init__(self, returned: list[int], for_users: bool) -> None:
        self._returned, self._for_users = returned, for_users
        self._mappings: dict[int, _Mapping] = {}

    def borrow(self, fd: int, loan: int, offset: int, size: int) -> Array:
        status, mappings, returned, private = os.fstat(fd), self._mappings, self._returned, self._for_users
        mapping = mappings.pop(status.st_ino, None) or _map_sealed(fd, status.st_size, private)
        if not private:
            mappings[status.st_ino] = mapping
        for inode in list(mappings)[:-_CACHED_MAPPINGS]:
            mappings.pop(inode, None)
        if offset + size > mapping.size:
            raise InvalidArgumentError("an attachment lies outside its shared segment")

        def done(reusable: bool) -> None:
            returned.append(loan if reusable else -loan)
            if private:
                # This drops any page that was written to, so the mapping can serve another loan.
                mapping.forget_pages(0, mapping.size)
                mappings[status.st_ino] = mapping

        return np.asarray(_Window(mapping, offset, size, done))


def _map_sealed(fd: int, size: int, private: bool) -> _Mapping:
    try:
        # Reading past the end of a file that was shrunk would kill this process.
        if fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            if private:
                return _Mapping(fd, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return _Mapping(fd, size, mmap.PROT_READ)
    except OSError as error:
        raise ResourceExhaustedError(f"cannot map a shared segment: {error}") from None
    raise InvalidArgumentError("a shared segment is not sealed")
