"""Batch normalization in training, for `eg.nn` and for imported models."""

import math
from collections.abc import Callable
from typing import Any

from eagerly._math.arguments import cast
from eagerly._math.creation import ones, zeros
from eagerly._math.manipulation import reshape
from eagerly._math.statistics import affine, mean, standardized, var
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core.ops.floats import WIDER


def standardized_channels(
    x: Tensor, scale: Any, offset: Any, epsilon: float
) -> tuple[Tensor, Callable[[], Tensor], Callable[[int], Tensor]]:
    """Channels are the last axis. The two functions give the mean, and the variance with a correction."""
    given = [each for each in (scale, offset) if each is not None]
    is_plain = all(isinstance(each, Operand) and (each.dtype, each.shape) == (x.dtype, x.shape[-1:]) for each in given)
    # The one op needs whole columns, which a mesh would have to move.
    is_cut = x._value.backend.is_composite and x._value.backend.has_one_value
    if is_plain and x.size and x.dtype not in WIDER and not is_cut:
        like, count = {"shape": x.shape[-1:], "dtype": x.dtype, "device": x.device}, math.prod(x.shape[:-1])
        y, centre, variance = raw_ops._BatchNorm(
            reshape(x, (count, x.shape[-1])),
            ones(**like) if scale is None else scale,
            zeros(**like) if offset is None else offset,
            epsilon=epsilon,
        )
        return (
            reshape(y, x.shape),
            lambda: raw_ops.StopGradient(centre),
            lambda correction: raw_ops.StopGradient(variance) / (1 - correction / count),
        )
    axes, wide = tuple(range(x.ndim - 1)), cast(raw_ops.StopGradient(x), WIDER.get(x.dtype, x.dtype))
    return (
        affine(standardized(x, axes, epsilon), scale, offset),
        lambda: mean(wide, axis=axes),
        lambda correction: var(wide, axis=axes, correction=correction),
    )
