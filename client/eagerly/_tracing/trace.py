"""The tracer: it takes ops from dispatch, and makes nodes of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from eagerly._runtime import composite, dispatch
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.composite import Layout, is_composite
from eagerly._runtime.placement import transfer
from eagerly._runtime.scope import SCOPE, Recorder, Scope, scoped
from eagerly._tracing.guards import Guard, Guards
from eagerly._tracing.observer import unobserved
from eagerly._tracing.sites import CALLER, CALLERS_GUARD, CallersDevices, Request, Site, Sites, leaked
from eagerly._views import Storage
from eagerly_core.dtypes import resource
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.graph import frames, ir
from eagerly_core.graph.collector import collecting_seldom
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import identity
from eagerly_core.names import DeviceName
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import Spec

_MOST_OPS = 250_000  # So that an endless loop is refused within a minute.

T = TypeVar("T")
Entry: TypeAlias = tuple[Op, Sequence[Value], Attrs, Sequence[Value]]


class Token:
    """Stands for a trace in its values, so that one that leaks keeps no captured tensor alive."""

    active = False


class Segment(NamedTuple):
    """What one run of Python code added to a trace. `log` is what a tape would have seen of it."""

    nodes: list[Node]
    log: list[Entry]
    # The outputs of stateful nodes, which cannot be computed again. A loop adds its reads of what it overwrites.
    effects: list[Value]


class Trace(Recorder):
    """The graph of a function, of a branch, or of a loop's body. Gradients continue it later."""

    def __init__(self, name: str, sites: Sites, outer: "Trace | None" = None) -> None:
        self.name, self.sites = name, sites
        self.depth: int = 1 if outer is None else outer.depth + 1
        ir.check_depth(self.depth, name)
        self.guards: Guards = Guards() if outer is None else outer.guards
        # Values from outside, with the parameter that each became. One on a custom device has none: its parts do.
        self.captures: dict[Value, Value | None] = {}
        # While a stored graph is replayed: the node whose name and frames new nodes take.
        self.origin: Node | None = None
        # Tensors from outside that the code wrote to, with the value that each had before, by the storage's id.
        self.written: dict[int, tuple[Storage, Value]] = {}
        self._token = Token()
        self._names = ir.Names()
        self._segment = Segment([], [], [])
        self._constants: dict[Value, Value] = {}
        self._composites: set[Value] = set()

    def run(self, code: Callable[[], T], **scope: Any) -> tuple[T, Segment]:
        """Traces `code`, with these changes to the scope."""
        segment = self._segment = Segment([], [], [])
        self._constants = {}
        self._token.active = True
        if self.depth == 1:
            scope["guard"] = CALLERS_GUARD
        try:
            with collecting_seldom(), scoped(tracer=self, recorders=(self,), **scope):
                return code(), segment
        finally:
            self._token.active = False

    def record(self, op: Op, inputs: Sequence[Value], attrs: Attrs, outputs: Sequence[Value]) -> None:
        self._segment.log.append((op, inputs, attrs, outputs))
        self._capture_composites(inputs)
        self._composites.update(filter(is_composite, outputs))

    def assume(self, name: str, read: Callable[[], object]) -> None:
        self.guards.add(Guard(name, read, read()))

    def will_write(self, storage: Storage, value: Value) -> None:
        if value.backend.is_composite:
            is_own = value in self._composites
        else:
            is_own = value.backend.symbolic and value.data[0] is self._token
        if is_own:
            return
        if self.depth > 1:
            raise InvalidArgumentError(
                "a branch of eg.cond or the body of eg.while_loop cannot write to a tensor from outside it; "
                "return the new value, make it a loop variable, or use an eg.Variable"
            )
        self.written.setdefault(id(storage), (storage, value))

    def _capture_composites(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.backend.is_composite and value not in self._composites:
                self.captures.setdefault(value, None)

    def results(self, values: Sequence[Value]) -> list[Value]:
        """Makes these values fit to be results. The trace must be running, since a literal becomes a node."""
        self._capture_composites(values)
        for part in composite.parts(values):
            self.own(part)
        return [value if value.backend.pull else self.own(value) for value in values]

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs, device: Device | None) -> Sequence[Value]:
        scope = SCOPE.get()
        if op.split is not None:
            own = list(map(self.own, inputs))
            node = ir.make_node(self._name(op.name), op, _edges(own), dict(attrs))
            return self._add(node, own, self.sites.add(None), [value.backend for value in own])
        backend = dispatch.place(inputs, device, scope)
        if backend.is_composite:
            return backend.execute(op, inputs, attrs)
        plain = [transfer(each, backend) if each.backend.is_composite else each for each in inputs]
        return unobserved(self._add_op, op, plain, attrs, device, scope)

    def _add_op(self, op: Op, inputs: list[Value], attrs: Attrs, device: Device | None, scope: Scope) -> list[Value]:
        own = list(map(self.own, inputs))
        if op is identity and (content := own[0].backend.peek(own[0])) is not None:
            node, own = ir.constant(self._name("Const"), content), []
        else:
            node = ir.make_node(self._name(op.name), op, _edges(own), dict(attrs))
        if device is not None:
            return self._add(node, own, self.site(Scope((device,), device._name), own))
        return self._add(
            node, own, _site_of(own[0]) if own and own[0].spec.dtype is resource else self.site(scope, own)
        )

    def call(
        self, kind: str, inputs: Sequence[Value], functions: Mapping[str, Function], like: Sequence[Value], site: Site
    ) -> list[Value]:
        """Adds a node that runs functions. Its outputs have the specs and the sites of `like`."""
        own = list(map(self.own, inputs))
        node = ir.make_call(self._name(kind), kind, _edges(own), functions, [value.spec for value in like])
        return self._add(node, own, site, [value.backend for value in like])

    def site(self, scope: Scope, inputs: Sequence[Value], remote_only: bool = False) -> Site:
        """The site of an op in this scope."""
        request: Request = scope.device_name
        if isinstance(scope.devices, CallersDevices):
            request = CALLER
        elif not scope.devices or (backend := scope.devices[0]._backend).is_composite:
            request = None
        elif isinstance(backend, Site):
            if backend.sites is not self.sites:
                raise leaked()
            return backend
        return self.sites.add(request, inputs, remote_only)

    def parameter(self, name: str, spec: Spec, site: Site) -> Value:
        node = ir.parameter(self._names.unique(name), spec, site=site)
        return Value(node.specs[0], site, (self._token, Edge(node, 0)))

    def parameter_like(self, like: Value, flat: Iterable[Value], layout: Layout | None = None) -> Value:
        """A parameter that is made of these flat ones. It has the layout of `like`, unless it is given another."""
        value = composite.unflatten(layout or composite.layout_of(like), iter(flat))
        value.weak = like.weak
        self._composites.add(value)
        return value

    def own(self, value: Value) -> Value:
        """The value in this graph: itself, a constant, or a parameter that captures it."""
        backend = value.backend
        if isinstance(backend, Site):
            if value.data[0] is self._token:
                return value
            if backend.sites is not self.sites or self.depth == 1:
                raise leaked()
        elif not backend.pull:
            if value not in self._constants:
                node = ir.constant(self._names.unique("Const"), np.asarray(value.data))
                (self._constants[value],) = self._add(node, (), self.sites.add(None))
                self._constants[value].weak = value.weak
            return self._constants[value]
        captured = self.captures.get(value)
        if captured is None:
            captured = self.captures[value] = self.parameter("captured", value.spec, self.entry_site(value))
        return captured

    def entry_site(self, value: Value) -> Site:
        """The site of a value as it comes into this graph.

        In a cond or a loop, a tensor from the client draws no op there: that would cost messages in each iteration.
        """
        site = value.backend
        if not isinstance(site, Site):
            site = self.sites.add(value.backend.device if value.backend.pull else None)
            self.sites.captured.append((site, value.spec))
        if self.depth == 1 or value.spec.dtype is resource:
            return site
        return self.sites.add(None, [Value(value.spec, site, None)], remote_only=True)

    def _name(self, wanted: str) -> str:
        return self._names.unique(self.origin.name if self.origin else wanted)

    def _add(self, node: Node, inputs: Sequence[Value], site: Site, sites: Sequence[Any] = ()) -> list[Value]:
        node.site, node.guard = site, SCOPE.get().guard
        node.device = str(site.request) if isinstance(site.request, DeviceName) else ""
        node.trace = (self.origin and self.origin.trace) or frames.user_frames(Trace.run.__code__)
        for source in map(_site_of, inputs):
            if source.consumer is None and source is not site:
                source.consumer = site
        outputs = [Value(edge.spec, sites[edge.port] if sites else site, (self._token, edge)) for edge in node.outputs]
        self._segment.nodes.append(node)
        if len(self._segment.nodes) > _MOST_OPS:
            raise InvalidArgumentError(
                f"{self.name} has more than {_MOST_OPS:,} ops; write its long loop with eg.while_loop"
            )
        if node.stateful:
            self._segment.effects.extend(value for value in outputs if value.spec.held is None)
        return outputs

    def function(self, name: str, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Function:
        """The function that `nodes` make from these flat inputs to these flat outputs."""
        inputs = list(map(self.own, inputs))
        function = ir.extract(name, nodes, _edges(inputs), _edges(list(map(self.own, outputs))))
        for parameter, value in zip(function.parameters, inputs, strict=True):
            parameter.site = value.backend
        return function


def current_trace() -> Trace | None:
    return SCOPE.get().tracer  # type: ignore[return-value]


def running_trace() -> Trace:
    trace = current_trace()
    assert trace is not None
    return trace


def _edges(values: Sequence[Value]) -> list[Edge]:
    return [value.data[1] for value in values]


def _site_of(value: Value) -> Site:
    return value.backend  # type: ignore[return-value]
