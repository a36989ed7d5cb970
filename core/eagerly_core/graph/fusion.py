"""The pass that joins large elementwise nodes into chains, which an engine runs a tile at a time."""

from collections.abc import Iterator

from eagerly_core.engines import chains
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.state.variable_ops import read_variable
from eagerly_core.ops.registry import Op
from eagerly_core.ops.signature import Signature

# Only plans have it. Its attrs are the `nodes` that it stands for, their outer `inputs`, and the nodes that are `kept`.
CHAIN = Op(
    "_Chain", Signature("inputs: T -> outputs: Tout", "T: list(type); Tout: list(type)"), tuple, None, fresh=True
)


def fuse(function: Function) -> Function:
    if not any(map(_may_join, function.nodes)):
        return function
    groups = list(_groups(function))
    group_of = {node: group for group in groups for node in group}
    needed = {edge.node for edge in function.outputs}
    needed |= {
        edge.node for node in function.nodes for edge in node.inputs if group_of.get(edge.node) is not group_of[node]
    }
    moved: dict[Edge, Edge] = {}
    nodes = []
    for group in groups:
        last = group[-1]
        if _may_join(last):
            inputs = list(dict.fromkeys(edge for node in group for edge in node.inputs if edge.node not in group))
            kept = [node for node in group if node in needed]
            attrs, specs = {"nodes": group, "inputs": inputs, "kept": kept}, [node.specs[0] for node in kept]
            new, outputs = (
                last.replace(op=CHAIN, inputs=inputs, attrs=attrs, specs=specs),
                [Edge(each, 0) for each in kept],
            )
        else:
            new, outputs = last.replace(), last.outputs
        new.inputs = [moved.get(edge, edge) for edge in new.inputs]
        moved.update(zip(outputs, new.outputs, strict=True))
        nodes.append(new)
    return function.replace(nodes=nodes, outputs=[moved.get(edge, edge) for edge in function.outputs])


def _may_join(node: Node) -> bool:
    if not node.op.is_elementwise or node.control or not chains.cannot_fail(node.specs[0]):
        return False
    inputs = [edge.spec for edge in node.inputs]
    return all(spec.size is not None for spec in inputs) and chains.is_worth_it(inputs, node.specs[0])


def _groups(function: Function) -> Iterator[list[Node]]:
    """The nodes in an order in which they can run. One that needs nothing from a chain may go ahead of it."""
    chain: list[Node] = []
    for node in function.nodes:
        if joins := _may_join(node):
            ends = bool(chain) and (node.specs[0].shape != chain[0].specs[0].shape or len(chain) >= chains.MOST_LINKS)
        else:
            is_light = node.op is read_variable or not (node.stateful or node.control or node.op.fresh)
            ends = not is_light or any(edge.node in chain for edge in node.inputs)
        if ends and chain:
            yield chain
            chain = []
        if joins:
            chain.append(node)
        else:
            yield [node]
    if chain:
        yield chain
