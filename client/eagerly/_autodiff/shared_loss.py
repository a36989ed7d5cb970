"""A loss that several members hold, because a collective gave it to them all, is still one loss.

The backward pass starts on every member, and the collective's gradient adds up what they send back. So each member
starts from 1/n, and gets its own share of the gradient that one device would have.
"""

from collections.abc import Sequence
from typing import Any

from eagerly._autodiff.recording import Entry, Recording
from eagerly._runtime import composite, dispatch
from eagerly._runtime.backend import Value
from eagerly._runtime.literals import Constant
from eagerly._runtime.scope import scoped
from eagerly._tensor import Tensor, raw_ops
from eagerly._views import beside
from eagerly_core import dtypes
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op

# The collectives that give every member the same result.
SAME_FOR_ALL = ("all_reduce", "all_gather", "broadcast")


def shared_seed(target: Value, given: Value | None, recording: Recording) -> Value | None:
    """What the backward pass starts from at `target`. None stands for ones, in `given` too."""
    holders = _holders(target) if target.backend.is_composite else 1
    if holders > 1 and (given is None or (layout := composite.layout_of(given)) is None or layout.is_uniform):
        with beside(target):
            return (raw_ops.OnesLike(Tensor(target)) / holders if given is None else Tensor(given) / holders)._value
    if given is None and recording.spans_clients:
        return _seed_in_group(target, recording.entries)
    return given


def _holders(value: Value) -> int:
    try:
        layout = composite.layout_of(value)
    except composite.OpaqueValue:
        return 1
    return 1 if layout is None else layout.holders


def _seed_in_group(target: Value, entries: Sequence[Entry]) -> Value | None:
    """Other clients hold the other members, so they have to agree whether they all hold the same loss.

    They do if their values are equal, and nothing but variables and scalars has joined in since the collectives.
    """
    needed = {target}
    call = _last_collective(needed, entries)
    if call is None:
        return None
    has_own_data = any(value.spec.shape != () and type(value) is not Constant for value in needed)
    op, attrs, output = call
    request = dict(attrs) | {"kind": "all_reduce", "reduction": "max", "structure": "a shared loss"}
    request.pop("T", None)
    with scoped(recorders=()), beside(output):
        total = raw_ops.Sum(raw_ops.Reshape(raw_ops.Cast(Tensor(target), DstT=dtypes.float64), (-1,)), 0)
        votes = raw_ops.Pack([total, -total, raw_ops.ZerosLike(total) + has_own_data])
        most = Tensor(dispatch.execute(op, (votes._value,), tuple(request.items()), output.backend.device)[0])
        is_shared = (most[0] == -most[1]) & (most[2] == 0)
    with scoped(recorders=()), beside(target):
        ones = raw_ops.OnesLike(Tensor(target))
        seed: Value = raw_ops.SelectV2(is_shared, ones / request["size"], ones)._value
    return seed


def _last_collective(needed: set[Value], entries: Sequence[Sequence[Any]]) -> tuple[Op, Attrs, Value] | None:
    """Goes back from the `needed` values as far as collectives among clients, and leaves there what else they need.

    Gives the last of those collectives, and a value on its device.
    """
    call = None
    for op, inputs, attrs, outputs, *_ in reversed(entries):
        used = [at for at, output in enumerate(outputs) if output in needed]
        if not used:
            continue
        needed.difference_update(outputs)
        if op.body is not None and op.joins_clients:
            inner_inputs, log, inner_outputs = op.body
            inner = {inner_outputs[at] for at in used}
            if (found := _last_collective(inner, log)) and call is None:
                call = (*found[:2], outputs[used[0]])
            outer = dict(zip(inner_inputs, inputs, strict=True))
            needed.update(outer.get(value, value) for value in inner)
        elif op.joins_clients and dict(attrs)["kind"] in SAME_FOR_ALL:
            call = call or (op, attrs, outputs[0])
        else:
            needed.update(inputs)
    return call
