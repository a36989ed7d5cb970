"""What the long-running commands share: the ready line, and stopping on a signal."""

import os
import queue
import signal
import threading

import click

from eagerly_core.errors import EagerlyError
from eagerly_server import parent

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Lifetime:
    """Make it before the server, so that a signal during the start is not lost."""

    def __init__(self) -> None:
        parent.exit_with_parent()
        self._ends: queue.SimpleQueue[EagerlyError | None] = queue.SimpleQueue()  # Safe in a signal handler.
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: self._signalled())

    def _signalled(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the drain.
        self._ends.put(None)

    def fail(self, error: EagerlyError) -> None:
        self._ends.put(error)

    def announce(self, address: str) -> None:
        if not parent.report(parent.READY + address):
            click.echo(parent.READY + address)

    def wait(self) -> None:
        """Returns on a signal, and raises what `fail` was given."""
        while True:
            try:
                # A signal that lands on another thread does not wake this one.
                error = self._ends.get(timeout=0.2)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            return


def exit_within(seconds: float, status: int) -> None:
    """Ends the process then, if it has not ended by itself."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), os._exit, [status])
    timer.daemon = True
    timer.start()
