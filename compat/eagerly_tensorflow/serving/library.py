"""A context's registered functions, and the plans that are made of them and of single ops."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.graph import function_def, ir, passes
from eagerly_core.graph.ir import Edge, Node
from eagerly_core.graph.plan import compile_plan
from eagerly_core.graph.schedule import Plan
from eagerly_core.names import parse_device
from eagerly_core.ops import registry
from eagerly_core.ops.attrs import Attrs, FunctionRef
from eagerly_core.ops.registry import Op
from eagerly_core.ops.signature import NotAllowedError
from eagerly_core.specs import Spec, spec_of
from eagerly_protos.v1.graph_pb2 import FunctionDef, NodeDef
from eagerly_tensorflow.serving import all_reduce, components, fused, ops, values, variants
from eagerly_tensorflow.serving.runtime import StockRuntime

# A plan for exact shapes needs no shape rule while it runs. After this many, one plan serves all other shapes.
_MOST_EXACT_PLANS = 8


class Compiler(function_def.Reader):
    """Reads with the ops of a stock context, and makes plans of what it has read."""

    def __init__(self, definitions: Mapping[str, FunctionDef], runtime: StockRuntime) -> None:
        super().__init__(())
        self.definitions = definitions
        self._runtime = runtime

    def lookup(self, name: str) -> Op:
        return ops.lookup(name)

    def function_plan(self, reference: FunctionRef, callers: tuple[str, ...] = ()) -> Plan:
        return compile_plan(passes.optimize(self.read(reference, callers)), self._runtime)

    def op_plan(self, proto: NodeDef, inputs: Sequence[Any]) -> Plan:
        """A plan of one node, for inputs of these dtypes and of any shape."""
        parameters = _parameters(inputs)
        node, _ = self.read_node(proto, [Edge(each, 0) for each in parameters], {}, ())
        return compile_plan(ir.Function(proto.op, parameters, [node], node.outputs), self._runtime)

    def block_plan(
        self, function: str, bound: Attrs, protos: Sequence[NodeDef], inputs: Mapping[str, Any], wanted: set[str]
    ) -> tuple[Plan, list[str]]:
        """A plan of some nodes of a function, and the names of its outputs, which are those among `wanted`."""
        parameters, nodes, made = _parameters(inputs.values()), [], dict[str, Edge]()
        edges = ChainMap(made, {text: Edge(node, 0) for text, node in zip(inputs, parameters, strict=True)})
        for proto in protos:
            if missing := [text for text in proto.input if "^" not in text and text not in edges]:
                raise InvalidArgumentError(f"function {function!r} has no tensor named {missing[0]!r}")
            node, names = self.read_node(proto, [edges[x] for x in proto.input if "^" not in x], dict(bound), ())
            made.update(zip((f"{proto.name}:{name}" for name in names), node.outputs, strict=True))
            nodes.append(node)
        outputs = [text for text in made if text in wanted]
        block = ir.Function(function, parameters, nodes, [made[text] for text in outputs])
        return compile_plan(block, self._runtime), outputs

    def read_node(
        self, proto: NodeDef, inputs: list[Edge], bound: Mapping[str, Any], callers: tuple[str, ...]
    ) -> tuple[Node, list[str]]:
        # A few names are both an op on arrays and one on variants.
        on_variants = any(edge.dtype is dtypes.resource for edge in inputs)
        if proto.op in variants.OPS and (on_variants or ops.lookup(proto.op) is variants.OPS[proto.op]):
            return self._read_variant_op(proto, inputs, bound, callers)
        try:
            if proto.op in fused.OPS:
                return fused.translate(proto.name, proto.op, inputs, function_def.node_attrs(proto, bound))
            node, names = super().read_node(proto, inputs, bound, callers)
        except NotAllowedError as error:
            # The client has checked the node against TensorFlow's definition, so the gap is ours.
            raise UnimplementedError(f"on an eagerly worker, {error.message}") from None
        here = parse_device(self._runtime.device.name)
        wanted = parse_device(proto.device).within(here)
        # Other nodes can run here whatever device they ask for, but a collective's member must run on its own task.
        if wanted.task_name != here.task_name and _reduces(node):
            if callers or node.functions:
                raise UnimplementedError(
                    f"a collective for {wanted} is inside a call, branch or loop that runs on {here.task_name}; "
                    "call the outermost function outside any worker's device scope"
                )
            device = f"{wanted.task_name}/device:CPU:0"
            node.op = ops.Rebound(node.op, lambda *given: functools.partial(ops.run_at, device, all_reduce.OP, *given))
        return node, names

    def _read_variant_op(
        self, proto: NodeDef, inputs: list[Edge], bound: Mapping[str, Any], callers: tuple[str, ...]
    ) -> tuple[Node, list[str]]:
        op, given = variants.OPS[proto.op], function_def.node_attrs(proto, bound)
        node = ir.make_node(proto.name, op, inputs, {name: given[name] for name in op.signature.attrs if name in given})
        if "f" in node.attrs:
            # Compiled now, because a dataset may outlive the registration of its function.
            plan = self.function_plan(node.attrs["f"], callers)
            node.op = ops.Rebound(op, lambda attrs, runtime: op.bind({**attrs, "f": plan}, runtime))
        return node, function_def.output_names(node)


def _parameters(inputs: Iterable[Any]) -> list[Node]:
    return [ir.parameter(f"input {at}", Spec(value.dtype, None)) for at, value in enumerate(inputs)]


def _reduces(node: Node) -> bool:
    return node.op is all_reduce.OP or any(
        _reduces(each) for called in node.functions.values() for each in called.nodes
    )


class Registered:
    """A function. Nothing in it is checked before its first call, since clients register many that never run."""

    def __init__(self, definition: FunctionDef, visible: Mapping[str, FunctionDef], runtime: StockRuntime) -> None:
        self.definition, self._visible, self._runtime = definition, visible, runtime
        self._plans: dict[tuple[Attrs, tuple[Spec, ...] | None], Plan] = {}
        self._components: dict[Attrs, components.Component] = {}
        self._is_component = any(node.op in components.OPS for node in definition.node_def)

    @functools.cached_property
    def writes(self) -> bool:
        """Whether it, or a function that it calls, may change a variable."""
        pending, seen = [self.definition], set[str]()
        while pending:
            for node in pending.pop().node_def:
                if (op := registry.find(node.op)) is not None and op.writes:
                    return True
                called = {node.op, *(each.func.name for each in node.attr.values())} - seen
                pending += [self._visible[name] for name in called if name in self._visible]
                seen |= called
        return False

    def call(self, attrs: Attrs, arguments: Sequence[Any], step: Callable[[], components.Step]) -> Sequence[Any]:
        signature = self.definition.signature
        if len(arguments) != len(signature.input_arg):
            raise InvalidArgumentError(
                f"function {signature.name!r} takes {len(signature.input_arg)} inputs, not {len(arguments)}"
            )
        if self._is_component:
            return self._component(attrs).run(arguments, step())
        key: tuple[Attrs, tuple[Spec, ...] | None] = (attrs, tuple(map(spec_of, arguments)))
        if key not in self._plans and len(self._plans) >= _MOST_EXACT_PLANS:
            key = (attrs, None)
        if key not in self._plans:
            self._plans[key] = self._compile(*key)
        return self._plans[key](*arguments)

    def _compile(self, attrs: Attrs, specs: Sequence[Spec] | None) -> Plan:
        definition, name = FunctionDef(), self.definition.signature.name
        definition.CopyFrom(self.definition)
        for position, spec in enumerate(specs or ()):
            function_def.describe_argument(definition, position, spec)
        visible: Any = self._visible
        return Compiler(ChainMap({name: definition}, visible), self._runtime).function_plan(FunctionRef(name, attrs))

    def _component(self, attrs: Attrs) -> components.Component:
        if attrs not in self._components:
            compiler, name = Compiler(self._visible, self._runtime), self.definition.signature.name
            for node in self.definition.node_def:
                if not any(node.op in known for known in (components.OPS, fused.OPS, self._visible)):
                    ops.lookup(node.op)  # Refused before any other node has had an effect.
            self._components[attrs] = components.Component(
                self.definition, functools.partial(compiler.block_plan, name, attrs)
            )
        return self._components[attrs]


class Library:
    def __init__(self, runtime: StockRuntime) -> None:
        self._runtime = runtime
        self.definitions: dict[str, FunctionDef] = {}
        self.functions: dict[str, Registered] = {}

    def register(self, function: FunctionDef, callees: Iterable[FunctionDef]) -> None:
        """Only this function sees `callees`, since TensorFlow gives optimised copies the names of the originals."""
        definition, name = values.relabelled(function), function.signature.name
        if self.definitions.setdefault(name, definition) is definition:
            own = {each.signature.name: values.relabelled(each) for each in callees}
            self.functions[name] = Registered(definition, ChainMap(own, self.definitions), self._runtime)
        elif self.definitions[name] != definition:
            raise InvalidArgumentError(f"a different function is already registered as {name[:200]!r}")

    def remove(self, name: str) -> None:
        self.functions.pop(name, None)
        self.definitions.pop(name, None)
