"""A graph as something to keep, inspect, send and call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from eagerly._runtime.backend import Value
from eagerly._tensor import Tensor
from eagerly._tracing.replay import replay
from eagerly._tracing.signature import as_value
from eagerly._tracing.traced import Traced
from eagerly._variable import Variable
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.graph import dot, function_def, ir
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.specs import Spec
from eagerly_protos.v1.graph_pb2 import FunctionDef, FunctionDefLibrary, OpDef


class Function:
    """A graph with parameters and outputs. It comes from `Graph.to_function`, `parse`, or a traced function's `graph`.

    `captures` are the values of its last parameters, which a call leaves out. They are not serialised.

    It is called, placed and differentiated as a traced function is, and returns a tensor if it has one output, else a
    list. An `eg.custom_gradient` is Python code and not part of a graph, so differentiating through one raises
    NotFoundError: use `set_gradient` for a gradient that should travel.
    """

    def __init__(
        self, graph: ir.Function, captures: Sequence[Any] = (), device_of: Callable[[ir.Node], str] | None = None
    ) -> None:
        self._graph, self._device_of = graph, device_of
        self.captures = tuple(captures)
        self._traced = _traced(graph)

    @classmethod
    def parse(cls, definition: Any, library: Any = (), *, name: str | None = None) -> Self:
        """Reads a FunctionDef, or the first or named function of a FunctionDefLibrary. Each may be bytes, or a
        message of ours or TensorFlow's. `library` holds the functions that it calls: one of those, or a list.

        An unknown op raises NotFoundError. A function that is malformed, has a cycle or calls itself raises
        InvalidArgumentError.
        """
        merged = FunctionDefLibrary()
        others: Iterable[Any] = library if isinstance(library, list | tuple) else [library]
        for position, each in enumerate([definition, *others]):
            data = each.SerializeToString() if hasattr(each, "SerializeToString") else each
            if not isinstance(data, bytes | bytearray | memoryview):
                raise InvalidArgumentError(f"a FunctionDef is given as bytes or a message, not a {type(each).__name__}")
            if data or not position:
                merged.MergeFrom(function_def.parse(bytes(data)))
        return cls(function_def.read(merged, name))

    @property
    def name(self) -> str:
        return self._graph.name

    @property
    def description(self) -> str:
        return self._graph.description

    @property
    def stateful(self) -> bool:
        return self._graph.stateful

    @property
    def attrs(self) -> Mapping[str, Any]:
        return dict(self._graph.attrs)

    def attr(self, name: str) -> Any:
        if name not in self._graph.attrs:
            raise InvalidArgumentError(f"function {self.name!r} has no attr {name!r}; it has {list(self._graph.attrs)}")
        value = self._graph.attrs[name]
        return value.array if isinstance(value, attr_kinds.TensorAttr) else value

    def set_attr(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or name[:1] in ("", "_"):
            raise InvalidArgumentError(f"an attr's name is text that does not start with '_', not {name!r}")
        self._graph.attrs = {**self._graph.attrs, name: attr_kinds.normalize(value, attr_kinds.kind_of(value))}

    @property
    def gradient(self) -> "Function | None":
        return None if self._graph.gradient is None else Function(self._graph.gradient)

    def set_gradient(self, gradient: "Function") -> None:
        """`gradient` takes this function's inputs, then a gradient for each output. It gives one for each input."""
        if not isinstance(gradient, Function):
            raise InvalidArgumentError(f"a gradient is an eg.graph.Function, not a {type(gradient).__name__}")
        function_def.attach_gradient(self._graph, gradient._graph)
        self._traced = _traced(self._graph)

    def stack_trace(self, node: str) -> str:
        """The user's frames where the named node was made, as a traceback shows them."""
        for each in self._graph.nodes:
            if each.name == node:
                return each.trace
        raise NotFoundError(f"function {self.name!r} has no node named {node!r}")

    def definition(self) -> OpDef:
        return self.to_proto().signature

    def to_proto(self) -> FunctionDef:
        """Its own FunctionDef, which names the functions that it calls."""
        return function_def.write(self._graph).function[0]

    def serialize(self) -> bytes:
        """A FunctionDefLibrary: this function first, then all that it needs."""
        return function_def.serialize(self._graph)

    def to_dot(self) -> str:
        """Graphviz text, with a cluster for each device."""
        return dot.to_dot(self._graph, self._device_of or (lambda node: node.device))

    def __call__(self, *args: Any) -> Any:
        """Runs it as a traced function is run. The result is a tensor if it has one output, else a list."""
        parameters = self._graph.parameters
        if len(args) + len(self.captures) != len(parameters):
            expected = [node.name for node in parameters[: len(parameters) - len(self.captures)]]
            raise InvalidArgumentError(f"function {self.name!r} got {len(args)} arguments, but takes {expected}")
        results = self._traced(*map(self._argument, parameters, (*args, *self.captures)))
        return results[0] if len(results) == 1 else results

    def _argument(self, parameter: ir.Node, given: Any) -> Tensor:
        declared: Spec = parameter.specs[0]
        by_handle = declared.dtype is dtypes.resource
        if by_handle and not isinstance(given, Variable | Tensor):
            raise InvalidArgumentError(f"argument {parameter.name!r} of function {self.name!r} must be an eg.Variable")
        value: Value = given._handle if by_handle and isinstance(given, Variable) else as_value(given, declared.dtype)
        ir.check_argument(self.name, parameter, value.spec)
        return Tensor(value)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.specs[0]}" for node in self._graph.parameters)
        return f"<Function {self.name}({inputs}) -> ({', '.join(str(edge.spec) for edge in self._graph.outputs)})>"


def _traced(graph: ir.Function) -> Traced:
    def run(*tensors: Tensor) -> list[Tensor]:
        return list(map(Tensor, replay(graph, [tensor._value for tensor in tensors])))

    run.__name__ = graph.name
    return Traced(run)
