"""The ops that stand for what a module tells PyTorch's autograd."""

from typing import Any

from eagerly import _math as xp
from eagerly._autodiff.custom_gradient import custom_gradient
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.table import rule
from eagerly_core.errors import UnimplementedError

rule("eagerly.stop_gradient")(lambda x: raw_ops.StopGradient(x))


@rule("eagerly.with_gradient_of")
def _(x: Tensor, other: Tensor) -> Tensor:
    other = xp.where(xp.isfinite(other), other, 0)
    result: Tensor = raw_ops.StopGradient(x) - (raw_ops.StopGradient(other) - other)
    return result


@rule("eagerly.own_backward")
def refused(x: Tensor, inputs: list[Tensor], name: str) -> Any:
    """`x`, whose gradient for any of the inputs is an error."""

    def gradient(dy: Tensor) -> None:
        raise UnimplementedError(
            f"from_torch cannot run {name}, and a gradient passes through it. Remove it, or say the same with detach: "
            "x + (f(x) - x).detach() has the value of f(x) and the gradient of x"
        )

    def forward(*given: Tensor) -> Any:
        return given[0], gradient

    forward.__name__ = name  # For the error of a traced function's gradient.
    return custom_gradient(forward)(raw_ops.StopGradient(x), *inputs)


rule("eagerly.hooked")(lambda x, name: refused(x, [x], name))
