"""Linear layers, norms, attention, dropout and losses. Most are kept whole, since eagerly has fused ops for them."""

import math
from typing import Any

from eagerly import _math as xp
from eagerly import nn
from eagerly._math.arguments import cast
from eagerly._math.channels import standardized_channels
from eagerly._math.statistics import affine
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.table import Ints, rule, wide, with_axis
from eagerly_core import dtypes

rule("_softmax")(lambda x, axis, _: xp.reshape(nn.softmax(with_axis(x), axis), x.shape) if x.size else x)
rule("_log_softmax")(lambda x, axis, _: xp.reshape(nn.log_softmax(with_axis(x), axis), x.shape) if x.size else x)


@rule("linear.default")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 1:
        return affine(x @ weight, None, bias)
    rows = raw_ops.MatMul(xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), weight, transpose_b=True)
    return affine(xp.reshape(rows, (*x.shape[:-1], len(weight))), None, bias)


def _merged(x: Tensor, count: int) -> Tensor:
    """With the last `count` axes as one."""
    return x if count == 1 else xp.reshape(x, (*x.shape[:-count], math.prod(x.shape[-count:])))


def _shaped(x: Tensor, shape: Any) -> Tensor:
    return x if x.shape == shape else xp.reshape(x, shape)


def _normalized(x: Tensor, epsilon: float, centred: bool = True) -> Any:
    return raw_ops._Normalize(wide(x), centred=centred, epsilon=float(epsilon))[0]


@rule("layer_norm")
def layer_norm(x: Tensor, shape: Ints, scale: Any, offset: Any, epsilon: float, cudnn: bool = False) -> Tensor:
    return affine(_shaped(_normalized(_merged(x, len(shape)), epsilon), x.shape), scale, offset)


@rule("rms_norm")
def _(x: Tensor, shape: Ints, scale: Any, epsilon: float | None) -> Tensor:
    epsilon = float(xp.finfo(wide(x).dtype).eps) if epsilon is None else epsilon
    return affine(_shaped(_normalized(_merged(x, len(shape)), epsilon, centred=False), x.shape), scale, None)


def _moments(x: Tensor, axes: tuple[int, ...], keep: bool = False) -> tuple[Tensor, Tensor]:
    x = wide(x)
    return xp.mean(x, axis=axes, keepdims=keep), xp.var(x, axis=axes, keepdims=keep)


@rule("native_layer_norm")
def _(x: Tensor, shape: Ints, scale: Any, offset: Any, epsilon: float) -> list[Tensor]:
    mean, variance = _moments(raw_ops.StopGradient(x), tuple(range(-len(shape), 0)), keep=True)
    return [layer_norm(x, shape, scale, offset, epsilon), mean, (variance + epsilon) ** -0.5]


def by_channel(vector: Any, x: Tensor) -> Any:
    """A vector shaped to broadcast along the second axis of `x`."""
    return None if vector is None else xp.reshape(vector, (len(vector), *[1] * (x.ndim - 2)))


def _grouped(x: Tensor, groups: int) -> Tensor:
    return xp.reshape(x, (len(x), groups, math.prod(x.shape[1:]) // groups))


@rule("group_norm")
def group_norm(x: Tensor, groups: int, scale: Any, offset: Any, epsilon: float, cudnn: bool = False) -> Tensor:
    y = xp.reshape(_normalized(_grouped(x, groups), epsilon), x.shape)
    return affine(y, by_channel(scale, x), by_channel(offset, x))


@rule("native_group_norm")
def _(x: Tensor, scale: Any, offset: Any, batch: int, channels: int, area: int, groups: int, epsilon: float) -> Any:
    mean, variance = _moments(_grouped(x, groups), (2,))
    return [group_norm(x, groups, scale, offset, epsilon), mean, (variance + epsilon) ** -0.5]


@rule("_native_batch_norm_legit_functional")
def batch_norm(x: Tensor, scale: Any, offset: Any, mean: Any, variance: Any, *settings: Any) -> list[Any]:
    """The result, the batch's mean and inverse deviation, and the new running mean and variance."""
    training, momentum, epsilon = settings
    if not training:
        factor = affine((wide(variance) + epsilon) ** -0.5, scale, None)
        y = affine(wide(x) - by_channel(mean, x), by_channel(factor, x), by_channel(offset, x))
        return [y, mean[:0], mean[:0], mean, variance]
    scale, offset = (None if each is None else wide(each) for each in (scale, offset))
    y, own = standardized_channels(xp.moveaxis(wide(x), 1, -1), scale, offset, float(epsilon))
    inverse = (own.squares(float(own.count), x.dtype) + epsilon) ** -0.5
    return [xp.moveaxis(y, -1, 1), own.mean(), inverse, *own.running(mean, variance, momentum)]


rule("_native_batch_norm_legit.no_stats")(lambda *given: batch_norm(*given[:3], None, None, *given[3:])[:3])
rule("_native_batch_norm_legit_no_training")(lambda *given: batch_norm(*given[:5], False, *given[5:])[:3])


def _dropout(x: Tensor, rate: float) -> Tensor:
    return x * 0 if rate == 1 else nn.dropout(x, rate)


@rule("native_dropout")
def _(x: Tensor, rate: float, training: bool | None) -> list[Tensor]:
    factors = _dropout(xp.ones_like(x), 0 if training is False else rate)
    return [x * factors, factors != 0]


def dropout_without_mask(x: Tensor, rate: float, training: bool | None) -> list[Tensor | None]:
    return [_dropout(x, 0 if training is False else rate), None]


@rule("scaled_dot_product_attention")
def _(q: Tensor, k: Tensor, v: Tensor, mask: Any, rate: float, causal: bool, scale: Any, grouped: bool) -> Tensor:
    if (
        not rate
        and q.ndim == k.ndim == v.ndim == 4
        and len(q) == len(k) == len(v)
        and k.size
        and q.shape[1] >= k.shape[1] == v.shape[1]
    ):
        q, k, v = (xp.permute_dims(x, (0, 2, 1, 3)) for x in (q, k, v))
        return xp.permute_dims(nn.attention(q, k, v, mask=mask, causal=causal, scale=scale), (0, 2, 1, 3))
    if grouped:
        k, v = (xp.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = (wide(q) * (q.shape[-1] ** -0.5 if scale is None else scale)) @ wide(k).mT
    if causal:
        mask = xp.tril(xp.ones(scores.shape[-2:], dtype=dtypes.bool_, device=scores.device))
    if mask is None:
        return xp.matmul(_dropout(nn.softmax(scores), rate), v)
    bias = cast(xp.where(mask, 0.0, -math.inf) if mask.dtype == dtypes.bool_ else mask, scores.dtype)
    sees = xp.any(bias != -math.inf, axis=-1, keepdims=True)  # A query that sees no key gives zeros.
    return xp.where(sees, _dropout(nn.softmax(scores + xp.where(sees, bias, 0)), rate) @ v, 0)


@rule("cross_entropy_loss")
def _(logits: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float) -> Any:
    """The reductions are none, mean and sum. The target is classes, or their probabilities."""
    axis = min(logits.ndim - 1, 1)
    logits, classes = xp.moveaxis(wide(logits), axis, -1), logits.shape[axis]
    count: Any = math.prod(logits.shape[:-1])
    if target.dtype in dtypes.FLOAT:
        shares = xp.moveaxis(target, axis, -1) * (1 - smoothing) + smoothing / classes
        losses = -xp.sum(affine(nn.log_softmax(logits) * shares, weight, None), axis=-1)
    else:
        counted = target != ignored
        shares = cast(counted, logits.dtype) if weight is None else xp.take(weight, target * counted) * counted
        losses, count = nn.cross_entropy(logits, target, ignore_index=ignored), xp.sum(shares)
        losses = losses if weight is None else losses * shares
        if smoothing:
            spread = xp.mean(affine(nn.log_softmax(logits), weight, None), axis=-1)
            losses = (1 - smoothing) * losses - smoothing * xp.where(counted, spread, 0)
    return losses if reduction == 0 else xp.sum(losses) / count if reduction == 1 else xp.sum(losses)
