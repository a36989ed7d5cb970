"""The parts of neural networks. Images have the axes [batch, height, width, channels].

A size, stride, dilation or padding is one integer, or a pair for height and width. "same" padding gives ceil(size /
stride) outputs, and puts an odd row or column of padding at the end, as TensorFlow does. Pooling takes only "valid"
and "same".
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from eagerly import _math as xp
from eagerly import random
from eagerly._math.arguments import ArrayLike, cast, integers, public, require_dtype, run, tensor, tensors
from eagerly._math.statistics import standardized
from eagerly._tensor import Operand, Tensor, raw_ops, unchanged
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import reshape_like, shape_of, size_along, with_shape
from eagerly_core.specs import compatible, format_shape, normalize_axis

__all__ = [
    "avg_pool2d", "conv2d", "cross_entropy", "dropout", "gelu", "layer_norm", "log_softmax", "max_pool2d", "relu",
    "sigmoid", "softmax",
]  # fmt: skip

_Pair: TypeAlias = int | Sequence[int]


@public
def relu(x: ArrayLike, /) -> Tensor:
    """max(x, 0)"""
    return run("Relu", x)


@public
def sigmoid(x: ArrayLike, /) -> Tensor:
    """1 / (1 + exp(-x))"""
    return run("Sigmoid", x)


@public
def gelu(x: ArrayLike, /, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`. `approximate` uses the tanh formula, as GPT-2 does."""
    narrow = _floats(x)
    x = cast(narrow, WIDER.get(narrow.dtype, narrow.dtype))
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits for negative u. The square may be infinite.
        slope = math.sqrt(8 / math.pi)
        share = run("Sigmoid", run("MulNoNan", slope + slope * 0.044715 * xp.square(x), x))
    else:
        share = run("Erfc", x * -math.sqrt(0.5)) * 0.5
    return cast(share * x, narrow.dtype)


@public
def softmax(x: ArrayLike, /, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to one along `axis`. Large values do not overflow, and -inf masks an entry."""
    return _along("Softmax", _floats(x), axis)


@public
def log_softmax(x: ArrayLike, /, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, which stays accurate where that rounds to zero."""
    return _along("LogSoftmax", _floats(x), axis)


@public
def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Tensor:
    """One loss for each example: -log_softmax(logits)[label]. The last axis of `logits` holds the classes.

    `labels` are integers, and one that is out of range is an error.
    """
    logits, labels = _floats(logits), require_dtype(tensor(labels), dtypes.INTEGER, "integer labels")
    if labels.dtype != dtypes.int32:
        labels = cast(labels, dtypes.int64)
    rank = logits.ndim
    if rank not in (2, None):
        if rank == 0 or not compatible(labels.shape, logits.shape[:-1]):
            raise InvalidArgumentError(
                f"logits {format_shape(logits.shape)} must have the shape of the labels, "
                f"{format_shape(labels.shape)}, and one more axis for the classes"
            )
        rows = xp.reshape(logits, (-1, size_along(raw_ops, logits, -1)))
        losses: Tensor = reshape_like(raw_ops, cross_entropy(rows, xp.reshape(labels, (-1,))), labels)
    else:
        losses, _ = raw_ops.SparseSoftmaxCrossEntropyWithLogits(logits, labels)
    return losses


@public
def layer_norm(
    x: ArrayLike, /, scale: Any = None, offset: Any = None, *, axis: int | tuple[int, ...] = -1, epsilon: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset, with the mean and variance taken along `axis`."""
    x = _floats(x)
    if not epsilon >= 0:
        raise InvalidArgumentError(f"epsilon must not be negative, but is {epsilon}")
    y = standardized(x, axis, float(epsilon))
    y = y if scale is None else y * scale
    return y if offset is None else y + offset


@public
def dropout(x: ArrayLike, /, rate: float = 0.5, *, training: bool = True, seed: int | Operand | None = None) -> Tensor:
    """Zeroes each element with the probability `rate`, and scales the rest to keep the mean.

    `seed` is as in `eagerly.random`. Without `training`, the result is `x`.
    """
    x = _floats(x)
    if not isinstance(rate, numbers.Real) or not 0 <= rate < 1:
        raise InvalidArgumentError(f"rate must be a number from 0 up to but not including 1, not {rate!r}")
    if not training or rate == 0:
        return unchanged(x)
    scaled = x * float(1 / (1 - rate))
    drawn = random.uniform(shape_of(raw_ops, scaled), seed=seed, device=scaled.device)
    return xp.where(with_shape(raw_ops, drawn, scaled.shape) >= float(rate), scaled, 0)


@public
def conv2d(
    x: ArrayLike,
    filters: ArrayLike,
    /,
    stride: _Pair = 1,
    padding: str | _Pair = "valid",
    *,
    dilation: _Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Slides `filters`, of the shape [height, width, in channels, out channels], over the images `x`.

    `padding` is "valid" (none), "same" (one output for each stride), or how many zeros to add on each side.
    `groups` splits the channels and the outputs into so many convolutions, and `filters` has one group's in channels.
    """
    x, filters = tensors([x, filters])
    _check_groups(x, filters, groups)
    attrs: dict[str, Any] = {"strides": _per_axis(stride, "stride"), "dilations": _per_axis(dilation, "dilation")}
    if isinstance(padding, str):
        return run("Conv2D", x, filters, padding=_named(padding), **attrs)
    _, rows, columns, _ = _per_axis(padding, "padding", least=0)
    sides = (0, 0, rows, rows, columns, columns, 0, 0)
    return run("Conv2D", x, filters, padding="EXPLICIT", explicit_paddings=sides, **attrs)


def _check_groups(x: Tensor, filters: Tensor, groups: int) -> None:
    """The op takes its groups from the shapes, which would hide a filter that is too narrow by mistake."""
    if not isinstance(groups, numbers.Integral) or groups < 1:
        raise InvalidArgumentError(f"groups must be an integer of at least 1, not {groups!r:.80}")
    images, taps = x.shape, filters.shape
    if images and taps and len(images) == len(taps) == 4 and images[3] and taps[2] and images[3] != taps[2] * groups:
        each = f" in each of {groups} groups" * (groups > 1)
        raise InvalidArgumentError(f"the filter takes {taps[2]} channels{each}, but the images have {images[3]}")


@public
def max_pool2d(x: ArrayLike, /, size: _Pair = 2, stride: _Pair | None = None, padding: str = "valid") -> Tensor:
    """The largest element of each window. `stride` is `size` unless given."""
    return _pool("MaxPool", x, size, stride, padding)


@public
def avg_pool2d(x: ArrayLike, /, size: _Pair = 2, stride: _Pair | None = None, padding: str = "valid") -> Tensor:
    """The mean of each window, not counting padding. `stride` is `size` unless given."""
    return _pool("AvgPool", x, size, stride, padding)


def _pool(op: str, x: ArrayLike, size: _Pair, stride: _Pair | None, padding: str) -> Tensor:
    window = _per_axis(size, "size")
    return run(
        op, x, ksize=window, strides=window if stride is None else _per_axis(stride, "stride"), padding=_named(padding)
    )


def _named(padding: Any) -> str:
    if not isinstance(padding, str) or padding.upper() not in ("VALID", "SAME"):
        raise InvalidArgumentError(f"padding cannot be {padding!r:.80}; use 'valid' or 'same'")
    return padding.upper()


def _per_axis(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    pair = integers(value, name)
    if len(pair) not in (1, 2) or min(pair) < least:
        raise InvalidArgumentError(f"{name} must be one integer of at least {least}, or two, not {value!r:.80}")
    return (1, pair[0], pair[-1], 1)


def _floats(x: ArrayLike) -> Tensor:
    return require_dtype(tensor(x), dtypes.FLOAT, "real floats")


def _along(op: str, x: Tensor, axis: int) -> Tensor:
    """Applies an op that works along the last axis."""
    if axis == -1 or (x.ndim is not None and normalize_axis(axis, x.ndim) == x.ndim - 1):
        return run(op, x)
    return xp.moveaxis(run(op, xp.moveaxis(x, axis, -1)), -1, axis)
