"""How members in different contexts find each other: each announces its call to the tasks that may be members.

A context's announcements arrive in order, so the oldest that still stands from each makes up the next
collective. One that is withdrawn leaves no trace, which keeps members in step after a timeout. A context
that was closed cannot withdraw, so members go on only when each has confirmed that it sees the same calls.

A dead client's context lives on for its lease, with its calls standing. So members that have not met before count
each other only after an exchange of greetings, and a member greets only once its own client has answered a ping.
Members that have met say farewell to each other when their clients go.
"""

import collections
import json
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.errors import AbortedError, DeadlineExceededError, EagerlyError, UnavailableError
from eagerly_core.runtime import Runtime, Watch

# A wait looks at one task's health at a time, and turns to the next this often.
_WATCH_SECONDS = 0.05
# Members that disagree on who they are cannot know how many more will come. They wait this long.
_STRAGGLER_SECONDS = 1.0
# Confirms any calls. It comes from a member that has failed, so that none waits for it.
_ANY = ["any"]
_MOST_SESSIONS = 256  # For each task, whose worker holds no more contexts than this.


class Arrival(NamedTuple):
    task: str
    # Random: one for the context, and one for this call. The member's data travels under the second.
    session: str
    ticket: str
    rank: int
    size: int
    # What the member brings, as JSON. None withdraws the ticket, or with no ticket is a farewell.
    content: Any
    # How many calls it has given up, and not repeated, since it last met the others.
    skipped: int
    # Set in later messages about a ticket: the tickets that this member has greeted,
    greets: Sequence[str] = ()
    # and those that it takes the collective to be.
    confirms: list[str] | None = None


class Roster:
    """The announcements that stand under one key. A worker's contexts share it, as they do the mailbox."""

    def __init__(self) -> None:
        self.latest_ticket = ""  # Of the last call that was made on this worker.
        self.listening = threading.Lock()  # Held from taking a message until it is heard, which keeps their order.
        self.gone: dict[str, str] = {}  # For each task, the last session that said farewell.
        self._changing = threading.Lock()
        self._standing: dict[str, dict[str, list[Arrival]]] = collections.defaultdict(dict)  # By task and session.

    def hear(self, arrival: Arrival) -> None:
        with self._changing:
            if not arrival.ticket:
                self.gone[arrival.task] = arrival.session
            elif arrival.content is not None and self.gone.get(arrival.task) == arrival.session:
                del self.gone[arrival.task]
            sessions = self._standing[arrival.task]
            standing = sessions.setdefault(arrival.session, [])
            if arrival.content is None:
                standing[:] = [old for old in standing if old.ticket != arrival.ticket]
            elif arrival.greets or arrival.confirms:
                standing[:] = [arrival if old.ticket == arrival.ticket else old for old in standing]
            else:
                standing.append(arrival)
            if not standing:
                del sessions[arrival.session]
            elif len(sessions) > _MOST_SESSIONS:
                del sessions[next(iter(sessions))]

    def next_up(self, tasks: Iterable[str]) -> list[Arrival]:
        """The next call of each context on these tasks. Of a task's contexts, the last to call comes last."""
        with self._changing:
            return [standing[0] for task in tasks for standing in self._standing[task].values()]

    def admit(self, arrivals: Iterable[Arrival]) -> None:
        for arrival in arrivals:
            self.hear(arrival._replace(content=None))


def _is_consistent(arrivals: list[Arrival]) -> bool:
    return len({each.size for each in arrivals}) == 1 and len({each.rank for each in arrivals}) == len(arrivals)


def is_whole(arrivals: list[Arrival]) -> bool:
    return _is_consistent(arrivals) and len(arrivals) == arrivals[0].size


def _client_gone(task: str, key: str) -> AbortedError:
    return AbortedError(
        f"the client of the member on {task} has closed its context or died, so group {key!r} cannot meet; "
        "make a new Group on every member"
    )


def announce(runtime: Runtime, key: str, arrival: Arrival, addresses: Iterable[str]) -> None:
    message = np.frombuffer(json.dumps(arrival).encode(), np.uint8)
    for address in addresses:
        runtime.post(address, f"collective/{key}", message)


class Meeting:
    """One member's call.

    `candidates` has the address of each other task that may be a member, and `known` the sessions that it last met.
    """

    def __init__(
        self, runtime: Runtime, key: str, roster: Roster, candidates: Mapping[str, str], known: Collection[str]
    ) -> None:
        self._runtime, self._key, self._roster, self._known = runtime, key, roster, known
        self.candidates = candidates
        self.ticket = roster.latest_ticket = secrets.token_hex(12)
        self._watches: dict[str, Watch] = {}
        # Whether the client has answered the last ping, and the tickets that were seen before that was sent.
        self._client_answered: Callable[[float], bool] = lambda seconds: True
        self._pinged_for: set[str] = set()

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()

    def attend(self, own: Arrival, timeout: float | None) -> tuple[list[Arrival], bool]:
        """Those who came, by rank, and whether that settles the call. If not, time ran out and it is withdrawn."""
        admitted: list[Arrival] = []
        self._announce(own, self.candidates)
        try:
            present, decided = self._gather(own, None if timeout is None else time.monotonic() + timeout)
            if decided:
                admitted = present
            if decided and not is_whole(present):
                self._announce(present[0]._replace(confirms=_ANY), [each.task for each in present[1:]])
        finally:
            self._roster.admit(admitted)
            self._announce(own._replace(content=None), self.candidates.keys() - {each.task for each in admitted})
        return sorted(present, key=lambda each: (each.rank, each.task)), decided

    def collect(self, key: str, task: str, timeout: float | None = None) -> Any:
        """Waits for what is posted under `key`, for as long as `task` lives."""
        if task not in self._watches:
            self._watches[task] = self._runtime.watch(self.candidates[task])
        try:
            return self._runtime.collect(key, self._watches[task], timeout)
        except UnavailableError as error:
            if error.task in self.candidates:  # Another member's, which already names the task.
                raise
            raise UnavailableError(f"{task} at {error.message}", task=task) from None

    def _announce(self, arrival: Arrival, tasks: Iterable[str]) -> None:
        announce(self._runtime, self._key, arrival, [self.candidates[task] for task in tasks])

    def _gather(self, own: Arrival, deadline: float | None) -> tuple[list[Arrival], bool]:
        watched, wait, disputed = collections.deque(self.candidates), 0.0, False
        present = [own]
        while watched:
            # While its client may be dead, a call leaves the mailbox to the other contexts on this worker.
            if self._client_lives(wait):
                greeted, own = own.greets, self._greet(own)
                failure = self._listen(watched[0], wait if own.greets == greeted else 0)
                standing = self._roster.next_up(self.candidates)
                present = [own, *self._counted(own, standing)]
                if is_whole(present) and self._runtime.client_is_connected():
                    tickets = sorted(each.ticket for each in present)
                    if own.confirms != tickets:
                        own = own._replace(confirms=tickets)
                        self._announce(own, [each.task for each in present[1:]])
                    present = [own, *(each for each in present[1:] if each.confirms in (tickets, _ANY))]
                    if len(present) == own.size:
                        return present, True
                elif not is_whole(present) and len(present) >= self._most_that_may_come(present):
                    return present, True
                # A dead task matters only if it is a member, or the group cannot be filled without it.
                if failure:
                    dead = watched.popleft()
                    if (left := [each for each in standing if each.task == dead]) or len(watched) + 1 < own.size:
                        self._roster.admit(left)
                        raise failure
                self._check_none_has_gone(standing)
                self._ping_for(self._to_greet(own, standing))
            now = time.monotonic()
            if not disputed and not _is_consistent(present):
                disputed, deadline = True, now + _STRAGGLER_SECONDS
            if deadline is not None and now >= deadline:
                return present, not _is_consistent(present)
            watched.rotate()
            wait = _WATCH_SECONDS if deadline is None else min(_WATCH_SECONDS, deadline - now)
        return [own], True

    def _most_that_may_come(self, present: list[Arrival]) -> int:
        return min(max(each.size for each in present), len(self.candidates) + 1)

    def _check_none_has_gone(self, standing: list[Arrival]) -> None:
        """A call that stands may be a member's last, which it has finished, or that of its replacement."""
        for task, session in list(self._roster.gone.items()):
            if session in self._known and all(each.task != task for each in standing):
                raise _client_gone(task, self._key)

    def _client_lives(self, wait: float) -> bool:
        self._runtime.check_cancelled()
        if self._runtime.client_has_gone():
            raise _client_gone(self._runtime.task, self._key)
        if self._roster.latest_ticket != self.ticket:
            self._ping_for([self._roster.latest_ticket])
        return self._client_answered(wait)

    def _ping_for(self, tickets: Collection[str]) -> None:
        if not self._pinged_for.issuperset(tickets):
            self._pinged_for.update(tickets)
            self._client_answered = self._runtime.call_client()

    def _to_greet(self, own: Arrival, standing: list[Arrival]) -> list[str]:
        """At a first call that is everyone. Later it is those who greet this call, or count it though new."""
        return [
            each.ticket
            for each in standing
            if not self._known
            or own.ticket in each.greets
            or (each.session not in self._known and own.ticket in (each.confirms or ()))
        ]

    def _greet(self, own: Arrival) -> Arrival:
        """Greets those who had come before the ping that the client has answered."""
        if self._pinged_for.issubset(own.greets):
            return own
        own = own._replace(greets=sorted(self._pinged_for))
        standing = self._roster.next_up(self.candidates)
        self._announce(own, {each.task for each in standing if each.ticket in self._pinged_for})
        return own

    def _counted(self, own: Arrival, standing: list[Arrival]) -> list[Arrival]:
        """The calls that this one may meet, one for each task. Raises if a member has given up on this call."""
        counted = {
            each.task: each
            for each in standing
            if each.session in self._known or (own.ticket in each.greets and each.ticket in own.greets)
        }
        for each in counted.values():
            if each.skipped > own.skipped:
                raise DeadlineExceededError(
                    f"this call came too late: member {each.rank} has timed out on it, and gone on to a later one"
                )
        return [each for each in counted.values() if each.skipped == own.skipped]

    def _listen(self, watched: str, wait: float) -> EagerlyError | None:
        """Reads all that has come, since a withdrawal may be among it. Returns the watched task's failure."""
        try:
            with self._roster.listening:
                while True:
                    message = self.collect(f"collective/{self._key}", watched, wait)
                    self._roster.hear(Arrival(*json.loads(message.tobytes())))
                    wait = 0.0
        except DeadlineExceededError:
            return None
        except EagerlyError as error:
            self._runtime.check_cancelled()
            return error
