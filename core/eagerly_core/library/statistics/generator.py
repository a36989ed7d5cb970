"""The op behind `eg.random.Generator`.

The flat output is cut into blocks, and each is filled by a NumPy generator that is seeded with the key and the block's
number. So any range of it can be drawn without the rest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.registry import Sample, op
from eagerly_core.ops.shape_rules import shape_in
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec, compatible

BLOCK = 1 << 16
_ROUNDS = 6

# The methods whose parameters are scalars, or have a value for each element.
ELEMENTWISE = frozenset(
    """beta binomial chisquare exponential f gamma geometric gumbel hypergeometric integers laplace logistic lognormal
    logseries negative_binomial noncentral_chisquare noncentral_f normal pareto poisson power random rayleigh
    standard_cauchy standard_exponential standard_gamma standard_normal standard_t triangular uniform vonmises wald
    weibull zipf""".split()  # noqa: SIM905
)
# Those that draw a vector at a time, and the position of the parameter that has its length.
_VECTORS = {"dirichlet": 0, "multinomial": 1, "multivariate_hypergeometric": 0}
_TAKE_DTYPE = ("integers", "random", "standard_exponential", "standard_gamma", "standard_normal")

# Gives the first so many elements of the block with this number.
Draw = Callable[[int, int], Array]


def _seeded(key: Sequence[int], block: int) -> "np.random.Generator":
    return np.random.Generator(np.random.SFC64(np.array([*key, block], np.int64).view(np.uint32)))


def _sample() -> list[Sample]:
    entropy = np.array([1, 0, 2, 0, 3, 0, 0, 0, 0, 0], np.uint32)
    expect = np.random.Generator(np.random.SFC64(entropy)).normal(1, 2, (4, 3))
    parameters = [np.array(1.0), np.array(2.0)]
    return [Sample(np.array([4, 3]), np.array([1, 2, 3]), parameters, method="normal", dtype="float64", expect=expect)]


def _shape(shape: Spec, key: Spec, parameters: Sequence[Spec]) -> Shape:
    if not compatible(key.shape, (3,)):
        raise InvalidArgumentError("the key must be three integers")
    return shape_in(shape)


@op(
    "_RandomBlocks",
    "shape: int64, key: int64, parameters: T -> output: dtype",
    "T: list(type); method: string; start: int = 0; replica: int = 0",
    shape=_shape,
    static=["shape"],
    stateful=True,  # So that it is not folded before a parallel device has set `replica`.
    differentiable=False,
    start_attr="start",
    replica_attr="replica",
    samples=_sample,
)
def random_blocks(
    shape: Array,
    key: Array,
    parameters: list[Array],
    *,
    method: str,
    dtype: DType,
    start: int,
    replica: int,
    runtime: Runtime,
) -> Array:
    """`method` is one of NumPy's, or "sample" for distinct integers.

    If parameters have a value for each element, `start` must be a multiple of BLOCK.
    """
    output, seed, size = np.empty(shape, dtype), [*key.tolist(), replica], BLOCK
    given: list[Any] = [each if each.ndim else each.item() for each in map(np.asarray, parameters)]
    if method in ELEMENTWISE:
        draw = _elementwise(seed, method, given, output, start)
    elif method in _VECTORS:
        width = max(1, len(given[_VECTORS[method]]))
        size = max(1, BLOCK // width) * width

        def draw(block: int, count: int) -> Any:
            return getattr(_seeded(seed, block), method)(*given, -(-count // width)).ravel()[:count]

    elif method == "sample":
        draw = _distinct(seed, *given, runtime=runtime)
    else:
        raise InvalidArgumentError(f"{method!r:.80} is not a distribution")
    flat, stop = output.reshape(-1), start + output.size
    for first in range(start - start % size, stop, size):
        runtime.check_cancelled()
        count, skipped = min(size, stop - first), max(0, start - first)
        flat[first + skipped - start : first + count - start] = draw(first // size, count)[skipped:]
    return output


def _elementwise(seed: Sequence[int], method: str, given: Sequence[Any], output: Array, start: int) -> Draw:
    options: dict[str, Any] = {"dtype": output.dtype} if method in _TAKE_DTYPE else {}
    if method == "integers":
        options["endpoint"] = True  # The bound beyond the last value may not fit the dtype.
    spread = [np.broadcast_to(each, output.shape) if np.ndim(each) else None for each in given]
    flat: list[Any] = [x if x is None else x.reshape(-1) if x.flags.c_contiguous else x.flat for x in spread]

    def draw(block: int, count: int) -> Any:
        first = block * BLOCK - start
        own = [each if x is None else x[first : first + count] for each, x in zip(given, flat, strict=True)]
        return getattr(_seeded(seed, block), method)(*own, size=count, **options)

    return draw


def _distinct(seed: Sequence[int], population: int, wanted: int, *, runtime: Runtime) -> Draw:
    """The first `wanted` of a random order of the integers below `population`.

    For more than one block it is a Feistel network: a position is two digits, and each round adds to one digit a random
    number that the other looks up. That maps each position to a different integer, with no need to see the rest.
    """
    generator = _seeded(seed, 0)
    if wanted <= BLOCK:
        return lambda block, count: generator.choice(population, wanted, replace=False)[:count]
    base = math.isqrt(population - 1) + 1
    runtime.host.reserve(4 * _ROUNDS * base)
    tables = generator.integers(base, size=(_ROUNDS, base), dtype=np.uint32)

    def mixed(positions: Array) -> Any:
        above = positions // base
        high, low = above.astype(np.uint32), (positions - above * base).astype(np.uint32)
        for table in tables:
            high += table.take(low, mode="wrap")
            high, low = low, np.minimum(high, high - np.uint32(base))  # A subtraction below 0 wraps round.
        return high * np.int64(base) + low

    def draw(block: int, count: int) -> Array:
        values: Array = mixed(np.arange(block * BLOCK, block * BLOCK + count))
        # Two digits reach a little past the population. Those values go through again until they fall inside.
        outside = np.flatnonzero(values >= population)
        while len(outside):
            values[outside] = mixed(values[outside])
            outside = outside[values[outside] >= population]
        return values

    return draw
