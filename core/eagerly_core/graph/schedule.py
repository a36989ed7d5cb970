"""The graph executor. It turns a function into Python source with a line for each node, and compiles that once.

The source holds only names made here, such as `v3 = g7(v1, g2); del v1`. Kernels and constants reach it through its
globals, so nothing that a FunctionDef says is ever parsed as code. A subclass says what each node calls.
"""

import abc
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.library.control.identity import const
from eagerly_core.ops.registry import Kernel

# Takes a value for each parameter, and returns one for each output. Its `consuming` takes them in a list, which it
# empties, so that each can be freed or written over after its last use.
Plan: TypeAlias = Callable[..., Sequence[Any]]


class Listed(NamedTuple):
    """A kernel that takes its inputs in one list, so that it can tell how many references each has."""

    kernel: Callable[[list[Any]], Any]
    # It empties the list, and the plan lets go of the dying inputs first. So the kernel may write over them.
    consumes: bool = False


# It is inside this package, so that a plan's frame is not taken for the user's.
_FILE_NAME = os.path.join(os.path.dirname(__file__), "<plan>")


class Scheduler(abc.ABC):
    """Runs the nodes in their order, and drops each value after its last use."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._globals: dict[str, Any] = {}
        self._users: dict[Edge, list[Node]] = {}
        for node in function.nodes:
            for edge in node.inputs:
                self._users.setdefault(edge, []).append(node)
        self._outputs = set(function.outputs)
        self._names = {Edge(node, 0): f"a{position}" for position, node in enumerate(function.parameters)}
        # Locals are reused, so that a long function does not need a large frame.
        self._free: list[str] = []
        self._locals = 0

    @abc.abstractmethod
    def _constant(self, node: Node) -> Any:
        """The value of a Const."""

    @abc.abstractmethod
    def _call(self, node: Node, dying: Sequence[Edge]) -> tuple[Kernel | Listed, Sequence[Edge]]:
        """The node's kernel and its arguments. `dying` are the inputs that no later node reads."""

    def _prologue(self) -> list[str]:
        """Lines that run before the first node."""
        return []

    def _error_handler(self, by_line: dict[int, Node]) -> Callable[[Exception], None]:
        """What to call with an exception before it is raised again."""
        return lambda _: None

    def plan(self) -> Plan:
        function = self._function
        lines = ["def plan(given):", f" [{', '.join(self._names.values())}] = given; given.clear()", " try:"]
        lines += self._prologue()
        by_line: dict[int, Node] = {}
        for node in function.nodes:
            if node.op is const:
                self._names[Edge(node, 0)] = self._global(self._constant(node))
            else:
                lines.append(self._step(node))
                by_line[len(lines)] = node
        lines.append(f"  return ({''.join(self._names[edge] + ',' for edge in function.outputs)})")
        lines += [" except Exception as error:", f"  {self._global(self._error_handler(by_line))}(error)", "  raise"]
        exec(compile("\n".join(lines), _FILE_NAME, "exec"), self._globals)
        # Taken out of its own globals, the plan is in no cycle, and is freed with its last reference.
        return as_plan(self._globals.pop("plan"))

    def _global(self, value: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = value
        return name

    def _step(self, node: Node) -> str:
        dying = [edge for edge in dict.fromkeys(node.inputs) if self._dies_at(edge, node)]
        kernel, inputs = self._call(node, dying)
        arguments = ", ".join(self._names[edge] for edge in inputs)
        freed, before = [self._names.pop(edge) for edge in dying], ""
        if isinstance(kernel, Listed):
            arguments = f"[{arguments}]"
            if kernel.consumes and freed:
                self._free += freed
                before, arguments, freed = f"given = {arguments}; del {', '.join(freed)}; ", "given", []
            kernel = kernel.kernel
        targets = [self._new_local(edge) for edge in node.outputs]
        freed += [
            self._names.pop(edge) for edge in node.outputs if edge not in self._users and edge not in self._outputs
        ]
        self._free += freed
        assigned = (
            f"{targets[0]} = " if node.op.signature.has_one_output else f"[{', '.join(targets)}] = " * bool(targets)
        )
        return f"  {before}{assigned}{self._global(kernel)}({arguments})" + f"; del {', '.join(freed)}" * bool(freed)

    def _new_local(self, edge: Edge) -> str:
        if not self._free:
            self._locals += 1
            self._free.append(f"v{self._locals}")
        name = self._names[edge] = self._free.pop()
        return name

    def _dies_at(self, edge: Edge, node: Node) -> bool:
        return self._users[edge][-1] is node and edge not in self._outputs and edge.node.op is not const


def as_plan(consuming: Callable[[list[Any]], Sequence[Any]]) -> Plan:
    def plan(*values: Any) -> Sequence[Any]:
        return consuming([*values])

    plan.consuming = consuming  # type: ignore[attr-defined]
    return plan
