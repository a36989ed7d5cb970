"""The built-in passes over one task's function. Each keeps results, effects and their order."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.graph import ir
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.graph.pruning import prune
from eagerly_core.library.control.identity import const
from eagerly_core.runtime import Host, Runtime

PASSES = ("constant_folding", "simplification", "common_subexpressions", "pruning")

# A folded value lives as long as its function, so a large one is better computed for each call.
_LARGEST_FOLDED = 1 << 16
_NO_RUNTIME = Runtime(Host(), "")


def optimize(function: Function, disabled: Collection[str] = ()) -> Function:
    key = ("optimize", frozenset(disabled))
    if key not in function.derived:
        # One sweep does all three, since each opens chances for the others in the nodes that follow.
        seen: dict[Any, Node] = {}

        def visit(original: Node, node: Node) -> Node | Sequence[Edge]:
            if node.functions:
                return node.replace(functions={attr: optimize(each, disabled) for attr, each in node.functions.items()})
            if node.stateful or node.control:
                return node
            if "constant_folding" not in disabled:
                node = _folded(node)
            if "simplification" not in disabled and (same := _unchanged_input(node)):
                return [same]
            if (
                "common_subexpressions" not in disabled
                and (first := seen.setdefault(_identity(node), node)) is not node
            ):
                return first.outputs
            return node

        rewritten = ir.rewrite(function, visit)
        function.derived[key] = rewritten if "pruning" in disabled else prune(rewritten)
    return function.derived[key]


def _folded(node: Node) -> Node:
    """A Const in place of a node whose one output is known now."""
    if node.op is const or not node.op.signature.has_one_output or "runtime" in node.op.kernel_keywords:
        return node
    values = [edge.constant for edge in node.inputs]
    known = all(value is not None for value in values)
    try:
        if any(value is not None for value in values) and node.specs[0].size is None:
            # Constants that folding has just made may fix a shape that was unknown.
            node.specs = ir.make_node(node.name, node.op, node.inputs, node.attrs).specs
        (spec,) = node.specs
        if spec.nbytes is None or spec.nbytes > _LARGEST_FOLDED or spec.dtype not in dtypes.NUMERIC | {dtypes.bool_}:
            return node
        if node.op.shape_only and (given := node.inputs[0].spec).size is not None:
            values = [np.broadcast_to(np.zeros((), given.dtype), given.shape or ())]  # type: ignore[arg-type]
        elif not known:
            return node
        with np.errstate(all="ignore"):
            result = node.op.bind(node.attrs, _NO_RUNTIME)(*values)
    except Exception:
        # The node stays, to fail when it runs, if it ever does, with its name and trace.
        return node
    return ir.constant(node.name, np.array(result, spec.dtype), device=node.device, trace=node.trace)


def _unchanged_input(node: Node) -> Edge | None:
    """The input that the node's output equals, if there is one."""
    op = node.op
    if op.copies:
        return node.inputs[0] if node.inputs[0].dtype == node.specs[0].dtype else None
    if op.keeps_elements:
        candidates = [node.inputs[0]]
    elif op.neutral and node.specs[0].dtype in dtypes.REAL:
        operands = zip([edge.constant for edge in node.inputs], op.neutral, reversed(node.inputs), strict=True)
        candidates = [other for value, neutral, other in operands if value is not None and (value == neutral).all()]
    else:
        return None
    return next((edge for edge in candidates if edge.spec == node.specs[0] and edge.spec.size is not None), None)


def _identity(node: Node) -> Any:
    """What two nodes share if they compute the same."""
    content = Edge(node, 0).constant
    if content is None:
        # Floats go by their text, since zero and minus zero are equal as keys.
        attrs = frozenset((name, repr(v) if isinstance(v, float) else v) for name, v in node.attrs.items())
        return node.op, tuple(node.inputs), attrs
    if content.nbytes > _LARGEST_FOLDED or content.dtype == dtypes.string:
        return node
    return content.dtype, content.shape, content.tobytes()
