"""A progress bar, which shows only once work has taken a while, and only where a person can see it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

SHOWN_AFTER_SECONDS = 1.0


@contextlib.contextmanager
def progress(description: str, nbytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes that is done."""
    if not (sys.stderr and sys.stderr.isatty()) and "ipykernel" not in sys.modules:
        yield lambda done: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.DownloadColumn()
    bar = bars.Progress(
        *columns, bars.TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    task, timer = bar.add_task(description, total=nbytes), threading.Timer(SHOWN_AFTER_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda done: bar.advance(task, done)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
