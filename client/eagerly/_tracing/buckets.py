"""A pass that cuts a large all-reduce into buckets, and moves each up to where its tensors have been made.

It sees the whole function, so every member gets the same buckets in the same order. They depend on the graph alone.
"""

import collections
from collections.abc import Iterator, Sequence

from eagerly._tracing.overlap import ends_overlap, is_large_all_reduce
from eagerly_core.collectives import collective
from eagerly_core.collectives.program import FUSED_BYTES
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import const
from eagerly_core.specs import LARGE

# From this size, copying a tensor into a bucket costs more than its own messages do. A bucket is full at twice that.
# With many members both are larger, so that each member's chunk is.
_ALONE_FROM = 1 << 20
# How many cheap ops between a gradient and its all-reduce, such as a cast and a scaling, move up with it.
_MOST_MOVED = 6


def cut(function: Function) -> Function:
    if not any(node.op is collective or node.functions for node in function.nodes):
        return function
    return function if any(node.control for node in function.nodes) else _Pass(function).run()


def all_reduce_of(name: str, like: Node, tensors: Sequence[Sequence[Edge]]) -> tuple[Node, list[list[Edge]]]:
    """A collective on these tensors, each given as every member's edge, and its results in the same form."""
    # A collective lists its tensors one member after another.
    inputs = [edge for member in zip(*tensors, strict=True) for edge in member]
    attrs = {**like.attrs, "T": tuple(edge.dtype for edge in inputs)}
    node = ir.make_node(name, collective, inputs, attrs, trace=like.trace, site=like.site)
    return node, _by_tensor(node, node.outputs)


def _by_tensor(node: Node, edges: Sequence[Edge]) -> list[list[Edge]]:
    count = len(edges) // node.attrs["size"]
    return [list(edges[index::count]) for index in range(count)]


def _is_cheap(node: Node) -> bool:
    op = node.op
    return op is const or (not node.stateful and (op.is_elementwise or op.view or op.copies))


class _Pass:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._positions = {node: position for position, node in enumerate(function.nodes)}
        self._nodes: list[Node] = []
        self._emitted = set(function.parameters)
        self._new = {edge: edge for node in function.parameters for edge in node.outputs}

    def run(self) -> Function:
        # By the position that each follows: a bucket's all-reduce, and the places of its tensors in that.
        after: dict[int, list[tuple[Node, list[int]]]] = collections.defaultdict(list)
        earliest = -1
        for position, node in enumerate(self._function.nodes):
            if node.op is collective and is_large_all_reduce(node.attrs, [edge.spec for edge in node.inputs]):
                self._emitted.add(node)
                for ready, indices in self._buckets(node):
                    after[max(ready, earliest)].append((node, indices))
            elif ends_overlap(node):
                earliest = position
        for position, node in enumerate([None, *self._function.nodes], start=-1):  # type: ignore[assignment]
            if node is not None:
                self._emit(node)
            for whole, indices in after.get(position, ()):
                self._emit_bucket(whole, indices)
        return self._function.replace(nodes=self._nodes, outputs=[self._new[edge] for edge in self._function.outputs])

    def _ready(self, node: Node, moves: int = _MOST_MOVED) -> int:
        """The position after which the node's outputs can exist."""
        if moves and _is_cheap(node):
            return max((self._ready(source, moves - 1) for source in {edge.node for edge in node.inputs}), default=-1)
        return self._positions.get(node, -1)

    def _buckets(self, node: Node) -> Iterator[tuple[int, list[int]]]:
        tensors = _by_tensor(node, node.inputs)
        ready = [max(self._ready(edge.node) for edge in edges) for edges in tensors]
        alone = min(max(_ALONE_FROM, node.attrs["size"] * LARGE), FUSED_BYTES)
        full = min(2 * alone, FUSED_BYTES)
        bucket: list[int] = []
        used = 0
        for index in sorted(range(len(tensors)), key=ready.__getitem__):
            nbytes = tensors[index][0].spec.nbytes or 0
            if nbytes >= alone:
                yield ready[index], [index]
                continue
            bucket.append(index)
            used += nbytes
            if used >= full:
                yield ready[index], sorted(bucket)
                bucket, used = [], 0
        if bucket:
            yield ready[bucket[-1]], sorted(bucket)

    def _emit(self, node: Node) -> None:
        """Adds the node if it is new, after the cheap ones that it needs ahead of their turn."""
        if node not in self._emitted:
            self._emitted.add(node)
            functions = {attr: cut(each) for attr, each in node.functions.items()}
            self._nodes.append(copy := node.replace(inputs=self._fetch(node.inputs), functions=functions))
            self._new.update(zip(node.outputs, copy.outputs, strict=True))

    def _fetch(self, edges: Sequence[Edge]) -> list[Edge]:
        for edge in edges:
            self._emit(edge.node)
        return [self._new[edge] for edge in edges]

    def _emit_bucket(self, whole: Node, indices: Sequence[int]) -> None:
        count = len(whole.inputs) // whole.attrs["size"]
        tensors = [self._fetch(whole.inputs[index::count]) for index in indices]
        node, results = all_reduce_of(f"{whole.name}_from_{indices[0]}", whole, tensors)
        self._nodes.append(node)
        for index, edges in zip(indices, results, strict=True):
            ports = range(index, len(whole.inputs), count)
            self._new.update((Edge(whole, port), edge) for port, edge in zip(ports, edges, strict=True))
