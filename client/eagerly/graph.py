"""Graphs built by hand, FunctionDef import and export, functions by name, and optimizer plugins."""

from collections.abc import Iterable, Sequence
from typing import Any

from eagerly._distributed.packed import pack_variables
from eagerly._tensor import raw_ops
from eagerly._tracing.stored import Function
from eagerly_core.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError
from eagerly_core.graph import function_def
from eagerly_core.graph.builder import Draft, GraphBuilder
from eagerly_core.graph.ir import Edge, Node
from eagerly_core.graph.optimizers import GraphView, register_optimizer, unregister_optimizer
from eagerly_core.ops import registry
from eagerly_protos.v1.graph_pb2 import FunctionDef, FunctionDefLibrary, OpDef

__all__ = [
    "Draft",
    "Edge",
    "Function",
    "FunctionDef",
    "FunctionDefLibrary",
    "Graph",
    "GraphView",
    "Node",
    "call",
    "lookup",
    "op_def",
    "pack_variables",
    "register",
    "register_optimizer",
    "unregister",
    "unregister_optimizer",
]

_FUNCTIONS: dict[str, Function] = {}


class Graph(GraphBuilder):
    """A graph to add nodes to, and to make functions of.

        graph = eg.graph.Graph()
        a = graph.parameter(eg.float32, (2, None), name="a")
        gram = graph.add("MatMul", a, a, transpose_b=True)
        function = graph.to_function("gram", [a], gram.outputs)

    Shapes are checked as each node is added, and names are made unique.
    """

    def to_function(
        self,
        name: str,
        inputs: Sequence[Edge],
        outputs: Sequence[Edge],
        *,
        body: Iterable[Node] | None = None,
        output_names: Sequence[str] = (),
        description: str = "",
        append_hash: bool = False,
    ) -> Function:
        """A function from any edges to any others. By default its body is every op that does not just lead to `inputs`.

        `append_hash` ends the name with a hash of the body, which is the same in every process.
        """
        graph = self._extract(name, inputs, outputs, body, output_names, description)
        return Function(graph.replace(name=f"{name}_{function_def.fingerprint(graph)}") if append_hash else graph)


def register(function: Function) -> None:
    """Lets this process call the function by its name. Registering the same body again changes nothing."""
    if not isinstance(function, Function):
        raise InvalidArgumentError(f"register takes an eg.graph.Function, not a {type(function).__name__}")
    if registry.find(function.name) is not None:
        raise AlreadyExistsError(f"an op is named {function.name!r}; give the function another name")
    first = _FUNCTIONS.setdefault(function.name, function)
    if first is not function and _meaning(first) != _meaning(function):
        raise AlreadyExistsError(f"another function is registered as {function.name!r}; unregister it first")


def _meaning(function: Function) -> Any:
    return function_def.fingerprint(function._graph), [each._value for each in function.captures]


def unregister(name: str) -> None:
    del _FUNCTIONS[lookup(name).name]


def lookup(name: str) -> Function:
    if name not in _FUNCTIONS:
        raise NotFoundError(f"no function is registered as {name!r:.100}")
    return _FUNCTIONS[name]


def call(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Runs a registered function or an op."""
    if name not in _FUNCTIONS:
        return getattr(raw_ops, registry.lookup(name).name)(*inputs, **attrs)
    if attrs:
        raise InvalidArgumentError(f"function {name!r} takes no attrs, but got {', '.join(attrs)}")
    return _FUNCTIONS[name](*inputs)


def op_def(name: str) -> OpDef:
    """The signature of a registered function or an op."""
    return _FUNCTIONS[name].definition() if name in _FUNCTIONS else registry.lookup(name).definition()
