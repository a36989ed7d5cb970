"""Who has which task name, as a function of events and their times. No I/O, no clock, no lock."""

import collections
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from eagerly_core.errors import AlreadyExistsError, ResourceExhaustedError
from eagerly_core.names import parse_task, task_name
from eagerly_core.server_def import MAX_TASKS
from eagerly_protos.v1.worker_pb2 import WorkerStatus

FAILURE_SECONDS = 10.0


@dataclass(frozen=True)
class Member:
    task: str
    address: str
    incarnation: int
    devices: tuple[str, ...]
    oldest_revision: int = 0
    revision: int = 0

    @property
    def is_stock(self) -> bool:
        """Whether it is TensorFlow's own server, which alone gives its devices under a task name of its own."""
        return any(name.startswith("/job:") for name in self.devices)


@dataclass(frozen=True)
class View:
    """The members, sorted by job and index. `number` rises with each change."""

    number: int
    members: dict[str, Member]


@dataclass
class Seat:
    """A task name, and the worker that has it or last had it."""

    address: str
    listed: bool
    state: Literal["absent", "alive", "dead", "left"] = "absent"
    status: WorkerStatus = field(default_factory=WorkerStatus)
    heard: float = float("-inf")

    def member(self, task: str) -> Member:
        status = self.status
        devices = tuple(status.devices)
        return Member(task, self.address, status.incarnation, devices, status.oldest_revision, status.revision)


class Membership:
    """Invariant: no two seats have one address, and no two live seats have one worker.

    Evidence carries the time at which it was asked for, so a slow answer never overrides a newer one.
    """

    def __init__(self, failure_seconds: float = FAILURE_SECONDS, settled_at: float = float("-inf")) -> None:
        self.seats: dict[str, Seat] = {}
        self.view = View(0, {})
        # The latest workers to have lost their names on purpose, and not by a fault.
        self.dismissed = collections.deque[Member](maxlen=MAX_TASKS)
        # Until then, names are kept for the workers that had them under an earlier coordinator.
        self.settled_at = settled_at
        self._failure_seconds = failure_seconds
        self._last_takeover = float("-inf")

    def listed(self, tasks: Mapping[str, str], answers: Mapping[str, WorkerStatus], asked: float) -> None:
        """A ServerDef was applied. `answers`, by address, are from those of its tasks that are known to run."""
        before = [seat.member(task) for task, seat in self.seats.items() if seat.state != "absent"]
        addresses, workers = set(tasks.values()), {status.incarnation for status in answers.values()}
        self.seats = {
            task: seat
            for task, seat in self.seats.items()
            if not (seat.listed or seat.address in addresses or seat.status.incarnation in workers)
        }
        for task, address in tasks.items():
            known = address in answers
            self.seats[task] = Seat(address, True, "alive", answers[address], asked) if known else Seat(address, True)
        self.dismissed.extend(
            old for old in before if old.task not in self.seats or self.seats[old.task].address != old.address
        )
        self._publish()

    def watched(self) -> dict[str, str]:
        """The tasks to ask for their status. One that joined and then died comes back by joining."""
        return {task: seat.address for task, seat in self.seats.items() if seat.listed or seat.state == "alive"}

    def probed(self, answers: Mapping[str, WorkerStatus | Literal["refused", "silent"]], asked: float) -> None:
        for task, seat in list(self.seats.items()):
            answer = answers.get(seat.address)
            if answer is None or asked < seat.heard or task not in self.seats:
                continue
            if isinstance(answer, WorkerStatus):
                self._answered(seat, answer, asked)
            elif seat.state == "alive" and (answer == "refused" or asked - seat.heard >= self._failure_seconds):
                seat.state = "dead"
        self._publish()

    def _answered(self, seat: Seat, status: WorkerStatus, asked: float) -> None:
        same = status.incarnation == seat.status.incarnation
        if same and seat.state == "left":
            return
        if not (same or seat.listed):
            seat.state = "left" if seat.state == "left" else "dead"
            return
        if not (same and seat.state == "alive") and (other := self.task_of(status.incarnation)):
            if self.seats[other].listed or not seat.listed:
                return
            del self.seats[other]  # It joined under another spelling of its listed address.
        seat.state, seat.status, seat.heard = "alive", status, asked

    def task_of(self, incarnation: int) -> str | None:
        """The name of a live worker."""
        live = (task for task, seat in self.seats.items() if seat.state == "alive")
        return next((task for task in live if self.seats[task].status.incarnation == incarnation), None)

    def joined(
        self, address: str, status: WorkerStatus, job: str, index: int | None, insist: bool, waited: float, asked: float
    ) -> str | None:
        """A worker that answers at `address` asks for a name. None means that it must ask again.

        It gets the first that applies: the listed task at its address; the index that it asks for, once no live
        worker has that; the name of the last worker at its address; the lowest name in its job whose worker has died
        or left; or the lowest unused name, once every other task of the job is known to be alive.
        """
        if task := self.task_of(status.incarnation):
            return task
        if any(seat.state == "left" and seat.status.incarnation == status.incarnation for seat in self.seats.values()):
            return None
        here = next((task for task, seat in self.seats.items() if seat.address == address), None)
        if here and asked < self.seats[here].heard:
            return None
        wanted = None if index is None else task_name(job, index)
        if here and self.seats[here].listed:
            task = here
        elif wanted and (wanted == here or not self._is_alive(wanted)):
            task = wanted
        elif wanted and insist:
            raise AlreadyExistsError(f"{wanted} is running at {self.seats[wanted].address}; choose another --task")
        elif here and parse_task(here)[0] == job:
            task = here
        elif asked < self.settled_at or not (task := self._free_name(job, since=asked - waited)):
            return None
        if task not in self.seats and len(self.seats) >= MAX_TASKS:
            raise ResourceExhaustedError(f"a cluster may have at most {MAX_TASKS} tasks")
        listed = task in self.seats and self.seats[task].listed
        if task in self.seats and task != here:
            self._last_takeover = max(self._last_takeover, asked)
        if here:
            del self.seats[here]
        self.seats[task] = Seat(address, listed, "alive", status, asked)
        self._publish()
        return task

    def _is_alive(self, task: str) -> bool:
        return task in self.seats and self.seats[task].state == "alive"

    def _free_name(self, job: str, since: float) -> str | None:
        seats = {index: seat for task, seat in self.seats.items() for name, index in [parse_task(task)] if name == job}
        if vacated := [index for index, seat in seats.items() if seat.state in ("dead", "left")]:
            return task_name(job, min(vacated))
        # The newcomer may be replacing a worker whose death is not yet known, and so may one that took its name.
        since = max(since, self._last_takeover)
        if any(seat.state == "alive" and seat.heard < since for seat in seats.values()):
            return None
        return task_name(job, next(index for index in itertools.count() if index not in seats))

    def left(self, incarnation: int) -> None:
        for task, seat in self.seats.items():
            if seat.state != "absent" and seat.status.incarnation == incarnation:
                seat.state = "left"
                self.dismissed.append(seat.member(task))
        self._publish()

    def _publish(self) -> None:
        live = sorted(filter(self._is_alive, self.seats), key=parse_task)
        members = {task: self.seats[task].member(task) for task in live}
        if members != self.view.members:
            # Workers remember their last view, so the number rises across coordinators too.
            newest = max([self.view.number, *(self.seats[task].status.view for task in live)])
            self.view = View(newest + 1, members)
