"""Batch normalization in training, for `eg.nn` and for imported models."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from eagerly._math.arguments import cast, run, tensor
from eagerly._math.creation import ones, zeros
from eagerly._math.manipulation import moveaxis, reshape
from eagerly._math.statistics import affine, count_along, mean, standardized
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core.dtypes import DType, float64
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.floats import WIDER

_ONE_VALUE = "the running variance needs more than one value for each channel, but the batch has only one"


class Statistics(NamedTuple):
    """Those of a batch with `count` values for each channel. The count is a scalar tensor if a size is unknown."""

    count: Any
    mean: Callable[[], Tensor]
    # The sum of the squared deviations over a divisor, in a dtype with at least the range of the given one.
    squares: Callable[[Any, DType], Tensor]

    def running(self, mean: Any, variance: Any, momentum: Any) -> list[Tensor | None]:
        """The next running mean and variance, for those that are not None. An empty batch changes neither."""
        count, is_known = self.count, not isinstance(self.count, Tensor)
        if variance is not None and not is_known:
            count = run("_Unless", count, count == 1, message=_ONE_VALUE)
        elif variance is not None and count == 1:
            raise InvalidArgumentError(_ONE_VALUE)
        weight = cast(tensor(momentum), float64) if isinstance(momentum, Operand) else float(momentum)

        def moved(old: Any, share: Callable[[], Tensor]) -> Any:
            if old is None or (is_known and not count):
                return old
            new = cast((1 - weight) * cast(old, float64) + share(), old.dtype)
            return new if is_known else run("SelectV2", count > 0, new, old)

        # The momentum goes into the divisor, since the batch's variance may overflow where its share does not.
        freedom = count - 1 if is_known else cast(count, float64) - 1
        divisor = abs(freedom) / weight if isinstance(weight, Tensor) or weight else math.inf
        return [
            moved(mean, lambda: weight * cast(self.mean(), float64)),
            moved(variance, lambda: cast(self.squares(divisor, variance.dtype), float64)),
        ]


def standardized_channels(x: Tensor, scale: Any, offset: Any, epsilon: float) -> tuple[Tensor, Statistics]:
    """Channels are the last axis."""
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
        statistics = Statistics(count, lambda: kept[0], lambda divisor, _: kept[2] * (count / divisor))
        return moveaxis(y, 0, first) if first else y, statistics
    axes, wide = tuple(range(x.ndim - 1)), cast(raw_ops.StopGradient(x), WIDER.get(x.dtype, x.dtype))

    def squares(divisor: Any, dtype: DType) -> Tensor:
        halves = run("_HalfDeviations", cast(wide, float64) if dtype == float64 else wide, axes)
        return run("_SumOfSquares", halves, axes, divisor / 4)

    statistics = Statistics(count_along(x, axes), lambda: mean(wide, axis=axes), squares)
    return affine(standardized(x, axes, epsilon), scale, offset), statistics
