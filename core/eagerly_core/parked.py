"""How a kernel says that it would have to wait, for other clients or for storage."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Parked(NamedTuple):
    """What a kernel returns when it would wait: the rest of its work.

    A worker calls `finish` in a thread of its own, and goes on with ops that do not need the result.
    """

    finish: Callable[[], Any]
