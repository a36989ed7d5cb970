"""Savers on one machine take turns at a local directory, so that none overtakes another.

The files are safe without that (see `claims`), so nobody waits long for a saver that has stopped.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from eagerly_core import fs

_SIGN_OF_LIFE = ".saving"  # The saver whose turn it is touches this file again and again.
_TOUCH_SECONDS = 1.0
_FROZEN_SECONDS = 8.0
_GRACE_SECONDS = 2.0  # For a saver that has only just got its turn.
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def turn_at(files: fs.Files, directory: str, check_cancelled: Callable[[], None]) -> Iterator[None]:
    """Makes the directory, and waits for the savers that are at work in it."""
    files.make_directories(directory)
    with contextlib.ExitStack() as stack:
        if fs.scheme_of(directory) == "file":
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                # Closing alone would leave it locked while a forked child has the descriptor.
                stack.callback(_unlock, descriptor)
                if _lock(descriptor, sign := Path(directory, _SIGN_OF_LIFE), check_cancelled):
                    stack.enter_context(_touching(sign))
        yield


def _lock(descriptor: int, sign: Path, check_cancelled: Callable[[], None]) -> bool:
    """False if the saver that has the lock is frozen."""
    seen_alive = time.monotonic()
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        check_cancelled()
        now = time.monotonic()
        with contextlib.suppress(FileNotFoundError):
            if abs(time.time() - sign.stat().st_mtime) < _FROZEN_SECONDS:
                seen_alive = now
        if now - seen_alive > _GRACE_SECONDS:
            return False
        time.sleep(_POLL_SECONDS)


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def _touching(sign: Path) -> Iterator[None]:
    over = threading.Event()

    def touch() -> None:
        # With the time given, since a network disk's own clock may differ from this machine's.
        with contextlib.suppress(OSError):
            os.utime(sign, (time.time(),) * 2)

    def keep_touching() -> None:
        while not over.wait(_TOUCH_SECONDS):
            touch()

    try:
        sign.unlink(missing_ok=True)  # Only its owner may set a file's time, and a killed saver may have left one.
        sign.touch()
        touch()
        threading.Thread(target=keep_touching, name="eagerly-saving", daemon=True).start()
        yield
    finally:
        over.set()
        with contextlib.suppress(OSError):
            sign.unlink()
