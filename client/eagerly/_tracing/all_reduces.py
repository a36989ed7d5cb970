"""A pass that gives a traced function fewer all-reduces, since each makes its members wait for one another.

An all-reduce is put off until its result is needed. If that is only added to another's, as the gradients of a shared
weight are, the members add first and reduce once. Those that are due together become one, which `buckets` may cut.
A reduce-scatter whose result is only gathered again counts as an all-reduce.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eagerly._tracing.buckets import all_reduce_of
from eagerly_core import dtypes
from eagerly_core.collectives import collective
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import const


class _Due(NamedTuple):
    """An all-reduce of one tensor. `inputs` are edges of the new graph, and `results` are edges of the old."""

    node: Node
    devices: tuple[str, ...]
    inputs: Sequence[Edge]
    results: Sequence[Edge]


def combine(function: Function, device_of: Callable[[Node], str]) -> Function:
    if not any(node.op is collective or node.functions for node in function.nodes):
        return function
    return function if any(node.control for node in function.nodes) else _Pass(function, device_of).run()


def _is_plain_sum(node: Node, kind: str = "all_reduce") -> bool:
    attrs = node.attrs
    return (
        node.op is collective
        and (attrs["kind"], attrs["reduction"], attrs["size"]) == (kind, "sum", len(node.inputs))
        and not (attrs["transposed"] or attrs["timeout"] or attrs["structure"])
        and node.specs[0].dtype in (dtypes.float32, dtypes.float64)
        and all(edge.spec.size is not None for edge in node.inputs)
        # Where other nodes leave their outputs is known only once the function is partitioned.
        and not any(edge.node.functions or edge.node.op.split or edge.node.op is const for edge in node.inputs)
    )


class _Pass:
    def __init__(self, function: Function, device_of: Callable[[Node], str]) -> None:
        self._function, self._device_of = function, device_of
        self._users: dict[Edge, list[Node | None]] = collections.defaultdict(list)
        for user, edges in [*((node, node.inputs) for node in function.nodes), (None, function.outputs)]:
            for edge in edges:
                self._users[edge].append(user)
        self._nodes: list[Node] = []
        self._new = {edge: edge for node in function.parameters for edge in node.outputs}
        self._due: dict[Edge, _Due] = {}

    def run(self) -> Function:
        done_early: set[Node] = set()
        for node in self._function.nodes:
            if node in done_early:
                continue
            if additions := self._add_first(node):
                done_early.update(additions)
                continue
            # A variable must not change before an all-reduce that might fail.
            if node.op.writes or node.functions or any(edge in self._due for edge in node.inputs):
                self._reduce_all()
            inputs = [self._new[edge] for edge in node.inputs]
            if last := node if _is_plain_sum(node) else self._regathering(node):
                done_early.add(last)
                whole = node.replace(attrs={**node.attrs, "kind": "all_reduce", "axis": 0})
                self._put_off(_Due(whole, tuple(self._device_of(x.node) for x in node.inputs), inputs, last.outputs))
            else:
                functions = {attr: combine(each, self._device_of) for attr, each in node.functions.items()}
                self._new.update(
                    zip(node.outputs, self._emit(node.replace(inputs=inputs, functions=functions)), strict=True)
                )
        self._reduce_all()
        return self._function.replace(nodes=self._nodes, outputs=[self._new[edge] for edge in self._function.outputs])

    def _emit(self, node: Node) -> list[Edge]:
        self._nodes.append(node)
        return node.outputs

    def _put_off(self, due: _Due) -> None:
        self._due.update(dict.fromkeys(due.results, due))

    def _regathering(self, node: Node) -> Node | None:
        """If `node` is a reduce-scatter whose one use is to be put together again, the all-gather that does so."""
        if not _is_plain_sum(node, "reduce_scatter"):
            return None
        users = {user for edge in node.outputs for user in self._users[edge]}
        if len(users) != 1 or (user := users.pop()) is None:
            return None
        undoes = user.op is collective and {**user.attrs, "kind": "reduce_scatter"} == node.attrs
        return user if undoes and list(user.inputs) == node.outputs else None

    def _add_first(self, node: Node) -> list[Node]:
        """If `node` is one member's sum of two results that are due, replaces every member's, and returns those."""
        if node.op.name != "AddV2" or not all(edge in self._due for edge in node.inputs):
            return []
        one, other = (self._due[edge] for edge in node.inputs)
        additions: list[Node] = []
        for left, right, device in zip(one.results, other.results, one.devices, strict=False):
            user, *others = self._users[left] or [None]
            if user is None or others or self._users[right] != [user] or left.spec != right.spec:
                return []
            if user.op is not node.op or self._device_of(user) != device:
                return []
            additions.append(user)
        if one.devices != other.devices or node not in additions:
            return []
        for edge in (*one.results, *other.results):
            del self._due[edge]
        terms = zip(additions, one.inputs, other.inputs, strict=True)
        sums = [self._emit(addition.replace(inputs=pair))[0] for addition, *pair in terms]
        self._put_off(other._replace(inputs=sums, results=[Edge(addition, 0) for addition in additions]))
        return additions

    def _reduce_all(self) -> None:
        buckets: dict[tuple[str, ...], list[_Due]] = collections.defaultdict(list)
        for each in {id(each): each for each in self._due.values()}.values():
            buckets[each.devices].append(each)
        for bucket in buckets.values():
            last = bucket[-1].node
            made, results = all_reduce_of(last.name, last, [each.inputs for each in bucket])
            self._emit(made)
            for each, edges in zip(bucket, results, strict=True):
                self._new.update(zip(each.results, edges, strict=True))
        self._due.clear()
