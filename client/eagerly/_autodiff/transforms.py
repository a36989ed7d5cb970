"""Functions that differentiate other functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from eagerly._autodiff.tape import GradientTape
from eagerly._math.creation import asarray
from eagerly._runtime import nests
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._variable import Stateful, Variable, separated
from eagerly_core.errors import InvalidArgumentError


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `f`'s result and the gradient of its sum for the arguments at `argnums`.

    An argument may be nested lists, tuples and dicts of tensors, variables, arrays and floats, and its gradient
    is nested alike, with zeros where the result does not depend on it. `f` returns one tensor, or with `has_aux` a
    pair of that tensor and anything else.
    """

    @functools.wraps(f, updated=())
    def both(*args: Any, **keywords: Any) -> tuple[Any, Any]:
        given = list(args)
        positions = chosen_positions(argnums, len(args))
        for position in positions:
            given[position] = nests.map_leaves(_own_source, args[position])
        sources = given[positions[0]] if isinstance(argnums, int) else tuple(given[position] for position in positions)
        # Other handles to the same values, because `f` may point its own at new ones with `+=`.
        sources = nests.map_leaves(lambda x: x if isinstance(x, Variable) else Tensor(x._value), separated(sources))
        with GradientTape() as tape:
            tape.watch(sources)
            result = f(*given, **keywords)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidArgumentError("with has_aux the function must return a pair: the value and anything else")
        target, flat = result[0] if has_aux else result, nests.flatten(sources)
        if (count := len(nests.flatten(target))) > 1:
            raise InvalidArgumentError(
                f"the function must return one tensor to differentiate, not {count}; add them up, or return "
                "(loss, anything else) and pass has_aux=True"
            )
        return result, nests.pack(sources, or_zeros(tape.gradient(target, flat), flat))

    return both


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """As `value_and_grad`, but it returns the gradient alone, or with `has_aux` the gradient and the rest."""
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        result, found = both(*args, **keywords)
        return (found, result[1]) if has_aux else found

    return gradient


def stop_gradient(x: Any, /) -> Any:
    """The same values, as constants: no gradient flows back through them. `x` may be nested."""
    return nests.map_leaves(lambda leaf: _beside(raw_ops.StopGradient, as_operand(leaf)), x)


def chosen_positions(argnums: int | Sequence[int], count: int) -> list[int]:
    given: list[Any] = list(argnums) if isinstance(argnums, list | tuple | range) else [argnums]
    if not given or not all(isinstance(each, int) and -count <= each < count for each in given):
        raise InvalidArgumentError(f"argnums is {argnums!r:.80}, but must choose among {count} positional arguments")
    return [range(count)[each] for each in given]


def or_zeros(gradients: Sequence[Any], values: Sequence[Operand]) -> list[Any]:
    """The gradients of these values, with zeros in place of None."""
    return [_beside(raw_ops.ZerosLike, x) if dx is None else dx for dx, x in zip(gradients, values, strict=True)]


def as_operand(leaf: Any) -> Operand:
    return leaf if isinstance(leaf, Operand) else asarray(leaf)


def _own_source(leaf: Any) -> Operand:
    """A value that only this argument has, although the function may reach the same tensor in other ways."""
    source: Operand = as_operand(leaf)
    return _beside(raw_ops.Identity, source) if source is leaf and not isinstance(leaf, Stateful) else source


def _beside(op: Callable[..., Tensor], x: Operand) -> Tensor:
    return op(x, device=x.device)
