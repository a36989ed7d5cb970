"""Functions to and from FunctionDef, in TensorFlow's conventions.

What a FunctionDef has no field for goes in attrs that start with `_`, which TensorFlow ignores.
"""

import contextlib
import functools
import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from eagerly_core import dtypes
from eagerly_core.errors import EagerlyError, InvalidArgumentError, NotFoundError
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.names import parse_device
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops import registry
from eagerly_core.ops.attrs import FunctionRef
from eagerly_core.ops.signature import REQUIRED
from eagerly_core.specs import Spec, common_shape
from eagerly_protos.v1.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary, NodeDef, OpDef

_TRACE, _SHAPE, _HELD_DTYPE, _HELD_SHAPE = "_trace", "_output_shapes", "_held_dtype", "_held_shape"

# From an op's name and attrs, for ops that bring their own definition.
FindOp = Callable[[str, Mapping[str, Any]], registry.Op | None]


def write(function: Function, traces: bool = True) -> FunctionDefLibrary:
    """The function, followed by every function that it calls, and their gradient functions."""
    library, taken = FunctionDefLibrary(), ir.Names()
    names = {function: taken.unique(function.name)}
    queue = [function]
    for each in queue:
        for needed in (each.gradient, *(called for node in each.nodes for called in node.functions.values())):
            if needed is not None and needed not in names:
                names[needed] = taken.unique(needed.name)
                queue.append(needed)
        if each.gradient is not None:
            library.gradient.add(function_name=names[each], gradient_func=names[each.gradient])
        _write_one(each, library.function.add(), names, traces)
    return library


def serialize(function: Function, traces: bool = True) -> bytes:
    return write(function, traces).SerializeToString(deterministic=True)


def fingerprint(function: Function) -> str:
    """A hash of what the function does. It is the same in every process, and traces have no part in it."""
    return hashlib.sha256(serialize(function, traces=False)).hexdigest()[:16]


def _write_one(function: Function, proto: FunctionDef, callees: Mapping[Function, str], traces: bool) -> None:
    signature, taken = proto.signature, ir.Names()
    signature.name, signature.description = callees[function], function.description
    signature.is_stateful = function.stateful
    for name, value in function.attrs.items():
        proto.attr[name].CopyFrom(attr_kinds.to_proto(value))
    names = {node: taken.unique(node.name) for node in (*function.parameters, *function.nodes)}
    tensors = {node: [names[node]] for node in function.parameters}
    for position, node in enumerate(function.parameters):
        (spec,) = node.specs
        signature.input_arg.add(name=names[node], type=dtypes.NUMBERS[spec.dtype])
        describe_argument(proto, position, spec)
    # A FunctionDef's nodes have no order, so each effect is chained to the one before it.
    last_effect: list[Node] = []
    for node in function.nodes:
        inputs = [tensors[source][port] for source, port in node.inputs]
        inputs += [f"^{names[source]}" for source in dict.fromkeys([*node.control, *last_effect * node.stateful])]
        added = proto.node_def.add(name=names[node], op=node.op.name, input=inputs, device=node.device)
        for name, value in node.attrs.items():
            attr = node.op.signature.attrs[name]
            if name in node.functions:
                added.attr[name].func.name = callees[node.functions[name]]
            elif attr.default is REQUIRED or value != attr.default:
                added.attr[name].CopyFrom(attr_kinds.to_proto(value, attr.kind))
        if traces and node.trace:
            added.attr[_TRACE].s = node.trace.encode(errors="backslashreplace")
        tensors[node] = [f"{names[node]}:{output}" for output in output_names(node)]
        if node.stateful:
            last_effect = [node]
    for node in last_effect:
        signature.control_output.append(names[node])
        proto.control_ret[names[node]] = names[node]
    for position, edge in enumerate(function.outputs):
        name = function.output_names[position] if function.output_names else taken.unique("output")
        signature.output_arg.add(name=name, type=dtypes.NUMBERS[edge.dtype])
        proto.ret[name] = tensors[edge.node][edge.port]


def describe_argument(proto: FunctionDef, position: int, spec: Spec) -> None:
    """Records the argument's shape, and for a variable what it holds."""
    proto.arg_attr[position].MergeFrom(_described(spec))


@functools.lru_cache(maxsize=1024)
def _described(spec: Spec) -> FunctionDef.ArgAttrs:
    proto = FunctionDef.ArgAttrs()
    described = proto.attr
    described[_SHAPE].CopyFrom(attr_kinds.to_proto([spec.shape], "list(shape)"))
    if spec.held is not None:
        described[_HELD_DTYPE].CopyFrom(attr_kinds.to_proto(spec.held.dtype, "type"))
        described[_HELD_SHAPE].CopyFrom(attr_kinds.to_proto(spec.held.shape, "shape"))
    return proto


def output_names(node: Node) -> list[str]:
    """`name:index` for each of the node's outputs."""
    outputs = node.op.signature.outputs
    return [f"{arg.name}:{index}" for arg in outputs for index in range(len(arg.dtypes_under(node.attrs)))]


def parse(data: bytes) -> FunctionDefLibrary:
    """A library from the bytes of one, or of a lone FunctionDef."""
    with contextlib.suppress(DecodeError):
        library = FunctionDefLibrary.FromString(data)
        if library.function and all(each.signature.name for each in library.function):
            return library
    with contextlib.suppress(DecodeError):
        function = FunctionDef.FromString(data)
        if function.signature.name:
            return FunctionDefLibrary(function=[function])
    raise InvalidArgumentError(f"these {len(data)} bytes are neither a FunctionDef nor a FunctionDefLibrary")


def deserialize(data: bytes, find_op: FindOp | None = None) -> Function:
    return read(parse(data), find_op=find_op)


def read(library: FunctionDefLibrary, name: str | None = None, find_op: FindOp | None = None) -> Function:
    """One function of a library, by default the first. Its callees and gradient functions come with it."""
    reader = Reader(library.function, find_op)
    function = reader.read(FunctionRef(name or library.function[0].signature.name))
    gradients = {pair.function_name: pair.gradient_func for pair in library.gradient}
    while waiting := [each for each in reader.functions.values() if each.name in gradients and not each.gradient]:
        for each in waiting:
            attach_gradient(each, reader.read(FunctionRef(gradients[each.name])))
    return function


def attach_gradient(function: Function, gradient: Function) -> None:
    if function.gradient is not None:
        if function.gradient is not gradient and fingerprint(function.gradient) != fingerprint(gradient):
            raise InvalidArgumentError(
                f"function {function.name!r} already has the gradient {function.gradient.name!r}"
            )
        return
    inputs = [node.specs[0].dtype for node in function.parameters]
    with _reported(f"{gradient.name!r} as the gradient of {function.name!r}"):
        given = [*inputs, *(edge.dtype for edge in function.outputs)]
        _check_dtypes("inputs", [node.specs[0].dtype for node in gradient.parameters], given)
        if len(gradient.outputs) != len(inputs):
            raise InvalidArgumentError(
                f"it has {len(gradient.outputs)} outputs, but needs one for each of {len(inputs)} inputs"
            )
    function.gradient = gradient


class Reader:
    """Checks FunctionDefs and makes functions of them, each when it is first asked for."""

    def __init__(self, definitions: Iterable[FunctionDef], find_op: FindOp | None = None) -> None:
        self._find_op = find_op
        known: dict[str, FunctionDef] = {}
        for each in definitions:
            if known.setdefault(each.signature.name, each) != each:
                raise InvalidArgumentError(f"two different functions are named {each.signature.name!r}")
        self.definitions: Mapping[str, FunctionDef] = known
        self.functions: dict[FunctionRef, Function] = {}

    def lookup(self, name: str) -> registry.Op:
        return registry.lookup(name)

    def read(self, reference: FunctionRef, callers: tuple[str, ...] = ()) -> Function:
        """The named function, with the reference's attrs in place of its placeholders."""
        name = reference.name
        if name in callers:
            chain = " -> ".join((*callers[callers.index(name) :], name))
            raise InvalidArgumentError(f"function {name!r} calls itself ({chain}); write a loop instead")
        ir.check_depth(len(callers) + 1, name)
        if reference not in self.functions:
            if name not in self.definitions:
                raise NotFoundError(f"no function is named {name[:100]!r}; give its FunctionDef with its caller's")
            self.functions[reference] = self._read(self.definitions[name], dict(reference.attrs), (*callers, name))
        return self.functions[reference]

    def _read(self, proto: FunctionDef, bound: dict[str, Any], callers: tuple[str, ...]) -> Function:
        signature = proto.signature
        where = f"function {signature.name!r}"
        with _reported(where):
            for attr in signature.attr:
                if attr.HasField("default_value"):
                    bound.setdefault(attr.name, attr_kinds.from_proto(attr.default_value))
            parameters = list(_parameters(proto, bound))
            ordered = in_order(proto.node_def, [node.name for node in parameters])
        tensors = {node.name: Edge(node, 0) for node in parameters}
        nodes: dict[str, Node] = {}
        for each in ordered:
            with _reported(f"node {each.name!r} of {where}"):
                inputs = [_find(tensors, text) for text in each.input if not text.startswith("^")]
                node, names = self.read_node(each, inputs, bound, callers)
            node.control = [nodes[text[1:]] for text in each.input if text.startswith("^") and text[1:] in nodes]
            nodes[each.name] = node
            tensors.update((f"{each.name}:{name}", edge) for name, edge in zip(names, node.outputs, strict=True))
        with _reported(where):
            names = [arg.name for arg in signature.output_arg]
            if len(set(names)) != len(names) or set(names) != set(proto.ret):
                raise InvalidArgumentError(f"its outputs {names} must be distinct, and match ret: {sorted(proto.ret)}")
            if missing := set(proto.control_ret.values()) - nodes.keys():
                raise InvalidArgumentError(f"control_ret names the missing node {min(missing)!r}")
            outputs = [_find(tensors, proto.ret[name]) for name in names]
            _check_dtypes("outputs", [edge.dtype for edge in outputs], [_dtype(a, bound) for a in signature.output_arg])
            attrs = {name: attr_kinds.from_proto(value) for name, value in proto.attr.items() if name[:1] != "_"}
        return Function(signature.name, parameters, list(nodes.values()), outputs, names, signature.description, attrs)

    def read_node(
        self, proto: NodeDef, inputs: list[Edge], bound: Mapping[str, Any], callers: tuple[str, ...]
    ) -> tuple[Node, list[str]]:
        """The node, and the names of its outputs."""
        parse_device(proto.device)
        trace = proto.attr[_TRACE].s.decode(errors="replace") if _TRACE in proto.attr else ""
        attrs, fields = node_attrs(proto, bound), {"device": proto.device, "trace": trace}
        if proto.op in self.definitions and registry.find(proto.op) is None:
            called = self.read(FunctionRef(proto.op, tuple(sorted(attrs.items()))), callers)
            functions = {"f": called}
            specs = call_specs("Call", inputs, functions)
            node = ir.make_call(proto.name, "Call", inputs, functions, specs, **fields)
            return node, [f"{name}:0" for name in called.output_names]
        op = (self._find_op and self._find_op(proto.op, attrs)) or self.lookup(proto.op)
        node = ir.make_node(proto.name, op, inputs, attrs, **fields)
        references = {name: value for name, value in node.attrs.items() if isinstance(value, FunctionRef)}
        if references:
            node.functions = {name: self.read(reference, callers) for name, reference in references.items()}
            specs = call_specs(ir.kind_of(node), inputs, node.functions)
            _check_dtypes("outputs", [spec.dtype for spec in specs], [spec.dtype for spec in node.specs])
            node.specs = specs
        return node, output_names(node)


def node_attrs(proto: NodeDef, bound: Mapping[str, Any]) -> dict[str, Any]:
    """The node's attrs, with placeholders taken from `bound`."""
    attrs = {}
    for name in sorted(proto.attr):
        if not name.startswith("_"):
            value = proto.attr[name]
            attrs[name] = _bound(value.placeholder, bound) if value.placeholder else attr_kinds.from_proto(value)
    return attrs


def call_specs(kind: str, inputs: Sequence[Edge], functions: Mapping[str, Function]) -> list[Spec]:
    """The outputs of a node that runs functions, after checking that they fit it and each other."""
    passed = [edge.dtype for edge in inputs[kind == "If" :]]
    for each in functions.values():
        _check_dtypes(f"inputs of {each.name!r}", passed, [node.specs[0].dtype for node in each.parameters])
    results = {attr: [edge.spec for edge in each.outputs] for attr, each in functions.items()}
    if kind == "Call":
        return results["f"]
    if kind == "If":
        first, second = results["then_branch"], results["else_branch"]
    elif len(results["cond"]) != 1:
        raise InvalidArgumentError(f"a loop's cond must have one output, not {len(results['cond'])}")
    else:
        first, second = [edge.spec for edge in inputs], results["body"]
    _check_dtypes("results", [spec.dtype for spec in second], [spec.dtype for spec in first])
    return [a._replace(shape=common_shape(a.shape, b.shape)) for a, b in zip(first, second, strict=True)]


def in_order(nodes: Sequence[NodeDef], parameters: Sequence[str]) -> list[NodeDef]:
    """Each node after those that it reads or waits for, and otherwise as they are listed."""
    positions: dict[str, int] = {}
    for position, name in enumerate([*parameters, *(node.name for node in nodes)], -len(parameters)):
        if not name or ":" in name or positions.setdefault(name, position) != position:
            raise InvalidArgumentError(f"the name {name!r} is empty, has a colon, or is used twice")
    users: list[list[int]] = [[] for _ in nodes]
    waits = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for text in node.input:
            source = positions.get(text.removeprefix("^").partition(":")[0])
            if source is None:
                raise InvalidArgumentError(f"node {node.name!r} reads {text!r}, but no node or argument has that name")
            if source >= 0:
                users[source].append(position)
                waits[position] += 1
    ready = [position for position, count in enumerate(waits) if not count]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        for user in users[position]:
            waits[user] -= 1
            if not waits[user]:
                heapq.heappush(ready, user)
    if len(ordered) != len(nodes):
        stuck = next(node for node, count in zip(nodes, waits, strict=True) if count)
        raise InvalidArgumentError(f"node {stuck.name!r} is on a cycle, or depends on one")
    return ordered


def _parameters(proto: FunctionDef, bound: Mapping[str, Any]) -> Iterator[Node]:
    specs: dict[tuple[dtypes.DType, bytes], Spec] = {}  # A model's many variables have few different descriptions.
    for position, arg in enumerate(proto.signature.input_arg):
        described = proto.arg_attr[position] if position in proto.arg_attr else FunctionDef.ArgAttrs()
        key = _dtype(arg, bound), described.SerializeToString(deterministic=True)
        if key not in specs:
            specs[key] = _argument_spec(key[0], described.attr)
        yield ir.parameter(arg.name, specs[key])


def _argument_spec(dtype: dtypes.DType, described: Mapping[str, AttrValue]) -> Spec:
    def read(name: str, kind: str) -> Any:
        return attr_kinds.normalize(attr_kinds.from_proto(described[name]), kind) if name in described else None

    held = read(_HELD_DTYPE, "type")
    if dtype is dtypes.resource:
        return Spec(dtype, (), held=None if held is None else Spec(held, read(_HELD_SHAPE, "shape")))
    return Spec(dtype, (read(_SHAPE, "list(shape)") or [None])[0])


def _dtype(arg: OpDef.ArgDef, bound: Mapping[str, Any]) -> dtypes.DType:
    if arg.number_attr or arg.type_list_attr:
        raise InvalidArgumentError(f"argument {arg.name!r} is a list; each argument of a function is one tensor")
    return dtypes.as_dtype(_bound(arg.type_attr, bound)) if arg.type_attr else dtypes.from_number(arg.type)


def _bound(name: str, bound: Mapping[str, Any]) -> Any:
    if name not in bound:
        raise InvalidArgumentError(f"the function's attr {name!r} has no value")
    return bound[name]


def _find(tensors: Mapping[str, Edge], text: str) -> Edge:
    edge = tensors.get(text) or tensors.get(f"{text}:0")
    if edge is None:
        prefix = text.partition(":")[0] + ":"
        known = [name for name in tensors if name.startswith(prefix)][:8]
        raise InvalidArgumentError(f"no tensor is named {text!r}" + (f"; that node gives {known}" if known else ""))
    return edge


def _check_dtypes(what: str, found: Sequence[dtypes.DType], declared: Sequence[dtypes.DType]) -> None:
    if list(found) != list(declared):
        have, need = (", ".join(map(dtypes.name, each)) for each in (found, declared))
        raise InvalidArgumentError(f"the {what} are ({have}), but must be ({need})")


@contextlib.contextmanager
def _reported(where: str) -> Iterator[None]:
    try:
        yield
    except EagerlyError as error:
        raise type(error)(f"{where}: {error.message}") from None
