"""Random ops. A stateless one is a function of its key and counter; a stateful one differs on every run."""

import math
import secrets
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import philox
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops import scratch
from eagerly_core.ops.registry import Sample, op
from eagerly_core.ops.shape_rules import same_shape, shape_in
from eagerly_core.philox import Stream
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec, compatible, spec_of

PHILOX, _AUTOMATIC = 1, 3
_KEYED = "key: uint64, counter: uint64, alg: int32"
_SEEDS = "seed: int = 0; seed2: int = 0"
_BLOCKS_PER_VALUE = 256
_STEP = 1 << 16  # How many values of a range are drawn together. It is a multiple of 4, as Philox makes them in fours.

# The ops whose values a mesh draws by ranges.
STATELESS = {
    "StatelessRandomUniformV2": philox.uniform,
    "StatelessRandomNormalV2": philox.normal,
    "StatelessTruncatedNormalV2": philox.truncated_normal,
    "StatelessRandomUniformIntV2": None,
}


# The expected values of all samples here are TensorFlow's.
def _keyed() -> tuple[Array, Array, Array]:
    return np.array([7], np.uint64), np.array([2**64 - 1, 9], np.uint64), np.array(PHILOX, np.int32)


def _keyed_stream(key: Array, counter: Array, alg: Array) -> Stream:
    if alg not in (PHILOX, _AUTOMATIC):
        raise UnimplementedError(f"random algorithm {alg} is not supported; use Philox, which is {PHILOX}")
    if key.shape != (1,) or counter.ndim != 1 or counter.size < 2:
        raise InvalidArgumentError("the key must have the shape [1], and the counter the shape [2]")
    return Stream(int(key[0]), int(counter[0]) | int(counter[1]) << 64)


class _SeededStreams:
    """How far a context has read each stream that a stateful op names by its seeds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read: dict[tuple[str, int, int], int] = {}

    def reserve(self, op_name: str, seed: int, seed2: int, blocks: int) -> Stream:
        if seed == seed2 == 0:
            return Stream(secrets.randbits(64), secrets.randbits(128))
        with self._lock:
            start = self._read.get((op_name, seed, seed2), 0)
            self._read[op_name, seed, seed2] = start + blocks
        return Stream(seed % 2**64, (seed2 % 2**64 << 64) + start)


def _requested_shape(shape: Spec, *others: Spec) -> Shape:
    return shape_in(shape)


def _count(shape: Array, runtime: Runtime) -> int:
    shape_in(spec_of(shape, static=True))
    count: int = math.prod(shape.tolist())
    runtime.host.reserve(8 * count)
    return count


def _in_steps(
    draw: Callable[[Stream, int, DType], Any],
    stream: Stream,
    count: int,
    dtype: DType,
    runtime: Runtime,
    start: int = 0,
) -> Any:
    """So many values from position `start` on, with small temporaries. None if `draw` gives that."""
    if count <= _STEP and not start:
        return draw(stream, count, dtype)
    output, stop = np.empty(count, dtype), start + count
    for first in range(start - start % 4, stop, _STEP):
        runtime.check_cancelled()
        last, skipped = min(first + _STEP, stop), max(0, start - first)
        moved = stream.skipping(first, dtype, truncated=draw is philox.truncated_normal)
        if (values := draw(moved, last - first, dtype)) is None:
            return None
        output[first + skipped - start : last - start] = values[skipped:]
    return output


def _unseeded() -> "np.random.Generator":
    """Values that nobody can ask for again need not be Philox's, and NumPy's are several times faster."""
    return np.random.Generator(np.random.SFC64())


def _unseeded_uniform(count: int, dtype: DType) -> Array:
    if dtype.itemsize > 2:
        return _unseeded().random(count, dtype)
    return philox.to_unit(_unseeded().integers(1 << 16, size=count, dtype=np.uint16), dtype)  # A cast could round to 1.


def _unseeded_normal(count: int, dtype: DType) -> Array:
    return _unseeded().standard_normal(count, dtype if dtype.itemsize > 2 else np.float32).astype(dtype, copy=False)


_UNSEEDED = {"RandomUniform": _unseeded_uniform, "RandomStandardNormal": _unseeded_normal}


def _distribution(
    stateful_name: str, stateless_name: str, draw: Callable[[Stream, int, DType], Array], expect: list[float]
) -> None:
    @op(
        stateful_name,
        "shape: T -> output: dtype",
        f"{_SEEDS}; dtype: {{float}}; T: {{index}}",
        shape=_requested_shape,
        static=["shape"],
        stateful=True,
        differentiable=False,
    )
    def stateful(shape: Array, *, seed: int, seed2: int, dtype: DType, runtime: Runtime) -> Any:
        count = _count(shape, runtime)
        if seed == seed2 == 0 and stateful_name in _UNSEEDED:
            return _UNSEEDED[stateful_name](count, dtype).reshape(shape)
        stream = runtime.state(_SeededStreams).reserve(stateful_name, seed, seed2, count * _BLOCKS_PER_VALUE)
        return _in_steps(draw, stream, count, dtype, runtime).reshape(shape)

    @op(
        stateless_name,
        f"shape: Tshape, {_KEYED} -> output: dtype",
        "dtype: {float} = float32; Tshape: {index} = int32",
        shape=_requested_shape,
        static=["shape"],
        differentiable=False,
        samples=lambda: [Sample(np.array([len(expect)]), *_keyed(), expect=np.array(expect, np.float32))],
    )
    def stateless(shape: Array, key: Array, counter: Array, alg: Array, *, dtype: DType, runtime: Runtime) -> Any:
        return _in_steps(draw, _keyed_stream(key, counter, alg), _count(shape, runtime), dtype, runtime).reshape(shape)


_distribution(
    "RandomUniform",
    "StatelessRandomUniformV2",
    philox.uniform,
    [0.019149303, 0.4232006, 0.939175, 0.39048052, 0.027597189],
)
_distribution(
    "RandomStandardNormal",
    "StatelessRandomNormalV2",
    philox.normal,
    [1.305166, -2.4914896, 0.22499473, -0.27364987, 0.5349388],
)
_distribution(
    "TruncatedNormal",
    "StatelessTruncatedNormalV2",
    philox.truncated_normal,
    [1.305166, 0.22499473, -0.27364987, 0.5349388, -0.085914634],
)


def _integers(
    stream: Stream, count: int, low: Array, high: Array, runtime: Runtime, start: int = 0, total: int = 0
) -> Array:
    """With a `total`, they are those from position `start` on among so many."""
    total = total or count
    if low.ndim or high.ndim or (total and low >= high):
        raise InvalidArgumentError(f"the bounds must be scalars with low < high, not {low} and {high}")
    bounds = int(low), max(int(high), int(low) + 1)
    values: Array | None = _in_steps(
        lambda at, size, dtype: philox.integers_at_once(at, size, dtype, *bounds),
        stream,
        count,
        low.dtype,
        runtime,
        start,
    )
    if values is not None:
        return values
    runtime.host.reserve(32 * total)  # What is drawn again depends on all the others that are.
    return philox.integers(stream, total, low.dtype, *bounds)[start : start + count].copy()


@op(
    "RandomUniformInt",
    "shape: T, minval: Tout, maxval: Tout -> output: Tout",
    f"{_SEEDS}; Tout: {{index}}; T: {{index}}",
    shape=_requested_shape,
    static=["shape"],
    stateful=True,
    differentiable=False,
)
def random_integers(shape: Array, low: Array, high: Array, *, seed: int, seed2: int, runtime: Runtime) -> Array:
    count = _count(shape, runtime)
    if seed == seed2 == 0 and not (low.ndim or high.ndim) and low < high:
        return _unseeded().integers(low, high, count, low.dtype).reshape(shape)
    stream = runtime.state(_SeededStreams).reserve("RandomUniformInt", seed, seed2, count * _BLOCKS_PER_VALUE)
    return _integers(stream, count, low, high, runtime).reshape(shape)


@op(
    "StatelessRandomUniformIntV2",
    f"shape: Tshape, {_KEYED}, minval: dtype, maxval: dtype -> output: dtype",
    "dtype: {index, uint32, uint64}; Tshape: {index} = int32",
    shape=_requested_shape,
    static=["shape"],
    differentiable=False,
    samples=lambda: [
        Sample(np.array([5]), *_keyed(), np.array(-50), np.array(50), expect=np.array([2, -7, 20, -14, 40]))
    ],
)
def stateless_integers(
    shape: Array, key: Array, counter: Array, alg: Array, low: Array, high: Array, *, runtime: Runtime
) -> Array:
    return _integers(_keyed_stream(key, counter, alg), _count(shape, runtime), low, high, runtime).reshape(shape)


@op(
    "_PhiloxRange",
    f"shape: int64, {_KEYED}, bounds: T -> output: dtype",
    "T: list(type); of: string; total: int; start: int = 0",
    shape=lambda shape, *others: shape_in(shape),
    static=["shape"],
    differentiable=False,
    start_attr="start",
)
def philox_range(
    shape: Array,
    key: Array,
    counter: Array,
    alg: Array,
    bounds: list[Array],
    *,
    of: str,
    total: int,
    start: int,
    dtype: DType,
    runtime: Runtime,
) -> Any:
    """The values from position `start` on, among the `total` that the stateless op named `of` gives."""
    stream, draw, count = _keyed_stream(key, counter, alg), STATELESS[of], math.prod(shape.tolist())
    if draw is None:
        return _integers(stream, count, bounds[0], bounds[1], runtime, start, total).reshape(shape)
    return _in_steps(draw, stream, count, dtype, runtime, start).reshape(shape)


def _shuffled(stream: Stream, value: Array) -> Any:
    return value[philox.permutation(stream, len(value))] if value.ndim else value


@op(
    "RandomShuffle",
    "value: T -> output: T",
    _SEEDS,
    scratch=scratch.arrays(indices=10, widens=False),
    shape=same_shape,
    stateful=True,
    differentiable=False,
)
def random_shuffle(value: Array, *, seed: int, seed2: int, runtime: Runtime) -> Any:
    if seed == seed2 == 0 and value.ndim:
        return value[_unseeded().permutation(len(value))]
    swaps = len(value) - 1 if value.ndim and value.size else 0
    return _shuffled(runtime.state(_SeededStreams).reserve("RandomShuffle", seed, seed2, -(-swaps // 4)), value)


@op(
    "StatelessShuffle",
    f"value: T, {_KEYED} -> output: T",
    scratch=scratch.arrays(indices=10, widens=False),
    shape=same_shape,
    differentiable=False,
    samples=lambda: [Sample(np.arange(6), *_keyed(), expect=np.array([2, 4, 5, 1, 3, 0]))],
)
def stateless_shuffle(value: Array, key: Array, counter: Array, alg: Array) -> Any:
    return _shuffled(_keyed_stream(key, counter, alg), value)


def _key_shapes(seed_shape: Shape) -> Callable[[Spec], list[Shape]]:
    def rule(seed: Spec) -> list[Shape]:
        if not compatible(seed.shape, seed_shape):
            raise InvalidArgumentError(f"the seed must be {'two integers' if seed_shape else 'one integer'}")
        return [(1,), (2,)]

    return rule


def _key_and_counter(first: int, second: int) -> list[Array]:
    key, counter = Stream.from_seeds(first, second)
    return [np.array([key], np.uint64), np.array([counter % 2**64, counter >> 64], np.uint64)]


def _key_of_3_and_4() -> list[Array]:
    return [np.array([5186321457711525117], np.uint64), np.array([0, 2956673722964415482], np.uint64)]


@op(
    "StatelessRandomGetKeyCounter",
    "seed: Tseed -> key: uint64, counter: uint64",
    "Tseed: {index} = int64",
    shape=_key_shapes((2,)),
    differentiable=False,
    samples=lambda: [Sample(np.array([3, 4]), expect=_key_of_3_and_4())],
)
def key_and_counter(seed: Array) -> list[Array]:
    return _key_and_counter(*seed.tolist())


@op(
    "_ReplicaKey",
    "seed: int64 -> key: uint64, counter: uint64",
    "replica: int = 0",
    shape=_key_shapes(()),
    stateful=True,
    differentiable=False,
    samples=lambda: [Sample(np.array(3), replica=4, expect=_key_of_3_and_4())],
    replica_attr="replica",
)
def replica_key(seed: Array, *, replica: int) -> list[Array]:
    """StatelessRandomGetKeyCounter of [seed, replica].

    A parallel device sets `replica` to each member's index. The op is stateful so that it is not folded before then.
    """
    return _key_and_counter(int(seed), replica)
