"""The failures that started on a worker, as its operators see them."""

import logging
import threading
from collections import deque

from eagerly_core.errors import error_class
from eagerly_core.text import without_token
from eagerly_protos.v1.worker_pb2 import Status

_KEPT = 20
_LONGEST_MESSAGE = 2000

_log = logging.getLogger("eagerly.worker")


def error_fields(error: Status, token: str | None = None) -> dict[str, str]:
    texts = {"message": error.message, "op": error.op, "source": error.source}
    cleaned = {name: without_token(text, token)[:_LONGEST_MESSAGE] for name, text in texts.items()}
    return {"code": error_class(error.code).code.name, **cleaned}


class RecentErrors:
    def __init__(self) -> None:
        self.total = 0
        self._latest: deque[Status] = deque(maxlen=_KEPT)
        self._lock = threading.Lock()

    def append(self, error: Status) -> None:
        # After its first line, the source quotes a client's code, which is not for operators or other clients.
        kept = Status()
        kept.CopyFrom(error)
        kept.source = error.source.partition("\n")[0]
        with self._lock:
            self.total += 1
            self._latest.append(kept)
        code = error_class(error.code).code.name
        fields = {"task": kept.task, "op": kept.op, "code": code, "source": kept.source}
        _log.debug("%s failed with %s: %s", kept.op or "a tensor", code, kept.message, extra=fields)

    def read(self) -> tuple[int, list[Status]]:
        """How many there have been, and the latest, oldest first."""
        with self._lock:
            return self.total, list(self._latest)
