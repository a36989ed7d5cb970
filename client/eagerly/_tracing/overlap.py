"""A pass over one task's part of a function, which lets it compute while its large all-reduces are on their way.

Each begins where it stood, and ends where a result is first needed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from eagerly_core.collectives.overlapped import begin_collective, end_collective
from eagerly_core.collectives.parts import collective_part
from eagerly_core.collectives.routines import routine_part
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import const, recv_from, send_to
from eagerly_core.library.state.variable_ops import read_variable
from eagerly_core.specs import LARGE, Spec, total_bytes

# These are stateful, but leave nothing behind if the call fails.
_HARMLESS = (read_variable, send_to, recv_from, collective_part, routine_part)


def is_large_all_reduce(attrs: Mapping[str, Any], specs: Sequence[Spec]) -> bool:
    """`specs` are those of all members, so that each comes to the same answer."""
    return (
        attrs["kind"] == "all_reduce"
        and not (attrs["timeout"] or attrs["L"])
        and all(spec.size is not None for spec in specs)
        and total_bytes(specs) >= LARGE * attrs["size"]
    )


def ends_overlap(node: Node) -> bool:
    """Whether no all-reduce may pass the node. A variable, for one, must not change before one that might fail."""
    if node.functions:
        return any(_has_effects(each) for each in node.functions.values())
    op = node.op
    return op.stateful and op.split is None and op not in _HARMLESS


def _has_effects(function: Function) -> bool:
    return any(
        any(map(_has_effects, node.functions.values())) if node.functions else node.op is not read_variable
        for node in function.nodes
        if node.stateful
    )


def overlap(function: Function) -> Function:
    if not any(node.op is collective_part or node.functions for node in function.nodes):
        return function
    return _Pass(function).run()


def _may_overlap(node: Node) -> bool:
    if node.op is not collective_part or len(set(node.attrs["tasks"])) == 1:
        return False
    attrs = node.attrs
    dtypes = attrs["T"][: len(attrs["T"]) // len(attrs["ranks"])] * attrs["size"]
    return is_large_all_reduce(attrs, [Spec(*pair) for pair in zip(dtypes, attrs["shapes"], strict=True)])


class _Pass:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._nodes: list[Node] = []
        self._new = {edge: edge for node in function.parameters for edge in node.outputs}
        # In order: all-reduces that have begun, each with the node that began it, and views of their results.
        self._waiting: dict[Node, Node | None] = {}

    def run(self) -> Function:
        for node in self._function.nodes:
            needed = [edge.node for edge in node.inputs if edge.node in self._waiting]
            if needed and node.op.view and all(x.node.op is const or x.node in needed for x in node.inputs):
                self._waiting[node] = None
                continue
            if self._waiting and ends_overlap(node):
                needed = list(self._waiting)
            for each in needed:
                self._end_through(each)
            if _may_overlap(node):
                self._begin(node)
            else:
                self._emit(node, functions={attr: overlap(each) for attr, each in node.functions.items()})
        for each in list(self._waiting):
            self._end_through(each)
        return self._function.replace(nodes=self._nodes, outputs=[self._new[edge] for edge in self._function.outputs])

    def _emit(self, node: Node, **changes: Any) -> None:
        self._add(node.replace(inputs=[self._new[edge] for edge in node.inputs], **changes), node)

    def _add(self, node: Node, stands_for: Node) -> None:
        self._nodes.append(node)
        self._new.update(zip(stands_for.outputs, node.outputs, strict=True))

    def _begin(self, node: Node) -> None:
        """Its name is the same on every member, and keeps its messages apart from those of the others on their way."""
        for namesake in [each for each in self._waiting if each.name == node.name]:
            self._end_through(namesake)
        inputs, attrs = [self._new[edge] for edge in node.inputs], {**node.attrs, "channel": f"{node.name}:"}
        begun = ir.make_node(node.name, begin_collective, inputs, attrs, device=node.device, trace=node.trace)
        self._nodes.append(begun)
        self._waiting[node] = begun

    def _end_through(self, last: Node) -> None:
        while last in self._waiting:
            node = next(iter(self._waiting))
            begun = self._waiting.pop(node)
            if begun is None:
                self._emit(node)
            elif begun is self._nodes[-1]:  # Nothing would overlap it.
                self._add(self._nodes.pop().replace(op=collective_part, specs=node.specs), node)
            else:
                attrs = {"T": node.attrs["T"], "shapes": tuple(spec.shape for spec in node.specs)}
                fields = {"device": node.device, "trace": node.trace}
                self._add(ir.make_node(node.name, end_collective, [Edge(begun, 0)], attrs, **fields), node)
