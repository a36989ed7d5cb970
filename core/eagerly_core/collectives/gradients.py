"""The gradients of collectives, which are collectives too."""

from collections.abc import Callable, Sequence
from typing import Any

from eagerly_core import dtypes
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node


class _Members:
    """The inputs of a collective, with a way to run an op, or another collective, beside each of them."""

    def __init__(self, f: OpBuilder, op: Callable[..., list[Any]], attrs: dict[str, Any], xs: list[Any]) -> None:
        self._f, self._op, self._attrs, self.xs = f, op, attrs, xs

    def each(self, name: str, *operands: Any, **attrs: Any) -> list[Any]:
        """An operand is a list with a tensor for each input, or else the same for all."""
        columns = [operand if isinstance(operand, list) else [operand] * len(self.xs) for operand in operands]
        op = getattr(self._f, name)
        return [op(*row, device=x.device, **attrs) for x, *row in zip(self.xs, *columns, strict=True)]

    def together(self, kind: str, values: list[Any], like: Sequence[Any] = (), reduction: str = "sum") -> list[Any]:
        changes = {"kind": kind, "reduction": reduction, "transposed": bool(like)}
        return self._op(values, list(like), **(self._attrs | changes))

    def count(self, masks: list[Any]) -> list[Any]:
        """At each element, how many members' masks are true."""
        return self.together("all_reduce", self.each("SelectV2", masks, self.each("OnesLike", self.xs), 0))


def collective_gradient(
    f: OpBuilder, op: Callable[..., list[Any]], node: Node, dys: Sequence[Any], members: int, root: int
) -> list[Any]:
    """`members` is how many the node holds, and `root` is the root's place among those."""
    total = len(node.outputs)
    positions = [i for i in range(total) if node.inputs[i].dtype in dtypes.INEXACT]
    attrs = {name: value for name, value in node.attrs.items() if name not in ("T", "L")}
    group = _Members(f, op, attrs, [node.inputs[i] for i in positions])
    ys, kind = [node.outputs[i] for i in positions], attrs["kind"]
    upstream = [_beside(f, dys[i], node.outputs[i]) for i in positions]
    if attrs["transposed"]:
        dxs = group.together(kind, upstream)
    elif kind in ("all_gather", "all_to_all"):
        dxs = group.together(kind, upstream, like=group.xs)
    elif kind == "broadcast":
        count = len(positions) // members
        dxs = [dx if i // count == root else None for i, dx in enumerate(group.together("all_reduce", upstream))]
    elif kind == "all_reduce":
        dxs = _through_reduction(group, attrs, group.together(kind, upstream), lambda: ys)
    else:
        whole = group.together("all_gather", upstream)
        dxs = _through_reduction(group, attrs, whole, lambda: group.together("all_gather", ys))
    found = dict(zip(positions, dxs, strict=True))
    return [found.get(i) for i in range(total)]


def _beside(f: OpBuilder, dy: Any, y: Any) -> Any:
    """Members are where their tensors are, and each must take part even if nothing used its result."""
    if dy is None:
        return f.ZerosLike(y, device=y.device)
    return dy if str(dy.device) == str(y.device) else f.Identity(dy, device=y.device)


def _through_reduction(
    group: _Members, attrs: dict[str, Any], dys: list[Any], results: Callable[[], list[Any]]
) -> list[Any]:
    each, xs, reduction = group.each, group.xs, attrs["reduction"]
    if reduction == "sum":
        return dys
    if reduction == "mean":
        return each("RealDiv", dys, attrs["size"])
    if reduction == "prod":
        # The product of the other members' elements, found without dividing by zero.
        zero = each("Equal", xs, 0)
        nonzero = each("SelectV2", zero, 1, xs)
        others = each("RealDiv", group.together("all_reduce", nonzero, reduction="prod"), nonzero)
        own_zeros = each("SelectV2", zero, each("OnesLike", xs), 0)
        return each("SelectV2", each("Equal", group.count(zero), own_zeros), each("Mul", dys, others), 0)
    # Members that tie for the extreme share its gradient.
    chosen = each("Equal", xs, results())
    return each("SelectV2", chosen, each("RealDiv", dys, group.count(chosen)), 0)
