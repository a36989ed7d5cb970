"""Reductions, products, distances and Fourier transforms."""

import math
from typing import Any

import numpy as np

from eagerly import _math as xp
from eagerly import fft
from eagerly._math.arguments import cast
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.table import Ints, rule, wide, with_axis
from eagerly_core import dtypes


def _reduced(function: Any, x: Tensor, axes: int | Ints | None = None, keep: bool = False, **options: Any) -> Any:
    """No axes means all of them."""
    listed = (axes,) if isinstance(axes, int) else tuple(axes or ())
    return function(x, axis=listed if listed and x.ndim else None, keepdims=keep, **options)


for _names, _function in {
    "sum.default sum.dim_IntList": xp.sum,
    "mean.default mean.dim": xp.mean,
    "prod.default prod.dim_int": xp.prod,
    "amax max.default": xp.max,
    "amin min.default": xp.min,
}.items():
    rule(_names, "promotes")(lambda *arguments, function=_function: _reduced(function, *arguments))


@rule("any.default any.dim any.dims")
def _(x: Tensor, axes: Any = None, keep: bool = False) -> Any:
    return cast(x, dtypes.bool_) if axes == [] else _reduced(xp.any, cast(x, dtypes.bool_), axes, keep)


@rule("var.correction")
def variance(x: Tensor, axes: Ints | None, correction: float | None, keep: bool) -> Any:
    return _reduced(xp.var, x, axes, keep, correction=1 if correction is None else correction)


rule("var.dim")(lambda x, axes, unbiased, keep: variance(x, axes, int(unbiased), keep))


def _position(function: Any, x: Tensor, axis: int | None, keep: bool) -> Any:
    x = cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    return function(x, axis=axis if x.ndim else None, keepdims=keep)


def _extreme(function: Any, x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    index = _position(function, x, axis, True)
    found = [xp.take_along_axis(x, index, axis=axis) if x.ndim else x, index]
    return found if keep or not x.ndim else [xp.squeeze(each, axis) for each in found]


rule("argmax")(lambda *arguments: _position(xp.argmax, *arguments))
rule("argmin")(lambda *arguments: _position(xp.argmin, *arguments))
rule("max.dim")(lambda *arguments: _extreme(xp.argmax, *arguments))
rule("min.dim")(lambda *arguments: _extreme(xp.argmin, *arguments))
rule("cumsum.default", "promotes")(lambda x, axis: xp.reshape(xp.cumulative_sum(with_axis(x), axis=axis), x.shape))
rule("cumprod.default", "promotes")(lambda x, axis: xp.reshape(xp.cumulative_prod(with_axis(x), axis=axis), x.shape))
rule("mm.default bmm.default matmul.default")(xp.matmul)


@rule("addmm.default")
def _(bias: Tensor, x: Tensor, y: Tensor, beta: Any, alpha: Any) -> Any:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _lengths(x: Tensor, p: float) -> Any:
    """The p-norms along the last axis, with a gradient of zero at zero."""
    x = xp.abs(wide(x))
    if p == 0 or not x.shape[-1]:
        return xp.sum(raw_ops.StopGradient(xp.sign(x)), axis=-1)
    if p == math.inf:
        return xp.max(x, axis=-1)

    def power(base: Tensor, exponent: float) -> Tensor:
        return xp.where(base == 0, 0, xp.where(base == 0, 1, base) ** exponent)

    return power(xp.sum(power(x, p), axis=-1), 1 / p)


rule("_cdist_forward")(lambda x, y, p, mode: _lengths(x[..., :, None, :] - y[..., None, :, :], p))


@rule("_pdist_forward")
def _(x: Tensor, p: float) -> Any:
    first, second = np.triu_indices(len(x), 1)
    return _lengths(x[first] - x[second], p)


# ATen's three scalings are none, 1 / sqrt(n) and 1 / n, whichever way the transform goes.
_FORWARD: Any = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@rule("_fft_r2c")
def _(x: Tensor, axes: Ints, scaling: int, one_sided: bool) -> Tensor:
    if one_sided:
        return fft.rfftn(x, axes=axes, norm=_FORWARD[scaling])
    return fft.fftn(cast(x, xp.result_type(x, dtypes.complex64)), axes=axes, norm=_FORWARD[scaling])


@rule("_fft_c2r")
def _(x: Tensor, axes: Ints, scaling: int, last: int) -> Tensor:
    return fft.irfftn(x, s=[*(x.shape[axis] for axis in axes[:-1]), last], axes=axes, norm=_INVERSE[scaling])


@rule("_fft_c2c")
def _(x: Tensor, axes: Ints, scaling: int, forward: bool) -> Tensor:
    return (
        fft.fftn(x, axes=axes, norm=_FORWARD[scaling]) if forward else fft.ifftn(x, axes=axes, norm=_INVERSE[scaling])
    )
