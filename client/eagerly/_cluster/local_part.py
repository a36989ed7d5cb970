"""The client's own part of an op that spans tasks. Its values ride the client's links."""

from collections.abc import Sequence
from typing import Any

from eagerly._cluster.router import Router
from eagerly._cluster.worker_link import WorkerLink
from eagerly._runtime.backend import Part, Value
from eagerly._runtime.local import LocalBackend
from eagerly._runtime.placement import localize
from eagerly_core.errors import CancelledError, as_error, from_status, to_status
from eagerly_core.runtime import Runtime
from eagerly_core.transport.protocol import ABORT_KEY


class LocalPart(Runtime):
    def __init__(self, router: Router, part: Part, peers: Sequence[WorkerLink]) -> None:
        assert isinstance(part.backend, LocalBackend)
        self._backend = part.backend
        own = part.backend.runtime
        super().__init__(own.host, own.task)
        self._state = own._state
        self._router = router
        self._part = part
        self._peers = {link.task: link for link in peers}
        self._cancellations = router.cancellations
        self._op_id = 0
        part.op.resolve(tuple(value.spec for value in part.inputs), part.attrs)
        self._inputs = [localize(value, part.backend) for value in part.inputs]

    def open(self, op_id: int) -> None:
        self._op_id = op_id
        self._router.local_parts.add(op_id)

    def run(self) -> Sequence[Value]:
        self._router.flush()
        outputs = self._backend.run(self._part.op, self._inputs, self._part.attrs, self)
        self._close()
        return outputs

    def abort(self, cause: BaseException) -> None:
        """Stops the other parts. The caller raises `cause`, so nothing raises it again."""
        if not self._op_id:
            return
        error = as_error(cause) if isinstance(cause, Exception) else CancelledError("the client was interrupted")
        status = to_status(error)
        status.op_id = status.op_id or self._op_id
        for link in self._peers.values():
            link.post(status, id=self._op_id, key=ABORT_KEY)
            link.flush()
        self._router.seen(status)
        self._close()

    def _close(self) -> None:
        self._router.local_parts.discard(self._op_id)
        self._router.mailbox.discard(self._op_id)

    def send(self, task: str, key: str, value: Any) -> None:
        if task not in self._peers:
            super().send(task, key, value)
        self._peers[task].post(value, id=self._op_id, key=key)
        self._peers[task].flush()

    def receive(self, task: str, key: str, timeout: float | None = None) -> Any:
        if task not in self._peers:
            super().receive(task, key, timeout)
        link = self._peers[task]

        def check() -> None:
            self.check_cancelled()
            if link.error is not None:
                raise from_status(link.error)

        return self._router.mailbox.take(self._op_id, task, key, timeout, check, link)

    def check_cancelled(self) -> None:
        self._router.check_not_cancelled(self._cancellations)
        self._router.mailbox.check_not_aborted(self._op_id)
