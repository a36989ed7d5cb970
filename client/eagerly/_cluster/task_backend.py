"""What a context asks of a task's backend, whether the task is our own worker or TensorFlow's server."""

import abc
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from eagerly._runtime.backend import REMOTE_PULL, Backend, Device, Value
from eagerly_core.errors import UnimplementedError
from eagerly_protos.v1.worker_pb2 import Endpoint, Status


class TaskLink(Protocol):
    """The connection to one lifetime of a task. `error` says why it has ended."""

    router: Any
    target: Endpoint
    task: str
    error: Status | None


class TaskBackend(Backend):
    """The router drains and cancels all its links at once. A backend whose link it does not know does so itself."""

    pull = REMOTE_PULL
    link: TaskLink
    # Whether it runs eagerly's internal ops, such as those that load a module or record a timeline.
    runs_every_op = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.gpus: Sequence[TaskBackend] = ()  # The task's other devices, which share this one's link.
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
        count: int = router.cancellations + router.failed_copies
        return count

    def drain(self) -> None:
        """Waits for the queued work that `Router.drain` does not."""

    def cancel(self) -> None:
        """Cancels the work that `Router.cancel` does not."""

    @abc.abstractmethod
    def stats(self) -> dict[str, int]:
        """The context's counters on the task, after all that was queued."""

    def download_quietly(self, value: Value) -> Any:
        """Like `download`, but an error that it raises does not count as one that the user has been shown."""
        raise UnimplementedError(f"{self.device} cannot record a timeline")

    def take_over(self, old: "TaskBackend") -> None:
        """Called before the end of the backend that this one replaces."""

    @abc.abstractmethod
    def close(self, reason: Status) -> None:
        """From here on, using one of its values raises `reason`."""
