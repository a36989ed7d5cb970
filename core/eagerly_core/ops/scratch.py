"""Rules for an op's `scratch`: the memory that its kernel takes while it runs, which a worker makes room for first."""

import math
from collections.abc import Sequence

import numpy as np

from eagerly_core.dtypes import INEXACT
from eagerly_core.ops.floats import DOUBLE, WIDER
from eagerly_core.ops.registry import Scratch
from eagerly_core.specs import Spec


def views(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    """For a kernel whose outputs lie in its input's memory, and so need no room."""
    return 0


def copies(count: float, indices: float = 0, of: slice = slice(None)) -> Scratch:
    """So many copies of the inputs, with 16-bit floats widened, and so many int64 arrays of their sizes."""

    def scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        widths = ((x.size or 0, WIDER.get(x.dtype, x.dtype).itemsize, x.dtype in WIDER) for x in inputs[of])
        return int(sum(size * ((count + widened) * width + 8 * indices) for size, width, widened in widths))

    return scratch


def arrays(inputs: float = 0, outputs: float = 0, indices: float = 0, widens: bool = True) -> Scratch:
    """So many arrays like the inputs and like the outputs, and of int64 with as many elements as the largest.

    Arrays of 16-bit floats are taken to be of float32. If it `widens`, it also has each input and output in that form.
    """

    def scratch(given: Sequence[Spec], made: Sequence[Spec]) -> int:
        counted = [*((x, inputs) for x in given), *((y, outputs) for y in made)]
        return int(
            sum((x.size or 0) * _wide_width(x) * (count + (widens and x.dtype in WIDER)) for x, count in counted)
            + 8 * indices * max(x.size or 0 for x, _ in counted)
        )

    return scratch


def elementwise(kernel: object) -> Scratch | None:
    """A formula in NumPy has a few results alive at once. It seldom needs them whole, since chains run it on tiles."""
    return None if isinstance(kernel, np.ufunc) else arrays(outputs=2.25)


def rescue(count: float) -> Scratch:
    """For a `rescued` kernel that often leaves its range: so many copies of an inexact input, in double precision."""

    def scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        x = inputs[0]
        return int(count * (x.size or 0) * _double_width(x)) if x.dtype in INEXACT else 0

    return scratch


def lapack(matrices: float, squares: float = 0, stacks: float = 0) -> Scratch:
    """NumPy factorizes in double precision, one matrix of a stack at a time.

    It works in copies of one matrix of each input, in squares of the first one's shorter side, and in copies of the
    whole first input.
    """

    def scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        sides = [[side or 0 for side in (x.shape or (0,))[-2:]] for x in inputs]
        # The squares are for the vectors, which an op that gives only values does not find.
        square = min(sides[0]) ** 2 * any((y.rank or 0) >= 2 for y in outputs)
        elements = matrices * sum(map(math.prod, sides)) + squares * square + stacks * (inputs[0].size or 0)
        converted = sum((x.size or 0) * _double_width(x) for x in (*inputs, *outputs) if x.dtype in DOUBLE)
        return int(elements * _double_width(inputs[0])) + converted

    return scratch


def _wide_width(x: Spec) -> int:
    return WIDER.get(x.dtype, x.dtype).itemsize


def _double_width(x: Spec) -> int:
    return DOUBLE.get(x.dtype, x.dtype).itemsize
