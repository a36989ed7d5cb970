"""Collectives whose members all belong to one context. Each task runs one part, for the members that it holds."""

import collections
import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.collectives import schedules
from eagerly_core.collectives.gradients import collective_gradient
from eagerly_core.collectives.program import Program, program_for
from eagerly_core.collectives.views import (
    KINDS,
    REDUCTIONS,
    Request,
    View,
    as_json,
    from_json,
    name_members,
    output_shapes,
    views_of,
)
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import DeadlineExceededError
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Kernel, Node, Share, op
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec, spec_of

# Tensors are listed one member after another. `like` holds the inputs of the collective that a
# transposed one undoes, for their shapes. A timeout of 0 is none.
ARGUMENTS = "inputs: T, like: L -> outputs: T"
ATTRS = (
    f"T: list(type); L: list(type); kind: {set(KINDS)}; size: int; reduction: {set(REDUCTIONS)} = 'sum';"
    "axis: int = 0; root: int = 0; transposed: bool = False; structure: string = ''; timeout: float = 0"
)
# `channel` keeps apart the messages of collectives that are on their way at the same time.
PART_ATTRS = f"{ATTRS}; tasks: list(string); ranks: list(int); shapes: list(shape); channel: string = ''"

_PRESENT = np.empty(0, np.uint8)


def request_in(attrs: Mapping[str, Any]) -> Request:
    return Request(*[attrs[field] for field in Request._fields])


class TaskWire:
    """Members on this task hand values to each other; the rest are reached through the runtime."""

    __slots__ = ("_channel", "_held", "_here", "_runtime", "_tasks")

    def __init__(self, runtime: Runtime, tasks: Sequence[str], ranks: Sequence[int], channel: str = "") -> None:
        self._runtime, self._tasks, self._here, self._channel = runtime, tasks, tasks[ranks[0]], channel
        self._held: dict[tuple[int, int], collections.deque[Array]] = {}

    def send(self, source: int, target: int, value: Array) -> None:
        if self._tasks[target] == self._here:
            self._held.setdefault((source, target), collections.deque()).append(value)
        else:
            self._runtime.send(self._tasks[target], f"{self._channel}{source}>{target}", value)

    def receive(self, source: int, target: int) -> Any:
        if self._tasks[source] == self._here:
            return self._held[source, target].popleft()
        return self._runtime.receive(self._tasks[source], f"{self._channel}{source}>{target}")

    def expect(self, source: int, target: int, places: Sequence[Array | None]) -> None:
        if self._tasks[source] != self._here:
            self._runtime.expect(self._tasks[source], f"{self._channel}{source}>{target}", places)


def _peers(request: Request, tasks: Sequence[str], ranks: Sequence[int]) -> tuple[str, ...]:
    others = set(tasks)
    if request.kind != "all_to_all":
        others = {tasks[partner] for rank in ranks for partner in schedules.partners(rank, len(tasks))}
    return tuple(sorted(others - {tasks[ranks[0]]}))


def _call_roll(request: Request, tasks: Sequence[str], ranks: Sequence[int], timeout: float, runtime: Runtime) -> None:
    """Waits for this task's peers to arrive. Later waits need no deadline: whoever is absent has peers too."""
    deadline, peers, absent = time.monotonic() + timeout, _peers(request, tasks, ranks), set()
    for peer in peers:
        runtime.send(peer, "present", _PRESENT)
    for peer in peers:
        try:
            runtime.receive(peer, "present", max(0.0, deadline - time.monotonic()))
        except DeadlineExceededError as error:
            if error.op is not None:  # Not this wait's: a peer has already named who is absent.
                raise
            absent.add(peer)
    if absent:
        who = name_members([rank for rank, task in enumerate(tasks) if task in absent], tasks)
        raise DeadlineExceededError(f"{who} did not reach {request} within {timeout:g} s")


def _share_views(own: dict[int, View], size: int, wire: TaskWire) -> tuple[View, ...]:
    """Every member's view. Each round doubles the number that a member has seen."""
    seen = {rank: {str(rank): as_json(view)} for rank, view in own.items()}
    for distance in schedules.distances(size):
        for rank in own:
            wire.send(rank, (rank - distance) % size, np.frombuffer(json.dumps(seen[rank]).encode(), np.uint8))
        for rank in own:
            seen[rank] |= json.loads(wire.receive((rank + distance) % size, rank).tobytes())
    return tuple(from_json(seen[min(own)][str(rank)]) for rank in range(size))


def _stated_views(request: Request, T: Sequence[DType], shapes: Sequence[Shape], held: int) -> tuple[View, ...]:
    dtypes = list(T[: len(T) // held]) * request.size
    return views_of(request, [Spec(*pair) for pair in zip(dtypes, shapes, strict=True)], request.size)


@functools.lru_cache(maxsize=128)
def agreed_program(
    request: Request, T: tuple[DType, ...], shapes: tuple[Shape, ...], ranks: tuple[int, ...], tasks: tuple[str, ...]
) -> Program | None:
    """None if the client did not know every shape, so that the members must compare them first."""
    if any(shape is None or None in shape for shape in shapes):
        return None
    return Program(_stated_views(request, T, shapes, len(ranks)), ranks, tasks)


def label_of(attrs: Mapping[str, Any]) -> tuple[str, str]:
    return "collective", attrs["kind"] + " gradient" * attrs["transposed"]


def _part_shapes(inputs: list[Spec], like: list[Spec], **attrs: Any) -> list[Shape]:
    ranks = attrs["ranks"]
    return output_shapes(_stated_views(request_in(attrs), attrs["T"], attrs["shapes"], len(ranks)), ranks)


@op(
    "_CollectivePart",
    ARGUMENTS,
    PART_ATTRS,
    shape=_part_shapes,
    stateful=True,
    label=label_of,
)
def collective_part(inputs: list[Any], like: list[Any], *, runtime: Runtime, **attrs: Any) -> list[Any]:
    """`tasks` and `shapes` are every member's, as far as the client knows them. `ranks` are those held here."""
    request, tasks, ranks = request_in(attrs), attrs["tasks"], attrs["ranks"]
    if attrs["timeout"]:
        _call_roll(request, tasks, ranks, attrs["timeout"], runtime)
    wire = TaskWire(runtime, tasks, ranks, attrs["channel"])
    program = agreed_program(request, attrs["T"], attrs["shapes"], ranks, tasks)
    if program is None:
        own = views_of(request, list(map(spec_of, like or inputs)), len(ranks))
        program = program_for(_share_views(dict(zip(ranks, own, strict=True)), request.size, wire), ranks, tasks)
    return program.run(inputs, wire, runtime)


@collective_part.binder
def _(attrs: Mapping[str, Any], runtime: Runtime) -> Kernel | None:
    """The usual part needs no roll call and no comparing, and what is left costs about as much as finding that out."""
    tasks, ranks, count, channel = attrs["tasks"], attrs["ranks"], len(attrs["T"]), attrs["channel"]
    program = agreed_program(request_in(attrs), attrs["T"], attrs["shapes"], ranks, tasks)
    if program is None or attrs["timeout"]:
        return None
    return lambda *inputs: program.run(inputs[:count], TaskWire(runtime, tasks, ranks, channel), runtime)


def _split(homes: tuple[str, ...], specs: tuple[Spec, ...], attrs: Attrs) -> list[Share]:
    whole = collective.resolve(specs, attrs).attrs
    request, total = request_in(whole), len(whole["T"])
    count = total // request.size
    tasks = homes[:total:count]
    common = whole | {"tasks": tasks, "shapes": tuple(spec.shape for spec in specs[-total:])}
    shares = []
    for task in dict.fromkeys(tasks):
        ranks = tuple(rank for rank, home in enumerate(tasks) if home == task)
        outputs = tuple(rank * count + index for rank in ranks for index in range(count))
        like = tuple(total + position for position in outputs if whole["L"])
        own = common | {"ranks": ranks, "T": whole["T"][: len(outputs)], "L": whole["L"][: len(like)]}
        peers = _peers(request, tasks, ranks)
        shares.append(Share(task, collective_part, outputs + like, outputs, tuple(own.items()), peers))
    return shares


def _whole_shapes(inputs: list[Spec], like: list[Spec], **attrs: Any) -> list[Shape]:
    return output_shapes(views_of(request_in(attrs), like or inputs, attrs["size"]), range(attrs["size"]))


@op("_Collective", ARGUMENTS, ATTRS, shape=_whole_shapes, stateful=True, split=_split, label=label_of)
def collective(inputs: list[Any], like: list[Any], *, runtime: Runtime, **attrs: Any) -> list[Any]:
    """A collective as tapes and graphs see it. This kernel runs only when one task holds every member."""
    size = attrs["size"]
    ranks, tasks = tuple(range(size)), (runtime.task,) * size
    views = views_of(request_in(attrs), list(map(spec_of, like or inputs)), size)
    return program_for(views, ranks, tasks).run(inputs, TaskWire(runtime, tasks, ranks), runtime)


@collective.gradient
def _(f: OpBuilder, node: Node, *dys: Any) -> list[Any]:
    return collective_gradient(f, f._Collective, node, dys, node.attrs["size"], node.attrs["root"])
