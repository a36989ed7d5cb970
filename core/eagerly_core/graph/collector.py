"""Keeping Python's garbage collector off a graph that is being built."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN = 200_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """A graph's objects all live on, so walking them again and again frees nothing, and takes a quarter of the time."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_BETWEEN:  # Also inside another such block, in any thread.
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_BETWEEN)
        yield
    finally:
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN:
            gc.set_threshold(usual[0])
