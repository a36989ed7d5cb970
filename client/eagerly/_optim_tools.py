"""What goes around an optimizer's step: clipping, adding up several batches' gradients, and learning rates."""

import math
from collections.abc import Callable
from typing import Any

from eagerly import _math as xp
from eagerly._indexed_slices import IndexedSlices
from eagerly._math.statistics import length
from eagerly._runtime import nests
from eagerly._tensor import Tensor, raw_ops
from eagerly._variable import Variable, separated
from eagerly._views import beside
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.floats import WIDER


def clip_by_global_norm(gradients: Any, limit: float) -> Any:
    """The nest of gradients, scaled down if the norm of them all together is over `limit`. None stays None."""
    if not limit > 0:
        raise InvalidArgumentError(f"the limit must be positive, not {limit}")
    norms = [_norm(each) for each in nests.flatten(gradients) if each is not None]
    if not norms:
        return gradients
    with beside(norms[0]._value):
        factor = limit / xp.maximum(length(xp.stack(norms), None, False), limit)

    def scaled(gradient: Any) -> Any:
        with beside((gradient.values if isinstance(gradient, IndexedSlices) else gradient)._value):
            return gradient * xp.astype(factor, gradient.dtype)

    return nests.map_leaves(lambda each: None if each is None else scaled(each), gradients)


def _norm(gradient: Any) -> Tensor:
    whole = Tensor(gradient._value)  # A sparse gradient may name a row twice.
    with beside(whole._value):
        return xp.astype(
            length(xp.astype(whole, WIDER.get(whole.dtype, whole.dtype), copy=False), None, False), dtypes.float64
        )


class Accumulator:
    """Adds up the gradients of several batches, beside their variables. It works inside `eg.function`."""

    def __init__(self, variables: Any) -> None:
        self._like = separated(variables)
        self.state = {
            "sums": [_zeros_beside(each) for each in nests.flatten(self._like)],
            "count": Variable(0, device=nests.flatten(self._like)[0].device),
        }

    def add(self, gradients: Any) -> None:
        """`gradients` are nested as the variables were."""
        state: Any = self.state
        for total, gradient in zip(state["sums"], nests.flatten(gradients, self._like), strict=True):
            if gradient is not None:
                total.assign_add(gradient if gradient.dtype == total.dtype else xp.astype(gradient, total.dtype))
        state["count"].assign_add(1)

    def take(self) -> Any:
        """The mean of what was added since the last call, to give to an optimizer."""
        state: Any = self.state
        count, means = xp.maximum(state["count"], 1), []
        for total, variable in zip(state["sums"], nests.flatten(self._like), strict=True):
            with beside(total._handle):
                means.append(xp.astype(total / xp.astype(count, total.dtype), variable.dtype, copy=False))
                total.assign(raw_ops.ZerosLike(total))
        state["count"].assign(0)
        return nests.pack(self._like, means)


def _zeros_beside(variable: Variable) -> Variable:
    dtype = WIDER.get(variable.dtype, variable.dtype)
    return Variable(lambda: raw_ops.ZerosLike(variable), dtype=dtype, device=variable.device)


def linear_schedule(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Callable[[int], float]:
    """A learning rate for each step from 0. It rises to `peak` in `warmup` steps, and falls to `end` at `steps`."""
    return _schedule(lambda done: 1 - done, peak, steps, warmup, end)


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Callable[[int], float]:
    """As `linear_schedule`, but it falls along half a cosine wave."""
    return _schedule(lambda done: (1 + math.cos(math.pi * done)) / 2, peak, steps, warmup, end)


def _schedule(
    left: Callable[[float], float], peak: float, steps: int, warmup: int, end: float
) -> Callable[[int], float]:
    if not 0 <= warmup < steps:
        raise InvalidArgumentError(f"warmup must be from 0 to fewer than the {steps} steps, not {warmup}")

    def rate(step: int) -> float:
        if (step := int(step)) < warmup:
            return peak * (step + 1) / warmup
        return end + (peak - end) * left(min((step - warmup) / (steps - warmup), 1))

    return rate
