"""A context: the devices that a program can name, and the cluster behind them."""

import asyncio
import atexit
import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from types import ModuleType, TracebackType
from typing import Any, Literal, Self

from eagerly._cluster.abandoned import close_abandoned
from eagerly._cluster.keys import Coordination
from eagerly._cluster.router import Router
from eagerly._cluster.source import ClusterSource
from eagerly._cluster.task_table import TaskTable
from eagerly._extend.upload import Upload, upload_module
from eagerly._html import html_table
from eagerly._runtime.backend import Device
from eagerly._runtime.local import local_device
from eagerly._runtime.scope import SCOPE, DeviceSet, open_contexts
from eagerly_core.errors import (
    CancelledError,
    DeadlineExceededError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    UnimplementedError,
    from_status,
)
from eagerly_core.names import LOCAL_TASK, DeviceName, parse_task
from eagerly_core.server_def import ServerDef
from eagerly_core.transport.link import FORKED
from eagerly_core.transport.security import TLS, Security
from eagerly_protos.v1 import worker_pb2 as pb
from eagerly_server.coordinator import View
from eagerly_server.coordinator.calls import seconds
from eagerly_server.launch import ManagedCluster, at_exit

_TRANSPORTS = {"auto": pb.TRANSPORT_AUTO, "tcp": pb.TRANSPORT_TCP, "grpc": pb.TRANSPORT_GRPC}
_ROUTES = ("auto", "direct", "relay")
_MOST_CPUS = 1024
_POLL_SECONDS = 0.1

_log = logging.getLogger("eagerly")


class Context:
    """Made directly, it has only local devices until `set_server_def`. `eg.connect` describes the arguments."""

    _closed = True  # Until it has been made.

    def __init__(
        self,
        *,
        cpus: int = 1,
        token: str | None = None,
        tls: TLS | None = None,
        timeout: float | None = 30,
        lease: float = 600,
        failure_timeout: float = 10,
        transport: Literal["auto", "tcp", "grpc"] = "auto",
        route: Literal["auto", "direct", "relay"] = "auto",
        synchronous: bool = False,
    ) -> None:
        _require(transport in tuple(_TRANSPORTS), f"transport is one of {', '.join(_TRANSPORTS)}", transport)
        _require(route in _ROUTES, f"route is one of {', '.join(_ROUTES)}", route)
        _require(isinstance(cpus, int) and 1 <= cpus <= _MOST_CPUS, f"cpus is from 1 to {_MOST_CPUS}", cpus)
        _require(
            _is_number(lease) and (lease >= 1 or lease == 0),
            "lease is a number of seconds from 1, or 0 for no end",
            lease,
        )
        _require(
            _is_number(failure_timeout) and failure_timeout >= 0.5, "failure_timeout is at least 0.5", failure_timeout
        )
        _require(tls is None or isinstance(tls, TLS), "tls is an eg.TLS", tls)
        close_abandoned()
        options = pb.ContextOptions(
            lease_seconds=lease, failure_seconds=failure_timeout, transport=_TRANSPORTS[transport]
        )
        self._router = Router(options, Security.from_environment(token, tls), synchronous)
        self._table = TaskTable(self._router)
        self._source = ClusterSource(self._router.security, route, seconds(timeout), failure_timeout)
        self._local = [local_device(index) for index in range(cpus)]
        self._home = self._local[0]
        self._matches: dict[DeviceName, tuple[Device, ...]] = {}
        self._uploads: dict[object, Upload] = {}
        self._coordination: Coordination | None = None
        self._changing = threading.RLock()
        self._outer: list[DeviceSet | None] = []
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._closed = False
        self._cancellations = 0
        open_contexts.append(self)
        self._at_exit = at_exit(self._close_unasked)

    # Devices

    @property
    def devices(self) -> list[Device]:
        """The client's own devices, then every task's in order."""
        self._check_open()
        remote = [each.device for backend in self._table.backends.values() for each in (backend, *backend.gpus)]
        return remote if self._source.own_task else [*self._local, *remote]

    def tasks(self, job: str | None = None) -> list[str]:
        """The full names of the cluster's tasks, or of one job's, in order."""
        self._check_open()
        return [task for task in self._table.backends if job in (None, parse_task(task)[0])]

    def _matching(self, name: DeviceName) -> tuple[Device, ...]:
        self._check_open()
        matches = self._matches
        found = matches.get(name) or self._find(name)
        if not found and name.job and self._source.is_shared:
            # Someone may have added the task since this client last looked.
            with contextlib.suppress(EagerlyError), self._change():
                self._adopt(self._source.live(), keep=self._table.members)
            return self._find(name)
        matches[name] = found
        return found

    def _find(self, name: DeviceName) -> tuple[Device, ...]:
        everything = dict.fromkeys([self._home, *self.devices, *self._local])
        return tuple(device for device in everything if name.matches(device._name))

    # The cluster

    @property
    def server_def(self) -> ServerDef | None:
        """The cluster as this context now has it, or None if it has none."""
        if not self._source.is_set:
            return None
        jobs: dict[str, dict[int, str]] = {}
        for task, backend in self._table.backends.items():
            job, index = parse_task(task)
            jobs.setdefault(job, {})[index] = backend.link.target.address
        own = self._source.own_task
        return ServerDef(jobs, *parse_task(own)) if own in self._table.backends and own else ServerDef(jobs)

    def set_server_def(self, server_def: Any) -> None:
        """Gives this context a cluster, and discards all its remote state. On an error the old cluster stays."""
        with self._change():
            self._adopt(self._apply(server_def, keep_own_task=False), fresh=True)

    def update_server_def(self, server_def: Any) -> None:
        """Changes the cluster to `server_def`. Tasks that are unchanged keep their tensors."""
        with self._change(needs_cluster=True):
            self._adopt(self._apply(server_def, keep_own_task=True))

    def _apply(self, given: Any, keep_own_task: bool) -> View:
        router, before = self._router, self._router.cancellations
        server_def = given.server_def if isinstance(given, ManagedCluster) else ServerDef.parse(given)
        view = self._source.apply(server_def, keep_own_task, lambda: router.cancellations != before)
        if isinstance(given, ManagedCluster):
            self._source.owned.add(given)
        return view

    def check_alive(self, task: str) -> bool:
        """Whether a worker answers at the task's address now."""
        self._check_open(needs_cluster=True)
        return self._source.check_alive(str(task))

    def wait_for_workers(self, n: int, *, timeout: float | None = None) -> list[str]:
        """Waits until `n` tasks are alive, takes in the new ones, and returns all the tasks."""
        with self._change(needs_cluster=True):
            view, _ = self._at_least(n, timeout)
            self._adopt(view, keep=self._table.members.keys() - view.members.keys())
            return self.tasks()

    def recover(self, min_workers: int = 1, *, timeout: float | None = None) -> list[str]:
        """Drops dead tasks, takes in restarted and new ones, forgets all errors, and returns the live tasks.

        It first lets queued work finish or fail, and then waits until `min_workers` tasks are alive.
        """
        with self._change(needs_cluster=True):
            self._table.drain()
            view, healthy = self._at_least(min_workers, timeout, drained=True)
            self._adopt(view, keep=healthy)
            for status in self._router.errors.listed():
                self._router.errors.see(status)
            self._router.forgive(0)
            return self.tasks()

    def _at_least(self, count: int, timeout: float | None, drained: bool = False) -> tuple[View, set[str]]:
        """Waits for `count` live tasks. Returns those that the coordinator reached, and those that it missed."""
        _require(isinstance(count, int) and count >= 0, "the number of workers is an int from 0", count)
        limit = self._source.timeout if timeout is None else seconds(timeout)
        deadline, cancellations = time.monotonic() + limit, self._router.cancellations
        while True:
            view, missed = self._live_and_missed() if drained else (self._source.live(), set())
            if len(alive := view.members.keys() | missed) >= count:
                return view, missed
            self._check_open()
            self._router.check_not_cancelled(cancellations)
            if time.monotonic() >= deadline:
                named = ", ".join(sorted(alive, key=parse_task)) or "none"
                raise DeadlineExceededError(f"waited {limit:g} s for {count} workers; those alive are: {named}")
            time.sleep(_POLL_SECONDS)

    def _live_and_missed(self) -> tuple[View, set[str]]:
        """A task whose link has just been drained is alive, and keeps its name unless it was taken out on purpose.

        The coordinator may have found it too slow, be cut off from it, be down, or have restarted and not know it yet.
        """
        members = self._table.members
        healthy = [members[link.task] for link in list(self._router.links) if link.task in members]
        try:
            view = self._source.live()
        except UnavailableError:
            if not healthy:
                raise
            return View(0, {}), {task for task, member in members.items() if self._table.is_current(member)}
        listed = {(each.task, each.incarnation) for each in view.members.values()}
        absent = [each for each in healthy if (each.task, each.incarnation) not in listed]
        missed = self._source.not_dismissed(absent) if absent else set()
        # One that has rejoined under another name must not be taken in twice.
        kept = {members[task].incarnation for task in missed}
        return View(
            view.number, {task: each for task, each in view.members.items() if each.incarnation not in kept}
        ), missed

    def _attach(self, target: Any, job: str | None, task: int | None) -> None:
        with self._change():
            self._adopt(self._source.attach(target, job, task))

    @contextlib.contextmanager
    def _change(self, needs_cluster: bool = False) -> Iterator[None]:
        self._check_open(needs_cluster)
        with self._changing:
            self._check_open()
            yield

    def _adopt(self, view: View, keep: Collection[str] = (), fresh: bool = False) -> None:
        """Makes the tasks those of `view` and of `keep`, which stay as they are whatever `view` says of them."""
        table = self._table
        members = view.members | {task: table.members[task] for task in keep}
        view = View(view.number, {task: members[task] for task in sorted(members, key=parse_task)})
        kept = {task for task, member in members.items() if task in keep or (not fresh and table.is_current(member))}
        new = [member for task, member in view.members.items() if task not in kept]
        try:
            table.adopt(view.members, kept, self._source.relays(new), fresh)
        finally:
            own = self._table.backends.get(self._source.own_task or "")
            self._home = self._local[0] if own is None else own.device
            self._matches = {}
            moved = self._source.follow(view, None if own is None else own.link.target.context)
            for backend in self._table.backends.values():
                for each in (backend, *backend.gpus):
                    each.context = self
        self._source.stop_replaced_workers()
        if fresh or moved:
            self._close_coordination()
        for upload in self._uploads.values():
            backends = (self._table.backends[member.task] for member in new)
            upload.send([each.device for each in backends if each.runs_every_op])

    # Work

    def sync(self) -> None:
        """Waits for all queued work, and raises any error that nobody has seen."""
        self._check_open()
        self._table.drain()
        self._router.raise_unseen()

    def cancel(self) -> None:
        """Cancels every op that has not finished, and every wait for one. Any thread may call it."""
        if not self._table.has_open_links():  # Otherwise it may be `close` that is waiting.
            self._check_open()
        self._cancellations += 1
        self._table.cancel()
        if (coordination := self._coordination) is not None:
            coordination._cancel_waits()

    def stats(self) -> dict[str, dict[str, int]]:
        """Counters of this context on each task, after all that was queued. docs/contexts.md lists them."""
        self._check_open()
        return {task: backend.stats() for task, backend in self._table.backends.items()}

    def upload_module(self, path: str | os.PathLike[str]) -> ModuleType:
        """Runs a Python file here and on every worker, later ones too. Workers need `--allow-code`."""
        with self._change():
            ours = [each.device for each in self._table.backends.values() if each.runs_every_op]
            upload = upload_module(os.fspath(path), ours)
            self._uploads[upload.path] = upload
            return upload.module

    @property
    def coordination(self) -> Coordination:
        """Keys and barriers that every client of the cluster shares."""
        with self._change(needs_cluster=True):
            if self._coordination is None:
                source = self._source
                if not source.has_coordination:
                    raise UnimplementedError(
                        "coordination needs an eagerly worker or coordinator; all tasks are TensorFlow's"
                    )
                devices = [str(self._home)] if source.own_task else []
                self._coordination = Coordination(
                    source.coordination_address,
                    source.security,
                    task=source.own_task,
                    tasks=self.tasks,
                    devices=devices,
                )
            return self._coordination

    def _close_coordination(self) -> None:
        if self._coordination is not None:
            self._coordination._close()
            self._coordination = None

    # The end

    def close(self) -> None:
        """Finishes queued work, frees everything on the workers, and raises any error that nobody has seen."""
        self._close(wait=True)
        if os.getpid() == self._pid:
            self._router.raise_unseen()

    def _close(self, wait: bool) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        open_contexts.discard(self)
        atexit.unregister(self._at_exit)
        with contextlib.ExitStack() as always:
            always.callback(self._source.close)
            always.callback(self._router.pool.close)
            always.callback(self._table.close, FailedPreconditionError("the context is closed"))
            always.callback(self._close_coordination)
            if wait:
                self._table.drain()

    def _close_unasked(self) -> None:
        try:
            if _is_impatient(getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
                self._close(wait=False)
            self.close()
        except EagerlyError as error:
            _log.error("an op failed and nothing read its result: %s: %s", type(error).__name__, error)

    def __del__(self) -> None:
        if not self._closed:
            open_contexts.dropped.append(self)

    def _check_open(self, needs_cluster: bool = False) -> None:
        if self._closed:
            raise FailedPreconditionError("the context is closed")
        if os.getpid() != self._pid:
            raise from_status(FORKED)
        if needs_cluster and not self._source.is_set:
            raise FailedPreconditionError("this context has no cluster yet; call set_server_def first")

    def __enter__(self) -> Self:
        self._check_open()
        self._outer.append(SCOPE.get().context)
        SCOPE.set(SCOPE.get()._replace(context=self))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        outer = self._outer.pop()  # Generators and fixtures can end their blocks out of order.
        SCOPE.set(SCOPE.get()._replace(context=outer if outer in list(open_contexts) else None))
        if error is None:
            return self.close()
        # One error on its way out is enough.
        return self._close(wait=not _is_impatient(error))

    def __repr__(self) -> str:
        tasks = ", ".join(self._table.backends) or LOCAL_TASK
        return f"<Context {tasks}{', closed' * self._closed}>"

    def _repr_html_(self) -> str:
        """It shows what the client knows, and asks no worker."""
        rows = [(LOCAL_TASK, "this process", "")] * (not self._source.own_task)
        for task, backend in self._table.backends.items():
            link = backend.link
            rows.append((task, link.target.address, "" if link.error is None or self._closed else link.error.message))
        return html_table("Context" + ", closed" * self._closed, ("Task", "Address", "Known failure"), rows)


def _is_impatient(error: BaseException | None) -> bool:
    """Whoever interrupted or cancelled a program does not want to wait for its queued work."""
    return isinstance(error, KeyboardInterrupt | CancelledError | asyncio.CancelledError)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _require(condition: bool, rule: str, value: Any) -> None:
    if not condition:
        raise InvalidArgumentError(f"{rule}; got {value!r}")


def connect(
    target: Any = None,
    *,
    token: str | None = None,
    tls: TLS | None = None,
    timeout: float | None = 30,
    lease: float = 600,
    failure_timeout: float = 10,
    transport: Literal["auto", "tcp", "grpc"] = "auto",
    route: Literal["auto", "direct", "relay"] = "auto",
    synchronous: bool = False,
    job: str | None = None,
    task: int | None = None,
    cpus: int = 1,
) -> Context:
    """Opens a context on a cluster, and makes it the default in every thread.

    `target` is a `LocalCluster`, anything that `ServerDef.parse` takes, a coordinator's "host:port", or None
    to find one in the environment. `timeout` bounds the wait for its workers. They keep this context's tensors
    through `lease` seconds of silence, and one that is silent for `failure_timeout` is declared dead.
    `transport` "tcp" turns shared memory off, and "grpc" all direct lanes. `route` "relay" sends everything
    through the standalone coordinator, and "direct" nothing. `synchronous` waits for each op. With `job` and
    `task` this process is that task of the cluster, and hosts its worker. `cpus` is the number of local devices.
    """
    context = Context(
        cpus=cpus,
        token=target._token if token is None and isinstance(target, ManagedCluster) else token,
        tls=tls,
        timeout=timeout,
        lease=lease,
        failure_timeout=failure_timeout,
        transport=transport,
        route=route,
        synchronous=synchronous,
    )
    try:
        context._attach(target, job, task)
    except BaseException:
        context._close(wait=False)
        raise
    return context
