"""Applies ServerDefs, and finds out which tasks run. This is the I/O around `Membership`."""

import copy
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from eagerly_core.errors import (
    DeadlineExceededError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    UnimplementedError,
)
from eagerly_core.names import LOCAL_TASK, full_task_name, parse_task
from eagerly_core.server_def import ServerDef
from eagerly_core.transport.addresses import is_loopback, join_address, split_address
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.pulse import process_runs
from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import CommitRequest, WorkerStatus
from eagerly_server.coordinator.calls import MOST_IN_FLIGHT, call_all, cause, seconds
from eagerly_server.coordinator.membership import Member, Membership, Seat, View
from eagerly_server.coordinator.prober import Prober
from eagerly_server.coordinator.routes import own_host_towards

PROBE_SECONDS = 5.0
_HANDSHAKE_SECONDS = 0.25

Cancelled = Callable[[], bool]


def _never() -> bool:
    return False


class Coordinator:
    """Thread-safe. The lock guards the membership, and is never held during a call."""

    def __init__(self, security: Security, membership: Membership | None = None) -> None:
        self._security = security
        self._membership = membership or Membership()
        self._prober = Prober(security)
        self._lock = threading.Lock()
        self._closed = False

    def apply(self, server_def: ServerDef, timeout: float | None, cancelled: Cancelled = _never) -> View:
        """Makes `server_def` the cluster once all its tasks answer. On any error the old one stays."""
        tasks = server_def.tasks
        if LOCAL_TASK in tasks and server_def.job != "localhost":
            raise InvalidArgumentError("the job name 'localhost' stands for the client itself; choose another")
        answers = self._probe(tasks.values(), seconds(timeout), cancelled, insist=True)
        _require_all(tasks, answers, seconds(timeout))
        members = {task: Seat(at, True, status=answers[at]).member(task) for task, at in tasks.items()}
        if stranded := members.keys() - self._routable(members).keys():
            named = ", ".join(f"{task} at {tasks[task]}" for task in sorted(stranded, key=parse_task))
            raise InvalidArgumentError(
                f"the tasks on other machines cannot reach {named}; have it listen on an address that they can"
            )
        with self._lock:
            self._membership.listed(tasks, answers, time.monotonic())
            view = self._membership.view
        self._commit(view.number, members.values())
        return self.for_peers(view)

    def expect(self, server_def: ServerDef) -> None:
        """Makes `server_def` the cluster without asking anyone. Its tasks become members as they answer."""
        with self._lock:
            self._membership.listed(server_def.tasks, {}, time.monotonic())

    def live(self, timeout: float | None, cancelled: Cancelled = _never) -> View:
        """The tasks that answer now, or are busy. It waits only for silent ones, not for those that refuse."""
        return self.for_peers(self.refresh(seconds(timeout), cancelled)[0])

    def refresh(
        self, timeout: float, cancelled: Cancelled = _never, idle: dict[str, Stub] | None = None
    ) -> tuple[View, dict[str, Any]]:
        """Asks every task. Returns those that answered or are busy, and the answer or error of each address."""
        with self._lock:
            asked, addresses = time.monotonic(), set(self._membership.watched().values())
        answers = self._probe(addresses, timeout, cancelled, idle=idle)
        for address in (idle or {}).keys() - addresses:
            assert idle is not None
            idle.pop(address).close()
        evidence = {address: _evidence(answer) for address, answer in answers.items()}
        known = {seat.address: seat.status for seat in self.seats()[1].values() if seat.state == "alive"}
        for address in self._busy([address for address in known if evidence.get(address) == "silent"]):
            evidence[address] = known[address]
        with self._lock:
            before = self._membership.view
            self._membership.probed(evidence, asked)
            view = self._membership.view
        self._commit(view.number, set(view.members.values()) - set(before.members.values()))
        alive = {task: each for task, each in view.members.items() if not isinstance(evidence.get(each.address), str)}
        return View(view.number, alive), answers

    def check_alive(self, task: str, timeout: float = PROBE_SECONDS) -> bool:
        """Whether a worker answers, or is busy, at the task's address, whatever its incarnation."""
        name = full_task_name(task)
        with self._lock:
            known = {each: seat.address for each, seat in self._membership.seats.items()}
        if name not in known:
            raise InvalidArgumentError(f"{name} is not in the cluster, whose tasks are {', '.join(known) or 'none'}")
        evidence = _evidence(self._probe([known[name]], timeout)[known[name]])
        return bool(self._busy([known[name]])) if evidence == "silent" else isinstance(evidence, WorkerStatus)

    def join(self, address: str, incarnation: int, job: str, index: int | None, insist: bool, waited: float) -> str:
        """The worker's name, or "" if it must ask again. Only a worker that answers at `address` gets one."""
        with self._lock:
            if task := self._membership.task_of(incarnation):
                return task
        asked = time.monotonic()
        status = self._probe([address], PROBE_SECONDS / 2)[address]
        if isinstance(status, EagerlyError) or status.incarnation != incarnation:
            why = cause(status) if isinstance(status, EagerlyError) else "another worker answers there"
            raise FailedPreconditionError(
                f"the coordinator cannot reach this worker at {address} ({why}); check --listen and --advertise"
            )
        with self._lock:
            task = self._membership.joined(address, status, job, index, insist, waited, asked)
            view = self._membership.view
        if task:
            self._commit(view.number, [view.members[task]])
        return task or ""

    def leave(self, incarnation: int) -> None:
        with self._lock:
            self._membership.left(incarnation)

    def seats(self) -> tuple[int, dict[str, Seat]]:
        """The view number, and every task as last seen."""
        with self._lock:
            seats = self._membership.seats
            return self._membership.view.number, {
                task: copy.copy(seats[task]) for task in sorted(seats, key=parse_task)
            }

    def dismissed(self) -> list[Member]:
        with self._lock:
            return list(self._membership.dismissed)

    def for_peers(self, view: View, caller: str | None = None) -> View:
        """The view with addresses that its members, and a client on the host `caller`, can use."""
        return View(view.number, self._routable(view.members, caller))

    def close(self) -> None:
        """Ends every wait. Connections last only as long as a call, so there is nothing else to free."""
        self._closed = True

    def _routable(self, members: Mapping[str, Member], caller: str | None = None) -> dict[str, Member]:
        """Replaces loopback addresses once another machine takes part.

        A worker that listens on loopback alone is left out if a member would need to reach it. A client need
        not: it can go through the relay. No member needs to reach a stock server.
        """
        places = {task: split_address(member.address) for task, member in members.items() if not member.is_stock}
        ports = {task: port for task, (host, port) in places.items() if is_loopback(host)}
        if not ports:
            return dict(members)
        for_members = own_host_towards(host for host, _ in places.values())
        own = for_members or own_host_towards([caller] if caller else [])
        if own is None:
            return dict(members)
        answers = self._probe({join_address(own, port) for port in ports.values()}, PROBE_SECONDS / 2)
        routable = dict(members)
        for task, port in ports.items():
            answer = answers[alias := join_address(own, port)]
            if isinstance(answer, WorkerStatus) and answer.incarnation == members[task].incarnation:
                routable[task] = dataclasses.replace(members[task], address=alias)
            elif for_members:
                del routable[task]
        return routable

    def _probe(
        self, addresses: Iterable[str], timeout: float, cancelled: Cancelled = _never, **options: Any
    ) -> dict[str, Any]:
        return self._prober.probe(addresses, timeout, lambda: self._closed or cancelled(), **options)

    def _busy(self, silent: list[str]) -> list[str]:
        """Those whose process runs, and is silent only because a kernel holds Python's lock."""
        with ThreadPoolExecutor(MOST_IN_FLIGHT, "eagerly-handshake") as threads:
            runs = threads.map(lambda address: process_runs(address, self._security, _HANDSHAKE_SECONDS), silent)
            return list(itertools.compress(silent, runs))

    def _commit(self, number: int, members: Iterable[Member]) -> None:
        """Tells workers their names. One that fails now has failed as a task, and its links will say so."""
        requests = {
            each.address: CommitRequest(incarnation=each.incarnation, task=each.task, view=number)
            for each in members
            if not each.is_stock
        }
        call_all(WORKER_SERVICE, "Commit", requests, self._security, PROBE_SECONDS, lambda: self._closed)


def _evidence(answer: WorkerStatus | EagerlyError) -> WorkerStatus | Literal["refused", "silent"]:
    if isinstance(answer, WorkerStatus):
        return answer
    return "silent" if isinstance(answer, DeadlineExceededError) else "refused"


def absence(tasks: Mapping[str, str], answers: Mapping[str, Any], timeout: float) -> UnavailableError:
    """The error that names every one of `tasks`, and why it is absent."""
    causes = {at: cause(answer) for at, answer in answers.items() if isinstance(answer, EagerlyError)}
    named = "; ".join(f"{task} at {at} ({causes.get(at, 'not a member')})" for task, at in tasks.items())
    count = "1 task" if len(tasks) == 1 else f"{len(tasks)} tasks"
    return UnavailableError(f"{count} did not answer within {timeout:.3g} s: {named}", task=next(iter(tasks)))


def _require_all(tasks: Mapping[str, str], answers: Mapping[str, Any], timeout: float) -> None:
    names: dict[int, str] = {}
    for task, address in tasks.items():
        answer = answers.get(address)
        if isinstance(answer, UnimplementedError):
            raise UnimplementedError(
                f"{address}, given for {task}, is not an eagerly worker or a TensorFlow server", task=task
            )
        if isinstance(answer, EagerlyError) and not isinstance(answer, UnavailableError | DeadlineExceededError):
            raise type(answer)(f"{task} at {address}: {answer.message.removeprefix(f'{address}: ')}", task=task)
        if isinstance(answer, WorkerStatus) and (other := names.setdefault(answer.incarnation, task)) != task:
            raise InvalidArgumentError(f"{other} at {tasks[other]} and {task} at {address} are the same worker")
    if absent := {task: at for task, at in tasks.items() if not isinstance(answers[at], WorkerStatus)}:
        raise absence(absent, answers, timeout)
