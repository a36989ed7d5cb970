"""Weak floats: float64 values whose dtype nobody chose.

`seconds / 86400` is computed in float64, because float32 would change the integers. But it must not turn a float32
model into a float64 one, so it takes the dtype of the first float tensor that it meets, as a Python float does.
"""

from collections.abc import Callable, Sequence

from eagerly._runtime.backend import Device, Value
from eagerly._runtime.literals import Constant
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.library.elementwise.unary import cast
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op

Run = Callable[[Op, Sequence[Value], Attrs, Device | None], Sequence[Value]]


def execute_weak(run: Run, op: Op, inputs: Sequence[Value], attrs: Attrs, device: Device | None) -> Sequence[Value]:
    """Runs an op that has a weak input. Its outputs are weak too, unless a float of a chosen dtype takes part."""
    if not any(map(_has_chosen_dtype, inputs)):
        outputs = run(op, inputs, attrs, device)
        for output in outputs:
            output.weak = op is not cast and output.spec.dtype in dtypes.DOUBLE
        return outputs
    lengths = op.signature.input_lengths(len(inputs), dict(attrs))
    # The op needs one dtype for all the inputs that share a type attr.
    groups = [arg.type_attr for arg, length in zip(op.signature.inputs, lengths, strict=True) for _ in range(length)]
    chosen = {group: x.spec.dtype for group, x in zip(groups, inputs, strict=True) if group and _has_chosen_dtype(x)}

    def fitted(group: str, x: Value) -> Value:
        if _has_chosen_dtype(x) or not can_yield(x.spec.dtype, chosen.get(group)):
            return x
        return run(cast, (x,), (("DstT", chosen[group]),), device)[0]

    return run(op, list(map(fitted, groups, inputs)), attrs, device)


def can_yield(weak: DType, chosen: DType | None) -> bool:
    """Whether a weak value has to be cast to `chosen`, and keeps its kind if it is."""
    wanted = dtypes.COMPLEX if weak == dtypes.complex128 else dtypes.INEXACT
    return weak in dtypes.DOUBLE and chosen in wanted and chosen != weak


def _has_chosen_dtype(value: Value) -> bool:
    return not value.weak and type(value) is not Constant and (value.spec.held or value.spec).dtype in dtypes.INEXACT
