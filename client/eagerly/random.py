"""Random tensors, drawn on their device.

`default_rng` gives a generator with NumPy's methods. The rest of this is about the other functions.

With `seed`, an integer or an integer scalar tensor, a call gives the same values every time and on every device,
and different ones on each member of a parallel device. Without, every call differs, in a traced function too.

Seeded draws use Philox 4x32-10, which is not for cryptography. `seed=s` gives the values of TensorFlow's
`stateless_normal` and `stateless_uniform` with the seed `[s, 0]`. Normal values may differ in the last bit between
kinds of processor.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly import _math as xp
from eagerly._generator import Generator, default_rng
from eagerly._math.arguments import ArrayLike, P, public, run, shape_input
from eagerly._operands import assignable
from eagerly._runtime.devices import DeviceLike
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.statistics.random import PHILOX
from eagerly_core.ops.gradient_tools import is_known, shape_of, size_along, with_shape
from eagerly_core.specs import broadcast_shapes

__all__ = ["Generator", "default_rng", "normal", "permutation", "randint", "uniform"]

_Seed: TypeAlias = int | Operand | None
_Sizes: TypeAlias = int | Sequence[int | Tensor] | Tensor


def _shape_first(plausible: Callable[[Any, Any], bool]) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Refuses a call that also makes sense in NumPy's order: two parameters that are `plausible`, then the shape."""

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        first, second = function.__code__.co_varnames[1:3]

        @functools.wraps(function)
        def checked(*args: P.args, **keywords: P.kwargs) -> Tensor:
            fits = isinstance(args[2], numbers.Integral | tuple | list) if len(args) > 2 else second not in keywords
            if len(args) > 1 and fits and _is_number(args[0]) and (not _is_number(args[1]) or plausible(*args[:2])):
                raise InvalidArgumentError(
                    f"takes the shape first, where NumPy takes it last, so {args!r:.80} could mean either; "
                    f"write {function.__name__}(shape, {first}=..., {second}=...)"
                )
            return function(*args, **keywords)

        return checked

    return decorate


@public
@_shape_first(lambda mean, std: std > 0)
def normal(
    shape: _Sizes = (),
    mean: Any = 0.0,
    std: Any = 1.0,
    *,
    dtype: Any = None,
    seed: _Seed = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Normally distributed values, float32 unless `dtype` says otherwise. `shape`, `mean` and `std` broadcast."""
    if _is_number(std) and not std >= 0:
        raise InvalidArgumentError(f"std must not be negative, but is {std}")
    drawn, mean, std = _draw("RandomStandardNormal", "StatelessRandomNormalV2", shape, dtype, seed, device, mean, std)
    # A deviation may not fit the dtype, though its sum with the mean does. Halving and doubling round nothing.
    if _is_huge(std, drawn.dtype) if _is_number(std) else drawn.dtype == dtypes.float16:
        return _stretched(_stretched(drawn, std / 2, mean / 2, device), 2, 0, device)
    return _stretched(drawn, std, mean, device)


@public
@_shape_first(lambda low, high: low < high)
def uniform(
    shape: _Sizes = (),
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    dtype: Any = None,
    seed: _Seed = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Values spread evenly from `low` to `high`, float32 unless `dtype` says otherwise. Both broadcast with `shape`."""
    if _is_number(low) and _is_number(high) and not low <= high:
        raise InvalidArgumentError(f"low must not exceed high, but they are {low} and {high}")
    drawn, low, high = _draw("RandomUniform", "StatelessRandomUniformV2", shape, dtype, seed, device, low, high)
    # The width of the range may not fit the dtype. Halving and doubling round nothing.
    if not _is_number(low) or not _is_number(high) or _is_huge(high - low, drawn.dtype):
        return _stretched(_stretched(drawn, high / 2 - low / 2, low / 2, device), 2, 0, device)
    return _stretched(drawn, high - low, low, device)


@public
def randint(
    low: int, high: int, shape: _Sizes = (), *, dtype: Any = None, seed: _Seed = None, device: DeviceLike | None = None
) -> Tensor:
    """Integers from `low` up to but not including `high`, int64 unless `dtype` says otherwise."""
    dtype = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype)
    if dtype not in dtypes.INTEGER:
        raise InvalidArgumentError(f"dtype must be an integer type, not {dtypes.name(dtype)}")
    low, high = _integer(low, "low"), _integer(high, "high")
    limits = np.iinfo(dtype)
    if not limits.min <= low < high <= limits.max + 1:
        raise InvalidArgumentError(
            f"{dtypes.name(dtype)} needs {limits.min} <= low < high <= {limits.max + 1}, not {low} and {high}"
        )
    # Drawn from 64 bits whatever the dtype, because only then is every value exactly as likely.
    bounds = np.int64(low), np.int64(high)
    if seed is None:
        drawn = run("RandomUniformInt", shape_input(shape), *bounds, device=device)
    else:
        drawn = run("StatelessRandomUniformIntV2", shape_input(shape), *_keyed(seed, device), *bounds, device=device)
    return drawn if dtype == dtypes.int64 else run("Cast", drawn, DstT=dtype, device=device)


@public
def permutation(x: ArrayLike, *, seed: _Seed = None, device: DeviceLike | None = None) -> Tensor:
    """The integers below `x` in random order, or a tensor `x` with its rows in random order."""
    if _is_number(x):
        if _integer(x, "the count") < 0:
            raise InvalidArgumentError(f"the count must not be negative, but is {x}")
        return _shuffled(xp.arange(x, device=device), seed, device)
    x = xp.asarray(x, device=device)
    if x.ndim == 0:
        raise InvalidArgumentError("takes a count, or a tensor with at least one axis")
    order = _shuffled(xp.arange(size_along(raw_ops, x, 0), device=x.device), seed, x.device)
    shuffled: Tensor = with_shape(raw_ops, run("GatherV2", x, order, 0, device=x.device), x.shape)
    return shuffled


def _shuffled(x: Tensor, seed: _Seed, device: DeviceLike | None) -> Tensor:
    if seed is None:
        return run("RandomShuffle", x, device=device)
    return run("StatelessShuffle", x, *_keyed(seed, device), device=device)


def _draw(
    stateful: str, stateless: str, shape: _Sizes, dtype: Any, seed: _Seed, device: DeviceLike | None, *parameters: Any
) -> list[Any]:
    """A value for each element of the result, and then each parameter as a float or a tensor of that dtype."""
    dtype = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    given = [float(each) if _is_number(each) else Tensor(assignable(each, dtype)) for each in parameters]
    sizes = shape_input(shape)
    known = sizes if isinstance(sizes, tuple) else None
    for each in given:
        if isinstance(each, Tensor) and each.shape != ():
            known = broadcast_shapes(known, each.shape)
            if isinstance(sizes, tuple) and is_known(each.shape):
                sizes = known
            else:
                whole = run("Cast", sizes, DstT=dtypes.int64) if isinstance(sizes, Tensor) else sizes
                sizes = run("BroadcastArgs", whole, shape_of(raw_ops, each), T=dtypes.int64, device=device)
    name, keyed = (stateful, []) if seed is None else (stateless, _keyed(seed, device))
    drawn = run(name, sizes, *keyed, dtype=dtype, device=device)
    return [with_shape(raw_ops, drawn, known), *given]


def _is_huge(scale: float, dtype: dtypes.DType) -> bool:
    """Whether a drawn value, which is smaller than 8, times `scale` may not fit."""
    return scale > float(np.finfo(dtypes.float32 if dtype == dtypes.bfloat16 else dtype).max) / 8


def _keyed(seed: Any, device: DeviceLike | None) -> list[Any]:
    if not isinstance(seed, Operand):
        seed = _integer(seed, "the seed")
    elif seed.dtype != dtypes.int64 and seed.dtype in dtypes.INTEGER:
        seed = run("Cast", seed, DstT=dtypes.int64, device=device)
    return [*raw_ops._ReplicaKey(seed, device=device), PHILOX]


def _stretched(x: Tensor, scale: Any, shift: Any, device: DeviceLike | None) -> Tensor:
    for op, operand, neutral in ((raw_ops.Mul, scale, 1), (raw_ops.AddV2, shift, 0)):
        if isinstance(operand, Tensor) or operand != neutral:
            x = op(x, operand, device=device)
    return x


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _integer(value: Any, what: str) -> int:
    if not isinstance(value, numbers.Integral) or not -(2**63) <= int(value) < 2**63:
        raise InvalidArgumentError(f"{what} must be an integer that fits in int64, not {value!r:.80}")
    return int(value)
