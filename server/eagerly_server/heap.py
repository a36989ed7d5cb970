"""Making glibc return freed memory to the system."""

import contextlib
import ctypes

_M_ARENA_MAX = -8  # From glibc's malloc.h.
_libc = ctypes.CDLL(None)


def trim_heap() -> None:
    """Returns to the system the freed pages that glibc keeps for later."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)


def keep_one_heap() -> None:
    """Call it before any thread starts, since a heap that exists stays in use.

    glibc gives threads heaps of their own, whose free ends `malloc_trim` does not release. Each would keep
    megabytes of past messages, and those count against the limit.
    """
    with contextlib.suppress(AttributeError):
        _libc.mallopt(_M_ARENA_MAX, 1)
