"""When glibc keeps freed memory for reuse, and when it returns it to the system."""

import contextlib
import ctypes
import threading
import time

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_KEPT_SECONDS = 5.0
_libc = ctypes.CDLL(None)


def trim_heap() -> None:
    """Returns to the system the freed pages that glibc keeps for later."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)


def keep_one_heap() -> None:
    """Makes all threads take all their memory from one heap, which is trimmed every few seconds. Call it first.

    By default each large array gets fresh pages, which cost more than most ops on it. And each thread gets a heap of
    its own, whose free end `malloc_trim` does not release.
    """
    with contextlib.suppress(AttributeError):
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            _libc.mallopt(setting, value)
        threading.Thread(target=_trim_for_ever, name="eagerly-heap", daemon=True).start()


def _trim_for_ever() -> None:
    while True:
        time.sleep(_KEPT_SECONDS)
        trim_heap()
