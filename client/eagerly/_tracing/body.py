"""Traced code as something to call and to differentiate.

A gradient continues the forward trace, so that custom gradients and their closures work as they do eagerly.
It computes again the forward values that it needs, except those of stateful ops, which the forward call saves.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from eagerly._autodiff.recording import Recording
from eagerly._indexed_slices import IndexedSlices, sparse_shape, tensors_in
from eagerly._runtime import composite, dispatch
from eagerly._runtime.backend import Value
from eagerly._runtime.composite import Origin, is_composite
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly._tracing.launch import Launcher
from eagerly._tracing.observer import observing
from eagerly._tracing.sites import CallersDevices, Placement
from eagerly._tracing.trace import Segment, Trace, current_trace, running_trace
from eagerly_core.graph.collector import collecting_seldom
from eagerly_core.graph.ir import Function
from eagerly_core.graph.pruning import prune
from eagerly_core.ops.registry import Op
from eagerly_core.ops.signature import Signature

_ANY_INPUTS = Signature("inputs: T ->", "T: list(type)")

# Takes the gradients of an op's outputs by position, and the positions of the inputs whose gradients are
# wanted. Gives those by position, and leaves out any that no output depends on.
Pullback = Callable[[dict[int, Value], list[int]], Mapping[int, Value | IndexedSlices]]


def record(
    name: str, inputs: Sequence[Value], outputs: Sequence[Value], pullback: Pullback, body: "Body | None" = None
) -> None:
    """Shows tapes one op from `inputs` to `outputs`."""

    def rule(f: Any, node: Any, *dys: Tensor | None) -> list[Any]:
        seeds = {
            position: in_form_of(dy._value, outputs[position]) for position, dy in enumerate(dys) if dy is not None
        }
        found = pullback(seeds, [position for position, needed in enumerate(node.needed) if needed])
        return [Tensor(term) if isinstance(term := found.get(at), Value) else term for at in range(len(inputs))]

    op = Op(name, _ANY_INPUTS, tuple, None)
    op.gradient(rule)
    if body is not None and body.joins_clients:
        op.joins_clients, op.body = True, (body.inputs, body.segment.log, body.made)
    for recorder in SCOPE.get().recorders:
        recorder.record(op, inputs, (), outputs)


def in_form_of(value: Value, like: Value) -> Value:
    """`value` on the custom device that `like` is on, or on none, and split as it is. A batch stays one."""
    backends = value.backend, like.backend
    if (
        backends[0] is not backends[1]
        and any(x.is_composite for x in backends)
        and not any(x.is_batch for x in backends)
    ):
        value = dispatch.move(value, like.backend.device)
    return dispatch.split_like(value, like)


class Body:
    """`parameters` are given by each call, and so are `inherited`: the values that forward calls have saved.

    Captured values stand for themselves. Tapes see the parameters and the captures as the call's inputs.
    """

    def __init__(
        self,
        trace: Trace,
        name: str,
        segment: Segment,
        parameters: Sequence[Value],
        results: Sequence[Value],
        inherited: Sequence[Value] = (),
    ) -> None:
        self.trace, self.name, self.segment = trace, name, segment
        self.parameters, self.results, self.inherited = parameters, results, inherited
        self.captures = list(trace.captures)
        self.inputs = [*parameters, *self.captures]
        self.flat_captures = [value for value in self.captures if not value.backend.is_composite]
        # A result that is an input, or is given twice, is the same value to the caller, as it is eagerly.
        slots = {value: slot for slot, value in enumerate(self.inputs)}
        self._slots = [slots.setdefault(value, len(slots)) for value in results]
        self.made = list(slots)[len(self.inputs) :]
        self._has_composites = any(map(is_composite, [*parameters, *self.made]))
        # The results' layouts, by whether a tape sees the call. If none does, it has seen no collective either.
        layouts = list(map(composite.layout_of, self.made))
        self._layouts = {True: layouts, False: [each and each.changed(remove=Origin.COMBINED) for each in layouts]}
        self.joins_clients = any(entry[0].joins_clients for entry in segment.log)
        self._weak = [position for position, value in enumerate(self.made) if value.weak]
        self._backward: dict[Any, Backward] = {}

    def function(self, outputs: Sequence[Value]) -> Function:
        inputs = [*composite.parts(self.parameters), *self.inherited, *self.flat_captures]
        return prune(self.trace.function(self.name, self.segment.nodes, inputs, composite.parts(outputs)))

    def call(self, arguments: Sequence[Value], inherited: Sequence[Value], placement: Placement | None) -> list[Value]:
        """Runs the body with this placement or, with none, adds a call of it to the graph that is being traced."""
        recorded = bool(SCOPE.get().recorders)
        flat = [*(composite.parts(arguments) if self._has_composites else arguments), *inherited, *self.flat_captures]
        launch = placement and placement.launchers.get((self, recorded))
        outputs = (launch or self._prepare(placement, recorded))(flat)
        if self._has_composites and self.made:
            remaining = iter(outputs)
            whole = [composite.unflatten(layout, remaining) for layout in self._layouts[recorded]]
            outputs = [*whole, *remaining]
        for position in self._weak:
            outputs[position].weak = True
        values = [*arguments, *self.captures, *outputs]
        if recorded:
            made, saved = outputs[: len(self.made)], [*inherited, *outputs[len(self.made) :]]
            pullback = functools.partial(self._pull_back, arguments, saved, placement)
            record(self.name, values[: len(self.inputs)], made, pullback, self)
        return [values[slot] for slot in self._slots]

    @collecting_seldom()
    def _prepare(self, placement: Placement | None, saving: bool) -> Callable[[list[Value]], Sequence[Value]]:
        outputs = [*self.made, *(self.segment.effects if saving else ())]
        with self.trace.sites.lock:
            function = self.function(outputs)
            if placement is not None:
                launcher: Launcher = placement.launchers.setdefault((self, saving), Launcher(function, placement))
                return launcher
        trace = running_trace()
        like = [self.trace.own(value) for value in composite.parts(outputs)]
        return lambda flat: trace.call("Call", flat, {"f": function}, like, trace.site(SCOPE.get(), like))

    def _pull_back(
        self,
        arguments: Sequence[Value],
        saved: Sequence[Value],
        placement: Placement | None,
        seeds: dict[int, Value],
        wanted: list[int],
    ) -> dict[int, Value | IndexedSlices]:
        positions = {self.inputs[position]: position for position in wanted}
        backward = self.backward([self.made[position] for position in seeds], list(positions), seeds.values())
        gradients = backward([*arguments, *seeds.values()], saved, placement)
        return {positions[source]: gradient for source, gradient in gradients.items()}

    def backward(self, targets: Sequence[Value], sources: Sequence[Value], seeds: Iterable[Value]) -> "Backward":
        """`seeds` are like the gradients that it will be given. Inside `vmap` any of them may be a batch."""
        batches = [seed if seed.backend.is_batch else None for seed in seeds]
        levels = [entry[0] for entry in SCOPE.get().batching]
        key = (tuple(targets), tuple(sources), *levels, *(each and composite.layout_of(each) for each in batches))
        with self.trace.sites.lock:
            if key not in self._backward:
                self._backward[key] = self._trace_backward(targets, sources, batches)
            return self._backward[key]

    def replay(self) -> "Body":
        """The same code without its effects. It inherits what this one saves."""
        nodes, inherited = (
            [node for node in self.segment.nodes if not node.stateful],
            [*self.inherited, *self.segment.effects],
        )
        return Body(
            self.trace, self.name, Segment(nodes, self.segment.log, []), self.parameters, self.results, inherited
        )

    def _trace_backward(
        self, targets: Sequence[Value], sources: Sequence[Value], batches: Sequence[Value | None]
    ) -> "Backward":
        trace, forward = self.trace, self.segment
        recording = Recording()
        for source in sources:
            recording.watch(source)
        for entry in forward.log:
            recording.record(*entry)

        def seed_for(target: Value, batch: Value | None) -> Value:
            if batch is not None and composite.layout_of(batch) != composite.layout_of(target):
                parts = composite.parts([batch])
                return trace.parameter_like(
                    batch, [trace.parameter("gradient", x.spec, trace.sites.add(None)) for x in parts]
                )
            own = map(trace.own, composite.parts([target]))
            flat = [trace.parameter("gradient", x.spec, x.backend) for x in own]  # type: ignore[arg-type]
            layout = composite.layout_of(target)
            return trace.parameter_like(target, flat, layout and layout.changed(add=Origin.PACKED))

        def differentiate() -> list[Value]:
            flat: list[Value] = []
            for source, gradient in zip(sources, recording.gradients(targets, seeds, sources), strict=True):
                if gradient is not None:
                    shapes[source] = sparse_shape(gradient)
                    flat += [each._value for each in tensors_in(gradient)]
            return trace.results(flat)

        shapes: dict[Value, Any] = {}
        seeds = list(map(seed_for, targets, batches))
        # A custom gradient is the user's code too. While the forward code is being traced, that is already observed.
        with contextlib.nullcontext() if current_trace() else observing(trace.guards):
            gradients, added = trace.run(differentiate, devices=CallersDevices())
        repeatable = [node for node in forward.nodes if not node.stateful]
        segment = Segment(repeatable + added.nodes, forward.log + added.log, added.effects)
        parameters, inherited = [*self.parameters, *seeds], [*self.inherited, *forward.effects]
        body = Body(trace, f"{self.name}_gradient", segment, parameters, gradients, inherited)
        return Backward(body, shapes)


class Backward(NamedTuple):
    """A body's gradient. It takes that body's parameters and a gradient for each target, and inherits what it saves."""

    body: Body
    # The sources that some target depends on, each with its dense shape if its gradient is sparse.
    sources: dict[Value, Any]

    def __call__(
        self, arguments: Sequence[Value], inherited: Sequence[Value], placement: Placement | None
    ) -> dict[Value, Value | IndexedSlices]:
        flat = iter(self.body.call(arguments, inherited, placement))
        return {
            source: IndexedSlices(Tensor(next(flat)), Tensor(next(flat)), shape) if shape else next(flat)
            for source, shape in self.sources.items()
        }


def dense(gradient: Value | IndexedSlices) -> Value:
    return gradient if isinstance(gradient, Value) else gradient._value
