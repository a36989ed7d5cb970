"""One op on many workers. It is looked up once, has one id on all, and is queued by loops that run in C."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, Protocol, cast

from eagerly._cluster.router import Router
from eagerly._cluster.templates import Prepared, Templates
from eagerly._cluster.worker_link import WorkerLink
from eagerly._runtime.backend import Backend, Each, Value
from eagerly._runtime.literals import Constant
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import Spec
from eagerly_core.transport.protocol import OUTPUT_STRIDE

_MOST_KEPT = 1024
_BATCH_OPS = 128
_backend_of, _spec_of, _handle_of, _is_hot = map(attrgetter, ("backend", "spec", "data", "hot"))


class Member(Protocol):
    """What a team needs of a worker's backend."""

    link: WorkerLink
    router: Router
    templates: Templates

    def take_literal(self, value: Value) -> Value: ...


class _Call(NamedTuple):
    """Each member's template, and its id."""

    prepared: list[Prepared]
    ids: list[int]


class _Result(Each):
    """One handle that every member has. It is released on all at once, until the members' values take that over."""

    __slots__ = ("__del__", "_values", "handle", "team")

    def __init__(self, team: "Team", spec: Spec, handle: int) -> None:
        self.team, self.spec, self.handle = team, spec, handle
        self._values: Sequence[Value] = ()
        self.__del__: Any = partial(deque, map(list.append, team.codes, repeat(-handle)), 0)

    def values(self) -> Sequence[Value]:
        team, handle = self.team, self.handle
        with team.lock:
            if not self._values:
                values = [Value(self.spec, backend, handle) for backend in team.backends]
                releases = [partial(code.append, -handle) for code in team.codes]
                # One call into C, so that Ctrl-C cannot leave a handle with two owners, or none.
                names = ["_values", *["__del__"] * (1 + len(values))]
                deque(map(setattr, [self, self, *values], names, [values, tuple, *releases]), 0)
        return self._values


class Team:
    """Different workers of one context."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.backends = cast(tuple[Backend, ...], members)
        self.lock = threading.RLock()
        self.codes = [member.link.code for member in members]
        self._members = members
        self._ids = members[0].router.ids
        self._links = [member.link for member in members]
        self._prefetchers = [link.prefetcher for link in self._links]
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._constants: dict[Value, list[Value]] = {}
        self._unsent_ops = 0

    def execute(
        self, op: Op, inputs: Sequence[Value | Sequence[Value]], attrs: Attrs, frame: FrameType
    ) -> list[Sequence[Value]] | None:
        """Gives None, and queues nothing, if an input must be copied first or differs in shape between members."""
        firsts = [self._example(each) for each in inputs]
        if None in firsts:
            return None
        key = (op, attrs, id(frame.f_code), frame.f_lasti, *map(_spec_of, firsts))
        call = self._calls.get(key) or self._prepare(key, op, cast(list[Value], firsts), attrs, frame)
        held = [self._literal(each) if isinstance(each, Value) else each for each in inputs]
        op_id = next(self._ids)
        specs = call.prepared[0].outputs
        outputs: list[Sequence[Value]] = [_Result(self, x, op_id + k * OUTPUT_STRIDE) for k, x in enumerate(specs)]
        Router.append_to_all(self.codes, zip(call.ids, repeat(op_id), *map(_handles, held)))
        deque(map(setattr, self._prefetchers, repeat("last_op"), zip(call.prepared, repeat(op_id))), 0)
        self._unsent_ops += 1
        if self._unsent_ops >= _BATCH_OPS or not all(map(_is_hot, self._links)):
            self._queued()
        return outputs

    def _example(self, given: Value | Sequence[Value]) -> Value | _Result | None:
        """What has the spec of every member's input, if they all have theirs already or it is host data."""
        if isinstance(given, Value):
            return None if given.backend.pull else given
        if type(given) is _Result:
            return given if given.team is self or given.team.backends == self.backends else None
        is_alike = list(map(_spec_of, given)).count(given[0].spec) == len(given)
        return given[0] if is_alike and tuple(map(_backend_of, given)) == self.backends else None

    def _prepare(self, key: tuple[Any, ...], op: Op, inputs: list[Value], attrs: Attrs, frame: FrameType) -> _Call:
        prepared = [
            templates.by_specs.get(key) or templates.prepare(key, op, inputs, attrs, frame)
            for templates in [member.templates for member in self._members]
        ]
        if len(self._calls) >= _MOST_KEPT:
            self._calls.clear()
        call = self._calls[key] = _Call(prepared, [each.id for each in prepared])
        return call

    def _literal(self, value: Value) -> list[Value]:
        copies = self._constants.get(value) or [member.take_literal(value) for member in self._members]
        if type(value) is Constant:
            if len(self._constants) >= _MOST_KEPT:
                self._constants.clear()
            self._constants[value] = copies
        return copies

    def _queued(self) -> None:
        """Sees that the work starts on all who live, and then raises for one who does not or waits for the slowest."""
        is_batch = self._unsent_ops >= _BATCH_OPS
        if is_batch:
            self._unsent_ops = 0
        for link in self._links:
            if is_batch:
                link.flush()
            if not link.hot:
                link.wake()
        for link in self._links:
            link.check()
            if is_batch and link.is_full():
                link.wait_while(link.is_full)


def _handles(values: Sequence[Value]) -> Iterable[int]:
    return repeat(values.handle) if type(values) is _Result else map(_handle_of, values)
