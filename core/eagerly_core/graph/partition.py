"""Splitting a placed function into one function for each task, joined by `_SendTo` and `_RecvFrom`.

Every part keeps the function's one order, and a send never waits, so no two parts wait for each other.
A cond or loop that spans tasks becomes one on each of them, and its predicate is sent to them all.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import const, identity, recv_from, send_to
from eagerly_core.names import parse_device
from eagerly_core.ops.registry import Split


class Part(NamedTuple):
    """One task's function, with the positions in the whole of its parameters and its outputs."""

    function: Function
    inputs: list[int]
    outputs: list[int]


class Copy(NamedTuple):
    """A tensor that `user` needs on another task, with no Identity to ask for that."""

    edge: Edge
    source: str
    target: str
    user: Node


class Partition(NamedTuple):
    parts: dict[str, Part]
    output_devices: list[str]
    implicit_copies: list[Copy]


class _Common(NamedTuple):
    """What the splits of a function and of those that it calls share."""

    device_of: Callable[[Node], str]
    keys: Iterator[int]
    implicit_copies: list[Copy]


def partition(function: Function, device_of: Callable[[Node], str]) -> Partition:
    """`device_of` gives full names, for parameters too.

    A part takes each argument that it needs as a parameter: bringing it there is for the caller.
    """
    homes = [device_of(node) for node in function.parameters]
    common = _Common(device_of, itertools.count(), [])
    split = _Split(function, homes, range(len(homes)), common)
    devices = [split.device(edge) for edge in function.outputs]
    results = split.deliver(dict(enumerate(devices)))
    parts = {}
    for task in split.tasks:
        inputs, outputs = split.inputs(task), results.get(task, {})
        parts[task] = Part(split.function(task, inputs, list(outputs.values())), inputs, list(outputs))
    return Partition(parts, devices, common.implicit_copies)


@functools.lru_cache(maxsize=4096)
def _task(device: str) -> str:
    return parse_device(device).task_name


class _Split:
    """One function's nodes, dealt out to tasks.

    A parameter arrives on the task of its home, and also on any other that needs it if it is `shared`.
    """

    def __init__(self, whole: Function, homes: Sequence[str], shared: Collection[int], common: _Common) -> None:
        self._whole, self._shared, self._common = whole, shared, common
        self._positions = {node: position for position, node in enumerate(whole.parameters)}
        self._devices = {Edge(node, 0): home for node, home in zip(whole.parameters, homes, strict=True)}
        self._aliases: dict[Edge, Edge] = {}
        self._local: dict[tuple[Edge, str], Edge] = {}
        self._parameters: dict[str, set[int]] = {}
        # For each task, each node with the sends of its outputs. The first key, None, has those of parameters.
        self.tasks: dict[str, dict[Node | None, list[Node]]] = {}
        for node in whole.nodes:
            if node.functions:
                (self._add_loop if ir.kind_of(node) == "While" else self._add_call)(node)
            elif node.op.split:
                self._add_shares(node, node.op.split)
            else:
                device = common.device_of(node)
                self._devices.update(dict.fromkeys(node.outputs, device))
                if node.op is not const:
                    if node.op is not identity:
                        self._note_copies(node, device)
                    inputs = [self._fetch(edge, device) for edge in node.inputs]
                    self._add(node.replace(inputs=inputs, device=device, control=(), site=None), node.outputs)

    def device(self, edge: Edge) -> str:
        return self._devices[self._aliases.get(edge, edge)]

    def inputs(self, task: str) -> list[int]:
        return sorted(self._parameters.get(task, ()))

    def deliver(self, devices: dict[int, str]) -> dict[str, dict[int, Edge]]:
        """Brings outputs, given by position, to these devices. The result holds them by task and position."""
        results: dict[str, dict[int, Edge]] = {}
        for position, device in devices.items():
            results.setdefault(_task(device), {})[position] = self._fetch(self._whole.outputs[position], device)
        return results

    def function(self, task: str, inputs: Sequence[int], outputs: Sequence[Edge]) -> Function:
        parameters = [self._parameter(position, task) for position in inputs]
        nodes = [each for node, sends in self._steps(task).items() for each in (node, *sends) if each is not None]
        return Function(self._whole.name, parameters, nodes, outputs)

    def _steps(self, task: str) -> dict[Node | None, list[Node]]:
        return self.tasks.setdefault(task, {None: []})

    def _parameter(self, position: int, task: str) -> Node:
        self._steps(task)
        self._parameters.setdefault(task, set()).add(position)
        return self._whole.parameters[position]

    def _add(self, node: Node, stands_for: Sequence[Edge]) -> None:
        task = _task(node.device)
        self._steps(task)[node] = []
        self._local.update(((edge, task), local) for edge, local in zip(stands_for, node.outputs, strict=True))

    def _note_copies(self, user: Node, device: str) -> None:
        for edge in (self._aliases.get(edge, edge) for edge in user.inputs):
            if edge.node.op is not const and _task(self._devices[edge]) != _task(device):
                self._common.implicit_copies.append(Copy(edge, self._devices[edge], device, user))

    def _fetch(self, edge: Edge, device: str) -> Edge:
        """The edge in the part that `device` belongs to."""
        edge, task = self._aliases.get(edge, edge), _task(device)
        if (edge, task) in self._local:
            return self._local[edge, task]
        node, home = edge.node, self._devices[edge]
        if edge.dtype is dtypes.resource and _task(home) != task:
            raise InvalidArgumentError(f"a variable on {home} cannot be used on {device}")
        if node.op is const:
            self._add(node.replace(device=device, control=(), site=None), [edge])
        elif node in self._positions and (_task(home) == task or self._positions[node] in self._shared):
            self._local[edge, task] = Edge(self._parameter(self._positions[node], task), 0)
        else:
            source, key = self._fetch(edge, home), f"edge {next(self._common.keys)}"
            send = ir.make_node("send", send_to, [source], {"to_task": task, "key": key}, device=home)
            self._steps(_task(home))[None if node in self._positions else source.node].append(send)
            attrs = {"T": edge.dtype, "from_task": _task(home), "key": key, "shape": edge.shape}
            self._add(ir.make_node("receive", recv_from, [], attrs, device=device), [edge])
        return self._local[edge, task]

    def _add_shares(self, node: Node, split: Split) -> None:
        """An op that spans tasks, such as a collective."""
        devices = [self.device(edge) for edge in node.inputs]
        self._devices.update(zip(node.outputs, devices, strict=False))
        specs = tuple(edge.spec for edge in node.inputs)
        for share in split(tuple(map(_task, devices)), specs, tuple(node.attrs.items())):
            device = _device_in(share.task)
            inputs = [self._fetch(node.inputs[position], device) for position in share.inputs]
            part = ir.make_node(node.name, share.op, inputs, dict(share.attrs), device=device, trace=node.trace)
            self._add(part, [Edge(node, port) for port in share.outputs])

    def _add_call(self, node: Node) -> None:
        """A call or a cond. Each output is left where the first function makes it."""
        kind = ir.kind_of(node)
        predicate, passed = node.inputs[: kind == "If"], node.inputs[kind == "If" :]
        homes = [self.device(edge) for edge in passed]
        splits = {attr: _Split(each, homes, range(len(homes)), self._common) for attr, each in node.functions.items()}
        first = next(iter(node.functions))
        devices = {port: splits[first].device(edge) for port, edge in enumerate(node.functions[first].outputs)}
        self._devices.update((Edge(node, port), device) for port, device in devices.items())
        results = {attr: split.deliver(devices) for attr, split in splits.items()}
        for task in sorted({task for split in splits.values() for task in split.tasks}):
            positions = sorted({position for split in splits.values() for position in split.inputs(task)})
            functions = {
                attr: split.function(task, positions, list(results[attr].get(task, {}).values()))
                for attr, split in splits.items()
            }
            inputs = [*predicate, *(passed[position] for position in positions)]
            self._add_part_of(node, task, inputs, functions, list(results[first].get(task, ())))

    def _add_loop(self, node: Node) -> None:
        """A loop. Each variable lives where the body makes it, and each invariant on every task that needs it."""
        cond, body = node.functions["cond"], node.functions["body"]
        shared = {position for position in range(len(node.inputs)) if body.passes_through(position)}
        homes = [
            self.device(edge) if position in shared else self._common.device_of(body.outputs[position].node)
            for position, edge in enumerate(node.inputs)
        ]
        varying = {position: home for position, home in enumerate(homes) if position not in shared}
        self._devices.update((Edge(node, position), home) for position, home in varying.items())
        self._aliases.update((Edge(node, at), self._aliases.get(node.inputs[at], node.inputs[at])) for at in shared)
        test, step = _Split(cond, homes, shared, self._common), _Split(body, homes, shared, self._common)
        results = step.deliver(varying)
        tasks = sorted({*test.tasks, *step.tasks, _task(test.device(cond.outputs[0]))})
        predicates = {task: test._fetch(cond.outputs[0], _device_in(task)) for task in tasks}
        for task in tasks:
            updated = results.get(task, {})
            positions = sorted({*test.inputs(task), *step.inputs(task), *updated})
            outputs = [updated.get(position) or Edge(step._parameter(position, task), 0) for position in positions]
            functions = {
                "cond": test.function(task, positions, [predicates[task]]),
                "body": step.function(task, positions, outputs),
            }
            self._add_part_of(node, task, [node.inputs[position] for position in positions], functions, positions)

    def _add_part_of(
        self, node: Node, task: str, inputs: Sequence[Edge], functions: dict[str, Function], ports: Sequence[int]
    ) -> None:
        device = _device_in(task)
        local, specs = [self._fetch(edge, device) for edge in inputs], [node.specs[port] for port in ports]
        part = ir.make_call(node.name, ir.kind_of(node), local, functions, specs, device=device, trace=node.trace)
        self._add(part, [Edge(node, port) for port in ports])


def _device_in(task: str) -> str:
    return f"{task}/device:CPU:0"
