"""An exported graph as a list of steps, each of which runs eagerly's own ops."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from eagerly import _math as xp
from eagerly._indexing import sized
from eagerly._math.arguments import cast
from eagerly._runtime.backend import Device
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.conversions import dtype_of, to_array
from eagerly._torch_import.exporting import LAYOUT_QUERIES, decomposed, name_of, origin, rule_for
from eagerly._torch_import.inputs import Inputs, expression
from eagerly._torch_import.rules.layers import dropout_without_mask
from eagerly._variable import Variable
from eagerly_core import dtypes
from eagerly_core.errors import EagerlyError, UnimplementedError

# Arguments that say how a result is stored. Its dtype is read from the graph instead.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class _Size(NamedTuple):
    """An argument that is computed from the dynamic sizes."""

    formula: Any


class _Step(NamedTuple):
    node: Node
    function: Callable[..., Any]
    arguments: list[Any]
    dtypes: Any = None  # Of the result, or a list for several.
    needs_device: bool = False
    reads_variables: bool = True


class Program:
    def __init__(self, module: Any, exported: Any) -> None:
        exported = decomposed(exported)
        nodes = {node.name: node for node in exported.graph.nodes}
        specs = exported.graph_signature.input_specs
        self._inputs = Inputs(module, exported, [nodes[s.arg.name] for s in specs if s.kind is InputKind.USER_INPUT])
        self._weights = {s.arg.name: s.target for s in specs if s.kind is not InputKind.USER_INPUT}
        self.constants = {name: to_array(tensor) for name, tensor in exported.constants.items()}
        self._steps = [_step(node) for node in nodes.values() if node.op == "call_function"]
        output = exported.graph.output_node()
        self._outputs = list(zip(exported.graph_signature.output_specs, output.args[0], strict=True))
        self._structure = exported.call_spec.out_spec
        # A value is dropped after its last use, so that the device can free it.
        last = {used: node for node in nodes.values() for used in node.all_input_nodes}
        self._dropped = [[x.name for x in s.node.all_input_nodes if last[x] is s.node] for s in self._steps]

    def run(self, args: Any, kwargs: Any, weights: dict[str, Any], device: Device) -> Any:
        given, sizes = self._inputs.bind(args, kwargs, device)
        values = given | {name: weights[target] for name, target in self._weights.items()}

        def resolved(argument: Any, read: bool = True) -> Any:
            if type(argument) is Node:
                value = values[argument.name]
                return value.read() if read and isinstance(value, Variable) else value
            if type(argument) is _Size:
                return int(argument.formula.xreplace(sizes))
            return [resolved(each) for each in argument] if isinstance(argument, list | tuple) else argument

        for step, dropped in zip(self._steps, self._dropped, strict=True):
            try:
                arguments = [resolved(each, step.reads_variables) for each in step.arguments]
                result = step.function(*arguments, device=device) if step.needs_device else step.function(*arguments)
                values[step.node.name] = _typed(result, step.dtypes)
            except EagerlyError as error:
                error.add_note(f"in {step.node.target} of {origin(step.node)}")
                raise
            for name in dropped:
                del values[name]
        outputs = [(spec, resolved(output)) for spec, output in self._outputs]
        for spec, value in outputs:
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                given[spec.target][...] = value
            elif spec.kind is not OutputKind.USER_OUTPUT:
                weights[spec.target].assign(raw_ops.StopGradient(value))
        return pytree.tree_unflatten([x for spec, x in outputs if spec.kind is OutputKind.USER_OUTPUT], self._structure)


def _typed(result: Any, dtype: Any) -> Any:
    """The result in PyTorch's dtype, and no view of anything."""
    if dtype is None or result is None:
        return result
    if isinstance(dtype, list):
        return [_typed(*pair) for pair in zip(result, dtype, strict=True)]
    x = Tensor(result._value)
    if x.size is None:
        x = Tensor(sized(x._value))
        if x.size is None:
            raise UnimplementedError("the model has a shape that depends on data, so it cannot run inside eg.function")
    return xp.astype(x, dtype) if x._value.weak else cast(x, dtype)


def _dtypes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_dtypes, value))
    return dtype_of(value.dtype) if isinstance(value, torch.Tensor) else None


def _size(size: Any) -> Any:
    found = expression(size)
    return found if isinstance(found, int) else _Size(found)


def _step(node: Any) -> _Step:
    name, rule = name_of(node.target), rule_for(node.target)
    if name.startswith(LAYOUT_QUERIES):
        return _Step(node, lambda size: size, [_size(node.meta["val"])])
    if rule is None:
        return _Step(node, functools.partial(node.target, **node.kwargs), list(node.args))
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    arguments = [given.get(each.name, each.default_value) for each in schema if each.name not in _STORAGE]
    function, result = rule.function, _dtypes(node.meta.get("val"))
    if name.startswith("as_strided."):
        arguments = _in_storage(*arguments)
    elif name.startswith(("eagerly.own_backward.", "eagerly.hooked.")):
        arguments[-1] += f" in {origin(node)}"
    if rule.kind == "creates":
        function = functools.partial(function, dtype=result)
    elif name == "native_dropout.default" and all(user.args[1] == 0 or not user.users for user in node.users):
        function = dropout_without_mask
    elif rule.kind == "compares":
        examples = [each.meta["val"] if isinstance(each, Node) else each for each in arguments]
        numbers = [1 if isinstance(x, torch.SymInt) else 1.0 if isinstance(x, torch.SymFloat) else x for x in examples]
        function = _promoting(function, dtype_of(torch.result_type(*numbers)))
    elif rule.kind == "promotes":
        function = _promoting(function, result)
    return _Step(node, function, arguments, result, rule.kind == "creates", rule.kind != "takes variables")


def _promoting(function: Callable[..., Any], dtype: Any) -> Callable[..., Any]:
    """Gives the function its tensors in `dtype`. Bools are computed as small integers."""
    working = dtypes.uint8 if dtype == dtypes.bool_ else dtype

    def converted(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(converted, x))
        return cast(cast(x, dtype), working) if isinstance(x, Tensor) else x

    return lambda *arguments: function(*map(converted, arguments))


def _in_storage(x: Any, size: Any, stride: Any, offset: Any) -> list[Any]:
    """`as_strided` counts in the memory of the tensor that `x` is a view of, so it gets that and its strides."""
    offset = _size(x.meta["val"].storage_offset()) if offset is None else offset
    while x.op == "call_function" and (getattr(x.target, "is_view", False) or x.meta["val"]._is_view()):
        x = x.args[0]
        if isinstance(x.meta["val"], list):
            x = x.args[0]
    return [x, size, stride, offset, list(map(_size, x.meta["val"].stride()))]
