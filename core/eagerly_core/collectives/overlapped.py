"""A task's part of a collective as two ops of a function, between which the task computes."""

import functools
from collections.abc import Callable
from typing import Any

from eagerly_core import dtypes
from eagerly_core.collectives.parts import PART_ATTRS, collective_part, label_of
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.registry import op
from eagerly_core.runtime import Runtime
from eagerly_core.timeline import Label, describe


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

    def work(own: Runtime) -> Any:
        run, timeline = functools.partial(collective_part.kernel, inputs, like, runtime=own, **attrs), own.timeline
        return run() if timeline is None else timeline.run(Label(*label_of(attrs)), describe(inputs), (), run)

    return _Begun(runtime.in_background(work))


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
