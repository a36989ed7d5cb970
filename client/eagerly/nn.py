"""The parts of neural networks. Images have the axes [batch, height, width, channels].

A size, stride, dilation or padding is one integer, or a pair for height and width. "same" padding gives ceil(size /
stride) outputs, and puts an odd row or column of padding at the end, as TensorFlow does. Pooling takes only "valid"
and "same".
"""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly import _math as xp
from eagerly import random
from eagerly._distributed.mesh.pieces import Pieces
from eagerly._math.arguments import (
    ArrayLike,
    cast,
    integer,
    integers,
    public,
    rank_of,
    require_dtype,
    run,
    tensor,
    tensors,
)
from eagerly._math.channels import standardized_channels
from eagerly._math.statistics import affine, standardized
from eagerly._runtime import nests
from eagerly._runtime.literals import Constant
from eagerly._runtime.local import LITERALS
from eagerly._tensor import Operand, Tensor, raw_ops, unchanged
from eagerly._variable import Variable
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import reshape_like, shape_of, size_along, with_shape
from eagerly_core.specs import compatible, format_shape, normalize_axis, spec_of

__all__ = [
    "attention", "avg_pool2d", "batch_norm", "cast_floats", "conv1d", "conv2d", "cross_entropy", "dropout", "gelu",
    "layer_norm", "log_softmax", "max_pool2d", "relu", "rms_norm", "sigmoid", "silu", "softmax",
]  # fmt: skip

_Pair: TypeAlias = int | Sequence[int]


def cast_floats(nest: Any, dtype: Any, /) -> Any:
    """The nest, with its floating-point tensors and variables cast. Gradients come back in their own dtypes.

    Called on the weights inside a loss, it computes in `eg.bfloat16` while the weights stay `float32`.
    """
    return nests.map_leaves(
        lambda x: xp.astype(x, dtype) if isinstance(x, Operand) and x.dtype in dtypes.FLOAT else x, nest
    )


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
    return run("_Gelu", _floats(x), approximate=bool(approximate))


@public
def silu(x: ArrayLike, /) -> Tensor:
    """x * sigmoid(x)"""
    narrow = _floats(x)
    x = cast(narrow, WIDER.get(narrow.dtype, narrow.dtype))
    return cast(x * sigmoid(x), narrow.dtype)


@public
def softmax(x: ArrayLike, /, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to one along `axis`. Large values do not overflow, and -inf masks an entry."""
    return _along("Softmax", _floats(x), axis)


@public
def log_softmax(x: ArrayLike, /, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, which stays accurate where that rounds to zero."""
    return _along("LogSoftmax", _floats(x), axis)


@public
def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, ignore_index: int | None = None, label_smoothing: float = 0.0
) -> Tensor:
    """One loss for each example: -log_softmax(logits)[label]. The last axis of `logits` holds the classes.

    `labels` are integers, and one that is out of range is an error. The loss is zero where the label is `ignore_index`.
    `label_smoothing` is the share of the target that is spread evenly over all classes.
    """
    logits, labels = _floats(logits), require_dtype(tensor(labels), dtypes.INTEGER, "integer labels")
    if labels.dtype != dtypes.int32:
        labels = cast(labels, dtypes.int64)
    if not 0 <= label_smoothing <= 1:
        raise InvalidArgumentError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    if ignore_index is not None:
        counts = labels != integer(ignore_index, "ignore_index")
        return xp.where(counts, cross_entropy(logits, labels * counts, label_smoothing=label_smoothing), 0)
    if label_smoothing:
        return (1 - label_smoothing) * cross_entropy(logits, labels) - label_smoothing * xp.mean(
            log_softmax(logits), axis=-1
        )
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
    x, epsilon = _floats(x), _epsilon(epsilon)
    is_last = axis == -1 or (x.ndim and integers(axis, "an axis") in ((-1,), (x.ndim - 1,)))
    return affine(_normalized(x, epsilon, centred=True) if is_last else standardized(x, axis, epsilon), scale, offset)


@public
def rms_norm(x: ArrayLike, /, scale: Any = None, *, epsilon: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x ** 2) + epsilon) * scale, with the mean taken along the last axis."""
    return affine(_normalized(_floats(x), _epsilon(epsilon), centred=False), scale, None)


@public
def batch_norm(
    x: ArrayLike,
    /,
    scale: Any = None,
    offset: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    training: bool = True,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardizes each channel, which is the last axis, and then applies `scale` and `offset`.

    In `training` it uses the batch's own statistics, which on a mesh are those of the whole batch, and moves the
    variables `mean` and `variance`, if given, that share of `momentum` towards them. Otherwise it uses those two.
    An empty batch leaves them as they are. `variance` is unbiased, so it refuses a batch of one value for each channel.
    """
    x, epsilon = _floats(x), _epsilon(epsilon)
    if not training:
        if mean is None or variance is None:
            raise InvalidArgumentError("without training, it needs mean and variance")
        return affine(cast((x - mean) / xp.sqrt(variance + epsilon), x.dtype), scale, offset)
    if rank_of(x) < 2:
        raise InvalidArgumentError(f"needs a batch axis and a channel axis, but the input is {x._spec}")
    if not all(kept is None or isinstance(kept, Variable) for kept in (mean, variance)):
        raise InvalidArgumentError("in training, mean and variance are updated, so they must be variables")
    y, statistics = standardized_channels(x, scale, offset, epsilon)
    for kept, new in zip((mean, variance), statistics.running(mean, variance, momentum), strict=True):
        if new is not kept:
            kept.assign(new)
    return y


def _epsilon(given: float) -> float:
    if not given >= 0:
        raise InvalidArgumentError(f"epsilon must not be negative, but is {given}")
    return float(given)


def _normalized(x: Tensor, epsilon: float, centred: bool) -> Tensor:
    wide = cast(x, WIDER.get(x.dtype, x.dtype))  # The gradient reads the result, and needs more than 16 bits of it.
    return cast(raw_ops._Normalize(wide, centred=centred, epsilon=epsilon)[0], x.dtype)


@public
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, /, *, mask: Any = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """softmax(q k * scale) v for each head, on the axes [batch, length, heads, size]. `k` and `v` may have fewer heads.

    `mask` broadcasts to [batch, heads, queries, keys]. A bool one is True where a query may see a key, and any other
    is added to the scores. With `causal`, query i sees the keys up to i. A query that sees none gives zeros.
    `scale` is 1 / sqrt(size) unless given.
    """
    q, k, v = map(_floats, tensors([q, k, v]))
    if any(x.ndim != 4 or None in x.shape[2:] for x in (q, k, v)):
        raise InvalidArgumentError(
            f"q, k and v must be [batch, length, heads, size], not {q._spec}, {k._spec}, {v._spec}"
        )
    if 0 < k.shape[2] < q.shape[2] and not q.shape[2] % k.shape[2]:
        k, v = (xp.repeat(each, q.shape[2] // k.shape[2], axis=2) for each in (k, v))
    narrow, wide = q.dtype, WIDER.get(q.dtype, q.dtype)
    bias = Tensor(_no_bias(wide)) if mask is None else tensor(mask)
    bias = xp.where(bias, np.zeros((), wide), -math.inf) if bias.dtype == dtypes.bool_ else cast(bias, wide)
    bias = xp.expand_dims(bias, range(4 - bias.ndim)) if rank_of(bias) < 4 else bias
    scale = (q.shape[3] or 1) ** -0.5 if scale is None else float(scale)
    return cast(
        raw_ops._Attention(*(cast(x, wide) for x in (q, k, v)), bias, scale=scale, causal=bool(causal))[0], narrow
    )


@functools.cache
def _no_bias(dtype: dtypes.DType) -> Constant:
    zero = np.zeros((1, 1, 1, 1), dtype)
    return Constant(spec_of(zero), LITERALS, zero)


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
    mesh = scaled._value.backend
    if seed is None and isinstance(mesh, Pieces) and (split := mesh.split_of(scaled)):
        with mesh.unseen():  # Each member draws for the piece that it has, so nothing moves.
            drawn = mesh.joined(mesh.each(lambda _, piece: random.uniform(piece.shape), scaled), split.axis)
    else:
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


@public
def conv1d(
    x: ArrayLike,
    filters: ArrayLike,
    /,
    stride: int = 1,
    padding: str | int = "valid",
    *,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, for `x` of the shape [batch, length, channels] and `filters` of [width, in, out]."""
    x, filters = tensors([x, filters])
    if rank_of(x) != 3 or rank_of(filters) != 3:
        raise InvalidArgumentError(f"the input and the filters need three axes, but are {x._spec} and {filters._spec}")
    sides = padding if isinstance(padding, str) else (0, padding)
    return xp.squeeze(
        conv2d(x[:, None], filters[None], (1, stride), sides, dilation=(1, dilation), groups=groups), axis=1
    )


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
