"""The pass that lets a forward op keep what its gradient op would otherwise compute again."""

from collections.abc import Sequence
from typing import Any

from eagerly_core.engines import Engine
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.ops.registry import Op, Reuse


def reuse_work(function: Function, engine: Engine) -> Function:
    rules = {node: rule for node in function.nodes if (rule := node.op.reuse) and engine.prefers_numpy(node.op)}
    if not rules:
        return function
    wanted = {rule.forward for rule in rules.values()}
    forwards: dict[tuple[Any, ...], Node] = {}
    keepers: dict[Node, Reuse] = {}
    sources: dict[Node, Node] = {}
    for node in function.nodes:
        if node.op in wanted:
            forwards[node.op, *node.inputs] = node
        elif (rule := rules.get(node)) and (first := forwards.get((rule.forward, *node.inputs[rule.shared]))):
            is_sized = all(edge.spec.size for edge in node.inputs)
            if is_sized and first.attrs == node.attrs and rule.pays(*(edge.spec for edge in first.inputs)):
                keepers[first], sources[node] = rule, first
    kept: dict[Node, Edge] = {}

    def visit(original: Node, node: Node) -> Node:
        if original in keepers:
            node = _as(keepers[original].keeping, node, node.inputs)
            kept[original] = node.outputs[-1]
        elif original in sources:
            rule, inputs = keepers[sources[original]], list(node.inputs)
            inputs[rule.replaced] = kept[sources[original]]
            node = _as(rule.using, node, inputs)
        return node

    return ir.rewrite(function, visit)


def _as(op: Op, node: Node, inputs: Sequence[Edge]) -> Node:
    attrs: dict[str, Any] = {name: value for name, value in node.attrs.items() if name in op.signature.attrs}
    return ir.make_node(node.name, op, inputs, attrs, device=node.device, trace=node.trace, control=node.control)
