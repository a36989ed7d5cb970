"""Running a placed function op by op from the client, where one of its tasks cannot take a part of it."""

from collections.abc import Iterator, Sequence

from eagerly._runtime.backend import Device, Value
from eagerly._runtime.local import LITERALS
from eagerly._runtime.placement import transfer
from eagerly._runtime.split import execute_split
from eagerly._tracing.sites import Placement
from eagerly_core import dtypes
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Function, Node
from eagerly_core.library.control.identity import const, identity
from eagerly_core.specs import spec_of


def _all_nodes(function: Function) -> Iterator[Node]:
    for node in (*function.parameters, *function.nodes):
        yield node
        for called in node.functions.values():
            yield from _all_nodes(called)


class Stepwise:
    def __init__(self, function: Function, placement: Placement) -> None:
        self._function = function
        self._devices = {node: placement.settle(node.site) for node in _all_nodes(function) if node.site is not None}

    def __call__(self, arguments: Sequence[Value], devices: Sequence[Device]) -> list[Value]:
        """The outputs, on these devices. Tapes tell values apart by identity, so each is a new one."""
        taken, outputs = set(arguments), []
        for value, device in zip(self._run(self._function, arguments), devices, strict=True):
            if value.spec.dtype is not dtypes.resource and (value in taken or value.backend is not device._backend):
                (value,) = device._backend.execute(identity, (value,), ())
            taken.add(value)
            outputs.append(value)
        return outputs

    def _run(self, function: Function, arguments: Sequence[Value]) -> list[Value]:
        values = {node: [value] for node, value in zip(function.parameters, arguments, strict=True)}
        last_users = {edge.node: node for node in function.nodes for edge in node.inputs}
        kept = {edge.node for edge in function.outputs}
        for node in function.nodes:
            inputs = [values[source][port] for source, port in node.inputs]
            values[node] = list((self._call if node.functions else self._step)(node, inputs))
            for source, _ in node.inputs:
                if last_users[source] is node and source not in kept:
                    values.pop(source, None)
        return [values[node][port] for node, port in function.outputs]

    def _step(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op, attrs = node.op, tuple(node.attrs.items())
        if op is const:
            content = node.attrs["value"].array
            return [Value(spec_of(content), LITERALS, content)]
        if op.split is not None:
            pairs = zip(inputs, node.inputs, strict=True)
            placed = [x if x.backend.pull else transfer(x, self._devices[edge.node]._backend) for x, edge in pairs]
            return execute_split(op, placed, attrs)
        if op.static:
            specs = zip(inputs, ir.input_specs(op, node.inputs, node.attrs), strict=True)
            inputs = [x if spec.value is None else Value(spec, LITERALS, x.data) for x, spec in specs]
        if inputs and inputs[0].spec.dtype is dtypes.resource:
            return inputs if op is identity else inputs[0].backend.execute(op, inputs, attrs)
        return self._devices[node]._backend.execute(op, inputs, attrs)

    def _call(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        kind, functions = ir.kind_of(node), node.functions
        if kind == "Call":
            return self._run(functions["f"], inputs)
        if kind == "If":
            return self._run(functions["then_branch" if _is_true(inputs[0]) else "else_branch"], inputs[1:])
        while _is_true(self._run(functions["cond"], inputs)[0]):
            inputs = self._run(functions["body"], inputs)
        return inputs


def _is_true(predicate: Value) -> bool:
    return bool(predicate.backend.download(predicate))
