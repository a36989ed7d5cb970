"""Closes the contexts and clusters that a program has let go of, as it does when a notebook's cell is run again.

The library holds all that are open, so no finalizer has to close one at some unsafe point. Instead a sweep lets go
of them for one run of the garbage collector. It happens before a context or cluster is made, and after IPython's cells.
"""

import copy
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from eagerly._runtime.backend import Value
from eagerly._runtime.scope import open_contexts
from eagerly_core.transport.addresses import split_address
from eagerly_server.launch import open_clusters

if TYPE_CHECKING:
    from eagerly._cluster.context import Context

# Contexts that have more work queued than this close in the background.
_CLOSE_SECONDS = 2.0

_sweeping = threading.Lock()
# Those that a sweep found in use.
_survivors = weakref.WeakSet[object]()


def close_abandoned(*, clusters: bool = True, after_cell: bool = False) -> None:
    _sweep_after_cells()
    if _sweeping.acquire(blocking=False):
        try:
            _sweep_contexts(after_cell)
            if clusters:
                _sweep_clusters(after_cell)
        finally:
            _sweeping.release()


def _sweep_after_cells() -> None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: object) -> None:
    close_abandoned(after_cell=True)


def _is_due(suspects: list[Any], after_cell: bool) -> bool:
    """Waiting until half are new spares a program that keeps many a collection for each."""
    return bool(suspects) and (after_cell or 2 * sum(each in _survivors for each in suspects) <= len(suspects))


def _contexts() -> list["Context"]:
    return list(open_contexts)  # type: ignore[arg-type]


def _replaced_contexts() -> list["Context"]:
    """The newest outside any `with` is the default, or will be again. A local one does not replace a connected one.

    Nor does one of another thread, which may be about to enter it.
    """
    unscoped = [each for each in _contexts() if not each._outer and each._pid == os.getpid()]
    newest = {each._thread: each for each in unscoped}
    connected = {each._thread: each for each in unscoped if each._source.is_set}
    spared = {*newest.values(), *connected.values()}
    # Other processes rely on one that hosts a task.
    return [each for each in unscoped if each not in spared and not each._source.own_task]


def _sweep_contexts(after_cell: bool) -> None:
    suspects = _replaced_contexts()
    if not _is_due(suspects, after_cell):
        return
    _forget_caches(suspects)
    references = list(map(weakref.ref, suspects))
    try:
        open_contexts.held.difference_update(suspects)
        del suspects
        gc.collect()
        # A table that is keyed by devices lets go of them only once its values have been collected.
        gc.collect()
    finally:
        survivors = [each for reference in references if (each := reference()) is not None and not each._closed]
        open_contexts.held.update(survivors)
        _survivors.update(survivors)
    deadline = time.monotonic() + _CLOSE_SECONDS
    while open_contexts.dropped:
        closing = threading.Thread(target=open_contexts.dropped.pop()._close_unasked, name="eagerly-close", daemon=True)
        closing.start()
        closing.join(max(0, deadline - time.monotonic()))


def _forget_caches(contexts: list["Context"]) -> None:
    """Neither a cached copy of a tensor nor a function's cached placement is a reason to keep a context."""
    from eagerly._tracing.concrete import Concrete

    def is_theirs(key: Any) -> bool:
        return getattr(key, "context", key) in contexts

    for context in contexts:
        for backend in context._table.backends.values():
            backend.forget()
    # An instance refers to its class. Holding all of `gc.get_objects()` would break other threads' `tuple(...)` calls.
    for each in gc.get_referrers(Value, Concrete):
        if type(each) is Value and getattr(each, "copies", None):
            each.copies = {backend: kept for backend, kept in (each.copies or {}).items() if not is_theirs(backend)}
        elif type(each) is Concrete:
            placements = getattr(each, "_placements", {})
            for key in list(placements):
                if any(map(is_theirs, key)):
                    placements.pop(key, None)


def _ports(addresses: Iterable[str]) -> set[int]:
    return {split_address(address)[1] for address in addresses}


def _sweep_clusters(after_cell: bool) -> None:
    # A context may have been given only a cluster's addresses, and under other names for their hosts.
    used = _ports(backend.link.target.address for each in _contexts() for backend in each._table.backends.values())
    suspects = [
        each
        for each in list(open_clusters)
        if not each._entered and each._owner == os.getpid() and used.isdisjoint(_ports(each.server_def.tasks.values()))
        # Whoever has the token may connect later, or from another process. Only a notebook takes that risk.
        if after_cell or not each._token_was_read
    ]
    if not _is_due(suspects, after_cell):
        return
    # A shallow copy has the processes, and so can stop them once the cluster itself is gone.
    copies = {weakref.ref(each): copy.copy(each) for each in suspects}
    try:
        open_clusters.difference_update(suspects)
        del suspects
        gc.collect()
    finally:
        for reference, remains in copies.items():
            if (cluster := reference()) is None:
                remains.close()
            elif not cluster._closed:
                open_clusters.add(cluster)
                _survivors.add(cluster)
