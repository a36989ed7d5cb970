"""`eg.random.Generator`: NumPy's methods for random numbers, drawn on any device."""

import builtins
import functools
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly import _math as xp
from eagerly import linalg
from eagerly._math.arguments import ArrayLike, cast, integer, integers, public
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._runtime.local import local_device
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._variable import Variable
from eagerly_core import dtypes
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.specs import normalize_axis

Size: TypeAlias = int | Sequence[int] | None

_NEXT_CALL = np.array([0, 0, 1])
_COUNTS = ("binomial", "geometric", "hypergeometric", "logseries", "negative_binomial", "poisson", "zipf")


class Generator:
    """Random tensors, by the methods of `numpy.random.Generator`, with its arguments and dtypes. See `default_rng`."""

    def __init__(self, seed: Any = None, *, device: DeviceLike | None = None) -> None:
        if SCOPE.get().tracer is not None:
            raise FailedPreconditionError(
                "a generator cannot be made inside eg.function; make it first, and use it there"
            )
        try:
            self._seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        except (TypeError, ValueError):
            raise InvalidArgumentError(
                f"a seed is None, an int from 0, a list of those or a SeedSequence, not {seed!r:.80}"
            ) from None
        self._device = None if device is None else as_device(device)
        key = self._seeds.generate_state(2, np.uint64).view(np.int64)
        # A variable, so that a traced function counts its calls too.
        self._key = Variable(np.append(key, 0), device=self._device or local_device())
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Generator(device={self._device})"

    @property
    def state(self) -> dict[str, Variable]:
        """Its key and its count of draws, for a checkpoint."""
        return {"key": self._key}

    def spawn(self, n_children: int) -> list["Generator"]:
        """New generators on the same device, whose numbers are independent of each other and of this one's."""
        return [Generator(each, device=self._device) for each in self._seeds.spawn(integer(n_children, "n_children"))]

    def _draw(
        self, method: str, shape: Sequence[int], parameters: Sequence[Any], dtype: Any, beside: Any = None
    ) -> Tensor:
        """It runs on the generator's device, or else where an op on the parameters or on `beside` would."""
        device, placed = self._device, [x for x in (beside, *parameters) if isinstance(x, Operand)]
        if device is None and not SCOPE.get().devices and placed:
            device = max(placed, key=lambda x: x.device._backend.pull).device
        with self._lock:
            key = self._key.assign_add(_NEXT_CALL).read()
        drawn: Tensor = raw_ops._RandomBlocks(
            tuple(shape), key, list(parameters), method=method, dtype=dtype, device=device
        )
        return drawn

    def _each(self, method: str, size: Size, *given: Any, **options: Any) -> Tensor:
        """A distribution whose parameters broadcast with `size`."""
        parameters = list(map(_parameter, given))
        dtype = _dtype_of(method, parameters, **options)
        return self._draw(method, _shape(size, parameters), parameters, dtype)

    def _floats(self, method: str, size: Size, dtype: Any, out: Any, *given: Any) -> Tensor:
        if out is None:
            return self._each(method, size, *given, dtype=dtype)
        if not isinstance(out, Operand) or out.dtype != dtype or (size is not None and _shape(size) != out.shape):
            raise InvalidArgumentError(f"out= must be a tensor with the size and dtype asked for, not {out!r:.80}")
        filled: Tensor = _written(out, self._each(method, out.shape, *given, dtype=dtype))
        return filled

    def _stretched(self, method: str, size: Size, shift: Any, scale: Any, complaint: str) -> Tensor:
        """A standard draw, scaled and shifted by ops, through which gradients flow."""
        drawn = self._draw(method, _shape(size, [shift, scale]), [], dtypes.float64, beside=_first_tensor(shift, scale))
        scale = xp.asarray(scale, dtype=dtypes.float64, device=drawn.device)
        stretched: Tensor = drawn * raw_ops._Unless(scale, scale < 0, message=complaint) + shift
        return stretched

    # Simple draws

    def random(self, size: Size = None, dtype: Any = np.float64, out: Any = None) -> Tensor:
        return self._floats("random", size, dtype, out)

    def standard_normal(self, size: Size = None, dtype: Any = np.float64, out: Any = None) -> Tensor:
        return self._floats("standard_normal", size, dtype, out)

    def standard_exponential(
        self, size: Size = None, dtype: Any = np.float64, method: str = "zig", out: Any = None
    ) -> Tensor:
        """`method` makes no difference."""
        return self._floats("standard_exponential", size, dtype, out)

    def standard_gamma(self, shape: ArrayLike, size: Size = None, dtype: Any = np.float64, out: Any = None) -> Tensor:
        return self._floats("standard_gamma", size, dtype, out, shape)

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        loc, scale = _parameter(loc), _parameter(scale)
        if _are_numbers(loc, scale):
            return self._each("normal", size, loc, scale)
        _dtype_of("normal", [loc, scale])
        return self._stretched("standard_normal", size, loc, scale, "normal: scale < 0")

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None) -> Tensor:
        low, high = _parameter(low), _parameter(high)
        if _are_numbers(low, high):
            return self._each("uniform", size, low, high)
        _dtype_of("uniform", [low, high])
        return self._stretched("random", size, low, high - low.astype(dtypes.float64), "uniform: high - low < 0")

    def integers(
        self, low: ArrayLike, high: ArrayLike = None, size: Size = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Tensor:
        low, high = (0, low) if high is None else (low, high)
        if isinstance(high, int) and not endpoint:  # It may be too large for any dtype.
            high, endpoint = high - 1, True
        low, high = _parameter(low), _parameter(high)
        dtype = _dtype_of("integers", [low, high], dtype=dtype, endpoint=endpoint)
        if not endpoint:
            high = (high if high.dtype == dtypes.uint64 else high.astype(dtypes.int64)) - 1
        return self._draw("integers", _shape(size, [low, high]), [low, high], dtype)

    def bytes(self, length: int) -> builtins.bytes:
        """It waits for them."""
        return bytes(self.integers(256, size=integer(length, "length"), dtype=np.uint8).numpy().tobytes())

    # Orders and choices

    def _distinct(self, population: int, count: int, beside: Any = None) -> Tensor:
        return self._draw("sample", (count,), [np.array(population), np.array(count)], dtypes.int64, beside)

    def _tensor(self, x: ArrayLike) -> Tensor:
        return xp.asarray(_parameter(x, numeric=False), device=self._device)

    @public
    def permutation(self, x: ArrayLike, axis: int = 0) -> Tensor:
        if isinstance(x, int | np.integer):
            return self._distinct(max(0, int(x)), max(0, int(x)))
        x = self._tensor(x)
        length = _shape(x.shape)[normalize_axis(integer(axis, "axis"), x.ndim)]
        return xp.take(x, self._distinct(length, length, x), axis=axis)

    @public
    def shuffle(self, x: Any, axis: int = 0) -> None:
        """In place. `x` is a tensor, a variable, an array or a list."""
        if isinstance(x, list) and not axis:
            x[:] = [x[at] for at in self.permutation(len(x)).numpy()]
        elif isinstance(x, np.ndarray):
            x[...] = x.take(self.permutation(x.shape[normalize_axis(axis, x.ndim)]).numpy(), axis)
        elif isinstance(x, Operand):
            _written(x, self.permutation(x, axis))
        else:
            raise InvalidArgumentError(f"needs a tensor or an array, or a list and axis=0, not {x!r:.80}")

    @public
    def permuted(self, x: ArrayLike, *, axis: int | None = None, out: Any = None) -> Tensor:
        x = self._tensor(x)
        if axis is None or x.ndim == 1:
            normalize_axis(axis or 0, 1)
            mixed = xp.reshape(self.permutation(xp.reshape(x, (-1,))), x.shape)
        else:
            keys = self._draw("random", _shape(x.shape), [], dtypes.float64, x)
            mixed = xp.take_along_axis(x, xp.argsort(keys, axis=axis, stable=False), axis=axis)
        return mixed if out is None else _written(out, mixed)

    @public
    def choice(
        self,
        a: ArrayLike,
        size: Size = None,
        replace: bool = True,
        p: ArrayLike = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Tensor:
        """The order is random whatever `shuffle` says."""
        a, shape = _parameter(a, numeric=False), _shape(size)
        items = self._tensor(a) if a.ndim else None
        population = integer(a, "a scalar `a`") if items is None else a.shape[normalize_axis(axis, a.ndim)]
        count = math.prod(shape)
        if (population < 1 and count) or (not replace and count > population):
            raise InvalidArgumentError(
                f"cannot choose {count} of {population}{'' if replace else ' with replace=False'}"
            )
        if p is not None:
            chosen = self._weighted(self._probabilities(p, population, 0 if replace else count), shape, replace)
        elif replace:
            chosen = self._draw("integers", shape, [np.array(0), np.array(population - 1)], dtypes.int64, items)
        else:
            chosen = xp.reshape(self._distinct(population, count, items), shape)
        return chosen if items is None else xp.take(items, chosen, axis=axis)

    def _probabilities(self, given: ArrayLike, population: int, fewest: int) -> Tensor:
        p = _parameter(given)
        if p.shape != (population,):
            raise InvalidArgumentError(f"p must have the shape [{population}], not {list(p.shape)}")
        tolerance = math.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else np.float64).eps)
        p = p.astype(dtypes.float64)
        wrong = ~(abs(p.sum() - 1) <= tolerance) | (p < 0).any() | ((p > 0).sum() < fewest)
        message = f"p must add up to 1, with no entry below 0 and at least {fewest or 1} above"
        if isinstance(p, Operand):
            p = raw_ops._Unless(p, wrong, message=message)
        elif wrong:
            raise InvalidArgumentError(message)
        return self._tensor(p)

    def _weighted(self, p: Tensor, shape: tuple[int, ...], replace: bool) -> Tensor:
        if replace:
            totals = xp.cumulative_sum(p)
            return xp.searchsorted(totals / totals[-1], self._draw("random", shape, [], p.dtype, p), side="right")
        # Each item rings after a random time that is shorter the likelier it is, and the first to ring are chosen.
        times = self._draw("standard_exponential", p.shape, [], p.dtype, p) / p
        return xp.reshape(xp.argsort(times)[: math.prod(shape)], shape)

    # Vectors

    def _vectors(self, method: str, size: Size, vector: int, *given: Any) -> Tensor:
        parameters = list(map(_parameter, given))
        if [x.ndim for x in parameters] != [at == vector for at in range(len(given))]:
            shapes = " and ".join(str(list(x.shape)) for x in parameters)
            raise InvalidArgumentError(f"{method}: takes one vector, and a scalar for any count, not shapes {shapes}")
        if not any(isinstance(x, Operand) for x in parameters):
            _tried(method, [x if x.ndim else x.item() for x in parameters], size=0)
        dtype = dtypes.float64 if method == "dirichlet" else dtypes.int64
        return self._draw(method, (*_shape(size), *parameters[vector].shape), parameters, dtype)

    def dirichlet(self, alpha: ArrayLike, size: Size = None) -> Tensor:
        return self._vectors("dirichlet", size, 0, alpha)

    def multinomial(self, n: ArrayLike, pvals: ArrayLike, size: Size = None) -> Tensor:
        """`n` is a scalar, and `pvals` a vector."""
        return self._vectors("multinomial", size, 1, n, pvals)

    def multivariate_hypergeometric(
        self, colors: ArrayLike, nsample: int, size: Size = None, method: str = "marginals"
    ) -> Tensor:
        """`method` makes no difference."""
        return self._vectors("multivariate_hypergeometric", size, 0, colors, nsample)

    @public
    def multivariate_normal(
        self,
        mean: ArrayLike,
        cov: ArrayLike,
        size: Size = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Tensor:
        """The methods "svd" and "eigh" are one. The check waits, and a traced function makes it only for "raise"."""
        if check_valid not in ("warn", "raise", "ignore") or method not in ("svd", "eigh", "cholesky"):
            raise InvalidArgumentError(
                "check_valid is 'warn', 'raise' or 'ignore', and method 'svd', 'eigh' or 'cholesky'"
            )
        mean, cov = (cast(self._tensor(x), dtypes.float64) for x in (mean, cov))
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise InvalidArgumentError(f"needs a vector and a square matrix as long, not {mean._spec} and {cov._spec}")
        if method == "cholesky":
            factor = linalg.cholesky(cov)
        else:
            values, vectors = linalg.eigh(cov)
            factor = vectors * xp.sqrt(xp.abs(values))
        wrong = xp.any(xp.abs(factor @ factor.T - cov) > tol * (1 + xp.max(xp.abs(cov))))
        message = "covariance is not symmetric positive-semidefinite"
        if check_valid == "raise":
            factor = raw_ops._Unless(factor, wrong, message=message)
        elif check_valid == "warn" and SCOPE.get().tracer is None and wrong.item():
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        drawn = self._draw("standard_normal", (*_shape(size), *mean.shape), [], dtypes.float64, cov)
        shifted: Tensor = drawn @ factor.T + mean
        return shifted

    # Other distributions

    def beta(self, a: ArrayLike, b: ArrayLike, size: Size = None) -> Tensor:
        return self._each("beta", size, a, b)

    def binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Tensor:
        return self._each("binomial", size, n, p)

    def chisquare(self, df: ArrayLike, size: Size = None) -> Tensor:
        return self._each("chisquare", size, df)

    def exponential(self, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("exponential", size, scale)

    def f(self, dfnum: ArrayLike, dfden: ArrayLike, size: Size = None) -> Tensor:
        return self._each("f", size, dfnum, dfden)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("gamma", size, shape, scale)

    def geometric(self, p: ArrayLike, size: Size = None) -> Tensor:
        return self._each("geometric", size, p)

    def gumbel(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("gumbel", size, loc, scale)

    def hypergeometric(self, ngood: ArrayLike, nbad: ArrayLike, nsample: ArrayLike, size: Size = None) -> Tensor:
        return self._each("hypergeometric", size, ngood, nbad, nsample)

    def laplace(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("laplace", size, loc, scale)

    def logistic(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("logistic", size, loc, scale)

    def lognormal(self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("lognormal", size, mean, sigma)

    def logseries(self, p: ArrayLike, size: Size = None) -> Tensor:
        return self._each("logseries", size, p)

    def negative_binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Tensor:
        return self._each("negative_binomial", size, n, p)

    def noncentral_chisquare(self, df: ArrayLike, nonc: ArrayLike, size: Size = None) -> Tensor:
        return self._each("noncentral_chisquare", size, df, nonc)

    def noncentral_f(self, dfnum: ArrayLike, dfden: ArrayLike, nonc: ArrayLike, size: Size = None) -> Tensor:
        return self._each("noncentral_f", size, dfnum, dfden, nonc)

    def pareto(self, a: ArrayLike, size: Size = None) -> Tensor:
        return self._each("pareto", size, a)

    def poisson(self, lam: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("poisson", size, lam)

    def power(self, a: ArrayLike, size: Size = None) -> Tensor:
        return self._each("power", size, a)

    def rayleigh(self, scale: ArrayLike = 1.0, size: Size = None) -> Tensor:
        return self._each("rayleigh", size, scale)

    def standard_cauchy(self, size: Size = None) -> Tensor:
        return self._each("standard_cauchy", size)

    def standard_t(self, df: ArrayLike, size: Size = None) -> Tensor:
        return self._each("standard_t", size, df)

    def triangular(self, left: ArrayLike, mode: ArrayLike, right: ArrayLike, size: Size = None) -> Tensor:
        return self._each("triangular", size, left, mode, right)

    def vonmises(self, mu: ArrayLike, kappa: ArrayLike, size: Size = None) -> Tensor:
        return self._each("vonmises", size, mu, kappa)

    def wald(self, mean: ArrayLike, scale: ArrayLike, size: Size = None) -> Tensor:
        return self._each("wald", size, mean, scale)

    def weibull(self, a: ArrayLike, size: Size = None) -> Tensor:
        return self._each("weibull", size, a)

    def zipf(self, a: ArrayLike, size: Size = None) -> Tensor:
        return self._each("zipf", size, a)


def default_rng(seed: Any = None, *, device: DeviceLike | None = None) -> Generator:
    """A generator with NumPy's methods, whose numbers are its own. A generator passed as `seed` is returned as it is.

    One seed gives the same numbers on every device and for every split of a mesh, under one release of NumPy. Each
    member of a parallel device gets different ones, and so does each call of a traced function.

    It draws on `device`, which also keeps its state. With none, it draws where any other op would run, and the client
    keeps its state.
    """
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)


def _parameter(value: Any, numeric: bool = True) -> Any:
    """A tensor, or else an array with the dtype that NumPy would choose."""
    if isinstance(value, Operand):
        return Tensor(value._value)
    try:
        array = np.array(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{value!r:.80} is not an array: {error}") from None
    if numeric and array.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"a parameter must be real numbers of at most 64 bits, not {value!r:.80}")
    return array


def _are_numbers(*parameters: Any) -> bool:
    return not any(isinstance(x, Operand) or x.ndim for x in parameters)


def _first_tensor(*values: Any) -> Any:
    return next((x for x in values if isinstance(x, Operand)), None)


def _shape(size: Any, parameters: Sequence[Any] = ()) -> tuple[int, ...]:
    shapes = [x.shape for x in parameters]
    if size is not None:
        shapes.append(size.tolist() if isinstance(size, np.ndarray) else size)
    if any(shape is None or (isinstance(shape, tuple) and None in shape) for shape in shapes):
        raise InvalidArgumentError("a generator needs to know every size, but one depends on data")
    shapes = [integers(shape, "a size") for shape in shapes]
    try:
        shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 or min(shapes[0], default=0) < 0 else shapes[0]
    except ValueError as error:
        raise InvalidArgumentError(f"cannot draw with the size {size} and these parameters: {error}") from None
    if size is not None and shape != shapes[-1]:
        raise InvalidArgumentError(f"parameters of the shapes {shapes[:-1]} do not broadcast to the size {size}")
    return tuple(shape)


def _tried(method: str, parameters: Sequence[Any], **options: Any) -> Any:
    try:
        return getattr(_checker(), method)(*parameters, **options)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgumentError(f"{method}: {error}") from None


@functools.cache
def _checker() -> Any:
    """NumPy's generator, which is asked for next to nothing so that it checks a call's arguments."""
    return np.random.default_rng(0)


def _dtype_of(method: str, parameters: Sequence[Any], **options: Any) -> Any:
    """The result's dtype. It checks parameters on the host now, and leaves tensors to the kernel."""
    if _first_tensor(*parameters) is not None:
        return dtypes.as_dtype(np.dtype(options.get("dtype", np.int64 if method in _COUNTS else np.float64)))
    shape = _shape(None, parameters)
    size = shape if method == "integers" else (0, *shape)  # For no integers, NumPy would check no bounds.
    return dtypes.as_dtype(np.asarray(_tried(method, parameters, size=size, **options)).dtype)


def _written(out: Any, value: Tensor) -> Any:
    if getattr(out, "shape", None) != value.shape:
        raise InvalidArgumentError(f"out= must have the shape {list(value.shape)}, but is {out!r:.80}")
    out[...] = value
    return out
