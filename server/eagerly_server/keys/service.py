"""The gRPC shell: one lock, the clock, and waits that are short and few. It has no thread of its own."""

import functools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from eagerly_core.errors import AbortedError, EagerlyError, ResourceExhaustedError
from eagerly_core.names import full_task_name
from eagerly_core.transport.rpc import Server
from eagerly_protos.v1 import coordination_pb2 as pb
from eagerly_protos.v1.worker_pb2 import Status
from eagerly_server.keys.agents import Agents
from eagerly_server.keys.barriers import Barriers
from eagerly_server.keys.disk import Disk
from eagerly_server.keys.store import Keys

COORDINATION = pb.DESCRIPTOR.services_by_name["Coordination"]
LONGEST_WAIT = 5.0
# Each wait holds one of the server's threads, which links need too.
MAX_WAITERS = 1024
MAX_ATTENDING = 1024
_TICK_SECONDS = 0.05

_log = logging.getLogger("eagerly.coordinator")

T = TypeVar("T")
_Call = grpc.ServicerContext


class CoordinationService:
    """Each method that is named like one of the service's runs under the lock."""

    def __init__(self, server: Server, state_dir: str | None = None) -> None:
        self._disk = None if state_dir is None else Disk(state_dir)
        self._keys = Keys(self._disk)
        self._agents = Agents()
        self._barriers = Barriers(self._agents)
        self._changed = threading.Condition()
        self._waiters = 0
        self._ticked = 0.0
        self._stopped = False
        self._attending: dict[int, threading.Event] = {}  # By client. The event ends its call.
        self._kept_job = self._disk.job() if self._disk else None
        # The dead are the clients whose call ended before they had left.
        self._generation, dead = self._kept_job or (secrets.randbits(64), set())
        self._dead = set(dead)
        names = set(COORDINATION.methods_by_name) - {"Attend"}
        handlers = {name: functools.partial(self._serve, getattr(self, name)) for name in names}
        server.add(COORDINATION, {**handlers, "Attend": self._attend})

    def stop(self) -> None:
        """Ends every wait with ABORTED. Call it before the server stops, so that they hear why."""
        with self._changed:
            self._stopped = True
            for ended in self._attending.values():
                ended.set()
            if self._disk:
                self._disk.close()
            self._changed.notify_all()

    def _keep_job(self) -> None:
        """The dead are kept only once their job has ended: a restart cannot tell whether the others still live."""
        job = (self._generation, set() if self._attending else set(self._dead))
        if self._disk and not self._stopped and job != self._kept_job:
            try:
                self._disk.put_job(*job)
                self._kept_job = job
            except EagerlyError as error:  # Barriers and reads need no disk, so they go on.
                _log.warning("%s", error)

    def _serve(self, method: Callable[[Any, _Call], Any], request: Any, call: _Call) -> Any:
        with self._changed:
            self._check_running()
            self._tick()
            response = method(request, call)
            return pb.CoordinationDone() if response is None else response

    def _check_running(self) -> None:
        if self._stopped:
            raise AbortedError("the coordination service is stopping")

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked >= _TICK_SECONDS:
            self._ticked = now
            self._agents.tick(now)
            self._barriers.tick(now)

    def _wait(self, find: Callable[[], T | None], seconds: float, call: _Call) -> T | None:
        """What time alone brings about is seen at the next tick; a caller's change wakes the waiters at once."""
        deadline = time.monotonic() + min(seconds, LONGEST_WAIT)
        while (found := find()) is None and (left := deadline - time.monotonic()) > 0 and call.is_active():
            # Only after `find`: the host may stop the moment that it has passed the last barrier itself.
            self._check_running()
            if self._waiters >= MAX_WAITERS:
                raise ResourceExhaustedError(f"at most {MAX_WAITERS} calls may wait on the coordination service")
            self._waiters += 1
            # A crowd takes turns to tick, so that its cost does not grow with its size.
            self._changed.wait(min(left, _TICK_SECONDS * max(1, self._waiters / 32)))
            self._waiters -= 1
            self._tick()
        return found

    def _attend(self, request: pb.Agent, call: _Call) -> Iterator[pb.Generation]:
        client, ended = request.incarnation, threading.Event()

        def end() -> None:
            with self._changed:
                if self._attending.get(client) is ended:
                    del self._attending[client]
                    self._dead.add(client)
                    self._keep_job()
            ended.set()

        with self._changed:
            self._check_running()
            if not self._attending and client not in self._dead:
                self._begin_afresh()
            self._dead.discard(client)
            if len(self._attending) < MAX_ATTENDING:
                self._attending[client] = ended
            else:
                ended.set()
            self._keep_job()
        if not call.add_callback(end):
            end()
        yield pb.Generation(number=self._generation)
        ended.wait()

    def _begin_afresh(self) -> None:
        """No client lives, so a new one starts another job. Nothing of those that died may reach it."""
        self._keys.forget(self._dead)
        if self._dead:
            self._agents.forget(self._dead)
            self._barriers = Barriers(self._agents)
            self._dead.clear()
            self._generation = secrets.randbits(64)

    def Leave(self, request: pb.Agent, call: _Call) -> None:
        self._dead.discard(request.incarnation)
        if (ended := self._attending.pop(request.incarnation, None)) is not None:
            ended.set()
        self._keep_job()

    def Set(self, request: pb.SetRequest, call: _Call) -> None:
        self._keys.set(request.entry.key, request.entry.value, request.entry.text, request.overwrite, request.client)
        self._changed.notify_all()

    def Get(self, request: pb.KeyRequest, call: _Call) -> pb.Entries:
        entry = self._wait(lambda: self._keys.get(request.key), request.wait_seconds, call)
        return pb.Entries(entries=[] if entry is None else [entry])

    def List(self, request: pb.KeyRequest, call: _Call) -> pb.Entries:
        return pb.Entries(entries=self._keys.list(request.key))

    def Delete(self, request: pb.KeyRequest, call: _Call) -> None:
        self._keys.delete(request.key)

    def Increment(self, request: pb.IncrementRequest, call: _Call) -> pb.IncrementResponse:
        self._changed.notify_all()
        return pb.IncrementResponse(value=self._keys.increment(request.key, request.amount, request.client))

    def Register(self, request: pb.RegisterRequest, call: _Call) -> pb.Cursor:
        task, timeout = full_task_name(request.agent.task), request.heartbeat_timeout_seconds
        self._agents.register(task, request.agent.incarnation, request.devices, timeout, time.monotonic())
        return pb.Cursor(position=self._agents.start())

    def Heartbeat(self, request: pb.Agent, call: _Call) -> Status:
        return self._agents.heartbeat(request.task, request.incarnation, time.monotonic()) or Status()

    def ReportError(self, request: pb.ReportErrorRequest, call: _Call) -> None:
        self._agents.report(request.agent.task, request.agent.incarnation, request.error)
        self._barriers.tick(time.monotonic())
        self._changed.notify_all()

    def Unregister(self, request: pb.Agent, call: _Call) -> None:
        self._agents.unregister(request.task, request.incarnation)

    def GetAgents(self, request: pb.GetAgentsRequest, call: _Call) -> pb.AgentStates:
        return pb.AgentStates(agents={task: agent.state() for task, agent in self._agents.by_task.items()})

    def NextError(self, request: pb.NextErrorRequest, call: _Call) -> pb.NextErrorResponse:
        after = request.after.position if request.HasField("after") else self._agents.start()
        position, error = self._wait(lambda: self._agents.error_after(after), request.wait_seconds, call) or (
            after,
            None,
        )
        return pb.NextErrorResponse(cursor=pb.Cursor(position=position), error=error)

    def Arrive(self, request: pb.ArriveRequest, call: _Call) -> pb.ArriveResponse:
        self._barriers.arrive(request, time.monotonic())
        collect = functools.partial(self._barriers.collect, request.ticket)
        if (outcome := collect(time.monotonic())) is not None:
            self._changed.notify_all()
            return outcome
        renewable = False

        def withdraw() -> None:
            with self._changed:
                if not renewable:
                    self._barriers.withdraw(request.ticket)

        # This runs as soon as the call ends, so a caller that has gone is not counted by one that comes next.
        if not call.add_callback(withdraw):
            withdraw()
        outcome = self._wait(lambda: collect(time.monotonic()), request.wait_seconds, call)
        renewable = call.is_active()
        return outcome or pb.ArriveResponse()

    def CancelBarrier(self, request: pb.CancelBarrierRequest, call: _Call) -> None:
        self._barriers.cancel(request.name, time.monotonic())
        self._changed.notify_all()


def add_to(server: Server, state_dir: str | None = None) -> CoordinationService:
    return CoordinationService(server, state_dir)
