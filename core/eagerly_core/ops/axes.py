"""An op's `axes`: which axes of its inputs and outputs are the same, so that it can run on pieces of them.

The rule is written as for einsum, with a term for each flat input and output. "ik,kj->ij" says that a matrix product
can run on a range of i, of j or of k, and that its results on ranges of k, which no output has, must be added up.

| In a term | Stands for |
|---|---|
| A letter | An axis that can be cut. Where its size is 1, it broadcasts. |
| `...` | Any number of those, which line up from the right |
| `_` | An axis that must be whole |
| `*` | Any number of those. Inputs that have no term are whole too. |
| `#` in front | The input is not such a tensor, but its shape |

A rule without an arrow is the term of every input and output. A rule may also be a function of the flat input specs
and the attrs that gives such text.
"""

import string
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import Spec

Rule: TypeAlias = str | Callable[[Sequence[Spec], Mapping[str, Any]], str]
# The label of each axis: a letter, a position from the right in `...`, or None if it must be whole.
Term: TypeAlias = tuple[str | int | None, ...]

ELEMENTWISE = "..."
MATRICES = "...__"


class Axes(NamedTuple):
    """A rule, spelled out for one call. An axis that broadcasts has no label."""

    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]
    sizes: dict[str | int, int]
    # The positions of the inputs that are shapes.
    shapes: frozenset[int]


def letters(rank: int | None, whole: Iterable[int] = ()) -> str:
    """A term with a letter for each axis, but `_` for those that must be `whole`."""
    term = list(string.ascii_lowercase + string.ascii_uppercase)[:rank]
    for axis in whole:
        term[axis] = "_"
    return "".join(term)


def without(term: str, axes: Collection[int]) -> str:
    return "".join(label for axis, label in enumerate(term) if axis not in axes and axis - len(term) not in axes)


def listed(static: Spec) -> tuple[int, ...]:
    """The axes that a static scalar or vector names."""
    return static.value if static.rank else (static.value,)


def all_but(whole: Callable[[Sequence[Spec], Mapping[str, Any]], Iterable[int]]) -> Rule:
    """For an op that works along some axes of its first input, and whose one output has the same axes."""
    return lambda inputs, attrs: "{0}->{0}".format(letters(inputs[0].rank, whole(inputs, attrs)))


def spell_out(rule: Rule, inputs: Sequence[Spec], attrs: Mapping[str, Any], outputs: Sequence[Spec]) -> Axes:
    """Every size, and the value of every static input, must be known."""
    text = rule if isinstance(rule, str) else rule(inputs, attrs)
    left, arrow, right = text.partition("->")
    given = [*left.split(","), *["*"] * len(inputs)][: len(inputs)] if arrow else [text] * len(inputs)
    made = right.split(",")[: len(outputs)] if arrow else [text] * len(outputs)
    pairs = list(zip([*given, *made], [*inputs, *outputs], strict=True))
    shapes: list[Any] = [spec.value if term.startswith("#") else (spec.held or spec).shape for term, spec in pairs]
    terms = [_labels(term.lstrip("#"), len(shape)) for (term, _), shape in zip(pairs, shapes, strict=True)]
    labelled = [list(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    sizes: dict[Any, int] = {}
    for label, size in (axis for term in labelled for axis in term):
        if label is not None and sizes.get(label, 1) == 1:
            sizes[label] = size
    terms = [tuple(label if sizes.get(label) == size else None for label, size in term) for term in labelled]
    sized = frozenset(position for position, term in enumerate(given) if term.startswith("#"))
    return Axes(tuple(terms[: len(inputs)]), tuple(terms[len(inputs) :]), sizes, sized)


def _labels(term: str, rank: int) -> Term:
    marks = term.replace("...", ".")
    spare = rank - len(marks.replace(".", "").replace("*", ""))
    stretched: dict[str, Any] = {".": range(-spare, 0), "*": [None] * spare, "_": [None]}
    labels = tuple(label for mark in marks for label in stretched.get(mark, mark))
    if len(labels) != rank:
        raise InvalidArgumentError(f"the term {term!r} of an op's axes does not fit a tensor with {rank} axes")
    return labels
