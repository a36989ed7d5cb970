"""Issuing a stored graph's ops again, into the graph that is being traced.

So it is placed, specialised to its arguments' shapes and differentiated just as Python code is.
"""

import contextlib
from collections.abc import Sequence

from eagerly._runtime import dispatch
from eagerly._runtime.backend import Value
from eagerly._runtime.devices import device
from eagerly._runtime.local import LITERALS
from eagerly._runtime.scope import scoped
from eagerly._tensor import Tensor, raw_ops
from eagerly._tracing import branches, control_flow, loops
from eagerly._tracing.body import record
from eagerly._tracing.trace import running_trace
from eagerly_core import dtypes
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import identity
from eagerly_core.specs import spec_of


def replay(function: Function, values: Sequence[Value]) -> list[Value]:
    gradient = function.gradient
    if gradient is None:
        return _replay_nodes(function, values)
    with scoped(recorders=()):
        # Tapes tell values apart by identity, and an output may be an input.
        outputs = [dispatch.execute(identity, (value,))[0] for value in _replay_nodes(function, values)]

    def pull_back(seeds: dict[int, Value], wanted: list[int]) -> dict[int, Value]:
        given = [seeds.get(at) or control_flow.zeros_like(output) for at, output in enumerate(outputs)]
        return dict(enumerate(replay(gradient, [*values, *given])))

    record(function.name, values, outputs, pull_back)
    return outputs


def _replay_nodes(function: Function, arguments: Sequence[Value]) -> list[Value]:
    trace = running_trace()
    values = {node: [value] for node, value in zip(function.parameters, arguments, strict=True)}
    outer = trace.origin
    try:
        for node in function.nodes:
            trace.origin = node
            with device(node.device) if node.device else contextlib.nullcontext():
                values[node] = _replay_node(node, [values[source][port] for source, port in node.inputs])
    finally:
        trace.origin = outer
    return [values[node][port] for node, port in function.outputs]


def _replay_node(node: Node, inputs: list[Value]) -> list[Value]:
    content = Edge(node, 0).constant
    if content is not None and not node.device:
        return [Value(spec_of(content), LITERALS, content)]
    if not node.functions:
        return list(dispatch.execute(node.op, inputs, tuple(node.attrs.items())))
    kind, functions = ir.kind_of(node), node.functions
    if kind == "Call":
        return replay(functions["f"], inputs)
    if kind == "While":
        return _replay_loop(functions["cond"], functions["body"], inputs)
    results = branches.cond(
        _truth(inputs[0]),
        lambda: list(map(Tensor, replay(functions["then_branch"], inputs[1:]))),
        lambda: list(map(Tensor, replay(functions["else_branch"], inputs[1:]))),
    )
    return [tensor._value for tensor in results]


def _replay_loop(cond: Function, body: Function, inputs: list[Value]) -> list[Value]:
    varying = [position for position in range(len(inputs)) if not body.passes_through(position)]

    def all_of(variables: dict[int, Tensor]) -> list[Value]:
        return [variables[at]._value if at in variables else value for at, value in enumerate(inputs)]

    def step(variables: dict[int, Tensor]) -> dict[int, Tensor]:
        results = replay(body, all_of(variables))
        return {at: Tensor(results[at]) for at in varying}

    initial = {at: Tensor(inputs[at]) for at in varying}
    return all_of(loops.while_loop(lambda variables: _truth(replay(cond, all_of(variables))[0]), step, initial))


def _truth(value: Value) -> Tensor:
    """TensorFlow lets any number stand for a bool."""
    tensor = Tensor(value)
    return tensor if tensor.dtype == dtypes.bool_ else raw_ops.Cast(tensor, DstT=dtypes.bool_)
