"""Where a context learns who is in its cluster: from a coordinator of its own, or a standalone one."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from eagerly._cluster.hosted import HostedTask
from eagerly_core.errors import InvalidArgumentError, UnavailableError
from eagerly_core.names import task_name
from eagerly_core.server_def import ServerDef
from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import GetStatusRequest
from eagerly_server import slurm
from eagerly_server.coordinator import Coordinator, Member, RemoteCoordinator, View
from eagerly_server.coordinator.calls import call_all
from eagerly_server.launch import ManagedCluster

_DIRECT_PROBE_SECONDS = 0.5


class ClusterSource:
    def __init__(self, security: Security, route: str, timeout: float, failure_timeout: float) -> None:
        self.security = security
        self.timeout = timeout
        self.coordination_address = ""
        self.has_coordination = True
        self._route = route
        self._probe_seconds = failure_timeout / 5
        self._embedded = Coordinator(security)
        self._standalone: RemoteCoordinator | None = None
        self._relay: str | None = None  # It outlives `_standalone`: a context with a ServerDef of its own may need it.
        self._managed: ManagedCluster | None = None
        self.owned: set[ManagedCluster] = set()  # Every one that it was given stays up for as long as it is open.
        self._applied: ServerDef | None = None
        self._hosted: HostedTask | None = None
        self._replaced: list[HostedTask] = []

    @property
    def is_set(self) -> bool:
        return bool(self.coordination_address)

    @property
    def is_shared(self) -> bool:
        return self._standalone is not None

    @property
    def own_task(self) -> str | None:
        return None if self._hosted is None else self._hosted.task

    def attach(self, target: Any, job: str | None, task: int | None) -> View:
        if (job is None) != (task is None):
            raise InvalidArgumentError("job and task must be given together")
        if target is None:
            target = _from_environment()
        if _is_address(target):
            return self._attach_standalone(target, None if job is None or task is None else task_name(job, task))
        if self._route == "relay":
            raise InvalidArgumentError("route='relay' needs the address of a standalone coordinator")
        managed = target if isinstance(target, ManagedCluster) else None
        server_def = ServerDef.parse(target) if managed is None else managed.server_def
        view = self.apply(server_def if job is None else ServerDef(server_def.jobs, job, task))
        self._managed = managed
        self.owned.update(filter(None, [managed]))
        return view

    def _attach_standalone(self, address: str, own_task: str | None) -> View:
        self._standalone = RemoteCoordinator(address, self.security)
        self._relay = self.coordination_address = address
        if own_task is not None:
            self._hosted = HostedTask.joining(own_task, self._standalone, self.security, self.timeout)
        return self._standalone.view(self.timeout)

    def apply(self, server_def: ServerDef, keep_own_task: bool = False, cancelled: Callable[[], bool] = bool) -> View:
        """On an error nothing has changed."""
        own = None if server_def.job is None or server_def.task is None else task_name(server_def.job, server_def.task)
        if own is None and keep_own_task and self.own_task in server_def.tasks:
            own = self.own_task
        hosted = old = self._hosted
        if own is None:
            hosted = None
        elif old is None or old.address != server_def.tasks[own]:
            hosted = HostedTask(own, server_def.tasks[own], self.security)
        try:
            view = self._embedded.apply(server_def, self.timeout, cancelled)
        except BaseException:
            if hosted is not None and hosted is not old:
                hosted.stop()
            raise
        if old is not None and hosted is not old:
            self._replaced.append(old)
        if hosted is not None and own is not None:
            hosted.task = own
        self._hosted, self._applied, self._standalone, self._managed = hosted, server_def, None, None
        return view

    def live(self) -> View:
        if self._standalone is not None:
            return self._standalone.live(self._probe_seconds)
        self._follow_managed()
        return self._embedded.live(self._probe_seconds)

    def not_dismissed(self, members: Iterable[Member]) -> set[str]:
        """The tasks of those members that nobody has taken out of the cluster, whether or not they answer now."""
        if self._standalone is None:
            return {each.task for each in members} & (self._applied.tasks.keys() if self._applied else set())
        dismissed = set()
        with contextlib.suppress(UnavailableError):
            description = self._standalone.describe(self._probe_seconds)
            dismissed = {(each.task, each.incarnation) for each in description.dismissed}
        return {each.task for each in members if (each.task, each.incarnation) not in dismissed}

    def follow(self, view: View, own_context: int | None) -> bool:
        """Takes note of the view that the context has adopted. Returns whether coordination has moved."""
        if self._hosted is not None and own_context is not None:
            self._hosted.own_contexts.add(own_context)
        hosts = sorted(view.members.values(), key=lambda member: member.is_stock)
        self.has_coordination = bool(self._relay) or not hosts or not hosts[0].is_stock
        first = hosts[0].address if hosts else self.coordination_address
        before, self.coordination_address = self.coordination_address, self._relay or first
        return before != self.coordination_address

    def check_alive(self, task: str) -> bool:
        self._follow_managed()
        return (self._standalone or self._embedded).check_alive(task, self._probe_seconds)

    def _follow_managed(self) -> None:
        """Takes in the workers that a LocalCluster has added, without demanding that the others be alive."""
        if self._managed is not None and (current := self._managed.server_def) != self._applied:
            self._embedded.expect(current)
            self._applied = current

    def relays(self, members: Iterable[Member]) -> dict[str, str]:
        """For each of these tasks that must be reached through the coordinator, its address."""
        if self._relay is None or self._route == "direct":
            return {}
        others = [member for member in members if member.task != self.own_task and not member.is_stock]
        answers = {}
        if self._route == "auto":
            requests = {member.address: GetStatusRequest() for member in others}
            answers = call_all(WORKER_SERVICE, "GetStatus", requests, self.security, _DIRECT_PROBE_SECONDS, bool)
        return {
            member.task: self._relay
            for member in others
            if getattr(answers.get(member.address), "incarnation", None) != member.incarnation
        }

    def stop_replaced_workers(self) -> None:
        while self._replaced:
            self._replaced.pop().stop()

    def close(self) -> None:
        for each in (self._embedded, self._standalone):
            if each is not None:
                each.close()
        self.stop_replaced_workers()
        if self._hosted is not None:
            self._hosted.stop()
        self._managed, self.owned = None, set()


def _is_address(target: Any) -> bool:
    try:
        return (
            isinstance(target, str) and "{" not in target and bool(split_address(target)) and not os.path.exists(target)
        )
    except InvalidArgumentError:
        return False


def _from_environment() -> Any:
    if address := os.environ.get("EAGERLY_COORDINATOR", "").strip():
        split_address(address)
        return address
    if (config := os.environ.get("TF_CONFIG", "").strip()) not in ("", "{}"):
        return config
    if slurm.in_allocation(os.environ):
        return slurm.cluster(os.environ)
    raise InvalidArgumentError(
        "connect() found no cluster: pass one, set EAGERLY_COORDINATOR or TF_CONFIG, or start the script with "
        "`eagerly run --workers N SCRIPT`"
    )
