"""Batch normalization in training, for `eg.nn` and for imported models."""

import math
from collections.abc import Callable
from typing import Any

from eagerly._math.arguments import cast
from eagerly._math.creation import ones, zeros
from eagerly._math.manipulation import moveaxis, reshape
from eagerly._math.statistics import affine, mean, standardized, var
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core.ops.floats import WIDER


def standardized_channels(
    x: Tensor, scale: Any, offset: Any, epsilon: float
) -> tuple[Tensor, Callable[[], Tensor], Callable[[int], Tensor]]:
    """Channels are the last axis. The two functions give the mean, and the variance with a correction."""
    given = [each for each in (scale, offset) if each is not None]
    is_plain = all(isinstance(each, Operand) and (each.dtype, each.shape) == (x.dtype, x.shape[-1:]) for each in given)
    if is_plain and x.size and x.dtype not in WIDER:
        like, count = {"shape": x.shape[-1:], "dtype": x.dtype, "device": x.device}, math.prod(x.shape[:-1])
        # With a mesh's split axis first, each member's piece is a run of the rows.
        first = ((x.sharding and x.sharding.axis) or 0) % (x.ndim - 1)
        turned = moveaxis(x, first, 0) if first else x
        y, moments = raw_ops._BatchNorm(
            reshape(turned, (count, x.shape[-1])),
            ones(**like) if scale is None else scale,
            zeros(**like) if offset is None else offset,
            epsilon=epsilon,
        )
        y, kept = reshape(y, turned.shape), raw_ops.StopGradient(moments)
        return (
            moveaxis(y, 0, first) if first else y,
            lambda: cast(kept[0], x.dtype),
            lambda correction: cast(kept[2] / (1 - correction / count), x.dtype),
        )
    axes, wide = tuple(range(x.ndim - 1)), cast(raw_ops.StopGradient(x), WIDER.get(x.dtype, x.dtype))
    return (
        affine(standardized(x, axes, epsilon), scale, offset),
        lambda: mean(wide, axis=axes),
        lambda correction: var(wide, axis=axes, correction=correction),
    )
