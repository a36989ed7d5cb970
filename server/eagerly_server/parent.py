"""A launched worker's tie to the process that launched it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

PARENT_VARIABLE = "EAGERLY_PARENT"  # "pid:descriptor", where the descriptor is a pipe that takes one line.
READY = "listening on "
_POLL_SECONDS = 0.1

_parent: int | None = None
_report_to: int | None = None
last_steps: list[Callable[[], None]] = []  # Quick ones, for a process whose parent has gone.


def follow() -> None:
    """Notes whether `launch` started this process."""
    global _parent, _report_to
    if tie := os.environ.pop(PARENT_VARIABLE, None):
        _parent, _report_to = map(int, tie.split(":"))
        os.set_inheritable(_report_to, False)


def exit_with_parent() -> None:
    """If `launch` started this process, makes it exit as soon as its parent has."""
    if _parent is not None:
        threading.Thread(target=_exit_after, args=[_parent], name="eagerly-parent", daemon=True).start()


def _exit_after(parent: int) -> None:
    # Linux's parent-death signal follows the parent's thread, and a pipe stays open in the parent's forks.
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    try:
        for step in last_steps:
            step()
    finally:
        os._exit(0)


def report(line: str) -> bool:
    """Sends the parent the one line that it waits for. False if there is no parent, or it has had its line."""
    global _report_to
    descriptor, _report_to = _report_to, None
    if descriptor is None:
        return False
    with contextlib.suppress(BrokenPipeError), open(descriptor, "w", errors="replace") as pipe:
        pipe.write(line + "\n")
    return True
