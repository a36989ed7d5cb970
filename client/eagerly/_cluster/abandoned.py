"""Closes the contexts and clusters that a program has let go of, as it does when a notebook's cell is run again.

A tensor or device owns its context, and a context owns its cluster. The library itself holds only the contexts that
may be the default, and the clusters that other processes may be using. A finalizer could run inside any lock, so it
only lists its object, which is closed at the next safe point: before a context or cluster is made, after an IPython
cell, or at exit.
"""

import atexit
import contextlib
import gc
import os
import sys
import threading
from typing import Any, TypeVar

from eagerly._runtime.scope import open_contexts
from eagerly_server.launch import dropped_clusters

T = TypeVar("T")

# Contexts that have more work queued than this close in the background.
_CLOSE_SECONDS = 5.0

_survivors = 0  # How many replaced contexts the last collection left.


def close_abandoned(after_cell: bool = False) -> None:
    _ask_to_be_called_again()
    _release_replaced_contexts(after_cell)
    if open_contexts.dropped or dropped_clusters:
        closing = threading.Thread(target=_close_dropped, name="eagerly-close", daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)


def _ask_to_be_called_again() -> None:
    # Registered anew, so that at exit it runs before the clusters that the dropped contexts use are stopped.
    atexit.unregister(_close_dropped)
    atexit.register(_close_dropped)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: object) -> None:
    close_abandoned(after_cell=True)


def _release_replaced_contexts(after_cell: bool) -> None:
    global _survivors
    replaced = _replaced_contexts()
    open_contexts.release(replaced)
    count = len(replaced)
    del replaced
    _survivors = min(_survivors, count)
    # A context and its devices refer to each other, so only the collector frees them. Waiting until half are new
    # spares a program that keeps many a collection for each.
    if count and (after_cell or count >= 2 * _survivors):
        gc.collect()
        _survivors = len(_replaced_contexts())


def _replaced_contexts() -> list[Any]:
    """The newest outside any `with` is the default, or will be again. A local one does not replace a connected one.

    Nor does one of another thread, which may be about to enter it.
    """
    contexts: list[Any] = list(open_contexts)
    unscoped = [each for each in contexts if not each._outer and each._pid == os.getpid()]
    newest = {each._thread: each for each in unscoped}
    connected = {each._thread: each for each in unscoped if each._source.is_set}
    spared = {*newest.values(), *connected.values()}
    # Other processes rely on one that hosts a task.
    return [each for each in unscoped if each not in spared and not each._source.own_task]


def _close_dropped() -> None:
    """A cluster goes after the contexts that were dropped with it, so that their queued work is finished."""
    clusters, contexts = _take_all(dropped_clusters), _take_all(open_contexts.dropped)
    for context in contexts:
        context._close_unasked()
    for cluster in clusters:
        cluster.close()


def _take_all(listed: list[T]) -> list[T]:
    """Finalizers and other threads may change the list meanwhile."""
    taken = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(listed.pop())
    return taken
