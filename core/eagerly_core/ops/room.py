"""How a kernel asks for cores, and for memory whose size it learns from its data. What shapes decide is `scratch`."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from eagerly_core.runtime import Host
from eagerly_core.specs import LARGE

_NO_CLAIM = contextlib.nullcontext()


class _Thread(threading.local):
    host: Host | None = None  # Set in the threads that run a worker's kernels.


this_thread = _Thread()


def room(nbytes: int) -> contextlib.AbstractContextManager[None]:
    """A block that may allocate so much. Raises ResourceExhaustedError if a worker's memory limit forbids that."""
    return _NO_CLAIM if nbytes < LARGE or this_thread.host is None else this_thread.host.claim(nbytes)


def in_parallel(work: Callable[[Iterable[Any]], object], items: Sequence[Any], multiplies: bool = False) -> None:
    """`Host.in_parallel`, for a kernel that takes no runtime."""
    if this_thread.host is None:
        work(items)
    else:
        this_thread.host.in_parallel(work, items, multiplies)
