"""Nodes and functions. A function's nodes are listed in the order in which they run."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, OutOfRangeError
from eagerly_core.library.control import function_ops
from eagerly_core.library.control.identity import const, identity
from eagerly_core.ops.attrs import FunctionRef, TensorAttr
from eagerly_core.ops.registry import Op
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Shape, Spec, compatible, spec_of

# Code that walks a function recurses into the functions that it calls, and never along its nodes.
DEEPEST_NESTING = 32
MOST_NODES = 2_000_000

PARAMETER = Op("_Arg", Signature("-> output: T", "T: type"), tuple, None)


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One op in a graph. `attrs` are complete, `device` is a request, and `trace` is the user's frames.

    `op`, `specs`, `functions`, `site`, `guard` and `replace` are internal, as is an edge's `spec`, and may change.
    """

    name: str
    op: Op
    inputs: Sequence["Edge"]
    attrs: Mapping[str, Any]
    specs: Sequence[Spec]
    device: str = ""
    trace: str = ""
    # Nodes that must run first, although no tensor comes from them.
    control: Sequence["Node"] = ()
    # The function behind each attr that names one.
    functions: Mapping[str, "Function"] = field(default_factory=dict)
    # What the node's maker knows about its place. Copies of the node share it.
    site: Any = None
    # The transfer guard that was set around it in traced code, if any.
    guard: str = ""

    @property
    def outputs(self) -> list["Edge"]:
        return [Edge(self, 0)] if len(self.specs) == 1 else [Edge(self, port) for port in range(len(self.specs))]

    @property
    def stateful(self) -> bool:
        return any(each.stateful for each in self.functions.values()) if self.functions else self.op.stateful

    def replace(self, **changes: Any) -> "Node":
        # By position, which takes a fifth of the time that `dataclasses.replace` does.
        node = Node(*_node_fields(self))
        for name, value in changes.items():
            setattr(node, name, value)
        return node

    def __repr__(self) -> str:
        return f"Node({self.name!r}, {self.op.name})"


_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))


class Edge(NamedTuple):
    """One output of a node."""

    node: Node
    port: int

    @property
    def spec(self) -> Spec:
        return self.node.specs[self.port]

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def constant(self) -> Array | None:
        """The content, if it comes from a Const."""
        return self.node.attrs["value"].array if self.node.op is const else None


@dataclass(eq=False, repr=False)
class Function:
    """A graph with parameters and outputs. Only its attrs and its gradient change once it is made."""

    name: str
    parameters: Sequence[Node]
    nodes: Sequence[Node]
    outputs: Sequence[Edge]
    output_names: Sequence[str] = ()
    description: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # Takes the inputs and then a gradient for each output, and gives a gradient for each input.
    gradient: "Function | None" = None

    def __post_init__(self) -> None:
        called = [each for node in self.nodes for each in node.functions.values()]
        self.stateful: bool = any(node.stateful for node in self.nodes)
        self.writes: bool = any(node.op.writes for node in self.nodes) or any(each.writes for each in called)
        self.depth: int = 1 + max((each.depth for each in called), default=0)
        self.size: int = len(self.nodes) + sum(each.size for each in called)
        # Results of passes, so that a function with many callers is worked on once.
        self.derived: dict[Any, Function] = {}
        check_depth(self.depth, self.name)
        if self.size > MOST_NODES:
            raise InvalidArgumentError(f"function {self.name!r} and its calls expand to more than {MOST_NODES} nodes")

    @functools.cached_property
    def used_parameters(self) -> frozenset[int]:
        used = {edge.node for node in self.nodes for edge in node.inputs} | {edge.node for edge in self.outputs}
        return frozenset(position for position, node in enumerate(self.parameters) if node in used)

    def passes_through(self, position: int) -> bool:
        """Whether this output is the parameter at the same position: in a loop's body, an invariant."""
        edge = self.outputs[position]
        while edge.node.op is identity and not edge.node.device:
            edge = edge.node.inputs[0]
        return edge.node is self.parameters[position]

    def replace(self, **changes: Any) -> "Function":
        return dataclasses.replace(self, **changes)


def check_depth(depth: int, name: str) -> None:
    if depth > DEEPEST_NESTING:
        raise InvalidArgumentError(f"calls, conds and loops nest more than {DEEPEST_NESTING} deep at {name[:80]!r}")


def check_port(edge: Edge) -> None:
    if not 0 <= edge.port < len(edge.node.specs):
        raise OutOfRangeError(f"node {edge.node.name!r} has {len(edge.node.specs)} outputs, so no output {edge.port}")


def check_argument(function: str, parameter: Node, found: Spec) -> None:
    (declared,) = parameter.specs
    if declared.held and found.held:
        declared, found = declared.held, found.held
    if found.dtype != declared.dtype or not compatible(found.shape, declared.shape):
        raise InvalidArgumentError(
            f"argument {parameter.name!r} of function {function!r} is {found}, but must be {declared}"
        )


class Names:
    """Hands out names that differ from all before them."""

    def __init__(self) -> None:
        self._suffixes: dict[str, int] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name


def parameter(name: str, spec: Spec, **fields: Any) -> Node:
    bare = spec if spec.value is None else spec._replace(value=None)
    return Node(name, PARAMETER, (), {"T": spec.dtype}, (bare,), **fields)


def constant(name: str, array: Array, **fields: Any) -> Node:
    return Node(name, const, (), {"value": TensorAttr(array), "dtype": array.dtype}, (spec_of(array),), **fields)


def input_specs(op: Op, inputs: Sequence[Edge], attrs: Mapping[str, Any]) -> tuple[Spec, ...]:
    """What the op's shape rule may see: the specs, with the elements of static inputs that are constant."""
    specs = [edge.spec for edge in inputs]
    if op.static:
        lengths = op.signature.input_lengths(len(inputs), attrs)
        names = (arg.name for arg, length in zip(op.signature.inputs, lengths, strict=True) for _ in range(length))
        for position, name in enumerate(names):
            if name in op.static and (content := inputs[position].constant) is not None:
                specs[position] = spec_of(content, static=True)
    return tuple(specs)


def make_node(name: str, op: Op, inputs: Sequence[Edge], attrs: Mapping[str, Any], **fields: Any) -> Node:
    """A node with its attrs completed and its outputs inferred. Raises if they provably do not fit."""
    call = op.resolve(input_specs(op, inputs, attrs), tuple(attrs.items()))
    specs = [spec if spec.value is None else spec._replace(value=None) for spec in call.outputs]
    return Node(name, op, inputs, call.attrs, specs, **fields)


def make_call(
    name: str,
    kind: str,
    inputs: Sequence[Edge],
    functions: Mapping[str, Function],
    specs: Sequence[Spec],
    **fields: Any,
) -> Node:
    """A node that runs functions. `kind` is a key of `function_ops.FORMS`."""
    op = function_ops.FORMS[kind][any(each.stateful for each in functions.values())]
    known = {
        **{attr: FunctionRef(each.name) for attr, each in functions.items()},
        "Tout": tuple(spec.dtype for spec in specs),
        "output_shapes": tuple(spec.shape for spec in specs),
    }
    given = [(attr, value) for attr, value in known.items() if attr in op.signature.attrs]
    attrs = op.signature.complete(given, [edge.dtype for edge in inputs])
    return Node(name, op, inputs, attrs, specs, functions=functions, **fields)


def kind_of(node: Node) -> str:
    """Which of `function_ops.FORMS` a node with functions is."""
    return next(kind for kind, forms in function_ops.FORMS.items() if node.op in forms)


def rewrite(function: Function, visit: Callable[[Node, Node], Node | Sequence[Edge | None]]) -> Function:
    """A function with each node replaced by what `visit(original, copy)` gives: a node, or edges that exist.

    The copy already reads the replacements of its inputs.
    """
    edges: dict[Node, Sequence[Any]] = {node: node.outputs for node in function.parameters}
    kept: dict[Node, Node] = {}
    for node in function.nodes:
        inputs = [edges[source][port] for source, port in node.inputs]
        control = [kept[source] for source in node.control if source in kept]
        result = visit(node, node.replace(inputs=inputs, control=control))
        if isinstance(result, Node):
            kept[node], result = result, result.outputs
        edges[node] = result
    return function.replace(nodes=list(kept.values()), outputs=[edges[node][port] for node, port in function.outputs])


def extract(
    name: str, body: Iterable[Node], inputs: Sequence[Edge], outputs: Sequence[Edge], **fields: Any
) -> Function:
    """Copies `body`, given in the order in which it runs, into a function whose parameters stand for `inputs`."""
    for edge in (*inputs, *outputs):
        check_port(edge)
    names = Names()
    parameters = [parameter(names.unique(edge.node.name), edge.spec) for edge in inputs]
    edges = {edge: Edge(node, 0) for edge, node in zip(inputs, parameters, strict=True)}
    if len(edges) != len(inputs):
        raise InvalidArgumentError(f"an input of function {name!r} is given twice")
    given = {edge.node for edge in inputs}
    copies: dict[Node, Node] = {}

    def missing(source: Node, user: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{user} needs node {source.name!r}, which is in neither the body nor the inputs")

    def find(edge: Edge, user: str) -> Edge:
        if edge not in edges and edge.node not in copies:
            raise missing(edge.node, user)
        return edges.get(edge) or Edge(copies[edge.node], edge.port)

    for node in body:
        user = f"node {node.name!r}"
        if node.op is PARAMETER:
            raise InvalidArgumentError(f"parameter {node.name!r} is in the body of {name!r}; make it an input")
        for source in node.control:
            if source not in copies and source not in given:
                raise missing(source, user)
        control = [copies[source] for source in node.control if source in copies]
        copies[node] = node.replace(inputs=[find(edge, user) for edge in node.inputs], control=control)
    results = [find(edge, f"an output of {name!r}") for edge in outputs]
    return Function(name, parameters, list(copies.values()), results, **fields)
