"""The errors of a context's ops that nobody has been shown yet."""

from collections import deque
from collections.abc import Iterator

from eagerly_protos.v1.worker_pb2 import Status

_KEPT = 1000
_CALLS_KEPT = 1 << 14


class UnseenErrors:
    """An error is named by its op and task. It may be seen through one worker before another reports it.

    A call on a mesh is many ops, and may fail on every member. Whoever has seen one of those errors has seen them all.
    """

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids
        self._unseen: dict[tuple[int, str], Status] = {}
        self._seen: dict[tuple[int, str], int] = {}  # With an id that was issued at that moment.
        # For each of the latest calls on a mesh, an id from before its ops and one from after. Meshes append to it.
        self.calls = deque[tuple[int, int]](maxlen=_CALLS_KEPT)
        # Another thread's ops may have ids among a call's, so each of these also has the user's line.
        self._seen_calls = deque[tuple[range, str, int]](maxlen=_KEPT)

    def add(self, status: Status) -> None:
        # A write that was issued after its input's error was seen is news again.
        if self._seen_at(status) < status.skipped_write and len(self._unseen) < _KEPT:
            self._unseen.setdefault(_name(status), status)

    def _seen_at(self, status: Status) -> int:
        moments = [at for ids, source, at in self._seen_calls.copy() if status.op_id in ids and status.source == source]
        return max([self._seen.get(_name(status), -1), *moments])

    def see_call(self, status: Status) -> range:
        """Sees the other errors of the call on a mesh in which this one started. Gives the ids of its ops, if any."""
        around = [range(before + 1, after) for before, after in self.calls.copy() if before < status.op_id < after]
        ids = max(around, key=len, default=range(0))
        if ids:
            self._seen_calls.append((ids, status.source, next(self._ids)))
            for name, other in self._unseen.copy().items():
                if other.op_id in ids and other.source == status.source:
                    self._unseen.pop(name, None)
        return ids

    def see(self, status: Status) -> None:
        if status.op_id:
            self._seen[_name(status)] = next(self._ids)
            for old in list(self._seen)[:-_KEPT] if len(self._seen) > 2 * _KEPT else ():
                self._seen.pop(old, None)
        self._unseen.pop(_name(status), None)
        # Whoever has seen an op fail because its task died knows of the death.
        loss = self._unseen.get((0, status.task))
        if loss is not None and loss.code == status.code:
            self._unseen.pop((0, status.task), None)

    def listed(self, op_id: int | None = None) -> list[Status]:
        """Oldest first: all of them, or those of one op."""
        return [status for (failed, _), status in sorted(self._unseen.copy().items()) if op_id in (None, failed)]


def _name(status: Status) -> tuple[int, str]:
    # The parts of one op fail together, so the op's id is enough where there is one.
    return status.op_id, "" if status.op_id else status.task
