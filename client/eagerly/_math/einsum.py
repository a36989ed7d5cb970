"""Einstein summation over any number of tensors, as a chain of Einsum ops on pairs."""

import functools
import itertools
import math
from typing import Any

from eagerly._math.arguments import ArrayLike, public, run, tensors
from eagerly._tensor import Tensor
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.linalg.einsum import spelled_out, unique
from eagerly_core.specs import Shape

_GUESSED_SIZE = 64  # Stands for a size that is not known yet, when choosing the order.


@public
def einsum(equation: str, /, *operands: ArrayLike, optimize: Any = None) -> Tensor:
    """Sums products of the operands' elements as `equation` says, such as "bij,bjk->bik", in NumPy's notation.

    Several operands are always multiplied in a cheap order; `optimize` is taken so that NumPy code runs unchanged.
    """
    if not isinstance(equation, str) or not operands:
        raise InvalidArgumentError("takes an equation such as 'ij,jk->ik', then its operands")
    pending = tensors(operands)
    if len(pending) <= 2 and any(x.shape is None for x in pending):
        return run("Einsum", pending, equation=equation)
    for positions, step in _steps(equation, tuple(x.shape for x in pending)):
        pending.append(run("Einsum", [pending.pop(position) for position in positions], equation=step))
    return pending[0]


@functools.lru_cache(maxsize=256)
def _steps(equation: str, shapes: tuple[Shape, ...]) -> list[tuple[list[int], str]]:
    """For each op, the operands to take out of the list, and their equation. Its result goes to the end."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        raise InvalidArgumentError("of more than two operands needs to know their ranks")
    spelled, output = spelled_out(equation, tuple(map(len, known)))
    terms, steps = list(spelled), []
    sizes = {label: size for term, shape in zip(terms, known) for label, size in zip(term, shape) if size != 1}  # noqa: B905

    def kept(pair: tuple[int, ...]) -> str:
        rest = output + "".join(term for position, term in enumerate(terms) if position not in pair)
        return "".join(label for label in unique("".join(terms[position] for position in pair)) if label in rest)

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(sizes.get(label, 1) or _GUESSED_SIZE for label in kept(pair))

    while len(terms) > 2:
        # Greedy: the pair with the smallest result goes first.
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        result = kept((first, second))
        steps.append(([second, first], f"{terms.pop(second)},{terms.pop(first)}->{result}"))
        terms.append(result)
    return [*steps, ([0] * len(terms), f"{','.join(terms)}->{output}")]
