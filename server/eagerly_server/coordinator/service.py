"""The standalone coordinator: `Coordinator` behind a port, with a watcher, the relay and coordination."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Mapping

import grpc

from eagerly_core.errors import CancelledError, EagerlyError, InvalidArgumentError, UnavailableError, to_status
from eagerly_core.names import full_task_name, parse_task, task_name
from eagerly_core.server_def import ServerDef
from eagerly_core.transport.addresses import is_loopback, is_wildcard, join_address, split_address
from eagerly_core.transport.rpc import Server, Stub
from eagerly_core.transport.security import Security
from eagerly_protos.v1 import coordinator_pb2 as pb
from eagerly_server import keys
from eagerly_server.coordinator.coordinator import PROBE_SECONDS, Coordinator, absence
from eagerly_server.coordinator.membership import FAILURE_SECONDS, Member, Membership, View
from eagerly_server.coordinator.relay import add_relay
from eagerly_server.coordinator.remote import COORDINATOR, REPLY_SECONDS
from eagerly_server.coordinator.routes import caller_host, is_own_address, own_host_towards

# Longer than a worker's pause between two Joins.
SETTLE_SECONDS = 1.5
_WATCH_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_LONGEST_CALL = 3600.0

_log = logging.getLogger("eagerly.coordinator")


class StandaloneCoordinator:
    """It holds its port from construction. Services may be added to `server` before `start`.

    For `settle_seconds` after the start it gives out no views and no new names, so that the workers of an
    earlier coordinator at this address are back first.
    """

    def __init__(
        self,
        listen: str,
        security: Security,
        server_def: ServerDef | None = None,
        *,
        insecure: bool = False,
        failure_seconds: float = FAILURE_SECONDS,
        settle_seconds: float = SETTLE_SECONDS,
        state_dir: str | None = None,
    ) -> None:
        self.server = Server(listen, security, insecure)
        self.address = self.server.address
        self._settled_at = time.monotonic() + settle_seconds
        self.coordinator = Coordinator(security, Membership(failure_seconds, self._settled_at))
        if server_def is not None:
            self.coordinator.expect(server_def)
        self._stopping = threading.Event()
        self._look_now = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="eagerly-watcher", daemon=True)
        self._stranded: set[Member] = set()  # Already logged.
        self._keys = keys.add_to(self.server, state_dir)
        add_relay(self.server, security, self._member_address)
        self.server.add(
            COORDINATOR,
            {
                "GetView": self._get_view,
                "Apply": self._apply,
                "CheckAlive": self._check_alive,
                "Describe": lambda request, call: self.describe(),
                "Join": self._join,
                "Leave": self._leave,
            },
        )

    def start(self) -> None:
        self.server.start()
        self._watcher.start()

    def stop(self) -> None:
        self._stopping.set()
        self._look_now.set()
        self._keys.stop()
        self.coordinator.close()
        self.server.stop(grace=0.2)
        self._watcher.join()

    def describe(self) -> pb.Description:
        number, seats = self.coordinator.seats()
        tasks = (
            pb.TaskDescription(
                member=_message(seat.member(task)), state=seat.state, listed=seat.listed, status=seat.status
            )
            for task, seat in seats.items()
            if seat.listed or seat.state != "left"
        )
        return pb.Description(view=number, tasks=tasks, dismissed=map(_message, self.coordinator.dismissed()))

    def _watch(self) -> None:
        idle: dict[str, Stub] = {}
        logged: Mapping[str, tuple[str, str, int]] = {}
        with contextlib.suppress(CancelledError):
            while not self._stopping.is_set():
                self._look_now.clear()
                self.coordinator.refresh(PROBE_SECONDS / 2, idle=idle)
                seats = self.coordinator.seats()[1]
                states = {task: (seat.address, seat.state, seat.status.incarnation) for task, seat in seats.items()}
                for task, (address, state, _) in sorted(states.items() - logged.items()):
                    level = logging.WARNING if state == "dead" else logging.INFO
                    fields = {"task": task, "address": address, "state": state}
                    _log.log(level, "%s at %s: %s", task, address, state, extra=fields)
                logged = states
                self._stopping.wait(_RETRY_SECONDS)
                self._look_now.wait(_WATCH_SECONDS - _RETRY_SECONDS)
        for stub in idle.values():
            stub.close()

    def _settle(self, longest: float) -> None:
        if self._stopping.wait(min(self._settled_at - time.monotonic(), longest)):
            raise CancelledError("the coordinator is stopping")

    def _get_view(self, request: pb.GetViewRequest, call: grpc.ServicerContext) -> pb.ViewResponse:
        timeout = _time_to_wait(call)
        deadline = time.monotonic() + timeout

        def find() -> View:
            self._settle(timeout)
            if time.monotonic() < self._settled_at and not (request.complete and self._has_listed_tasks()):
                raise UnavailableError("the coordinator has just started, and its workers are still joining")
            while True:
                left = deadline - time.monotonic()
                patience = min(left, PROBE_SECONDS) if request.complete else left
                view, answers = self.coordinator.refresh(patience, lambda: not call.is_active())
                seats = self.coordinator.seats()[1]
                # A busy task is waited for too: a client that got no answer from it would take the relay.
                silent = {address for address, answer in answers.items() if isinstance(answer, EagerlyError)}
                absent = {
                    task: seat.address
                    for task, seat in seats.items()
                    if seat.listed and (task not in view.members or seat.address in silent)
                }
                if not (request.complete and absent):
                    return view
                if time.monotonic() + _RETRY_SECONDS >= deadline:
                    raise absence(absent, answers, timeout)
                self._stopping.wait(_RETRY_SECONDS)

        return self._respond(find, call)

    def _has_listed_tasks(self) -> bool:
        return any(seat.listed for seat in self.coordinator.seats()[1].values())

    def _apply(self, request: pb.ApplyRequest, call: grpc.ServicerContext) -> pb.ViewResponse:
        def apply() -> View:
            server_def = ServerDef.parse(request.server_def)
            return self.coordinator.apply(server_def, _time_to_wait(call), lambda: not call.is_active())

        return self._respond(apply, call)

    def _respond(self, find: Callable[[], View], call: grpc.ServicerContext) -> pb.ViewResponse:
        try:
            found = find()
            view = self.coordinator.for_peers(found, caller_host(call.peer()))
        except CancelledError:
            raise UnavailableError("the coordinator is stopping") from None
        except EagerlyError as error:
            return pb.ViewResponse(error=to_status(error))
        stranded = {member for task, member in found.members.items() if task not in view.members}
        for member in stranded - self._stranded:
            _log.warning("%s is left out: other machines cannot reach %s", member.task, member.address)
        self._stranded = stranded
        return pb.ViewResponse(number=view.number, members=map(_message, view.members.values()))

    def _check_alive(self, request: pb.CheckAliveRequest, call: grpc.ServicerContext) -> pb.CheckAliveResponse:
        task = full_task_name(request.task)
        if task not in self.coordinator.seats()[1]:
            self._settle(_time_to_wait(call))
        known = task in self.coordinator.seats()[1]
        return pb.CheckAliveResponse(alive=known and self.coordinator.check_alive(task, _time_to_wait(call)))

    def _join(self, request: pb.JoinRequest, call: grpc.ServicerContext) -> pb.JoinResponse:
        job, index = parse_task(task_name(request.job, request.index))
        host, port = split_address(request.address)
        caller = caller_host(call.peer())
        if is_loopback(host) and own_host_towards([caller]):
            raise InvalidArgumentError(
                f"the coordinator, on another machine, cannot reach {request.address}; use --listen 0.0.0.0:{port}"
            )
        address = join_address(caller if is_wildcard(host) else host, port)
        wanted = index if request.HasField("index") else None
        task = self.coordinator.join(address, request.incarnation, job, wanted, request.insist, request.waited_seconds)
        if not task:
            self._look_now.set()
        return pb.JoinResponse(task=task)

    def _leave(self, request: pb.LeaveRequest, call: grpc.ServicerContext) -> pb.LeaveResponse:
        self.coordinator.leave(request.incarnation)
        return pb.LeaveResponse()

    def _member_address(self, named: str) -> str | None:
        """Only ever the address of a task: the relay never dials what a client wrote."""
        if (address := self._seat_at(named)) is None:
            self._settle(SETTLE_SECONDS)
        return address or self._seat_at(named)

    def _seat_at(self, named: str) -> str | None:
        seats = self.coordinator.seats()[1]
        if any(seat.address == named for seat in seats.values()):
            return named
        # Other machines know a member on loopback by one of this machine's own addresses.
        host, port = split_address(named)
        for seat in seats.values():
            own_host, own_port = split_address(seat.address)
            if is_loopback(own_host) and own_port == port and is_own_address(host):
                return seat.address
        return None


def _time_to_wait(call: grpc.ServicerContext) -> float:
    return max(0.0, min(call.time_remaining() - REPLY_SECONDS, _LONGEST_CALL))


def _message(member: Member) -> pb.Member:
    return pb.Member(**dataclasses.asdict(member))
