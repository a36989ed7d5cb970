"""Translates a component, which is one task's part of a function that TensorFlow's client has split, into plans.

A component cannot be a single plan. It does not say in which order the other tasks will send it tensors, and its conds
and loops have been lowered to nodes that pass "dead" tensors along the paths that are not taken. So it is cut into
blocks at the nodes that wait or branch. Each block is a plan, which runs once its inputs are there, unless one is dead.
"""

import functools
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.graph.schedule import Plan
from eagerly_protos.v1.graph_pb2 import FunctionDef, NodeDef
from eagerly_tensorflow.serving import all_reduce
from eagerly_tensorflow.serving.frame_ids import frame_id
from eagerly_tensorflow.serving.runtime import CHECK_SECONDS, StockRuntime
from eagerly_tensorflow.serving.transfers import RECEIVES, SENDS, Rendezvous

# These only mark the edges of a loop, and otherwise pass their input on.
_MARKERS = frozenset({"Enter", "Exit", "LoopCond", "NextIteration"})
_ROUTING = frozenset({"Merge", "Switch", "_SwitchN"}) | SENDS | RECEIVES
_WAITING = RECEIVES | {all_reduce.OP.name}
OPS = _MARKERS | _ROUTING | _WAITING

# Live tensors, by the text with which nodes read them. "^node" is there if that node ran. What is missing is dead.
Tensors: TypeAlias = dict[str, Any]
# Takes nodes, the tensors that they read from outside, and the texts that others read. Gives a plan and its outputs.
Compile: TypeAlias = Callable[[Sequence[NodeDef], Tensors, set[str]], tuple[Plan, list[str]]]
Frame: TypeAlias = tuple[bytes, ...]  # The names of the loops around a node, outermost first.


class Step(NamedTuple):
    """One call of a function, on all the tasks that have a part in it."""

    id: int
    runtime: StockRuntime
    rendezvous: Rendezvous
    threads: Executor
    frame: int = 0
    iteration: int = 0


class _Unit(NamedTuple):
    """A block, a routing node or a whole loop. One that `waits` gets a thread, so that it holds up no other."""

    nodes: Sequence[NodeDef]
    run: Callable[[Tensors, Step], Tensors]
    waits: bool


class Component:
    def __init__(self, definition: FunctionDef, compile_block: Compile) -> None:
        self._name, self._compile = definition.signature.name, compile_block
        self._parameters = [arg.name for arg in definition.signature.input_arg]
        self._results = {arg.name: _full(definition.ret.get(arg.name, "")) for arg in definition.signature.output_arg}
        self._nodes = {node.name: NodeDef.FromString(node.SerializeToString()) for node in definition.node_def}
        for node in self._nodes.values():
            node.input[:] = map(self._input_text, node.input)
        self._frames: dict[str, Frame] = {}  # Each node comes after those that it reads.
        for name in self._in_order():
            entered = (self._output_frame(source) for source in self._sources(self._nodes[name]))
            self._frames[name] = max(entered, key=len, default=())
        self._root = self._body(())

    def run(self, arguments: Sequence[Any], step: Step) -> list[Any]:
        tensors = dict(zip(self._parameters, arguments, strict=True)) | {f"^{name}": True for name in self._parameters}
        self._root(tensors, step)
        for name, text in self._results.items():
            if text not in tensors:
                raise InvalidArgumentError(f"output {name!r} of function {self._name!r} was given no value")
        return [tensors[text] for text in self._results.values()]

    def _input_text(self, text: str) -> str:
        """A tensor from the previous iteration gets the prefix "<", which takes its edge out of the graph."""
        source = _source(text)
        if source not in self._nodes and source not in self._parameters:
            raise InvalidArgumentError(f"function {self._name!r} reads the missing node {source!r}")
        return "<" * (source in self._nodes and self._nodes[source].op == "NextIteration") + _full(text)

    def _sources(self, node: NodeDef) -> list[str]:
        return [source for source in map(_source, node.input) if source in self._nodes]

    def _in_order(self) -> list[str]:
        sorter = graphlib.TopologicalSorter({name: self._sources(node) for name, node in self._nodes.items()})
        try:
            return list(sorter.static_order())
        except graphlib.CycleError as cycle:
            raise InvalidArgumentError(
                f"node {cycle.args[1][0]!r} of {self._name!r} is on a cycle that is not a loop, so it gets no value"
            ) from None

    def _output_frame(self, name: str) -> Frame:
        node, frame = self._nodes[name], self._frames[name]
        if node.op == "Enter":
            return (*frame, node.attr["frame_name"].s)
        return frame[:-1] if node.op == "Exit" else frame

    def _body(self, frame: Frame) -> Callable[[Tensors, Step], None]:
        """Gives a function that runs one frame once. Nodes share a block if they depend on the same set of tensors
        that may be late or dead, so a block never waits for a tensor that only some of its nodes need."""
        depth, causes = len(frame), dict[str, frozenset[str]]()
        blocks, loops = defaultdict[frozenset[str], list[NodeDef]](list), defaultdict[Frame, list[NodeDef]](list)
        units = []
        for name, own in self._frames.items():
            node = self._nodes[name]
            if own[:depth] != frame:
                continue
            if own != frame:
                loops[own[: depth + 1]].append(node)
            elif node.op in _ROUTING:
                units.append(_Unit([node], functools.partial(_route, node), node.op in _WAITING))
            elif node.op in _WAITING:
                units.append(_Unit([node], self._block([node]), True))
            else:
                texts = [text for text in node.input if _source(text) not in self._parameters]
                causes[name] = frozenset[str]().union(*(causes.get(_source(text), [text]) for text in texts))
                blocks[causes[name]].append(node)
        units += [_Unit(nodes, self._block(nodes), False) for nodes in blocks.values()]
        units += [_Unit(nodes, self._loop(inner, nodes), True) for inner, nodes in loops.items()]
        place = {node.name: at for at, unit in enumerate(units) for node in unit.nodes}
        needs = {
            at: {place.get(source, at) for node in unit.nodes for source in self._sources(node)} - {at}
            for at, unit in enumerate(units)
        }
        return functools.partial(_run_when_ready, units, needs)

    @functools.cached_property
    def _readers(self) -> dict[str, set[str]]:
        """The nodes that read each tensor, with "" for the function's outputs and for the next iteration."""
        readers = defaultdict(set, {text: {""} for text in self._results.values()})
        for node in self._nodes.values():
            for text in node.input:
                readers[text.removeprefix("<")].add("" if text.startswith("<") else node.name)
        return readers

    def _block(self, nodes: Sequence[NodeDef]) -> Callable[[Tensors, Step], Tensors]:
        names = {node.name for node in nodes}
        needed = list(dict.fromkeys(text for node in nodes for text in node.input if _source(text) not in names))
        inputs, ran = [text for text in needed if "^" not in text], {f"^{name}": True for name in names}
        plain = [NodeDef(name=n.name, op="Identity", input=n.input) if n.op in _MARKERS else n for n in nodes]
        compiled: list[tuple[Plan, list[str]]] = []  # Made by the first run, which shows the dtypes of the inputs.

        def run(tensors: Tensors, step: Step) -> Tensors:
            if not all(map(tensors.__contains__, needed)):
                return {}
            if not compiled:
                shared = {text for text, readers in self._readers.items() if not readers <= names}
                compiled.append(self._compile(plain, {text: tensors[text] for text in inputs}, shared))
            plan, outputs = compiled[0]
            return ran | dict(zip(outputs, plan(*map(tensors.__getitem__, inputs)), strict=True))

        return run

    def _loop(self, frame: Frame, nodes: Sequence[NodeDef]) -> Callable[[Tensors, Step], Tensors]:
        body = self._body(frame)
        enters = [n for n in self._nodes.values() if n.op == "Enter" and self._output_frame(n.name) == frame]
        own = [node for node in nodes if self._frames[node.name] == frame]
        entering, constant = _texts(enters), _texts(node for node in enters if node.attr["is_constant"].b)
        carried, leaving = (_texts(node for node in own if node.op == op) for op in ("NextIteration", "Exit"))

        def run(outer: Tensors, step: Step) -> Tensors:
            number, results = frame_id(step.frame, step.iteration, frame[-1]), dict[str, Any]()
            tensors = _live(outer, entering)
            for iteration in itertools.count():
                step.runtime.check_cancelled()
                body(tensors, step._replace(frame=number, iteration=iteration))
                results |= _live(tensors, leaving)
                if not (following := _live(tensors, carried)):
                    break
                tensors = _live(outer, constant) | {f"<{text}": value for text, value in following.items()}
            return results

        return run


def _run_when_ready(units: Sequence[_Unit], needs: dict[int, set[int]], tensors: Tensors, step: Step) -> None:
    order = graphlib.TopologicalSorter(needs)
    order.prepare()
    waiting: dict[Future[Tensors], int] = {}
    caller, ended = step.runtime.caller, False
    is_active = caller.is_active

    def in_thread(unit: _Unit) -> Tensors:
        caller.is_active = lambda: not ended and is_active()
        try:
            with np.errstate(all="ignore"):
                return unit.run(tensors, step)
        finally:
            del caller.is_active

    try:
        while order.is_active():
            ready = order.get_ready()
            waiting |= {step.threads.submit(in_thread, units[at]): at for at in ready if units[at].waits}
            for at in ready:
                if not units[at].waits:
                    tensors |= units[at].run(tensors, step)
                    order.done(at)
            if not ready:
                step.runtime.check_cancelled()
                for future in wait(waiting, CHECK_SECONDS, FIRST_COMPLETED).done:
                    tensors |= future.result()
                    order.done(waiting.pop(future))
    except BaseException:
        ended = True  # It stops the units that still wait.
        tensors.clear()  # The error's traceback can keep this frame alive for a long time.
        raise


def _route(node: NodeDef, tensors: Tensors, step: Step) -> Tensors:
    """Runs a node that chooses a path or moves a tensor between tasks."""
    data = [tensors.get(text) for text in node.input if "^" not in text]
    live, place = all(map(tensors.__contains__, node.input)), f"{step.frame}:{step.iteration}"
    outputs: Tensors = {}
    # Transfers run even when they are dead, because the other task waits to be told so.
    if node.op in SENDS:
        step.rendezvous.send(step.id, node.attr, data[0] if live else None, step.runtime, place)
    elif node.op in RECEIVES:
        outputs["tensor:0"] = step.rendezvous.receive(step.id, node.attr, step.runtime, place)
        live = live and outputs["tensor:0"] is not None
    elif node.op == "Merge":
        slots = [slot for slot, value in enumerate(data) if value is not None]
        if live := bool(slots):
            outputs = {"output:0": data[slots[0]], "value_index:0": np.int32(slots[0])}
    elif live and node.op == "Switch":
        outputs["output_true:0" if data[1] else "output_false:0"] = data[0]
    elif live:
        branches, index = node.attr["num_outs"].i, int(tensors[node.input[1]])
        outputs[f"outputs:{index if 0 <= index < branches else branches - 1}"] = data[0]
    return {f"^{node.name}": True} | {f"{node.name}:{name}": value for name, value in outputs.items()} if live else {}


def _source(text: str) -> str:
    return text.removeprefix("^").partition(":")[0]


def _full(text: str) -> str:
    """`node:output` is short for `node:output:0`."""
    return f"{text}:0" if text.count(":") == 1 else text


def _texts(markers: Iterable[NodeDef]) -> list[str]:
    return [text for node in markers for text in (f"^{node.name}", f"{node.name}:output:0")]


def _live(tensors: Tensors, texts: Iterable[str]) -> Tensors:
    return {text: tensors[text] for text in texts if text in tensors}
