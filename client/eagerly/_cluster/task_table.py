"""A context's tasks and devices, and what happens to them when the cluster changes."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from eagerly._cluster.remote import GpuBackend, RemoteBackend
from eagerly._cluster.router import Router
from eagerly._cluster.task_backend import TaskBackend
from eagerly._cluster.worker_link import WorkerLink
from eagerly._runtime.backend import Backend, Device, Value
from eagerly_core.dtypes import Array
from eagerly_core.errors import AbortedError, EagerlyError, InvalidArgumentError, UnavailableError, to_status
from eagerly_core.names import parse_device
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.transport.dialed_link import random_id
from eagerly_core.transport.protocol import check_revisions, restarted
from eagerly_protos.v1.worker_pb2 import Endpoint
from eagerly_server.coordinator import Member


class _Removed(Backend):
    """Stands behind a `Device` that the user still holds after its task has left."""

    def _refuse(self) -> NoReturn:
        raise InvalidArgumentError(f"unknown device {str(self.device)!r}: its task has left the cluster")

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> NoReturn:
        self._refuse()

    def upload(self, array: Array, borrowed: bool = False) -> NoReturn:
        self._refuse()

    def download(self, value: Value) -> NoReturn:
        self._refuse()


class TaskTable:
    """`backends` is replaced whole, so readers need no lock. The context lets one thread change it at a time."""

    def __init__(self, router: Router) -> None:
        self.backends: dict[str, TaskBackend] = {}
        self.members: Mapping[str, Member] = {}  # Those behind `backends`, dead ones too.
        self._router = router
        self._latest: dict[str, TaskBackend] = {}  # Of every task that there has been.
        self._gpus: dict[str, Device] = {}  # Likewise.

    def _gpu(self, name: str) -> Device:
        return self._gpus.setdefault(name, Device(parse_device(name)))

    def is_current(self, member: Member) -> bool:
        """Whether the table has a live link to this lifetime of the task."""
        backend = self.backends.get(member.task)
        return (
            backend is not None and backend.link.target.incarnation == member.incarnation and backend.link.error is None
        )

    def adopt(
        self, members: Mapping[str, Member], keep: Collection[str], relays: Mapping[str, str], fresh: bool
    ) -> None:
        """Makes `members` the tasks. Those in `keep` stay as they are, even if dead; the others lose their tensors."""
        for task, member in members.items():
            if task not in keep and not member.is_stock:
                check_revisions(f"{task} at {member.address}", member.oldest_revision, member.revision)
        backends: dict[str, TaskBackend] = {}
        ending: dict[TaskBackend, EagerlyError] = {}
        for task, member in members.items():
            if task in keep:
                backends[task] = self.backends[task]
                backends[task].link.target.address = member.address
                continue
            old = self._latest.get(task)
            if old is not None:
                ending[old] = _why_replaced(old, member, fresh)
            name = parse_device(member.devices[0])._replace(job=None, replica=None, task=None)
            device = Device(parse_device(f"{task}{name}")) if old is None else old.device
            target = Endpoint(task=task, address=member.address, incarnation=member.incarnation, context=random_id())
            if member.is_stock:
                # The client's only way into this package, which most programs never need.
                from eagerly_tensorflow.driving.backend import StockBackend

                backends[task] = StockBackend(device, self._router, target, member.devices[0])
            else:
                backends[task] = cpu = RemoteBackend(device, WorkerLink(self._router, target, relays.get(task)))
                cpu.gpus = [GpuBackend(self._gpu(f"{task}{gpu}"), cpu) for gpu in member.devices[1:]]
        for task, backend in backends.items():
            backend.device._backend = self._latest[task] = backend
        gpus = {gpu.device: gpu for backend in backends.values() for gpu in backend.gpus}
        for device in self._gpus.values():
            device._backend = gpus.get(device) or _Removed(device)
        for task in self.backends.keys() - backends.keys():
            gone = self.backends[task]
            gone.device._backend = _Removed(gone.device)
            ending[gone] = AbortedError(f"{task} has left the cluster, and its tensors are gone", task=task)
        self.backends, self.members = backends, members
        for old in ending:
            if old.link.task in backends:
                backends[old.link.task].take_over(old)
        try:
            if any(backend.link in self._router.links for backend in ending):
                # Work that was issued before the change finishes, copies from the departing tasks included.
                self._router.drain()
            for backend in ending:
                backend.drain()
        finally:
            self._end(ending)

    def has_open_links(self) -> bool:
        return bool(self._router.links) or any(backend.link.error is None for backend in self.backends.values())

    def drain(self) -> None:
        """Waits until every task's queued work has finished or failed."""
        self._router.drain()
        for backend in self.backends.values():
            backend.drain()

    def cancel(self) -> None:
        self._router.cancel()
        for backend in self.backends.values():
            backend.cancel()

    def close(self, reason: EagerlyError) -> None:
        self._end(dict.fromkeys(self._latest.values(), reason))

    def _end(self, reasons: Mapping[TaskBackend, EagerlyError]) -> None:
        with contextlib.ExitStack() as always:
            for backend, reason in reasons.items():
                always.callback(backend.close, to_status(reason))
            self._router.say_goodbye({backend.link: to_status(reason) for backend, reason in reasons.items()})


def _why_replaced(backend: TaskBackend, member: Member, fresh: bool) -> AbortedError:
    old, task = backend.link, member.task
    if fresh:
        return AbortedError(f"set_server_def discarded the tensors of {task}", task=task)
    if old.target.incarnation != member.incarnation:
        if old.target.address == member.address:
            return restarted(task)
        return AbortedError(f"{task} has restarted at another address, and its tensors are gone", task=task)
    if old.error is not None and old.error.code != UnavailableError.code.value[0]:
        return AbortedError(old.error.message, task=task)
    return AbortedError(f"{task} was declared dead and has come back, but its tensors are gone", task=task)
