"""The ops that one call on a mesh issued to its members, kept so that the next such call can skip the planning."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from eagerly._runtime.backend import Device, Value
from eagerly._runtime.scope import SCOPE, Recorder
from eagerly._runtime.split import execute_split
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op

_MOST_STEPS = 1 << 14


class _Step(NamedTuple):
    op: Op
    attrs: Attrs
    # None for an op that spans members.
    device: Device | None
    inputs: list[int]
    outputs: slice
    # The slots that no later step reads.
    dying: list[int]


class Script(Recorder):
    """Each value has a numbered slot. The first hold the parts of the call's inputs."""

    def __init__(self, parts: Sequence[Value]) -> None:
        self._count = len(parts)
        # Host data, which is the same in every call.
        self._start: list[Value | None] = [None] * len(parts)
        # Weak, so that each value is still freed after its last use.
        self._slots = weakref.WeakKeyDictionary({part: slot for slot, part in enumerate(parts)})
        self._steps: list[_Step] = []
        self._results: list[int] = []
        # False once the ops turn out to depend on more than the forms of the inputs.
        self.is_repeatable = len(self._slots) == len(parts)

    def record(self, op: Op, inputs: Sequence[Value], attrs: Attrs, outputs: Sequence[Value]) -> None:
        values = [*outputs, *inputs]
        if not self.is_repeatable or not values or any(value.backend.is_composite for value in values):
            return
        device = None if op.split else values[0].backend.device
        slots = list(map(self._slot_of, inputs))
        is_copy = device is not None and any(x.backend.pull and x.backend.device is not device for x in inputs)
        self.is_repeatable &= not is_copy and len(self._steps) < _MOST_STEPS
        first = len(self._start)
        self._start += [None] * len(outputs)
        self._slots.update({output: slot for slot, output in enumerate(outputs, first)})
        self._steps.append(_Step(op, attrs, device, slots, slice(first, len(self._start)), []))

    def _slot_of(self, value: Value) -> int:
        if not value.backend.pull:
            self._start.append(value)
            return len(self._start) - 1
        self.is_repeatable &= value in self._slots
        return self._slots.get(value, 0)

    def finish(self, results: Sequence[Value]) -> None:
        self._results = list(map(self._slot_of, results))
        needed = set(self._results)
        for step in reversed(self._steps):
            step.dying.extend({*step.inputs, *range(step.outputs.start, step.outputs.stop)} - needed)
            needed.update(step.inputs)
        self._slots.clear()

    def replay(self, parts: Sequence[Value]) -> list[Value]:
        slots: Any = [*parts, *self._start[self._count :]]
        for op, attrs, device, inputs, outputs, dying in self._steps:
            given = list(map(slots.__getitem__, inputs))
            slots[outputs] = (
                execute_split(op, given, attrs) if device is None else device._backend.execute(op, given, attrs)
            )
            for slot in dying:
                slots[slot] = None
        return list(map(slots.__getitem__, self._results))


def running_script() -> Script | None:
    recorders = SCOPE.get().recorders
    return recorders[0] if recorders and type(recorders[0]) is Script else None


def depends_on_data() -> None:
    """Says that the ops of the running call depend on some tensor's elements."""
    if (script := running_script()) is not None:
        script.is_repeatable = False
