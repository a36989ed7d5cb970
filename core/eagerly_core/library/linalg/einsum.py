"""Sums of products of one or two tensors, in Einstein's notation. A label repeated in the output makes a diagonal."""

import functools
import itertools
import math
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.linalg.matmul import LONGEST_PRODUCT
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import accumulator, noise, rechecked, widened
from eagerly_core.ops.gradient_tools import conj, is_known, rank_of, unbroadcast
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.room import room
from eagerly_core.specs import Shape, Spec

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_WORTH_BLAS = 1 << 16


def unique(labels: str) -> str:
    return "".join(dict.fromkeys(labels))


@functools.lru_cache(maxsize=256)
def spelled_out(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[str, ...], str]:
    """The operands' and the output's labels, one letter for each axis: no ellipsis, and nothing left implied."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, [*terms, output])):
        raise InvalidArgumentError(
            f"{equation!r:.200} is not an equation for {len(ranks)} operands; write one term of letters and at most "
            "one '...' for each, as in '...ij,...jk->...ik'"
        )
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for term, rank, count in zip(terms, ranks, hidden, strict=True):
        if count < 0 or (count and "..." not in term):
            raise InvalidArgumentError(f"the term {term!r} does not fit an operand with {rank} axes")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if len(spare) < max(hidden):
        raise InvalidArgumentError(f"an equation can name at most {len(string.ascii_letters)} axes")
    if not arrow:
        output = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    if (spare and "..." not in output) or set(output) - set(left) - {"."}:
        raise InvalidArgumentError(f"the output of {equation!r} must keep the operands' '...', and add no new label")
    spelled = (term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True))
    return tuple(spelled), output.replace("...", spare)


def _shape(inputs: Sequence[Spec], *, equation: str) -> Shape:
    if len(inputs) not in (1, 2):
        raise InvalidArgumentError("takes one or two operands")
    shapes = [spec.shape for spec in inputs if spec.shape is not None]
    if len(shapes) < len(inputs):
        return None
    terms, output = spelled_out(equation, tuple(map(len, shapes)))
    sizes: dict[str, set[int | None]] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            sizes.setdefault(label, set()).add(size)
    for label, found in sizes.items():
        if len(known := found - {1, None}) > 1:
            axis = f"the axis {label!r}" if label in equation else "an axis of '...'"
            raise InvalidArgumentError(f"{axis} has the sizes {sorted(known, key=str)}; they must be equal or 1")
        sizes[label] = known or found - {1} or found
    return tuple(next(iter(sizes[label])) for label in output)


@functools.lru_cache(maxsize=256)
def _plan(equation: str, shapes: tuple[tuple[int, ...], ...], dtype: DType) -> tuple[str, bool, DType, str]:
    """An equation for NumPy, whether to use BLAS, the dtype to add in, and the output's labels if some repeat."""
    terms, output = spelled_out(equation, tuple(map(len, shapes)))
    sizes = dict(sorted(zip("".join(terms), itertools.chain(*shapes), strict=True)))
    summed = math.prod(size for label, size in sizes.items() if label not in output)
    contracts = len(terms) == 2 and bool(set(terms[0]) & set(terms[1]) - set(output))
    large = contracts and math.prod(itertools.chain(*shapes)) > _WORTH_BLAS
    wide = dtype if large and summed <= LONGEST_PRODUCT else accumulator(dtype, summed)
    return f"{','.join(terms)}->{unique(output)}", large, wide, "" if output == unique(output) else output


@widened
@rechecked
def _einsum(*operands: Array, equation: str) -> Any:
    dtype = operands[0].dtype
    plain, large, wide, repeated = _plan(equation, tuple([x.shape for x in operands]), dtype)
    # For BLAS, NumPy may copy the factors into matrices.
    with room(large * (1 + (wide != dtype)) * wide.itemsize * sum([x.size for x in operands])):
        factors = [x.astype(wide, copy=False) for x in operands] if large else operands
        result = np.einsum(plain, *factors, optimize=large, dtype=wide).astype(dtype, copy=False)
    if not repeated:
        return result
    spread = np.zeros([result.shape[unique(repeated).index(label)] for label in repeated], result.dtype)
    np.einsum(f"{repeated}->{unique(repeated)}", spread)[...] = result
    return spread


def _axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    """A diagonal must be whole."""
    terms, output = spelled_out(attrs["equation"], tuple(x.rank or 0 for x in inputs))
    repeated = {ord(label): "_" for term in (*terms, output) for label in term if term.count(label) > 1}
    return f"{','.join(terms)}->{output}".translate(repeated)


@op(
    "Einsum",
    "inputs: N * T -> output: T",
    "equation: string; T: {numeric}",
    axes=_axes,
    scratch=scratch.arrays(outputs=1),
    shape=_shape,
    samples=lambda: [
        Sample([noise(2, 3), noise(3, 2)], equation="ij,jk->ki", expect=(noise(2, 3) @ noise(3, 2)).T),
        Sample([noise(2, 1, 3), noise(2, 3)], equation="...i,...i->...", expect=(noise(2, 1, 3) * noise(2, 3)).sum(-1)),
        Sample([noise(3, 3), noise(2)], equation="ii,j->j", expect=np.trace(noise(3, 3)) * noise(2)),
        Sample([noise(3, 2)], equation="ij->ii", expect=np.diag(noise(3, 2).sum(1))),
    ],
)
def einsum(inputs: list[Array], *, equation: str) -> Any:
    return _einsum(*inputs, equation=equation)


@einsum.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    terms, output = spelled_out(node.attrs["equation"], tuple(rank_of(x, "Einsum") for x in node.inputs))

    def by(index: int) -> Any:
        x, mine = node.inputs[index], terms[index]
        others = [position for position in range(len(terms)) if position != index]
        given = ",".join([output, *(terms[position] for position in others)])
        seen = "".join(label for label in unique(mine) if label in given)
        factors = [conj(f, node.inputs[position]) for position in others]
        dx = f.Einsum([dy, *factors], equation=f"{given}->{seen}")
        if seen == mine and dx.shape == x.shape and is_known(x.shape):
            return dx
        # Spread along the axes that only `x` has, and onto its diagonals.
        return unbroadcast(f, f.Einsum([dx, f.OnesLike(x)], equation=f"{seen},{mine}->{mine}"), x)

    return [functools.partial(by, index) for index in range(len(terms))]
