"""Barriers, as a function of arrivals, the agents' states and the time.

A caller that is interrupted or killed while it waits no longer counts. A machine that dies closes no connection, so
once all have come, those who have waited for long must show again that they live. A barrier fails in these ways:

- The first caller's timeout passes: DeadlineExceededError, also for those who come in the next 60 s. A caller that
  already got the error starts a new round.
- It is cancelled: CancelledError, also for the next 10 minutes. One at which nobody waits cannot be cancelled.
- Callers disagree on `size` or `tasks`: InvalidArgumentError. Later callers start a new round.
- One of its tasks has failed: InternalError, until that task resets or is replaced.
- The service stops: AbortedError.
"""

import math
import reprlib
from dataclasses import dataclass, field

from eagerly_core.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    EagerlyError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    to_status,
)
from eagerly_protos.v1.coordination_pb2 import AgentStates, ArriveRequest, ArriveResponse
from eagerly_server.keys.agents import Agents
from eagerly_server.keys.store import MAX_KEY_BYTES, check_size

TICKET_SECONDS = 15.0
_FRESH_SECONDS = 2.0  # A caller that was heard this shortly before the last one came is taken to live.
MAX_TICKETS = 10_000
MAX_FAILURES = 10_000
# How long those who come late to a failed barrier get its error.
EXPIRED_SECONDS = 60.0
CANCELLED_SECONDS = 600.0

_Key = tuple[int, str]  # The kind and the name.
_METHODS: dict[int, str] = {ArriveRequest.ALL_TASKS: "wait_for_all", ArriveRequest.ALIVE_TASKS: "alive_tasks"}


@dataclass
class _Ticket:
    key: _Key
    caller: str
    expires: float
    heard: float
    outcome: ArriveResponse | None = None


@dataclass
class _Round:
    size: int
    tasks: frozenset[str]
    timeout: float
    deadline: float
    arrived: dict[str, _Ticket] = field(default_factory=dict)
    # Once all have come: only callers that have been heard since this time count.
    roll_call: float = -math.inf


@dataclass
class _Failure:
    outcome: ArriveResponse
    until: float
    # A caller that comes again, knowing of the failure, starts a new round. None: nobody can.
    told: set[str] | None
    callers: int = 0  # It is forgotten once this many have been told.


def _label(key: _Key) -> str:
    return _METHODS.get(key[0], f"the barrier {key[1]!r}")


def _failed(error: EagerlyError) -> ArriveResponse:
    return ArriveResponse(error=to_status(error))


class Barriers:
    """Invariant: a ticket has no outcome exactly while it is among an open round's arrivals."""

    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._rounds: dict[_Key, _Round] = {}
        self._tickets: dict[int, _Ticket] = {}
        self._failures: dict[_Key, _Failure] = {}

    def arrive(self, request: ArriveRequest, now: float) -> None:
        key, tasks = (request.kind, request.name), frozenset(request.tasks)
        if (known := self._tickets.get(request.ticket)) is not None:
            known.heard = now
            if known.outcome is None and self._rounds[known.key].roll_call > -math.inf:
                self._decide(known.key, now)
            return
        if request.renewal:
            raise AbortedError(f"{_label(key)} has lost this caller: it was silent, or the service has restarted")
        self._check(request)
        ticket = self._tickets[request.ticket] = _Ticket(key, request.caller, now + TICKET_SECONDS, now)
        if (failure := self._failures.get(key)) and now < failure.until and ticket.caller not in (failure.told or ()):
            if failure.told is not None:
                failure.told.add(ticket.caller)
                if len(failure.told) >= failure.callers:
                    del self._failures[key]
            ticket.outcome = failure.outcome
            return
        self._failures.pop(key, None)
        new = _Round(request.size, tasks, request.timeout_seconds, now + request.timeout_seconds)
        current = self._rounds.setdefault(key, new)
        if earlier := current.arrived.get(ticket.caller):
            earlier.outcome = _failed(AbortedError(f"{ticket.caller} has come to {_label(key)} a second time"))
        current.arrived[ticket.caller] = ticket
        if (current.size, current.tasks) != (new.size, new.tasks):
            first, second = (f"size={each.size}" if each.size else sorted(each.tasks) for each in (current, new))
            self._end(
                key, _failed(InvalidArgumentError(f"the callers of {_label(key)} disagree: {first} and {second}"))
            )
        else:
            self._decide(key, now)

    def _check(self, request: ArriveRequest) -> None:
        check_size("a barrier's name", len(request.name.encode()), MAX_KEY_BYTES)
        check_size("a caller's name", len(request.caller.encode()), MAX_KEY_BYTES)
        if bool(request.size) == bool(request.tasks) or not request.timeout_seconds >= 0:
            raise InvalidArgumentError("a barrier needs a timeout, and either a size or tasks")
        if request.tasks and request.caller not in request.tasks:
            raise InvalidArgumentError(f"{request.caller} is not among the tasks {reprlib.repr(list(request.tasks))}")
        if len(self._tickets) >= MAX_TICKETS:
            raise ResourceExhaustedError(f"at most {MAX_TICKETS} callers may wait at barriers")

    def collect(self, ticket: int, now: float) -> ArriveResponse | None:
        """The outcome, once, or an empty response if the caller should come again. Asking renews the ticket."""
        found = self._tickets.get(ticket)
        if found is None:
            return _failed(CancelledError("the arrival was withdrawn"))
        found.expires = now + TICKET_SECONDS
        if found.outcome is not None:
            return self._tickets.pop(ticket).outcome
        return ArriveResponse() if found.heard < self._rounds[found.key].roll_call else None

    def withdraw(self, ticket: int) -> None:
        found = self._tickets.pop(ticket, None)
        if found is not None and found.outcome is None:
            arrived = self._rounds[found.key].arrived
            del arrived[found.caller]
            if not arrived:
                del self._rounds[found.key]

    def cancel(self, name: str, now: float) -> None:
        key = (ArriveRequest.BARRIER, name)
        if key not in self._rounds:
            raise FailedPreconditionError(f"{_label(key)} is not under way, so it cannot be cancelled")
        outcome = _failed(CancelledError(f"{_label(key)} was cancelled"))
        self._remember(key, _Failure(outcome, now + CANCELLED_SECONDS, None))

    def tick(self, now: float) -> None:
        for ticket in [ticket for ticket, found in self._tickets.items() if found.expires <= now]:
            self.withdraw(ticket)
        for key in list(self._rounds):
            self._decide(key, now)

    def _decide(self, key: _Key, now: float) -> None:
        current, agents = self._rounds[key], self._agents.by_task
        connected = {task for task in current.tasks if task in agents and agents[task].error is None}
        needed = connected if key[0] == ArriveRequest.ALIVE_TASKS else set(current.tasks)
        for task in sorted((needed & agents.keys()) - connected):
            cause = agents[task].state().error.message
            return self._end(
                key, _failed(InternalError(f"{_label(key)} has a failed member, {task}: {cause}", task=task))
            )
        if needed - current.arrived.keys() or len(current.arrived) < current.size:
            current.roll_call = -math.inf
        elif current.roll_call == -math.inf:
            current.roll_call = now - _FRESH_SECONDS
        present = [caller for caller, ticket in current.arrived.items() if ticket.heard >= current.roll_call]
        missing = needed.difference(present)
        if not missing and len(present) >= current.size:
            released = AgentStates(agents={task: agents[task].state() for task in connected})
            for caller in present[: current.size] or list(current.arrived):
                current.arrived.pop(caller).outcome = ArriveResponse(released=released)
            current.roll_call, current.deadline = -math.inf, now + current.timeout
            if not current.arrived:
                del self._rounds[key]
        elif now >= current.deadline:
            lack = f"{len(present)} of {current.size} came" if current.size else f"missing {', '.join(sorted(missing))}"
            outcome = _failed(DeadlineExceededError(f"{_label(key)} timed out after {current.timeout:g} s: {lack}"))
            self._remember(
                key, _Failure(outcome, now + EXPIRED_SECONDS, set(current.arrived), current.size or len(current.tasks))
            )

    def _remember(self, key: _Key, failure: _Failure) -> None:
        if len(self._failures) >= MAX_FAILURES:
            del self._failures[next(iter(self._failures))]
        self._failures[key] = failure
        self._end(key, failure.outcome)

    def _end(self, key: _Key, outcome: ArriveResponse) -> None:
        for ticket in self._rounds.pop(key).arrived.values():
            ticket.outcome = outcome
