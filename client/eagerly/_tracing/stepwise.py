"""Running a placed function op by op from the client, where one of its tasks cannot take a part of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from eagerly._runtime.backend import Device, Value
from eagerly._runtime.local import LITERALS
from eagerly._runtime.placement import transfer
from eagerly._runtime.split import execute_split
from eagerly._tracing.sites import Placement
from eagerly_core import dtypes
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.graph.schedule import Plan, Scheduler
from eagerly_core.library.control.identity import identity
from eagerly_core.ops.registry import Kernel
from eagerly_core.specs import spec_of


class Stepwise:
    def __init__(self, function: Function, placement: Placement) -> None:
        self._plan = _OnBackends(function, placement).plan()

    def __call__(self, arguments: Sequence[Value], devices: Sequence[Device]) -> list[Value]:
        """The outputs, on these devices. Tapes tell values apart by identity, so each is a new one."""
        taken, outputs = set(arguments), []
        for value, device in zip(self._plan(*arguments), devices, strict=True):
            if value.spec.dtype is not dtypes.resource and (value in taken or value.backend is not device._backend):
                (value,) = device._backend.execute(identity, (value,), ())
            taken.add(value)
            outputs.append(value)
        return outputs


class _OnBackends(Scheduler):
    """Makes a plan whose values are the client's handles, and whose kernels send each op to its device."""

    def __init__(self, function: Function, placement: Placement) -> None:
        super().__init__(function)
        self._placement = placement
        placed = (node for node in (*function.parameters, *function.nodes) if node.site is not None)
        self._devices = {node: placement.settle(node.site) for node in placed}

    def _constant(self, node: Node) -> Value:
        content = node.attrs["value"].array
        return Value(spec_of(content), LITERALS, content)

    def _call(self, node: Node, dying: Sequence[Edge]) -> tuple[Kernel, Sequence[Edge]]:
        if node.functions:
            plans = {attr: _OnBackends(each, self._placement).plan() for attr, each in node.functions.items()}
            return functools.partial(_run_functions, ir.kind_of(node), plans), node.inputs
        send = functools.partial(_send, node, self._devices)
        return (lambda *inputs: send(*inputs)[0]) if node.op.signature.has_one_output else send, node.inputs


def _send(node: Node, devices: Mapping[Node, Device], *inputs: Value) -> Sequence[Value]:
    op, attrs = node.op, tuple(node.attrs.items())
    if op.split is not None:
        pairs = zip(inputs, node.inputs, strict=True)
        placed = [x if x.backend.pull else transfer(x, devices[edge.node]._backend) for x, edge in pairs]
        return execute_split(op, placed, attrs)
    if op.static:
        specs = zip(inputs, ir.input_specs(op, node.inputs, node.attrs), strict=True)
        inputs = tuple(x if spec.value is None else Value(spec, LITERALS, x.data) for x, spec in specs)
    if inputs and inputs[0].spec.dtype is dtypes.resource:
        return inputs if op is identity else inputs[0].backend.execute(op, inputs, attrs)
    return devices[node]._backend.execute(op, inputs, attrs)


def _run_functions(kind: str, plans: Mapping[str, Plan], *inputs: Any) -> Sequence[Value]:
    if kind == "Call":
        return plans["f"](*inputs)
    if kind == "If":
        return plans["then_branch" if _is_true(inputs[0]) else "else_branch"](*inputs[1:])
    variables: Sequence[Value] = inputs
    while _is_true(plans["cond"](*variables)[0]):
        variables = plans["body"](*variables)
    return variables


def _is_true(predicate: Value) -> bool:
    return bool(predicate.backend.download(predicate))
