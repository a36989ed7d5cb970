"""Activations, norms, losses and attention."""

import math
from typing import Any

import torch

from eagerly_core.torch_engine.table import Attrs, kernel, widened
from eagerly_core.torch_engine.tensors import Tensor

_SLOPE, _CUBIC = math.sqrt(8 / math.pi), 0.044715


def _twice_the_share(x: Tensor) -> Tensor:
    """Torch's own GELU adds 1 to `erf`, which loses the digits of a negative input."""
    return (x * -math.sqrt(0.5)).erfc_()


def _logit(x: Tensor) -> Tensor:
    return (x * x).mul_(_SLOPE * _CUBIC).add_(_SLOPE).mul_(x)


@kernel("_Gelu")
@widened
def _gelu(attrs: Attrs, x: Tensor) -> Tensor:
    return (_logit(x).sigmoid_() if attrs["approximate"] else _twice_the_share(x).mul_(0.5)).mul_(x)


@kernel("_GeluGrad")
@widened
def _gelu_grad(attrs: Attrs, dy: Tensor, x: Tensor) -> Tensor:
    x = x.clamp(-40, 40)  # The slope is constant beyond, and powers stay finite.
    if not attrs["approximate"]:
        density = (x * x).mul_(-0.5).exp_()
        return _twice_the_share(x).addcmul_(x, density, value=math.sqrt(2 / math.pi)).mul_(0.5).mul_(dy)
    logit = _logit(x)
    steepness = (x * x).mul_(3 * _SLOPE * _CUBIC).add_(_SLOPE).mul_(x)
    return steepness.mul_((-logit).sigmoid_()).add_(1).mul_(logit.sigmoid_()).mul_(dy)


@kernel("_Normalize")
@widened
def _normalize(attrs: Attrs, x: Tensor) -> list[Tensor]:
    if attrs["centred"]:
        x = x - x.mean(-1, True)
        x -= x.mean(-1, True)  # Takes away the rounding of the first mean.
    spread = (x * x).mean(-1, True).add_(attrs["epsilon"]).sqrt_()
    return [x / spread, spread]


@kernel("_NormalizeGrad")
@widened
def _normalize_grad(attrs: Attrs, dy: Tensor, y: Tensor, spread: Tensor) -> Tensor:
    dx = torch.addcmul(dy, y, (dy * y).mean(-1, True), value=-1)
    return (dx.sub_(dy.mean(-1, True)) if attrs["centred"] else dx).div_(spread)


kernel("Softmax")(lambda attrs, x: x.softmax(-1))
kernel("LogSoftmax")(lambda attrs, x: x.log_softmax(-1))


@kernel("SparseSoftmaxCrossEntropyWithLogits")
@widened
def _cross_entropy(attrs: Attrs, logits: Tensor, labels: Tensor) -> Any:
    if ((labels < 0) | (labels >= logits.shape[1])).any():
        return None
    chosen, shifted = labels.long()[:, None], logits - logits.amax(1, True)
    own = shifted.gather(1, chosen)
    # Each total is taken less one, so that a loss that is tiny beside 1 keeps its digits.
    below = own.expm1()
    excess = shifted.exp_().scatter_(1, chosen, below).sum(1, True)
    return [(excess.log1p() - own)[:, 0], shifted.scatter_(1, chosen, below - excess).div_(excess + 1)]


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """Also its own inverse."""
    return [x.transpose(1, 2) for x in tensors]


def _weights(attrs: Attrs, q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = ((q * attrs["scale"]) @ k.mT).add_(bias)
    if attrs["causal"]:
        scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(1), -math.inf)
    largest = scores.amax(-1, True)
    largest.masked_fill_(largest == -math.inf, 0)
    totals = scores.sub_(largest).exp_().sum(-1, True)
    totals.masked_fill_(totals == 0, 1)
    return scores.div_(totals), totals.log() + largest


@kernel("_Attention")
@widened
def _attention(attrs: Attrs, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> list[Tensor]:
    q, k, v = heads_first(q, k, v)
    weights, offsets = _weights(attrs, q, k, bias)
    return [*heads_first(weights @ v), offsets]


@kernel("_AttentionGrad")
@widened
def _attention_grad(attrs: Attrs, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *given: Tensor) -> list[Tensor]:
    q, k, v, dy = heads_first(q, k, v, given[-1])
    weights, _ = _weights(attrs, q, k, bias)
    dscores = (dy * attrs["scale"]) @ v.mT
    dscores.sub_((dscores * weights).sum(-1, True)).mul_(weights)
    return heads_first(dscores @ k, dscores.mT @ q, weights.mT @ dy)
