"""A task's part of a collective as two ops of a function, between which the task computes."""

from collections.abc import Callable
from typing import Any

from eagerly_core import dtypes
from eagerly_core.collectives.parts import PART_ATTRS, TaskWire, agreed_program, label_of, request_in
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.registry import op
from eagerly_core.runtime import Runtime
from eagerly_core.stages import Stages, finish
from eagerly_core.timeline import Label, Timeline, describe


class _Begun:
    dtype = dtypes.resource
    held = None

    def __init__(self, wait: Callable[[], Any]) -> None:
        self.wait = wait


@op(
    "_BeginCollective",
    "inputs: T, like: L -> begun: resource",
    PART_ATTRS,
    shape=lambda inputs, like, **_: (),
    stateful=True,
    label=lambda attrs: ("collective", f"begin {attrs['kind']}"),
)
def begin_collective(inputs: list[Any], like: list[Any], *, runtime: Runtime, **attrs: Any) -> _Begun:
    """Starts what `_CollectivePart` does. No other collective may use its `channel` until it has ended."""
    tasks, ranks = attrs["tasks"], attrs["ranks"]
    program = agreed_program(request_in(attrs), attrs["T"], attrs["shapes"], ranks, tasks)
    if program is None or attrs["timeout"] or len(set(tasks)) == 1:
        raise InvalidArgumentError("only a collective of several tasks, with known shapes and no timeout, can be begun")

    def work(own: Runtime) -> Stages[Any]:
        stages = program.in_stages(inputs, TaskWire(own, tasks, ranks, attrs["channel"]), own)
        return (
            stages if own.timeline is None else _timed(stages, own.timeline, Label(*label_of(attrs)), describe(inputs))
        )

    return _Begun(runtime.in_background(work))


def _timed(stages: Stages[Any], timeline: Timeline, label: Label, detail: str) -> Stages[Any]:
    for _ in range(2):
        yield timeline.run(label, detail, (), next, stages)
    return timeline.run(label, detail, (), finish, stages)


@op(
    "_EndCollective",
    "begun: resource -> outputs: T",
    "T: list(type); shapes: list(shape)",
    shape=lambda begun, *, shapes, **_: list(shapes),
    stateful=True,
    label=lambda _: ("wait", "wait for a collective"),
)
def end_collective(begun: Any) -> Any:
    if not isinstance(begun, _Begun):
        raise InvalidArgumentError("the input must be a handle from _BeginCollective")
    return begun.wait()
