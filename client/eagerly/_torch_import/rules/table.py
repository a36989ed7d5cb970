"""The table of rules, and what several families share.

A rule takes its op's arguments in the order of the op's schema, without those that say how the result is stored.
Its result is cast to the dtype that PyTorch gives.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from eagerly import _math as xp
from eagerly._autodiff.tape import GradientTape
from eagerly._math.arguments import cast
from eagerly._tensor import Tensor
from eagerly_core.ops.floats import WIDER

F = TypeVar("F", bound=Callable[..., Any])
Ints: TypeAlias = Sequence[int]
# "promotes" gets its tensors in the result's dtype, and "compares" in their common one. "creates" also gets `dtype`
# and `device`. "takes variables" gets a weight itself, in place of its value.
Kind: TypeAlias = Literal["plain", "promotes", "compares", "creates", "takes variables"]


class Rule(NamedTuple):
    function: Callable[..., Any]
    kind: Kind


RULES: dict[str, Rule] = {}


def rule(names: str, kind: Kind = "plain") -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(function, kind)))
        return function

    return register


def wide(x: Tensor) -> Tensor:
    """16-bit floats as float32, for a formula that should round only once."""
    return cast(x, WIDER.get(x.dtype, x.dtype))


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a scalar stand for a vector of one element."""
    return x if x.ndim else xp.reshape(x, (1,))


def along(x: Tensor, axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return (*[slice(None)] * (axis % x.ndim), item)


def pulled_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
    """A backward op, from the gradient of its forward rule."""
    inputs = [+x for x in inputs]
    with GradientTape() as tape:
        tape.watch(inputs)
        total = xp.sum(function(*inputs) * dy)
    return list(tape.gradient(total, inputs))
