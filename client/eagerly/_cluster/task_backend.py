"""What a context asks of a task's backend, whether the task is our own worker or TensorFlow's server."""

import abc
import weakref
from typing import TYPE_CHECKING

from eagerly._runtime.backend import REMOTE_PULL, Backend, Device, Value
from eagerly_protos.v1.worker_pb2 import Status

if TYPE_CHECKING:
    from eagerly._cluster.worker_link import WorkerLink
    from eagerly._tensorflow.link import StockLink


class TaskBackend(Backend):
    """The router drains and cancels all its links at once. A backend whose link it does not know does so itself."""

    pull = REMOTE_PULL
    link: "WorkerLink | StockLink"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # They belong to the backend, since a source that held its copy would keep this context open.
        self._copies: dict[weakref.ref[Value], tuple[int, Value]] = {}

    def keep_copy(self, source: Value, entry: tuple[int, Value]) -> None:
        # The callback is a C function, like a handle's destructor, so it cannot swallow Ctrl-C.
        self._copies[weakref.ref(source, self._copies.pop)] = entry

    def kept_copy(self, source: Value) -> tuple[int, Value] | None:
        return self._copies.get(weakref.ref(source))

    @property
    def setbacks(self) -> int:
        router = self.link.router
        return router.cancellations + router.failed_copies

    def drain(self) -> None:
        """Waits for the queued work that `Router.drain` does not."""

    def cancel(self) -> None:
        """Cancels the work that `Router.cancel` does not."""

    def stats(self) -> dict[str, int]:
        """The counters that the client keeps, for a task that keeps none."""
        return {}

    def take_over(self, old: "TaskBackend") -> None:
        """Called before the end of the backend that this one replaces."""

    @abc.abstractmethod
    def close(self, reason: Status) -> None:
        """From here on, using one of its values raises `reason`."""
