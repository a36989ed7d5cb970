"""Getting from PyTorch a graph that has only ops for which there are rules."""

import contextlib
import re
import warnings
from typing import Any

import torch
from torch._decomp import decomposition_table

from eagerly._torch_import.rules import RULES
from eagerly._torch_import.rules.table import Rule
from eagerly_core.errors import UnimplementedError

# PyTorch drops `detach` and `no_grad` when it decomposes a graph, but keeps an op that it does not know.
torch.library.define("eagerly::stop_gradient", "(Tensor x) -> Tensor")
torch.library.register_fake("eagerly::stop_gradient", torch.empty_like)
# These become numbers when the graph is compiled.
LAYOUT_QUERIES = ("sym_stride", "sym_storage_offset", "sym_is_contiguous")


def name_of(target: Any) -> str:
    """Such as "add.Tensor" or "relu.default"."""
    return str(target).removeprefix("aten.")


def rule_for(target: Any) -> Rule | None:
    """A rule is for one overload, or for all that take the same arguments and write to none."""
    name = name_of(target)
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])


def is_python(node: Any) -> bool:
    """Arithmetic on sizes, or taking one of an op's results."""
    return not isinstance(node.target, torch._ops.OperatorBase) or name_of(node.target).startswith(LAYOUT_QUERIES)


def origin(node: Any) -> str:
    """The module and the line that made a node."""
    path, kind = [("", "the module"), *node.meta.get("nn_module_stack", {}).values()][-1]
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    place = f", at {':'.join(lines[-1])}" if lines else ""
    return f"{path or 'the top module'} ({str(kind).rpartition('.')[2]}){place}"


def decomposed(exported: Any) -> Any:
    """The program without writes in place, in Core ATen ops and those larger ones that have rules."""
    for module in exported.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            _mark_stopped_gradients(module)
    defaults: Any = torch.export.default_decompositions()
    table = {op: how for op, how in defaults.items() if not rule_for(op)}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About PyTorch's own use of itself.
        core = exported.run_decompositions(table)
        if not (lacking := _lacking(core)):
            return core
        # PyTorch has formulas for many more ops than it decomposes by default.
        formulas = {op: decomposition_table[op] for node in lacking if (op := node.target) in decomposition_table}
        with contextlib.suppress(Exception):  # A formula may not take these arguments. Its op is then named below.
            if formulas and not (left := _lacking(further := core.run_decompositions(table | formulas))):
                return further
            places = set(map(origin, left))
            lacking = [node for node in lacking if node.target not in formulas or origin(node) in places]
    lines = dict.fromkeys(f"\n  {node.target} in {origin(node)}" for node in lacking)
    raise UnimplementedError(f"from_torch: eagerly has no rule for these ops:{''.join(lines)}")


def _lacking(program: Any) -> list[Any]:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return [node for node in calls if not is_python(node) and not rule_for(node.target)]


def _mark_stopped_gradients(module: Any) -> None:
    stopped = []
    for node in module.graph.nodes:
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default):
            stopped.append(node)
        elif str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]:
            stopped += node.users
    for node in stopped:
        value = node.meta.get("val")
        readers = list(node.users)
        if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
            continue
        if any(_writes_through(user, node) for user in readers):  # The write must reach the original.
            continue
        with module.graph.inserting_after(node):
            marker = module.graph.call_function(torch.ops.eagerly.stop_gradient.default, (node,))
        marker.meta.update(node.meta)
        for user in readers:
            user.replace_input_with(node, marker)
    module.recompile()


def _writes_through(user: Any, node: Any) -> bool:
    if not isinstance(user.target, torch._ops.OpOverload) or user.args[:1] != (node,):
        return False
    is_view = user.target.is_view
    return user.target._schema.is_mutable or (is_view and any(_writes_through(each, user) for each in user.users))
