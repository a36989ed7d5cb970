"""Routines: NumPy code that every member of a mesh runs on its own pieces, with exchanges between its steps.

A routine is a generator. It yields what it sends to other members, by rank, and the ranks that it expects something
from. It is resumed with what those sent, and returns its outputs. All members yield equally often, so those that
share a task can take turns in one thread.
"""

import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from eagerly_core.collectives.parts import TaskWire
from eagerly_core.dtypes import Array
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Share, op
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Spec

T = TypeVar("T")
Exchanging: TypeAlias = Generator[tuple[Mapping[int, Array], Iterable[int]], dict[int, Array], T]
Partners: TypeAlias = Callable[[int, Mapping[str, Any]], Iterable[int] | None]


class Member(NamedTuple):
    rank: int
    size: int
    runtime: Runtime

    def all_to_all(self, arrays: Sequence[Array]) -> Exchanging[list[Array]]:
        """Gives each member one array, and takes one from each."""
        received = yield dict(enumerate(arrays)), range(self.size)
        return list(received.values())


class Routine(NamedTuple):
    """`steps` takes the member, its inputs, and the plan's entries by keyword."""

    name: str
    steps: Callable[..., Exchanging[list[Array]]]
    # From a rank and the plan, the ranks that it exchanges with. None stands for all.
    partners: Partners


_ROUTINES: dict[str, Routine] = {}


def routine(name: str, partners: Partners = lambda rank, plan: None) -> Callable[[Any], Routine]:
    return lambda steps: _ROUTINES.setdefault(name, Routine(name, steps, partners))


# Tensors are listed one argument after another, with every member's piece of each. `plan` is JSON.
_ARGUMENTS = "inputs: T -> outputs: Tout"
_ATTRS = "T: list(type); Tout: list(type); shapes: list(shape); routine: string; plan: string"
_FACTS: dict[str, Any] = {
    "shape": lambda inputs, *, shapes: list(shapes),
    "stateful": True,
    "differentiable": False,
    "label": lambda attrs: ("collective", f"mesh {attrs['routine']}"),
}


@op("_RoutinePart", _ARGUMENTS, f"{_ATTRS}; tasks: list(string); ranks: list(int)", **_FACTS)
def routine_part(
    inputs: list[Any], *, routine: str, plan: str, tasks: Sequence[str], ranks: Sequence[int], runtime: Runtime
) -> list[Any]:
    """`tasks` are every member's, and `ranks` are those held here."""
    wire, steps, entries = TaskWire(runtime, tasks, ranks), _ROUTINES[routine].steps, json.loads(plan)
    running = {
        rank: steps(Member(rank, len(tasks), runtime), *inputs[place :: len(ranks)], **entries)
        for place, rank in enumerate(ranks)
    }
    received: dict[int, Any] = dict.fromkeys(ranks)
    results: list[list[Array]] = []
    while not results:
        runtime.check_cancelled()
        expected = {}
        for rank, member in running.items():
            try:
                outgoing, expected[rank] = member.send(received.pop(rank))
            except StopIteration as end:
                results.append(end.value)
                continue
            for target, array in outgoing.items():
                wire.send(rank, target, array)
        received = {rank: {each: wire.receive(each, rank) for each in sources} for rank, sources in expected.items()}
    return [array for output in zip(*results, strict=True) for array in output]


def _split(homes: tuple[str, ...], specs: tuple[Spec, ...], attrs: Attrs) -> list[Share]:
    whole = dict(run_routine.resolve(specs, attrs).attrs)
    size, plan, partners = whole.pop("size"), json.loads(whole["plan"]), _ROUTINES[whole["routine"]].partners
    tasks, shares = homes[:size], []
    for task in dict.fromkeys(tasks):
        ranks = tuple(rank for rank, home in enumerate(tasks) if home == task)
        inputs, outputs = (
            tuple(first + rank for first in range(0, len(whole[name]), size) for rank in ranks)
            for name in ("T", "Tout")
        )
        own = whole | {"tasks": tasks, "ranks": ranks, "T": tuple(whole["T"][at] for at in inputs)}
        own |= {name: tuple(whole[name][at] for at in outputs) for name in ("Tout", "shapes")}
        named = [partners(rank, plan) for rank in ranks]
        peers = {tasks[other] for each in named for other in (range(size) if each is None else each)} - {task}
        shares.append(Share(task, routine_part, inputs, outputs, tuple(own.items()), tuple(sorted(peers))))
    return shares


@op("_Routine", _ARGUMENTS, f"{_ATTRS}; size: int", split=_split, **_FACTS)
def run_routine(inputs: list[Any], *, routine: str, plan: str, size: int, runtime: Runtime) -> Any:
    """A routine as graphs see it. It has no more outputs than inputs. This kernel is for a task with every member."""
    tasks = (runtime.task,) * size
    return routine_part.kernel(inputs, routine=routine, plan=plan, tasks=tasks, ranks=range(size), runtime=runtime)
