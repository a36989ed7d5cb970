"""Getting from PyTorch a graph that has only ops for which there are rules."""

import contextlib
import re
import warnings
from typing import Any

import torch
from torch._decomp import decomposition_table

from eagerly._torch_import.autograd import mark_gradients
from eagerly._torch_import.rules import RULES
from eagerly._torch_import.rules.table import Rule
from eagerly_core.errors import UnimplementedError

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
    mark_gradients(exported.graph_module)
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
