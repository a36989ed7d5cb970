"""Collectives of peer clients. Each member is an op in its own context, and they match by key."""

import collections
import contextlib
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.checkpoint.writer import checksum_of
from eagerly_core.collectives.gradients import collective_gradient
from eagerly_core.collectives.parts import ARGUMENTS, ATTRS, label_of, request_in
from eagerly_core.collectives.program import program_for
from eagerly_core.collectives.rendezvous import Arrival, Meeting, Roster, announce, is_whole
from eagerly_core.collectives.views import View, as_json, from_json, name_members, output_shapes, seen_by_others
from eagerly_core.dtypes import Array
from eagerly_core.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    EagerlyError,
    InvalidArgumentError,
    as_error,
    error_class,
)
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, op
from eagerly_core.parked import Parked
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec, spec_of

_IDLE_KEYS_KEPT = 1024
_TASKS_SHOWN = 16


class _Turn:
    """One call under a key. Calls meet in the order in which they were made."""

    def __init__(self) -> None:
        self.over = threading.Event()
        self.withdrawn: EagerlyError | None = None


class _Past:
    """What the calls of one `Group` object have left for its next."""

    def __init__(self, group: str) -> None:
        self.group = group
        self.members: dict[str, str] = {}  # The session of each task that it last met.
        self._given_up: list[int] = []  # A checksum of each call that has timed out since, in order.

    def skipped_by(self, call: Callable[[], int]) -> int:
        """How many of those come before this call. One with the same tensors repeats one, and takes its place."""
        return [*self._given_up, found := call()].index(found) if self._given_up else 0

    def give_up(self, call: Callable[[], int]) -> None:
        if (found := call()) not in self._given_up:
            self._given_up.append(found)

    def meet(self, members: Sequence[Arrival]) -> None:
        self.members = {member.task: member.session for member in members}
        del self._given_up[: members[0].skipped + 1]


class _Key:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.last_turn: _Turn | None = None
        self.past = _Past("")
        self.met_at: list[str] = []  # The addresses of the other members of its last meeting.


class _Rosters:
    """A worker's rosters. The latest outlive their contexts, since they may hold calls that are meant for the next."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key = weakref.WeakValueDictionary[str, Roster]()
        self._latest = collections.deque[Roster](maxlen=_IDLE_KEYS_KEPT)

    def open(self, name: str) -> Roster:
        with self._lock:
            self._latest.append(roster := self._by_key.setdefault(name, Roster()))
        return roster


class _Keys:
    """One context's keys. Only its executor's thread changes the table."""

    def __init__(self) -> None:
        self.session = secrets.token_hex(8)
        self._keys: dict[str, _Key] = {}

    def open(self, name: str, rosters: _Rosters) -> _Key:
        key = self._keys[name] = self._keys.pop(name) if name in self._keys else _Key(rosters.open(name))
        oldest_name, oldest = next(iter(self._keys.items()))
        if len(self._keys) > _IDLE_KEYS_KEPT and oldest.last_turn and oldest.last_turn.over.is_set():
            del self._keys[oldest_name]
        return key

    def say_farewell(self, runtime: Runtime) -> None:
        for name, key in list(self._keys.items()):
            announce(runtime, name, Arrival(runtime.task, self.session, "", 0, 0, None, 0), key.met_at)


class _Wire:
    def __init__(self, runtime: Runtime, meeting: Meeting, members: Sequence[Arrival], timeout: float) -> None:
        self._runtime, self._meeting, self._members, self._timeout = runtime, meeting, members, timeout or None

    def send(self, source: int, target: int, value: Array) -> None:
        self._runtime.post(self._meeting.candidates[self._members[target].task], self._meeting.ticket, value)

    def receive(self, source: int, target: int) -> Any:
        member = self._members[source]
        return self._meeting.collect(member.ticket, member.task, self._timeout)

    def expect(self, source: int, target: int, places: Sequence[Array | None]) -> None:
        """The common mailbox takes no places, so these values are copied."""


def _take_turn(runtime: Runtime, attrs: Mapping[str, Any], content: Any, inputs: Sequence[Any]) -> Callable[[], Any]:
    """Joins the key's queue now, and returns the rest of the call, which waits."""
    keys = runtime.state(_Keys)
    key, turn = keys.open(attrs["key"], runtime.host.state(_Rosters)), _Turn()
    before = key.last_turn if key.last_turn and not key.last_turn.over.is_set() else None
    key.last_turn = turn

    def finish() -> list[Any]:
        with contextlib.ExitStack() as stack:
            return meet_and_run(stack)

    def checksum() -> int:
        return hash((request_in(attrs), *(checksum_of(np.asarray(each)) for each in inputs)))

    def meet_and_run(stack: contextlib.ExitStack) -> list[Any]:
        try:
            if before is not None:
                before.over.wait()
            past = key.past = key.past if key.past.group == attrs["group"] else _Past(attrs["group"])
            if before is not None and before.withdrawn is not None:
                # Otherwise this call would meet the one that a late member makes for the call before.
                turn.withdrawn = before.withdrawn
                raise _afresh(before.withdrawn)
            known = past.members or attrs["tasks"]
            others = zip(attrs["tasks"], attrs["addresses"], strict=True)
            candidates = {task: address for task, address in others if task in known and task != runtime.task}
            meeting = Meeting(runtime, attrs["key"], key.roster, candidates, set(past.members.values()))
            stack.callback(meeting.close)
            place = (runtime.task, keys.session, meeting.ticket, attrs["rank"], attrs["size"])
            own = Arrival(*place, content, past.skipped_by(checksum))
            members = _meet(runtime, meeting, own, attrs, turn)
            past.meet(members)
            key.met_at = [candidates[task] for task in past.members if task in candidates]
            runtime.farewells.add(keys.say_farewell)
            _raise_failed_input(members)
        except DeadlineExceededError:
            if turn.withdrawn is not None:
                key.past.give_up(checksum)
            raise
        finally:
            turn.over.set()
        views = tuple(from_json(member.content["view"]) for member in members)
        program = program_for(views, (own.rank,), tuple(member.task for member in members))
        try:
            return program.run(inputs, _Wire(runtime, meeting, members, attrs["timeout"]), runtime)
        except Exception as exception:
            _tell(runtime, meeting, [member.task for member in members], as_error(exception))
            raise

    return finish


def _meet(runtime: Runtime, meeting: Meeting, own: Arrival, attrs: Mapping[str, Any], turn: _Turn) -> list[Arrival]:
    """The members, by rank, if all have come."""
    try:
        present, decided = meeting.attend(own, attrs["timeout"] or None)
        if not decided:
            absent = name_members(sorted(set(range(own.size)) - {each.rank for each in present}), ())
            unheard = sorted(meeting.candidates.keys() - {each.task for each in present})
            raise DeadlineExceededError(
                f"{absent} of group {attrs['key']!r} did not reach {request_in(attrs)} within {attrs['timeout']:g} s; "
                f"nothing came from {', '.join(unheard[:_TASKS_SHOWN])}"
            )
    except EagerlyError as error:
        turn.withdrawn = _afresh(error)
        # Some member may have counted this one in, just before it left.
        _tell(runtime, meeting, meeting.candidates, AbortedError(f"a member left the collective: {error.message}"))
        raise
    if not is_whole(present):
        claims = "".join(f"\n  {each.task}: rank {each.rank} of size {each.size}" for each in present)
        dispute = InvalidArgumentError(
            f"group {attrs['key']!r} needs one size, and each rank on a task of its own, but its members say:{claims}"
        )
        _tell(runtime, meeting, [each.task for each in present], dispute)
        raise dispute
    return present


def _raise_failed_input(members: Iterable[Arrival]) -> None:
    for each in members:
        if "failure" in each.content:
            code, message, *origin = each.content["failure"]
            where = dict(zip(("task", "op", "device", "source"), origin, strict=True))
            raise error_class(code)(f"the input of member {each.rank} failed: {message}", **where)


def _tell(runtime: Runtime, meeting: Meeting, tasks: Iterable[str], error: EagerlyError) -> None:
    """Fails whoever waits for this member's data."""
    with contextlib.suppress(CancelledError):
        for task in set(tasks) - {runtime.task}:
            runtime.post(meeting.candidates[task], meeting.ticket, _afresh(error))


def _afresh(error: EagerlyError) -> EagerlyError:
    """The error without its op's id, which means nothing to another op or another context."""
    return type(error)(error.message, task=error.task, op=error.op, device=error.device, source=error.source)


def _pass_on_failure(error: EagerlyError, runtime: Runtime, attrs: Mapping[str, Any]) -> None:
    """A member whose input failed still takes its turn, and brings the error in place of tensors."""
    if isinstance(error, CancelledError):
        return
    failure = [error.code.value[0], error.message, error.task, error.op, error.device, error.source]
    finish = _take_turn(runtime, attrs, {"failure": failure}, ())

    def attend() -> None:
        with contextlib.suppress(EagerlyError):
            finish()

    threading.Thread(target=attend, name="eagerly-parked", daemon=True).start()


def _member_shapes(inputs: list[Spec], like: list[Spec], **attrs: Any) -> list[Shape]:
    own = View(request_in(attrs), tuple(like or inputs))
    views = [seen_by_others(own)] * attrs["size"]
    views[attrs["rank"]] = own
    return output_shapes(views, [attrs["rank"]])


@op(
    "_GroupCollective",
    ARGUMENTS,
    f"{ATTRS}; key: string; rank: int; group: string; tasks: list(string); addresses: list(string)",
    shape=_member_shapes,
    stateful=True,
    on_skip=_pass_on_failure,
    joins_clients=True,
    label=label_of,
)
def group_collective(inputs: list[Any], like: list[Any], *, runtime: Runtime, **attrs: Any) -> Parked:
    """`tasks` are all that may be members. Calls with the same `group` are taken to have the same ones."""
    view = View(request_in(attrs), tuple(map(spec_of, like or inputs)))
    return Parked(_take_turn(runtime, attrs, {"view": as_json(view)}, inputs))


@group_collective.gradient
def _(f: OpBuilder, node: Node, *dys: Any) -> list[Any]:
    return collective_gradient(f, f._GroupCollective, node, dys, 1, node.attrs["root"] - node.attrs["rank"])
