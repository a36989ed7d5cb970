"""The `fft` extension of the array API standard. Every transform runs on its input's device, and has a gradient."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

from eagerly import _math as xp
from eagerly._math.arguments import ArrayLike, cast, integer, integers, public, rank_of, run, tensor
from eagerly._operands import promote
from eagerly._runtime.devices import DeviceLike
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.linalg.fourier import OPPOSITE_NORM, output_dtype
from eagerly_core.ops.gradient_tools import size_along, vector_of
from eagerly_core.ops.shape_rules import normalize_axes

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip

_Norm: TypeAlias = Literal["backward", "ortho", "forward"]
_Ints: TypeAlias = Sequence[int] | None


class _OneAxis(Protocol):
    def __call__(
        self, x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
    ) -> Tensor: ...


class _ManyAxes(Protocol):
    def __call__(self, x: ArrayLike, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor: ...


def _transform(kind: str, x: ArrayLike, lengths: _Ints, axes: _Ints, norm: str) -> Tensor:
    x = tensor(x)
    if kind != "rfftn" and x.dtype in (dtypes.float32, dtypes.float64):
        x = cast(x, promote(x.dtype, dtypes.complex64))
    lengths = () if lengths is None else integers(lengths, "a length")
    axes = integers(range(-(len(lengths) or rank_of(x)), 0) if axes is None else axes, "an axis")
    return run("_Fourier", x, kind=kind, axes=axes, lengths=lengths, norm=norm, Tout=output_dtype(kind, x.dtype))


def _length(n: int | None) -> _Ints:
    return None if n is None else (_positive(n),)


def _positive(n: int) -> int:
    if integer(n, "n") < 1:
        raise InvalidArgumentError(f"n must be positive, but is {n}")
    return n


def _transforms(name: str, what: str) -> tuple[_OneAxis, _ManyAxes]:
    def one(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
        return _transform(f"{name}n", x, _length(n), (axis,), norm)

    def many(x: ArrayLike, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor:
        return _transform(f"{name}n", x, s, axes, norm)

    for function, suffix, where in ((one, "", "one axis"), (many, "n", "several axes")):
        function.__name__ = function.__qualname__ = name + suffix
        function.__doc__ = f"The {what}, along {where}."
    return public(one), public(many)


fft, fftn = _transforms("fft", "discrete Fourier transform")
ifft, ifftn = _transforms("ifft", "inverse discrete Fourier transform")
rfft, rfftn = _transforms("rfft", "transform of real values, without the negative frequencies")
irfft, irfftn = _transforms("irfft", "real values that have these non-negative frequencies")


@public
def hfft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The real spectrum of a signal with Hermitian symmetry, given its first half."""
    return _transform("irfftn", xp.conj(x), _length(n), (axis,), OPPOSITE_NORM.get(norm, norm))


@public
def ihfft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return xp.conj(_transform("rfftn", x, _length(n), (axis,), OPPOSITE_NORM.get(norm, norm)))


@public
def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    counts = xp.arange(-(_positive(n) // 2), (n + 1) // 2, dtype=dtypes.float64, device=device)
    return _frequencies(run("Roll", counts, -(n // 2), 0, device=device), n * d, dtype)


@public
def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(xp.arange(_positive(n) // 2 + 1, dtype=dtypes.float64, device=device), n * d, dtype)


@public
def fftshift(x: ArrayLike, /, *, axes: int | _Ints = None) -> Tensor:
    """Moves the zero frequency to the middle."""
    return _rolled(tensor(x), axes, 1)


@public
def ifftshift(x: ArrayLike, /, *, axes: int | _Ints = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _rolled(tensor(x), axes, -1)


def _rolled(x: Tensor, axes: int | _Ints, direction: int) -> Tensor:
    chosen = normalize_axes(integers(range(rank_of(x)) if axes is None else axes, "an axis"), rank_of(x))
    shifts = [size_along(raw_ops, x, axis) // 2 * direction for axis in chosen]
    return run("Roll", x, vector_of(raw_ops, shifts), chosen)


def _frequencies(counts: Tensor, span: float, dtype: Any) -> Tensor:
    dtype = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    if dtype not in dtypes.FLOAT or not span:
        raise InvalidArgumentError(
            f"needs a real float dtype and a d that is not zero, not {dtypes.name(dtype)}, {span}"
        )
    scaled = run("RealDiv", counts, float(span), device=counts.device)
    return xp.asarray(scaled, dtype=dtype)
