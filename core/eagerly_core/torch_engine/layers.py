"""Activations, norms, losses and attention."""

import math
from typing import Any

import torch

from eagerly_core.torch_engine.table import Attrs, elementwise, kernel, widened
from eagerly_core.torch_engine.tensors import Tensor

# Torch's own GELU adds 1 to `erf`, which loses the digits of a negative input. The numbers are the root of 1/2, of
# 1/(2 pi) and of 8/pi, and the last times 0.044715 and three times that.
_SHARE = "T(0.5) * erfc(x * T(-0.7071067811865476))"
_LOGIT = "T logit = (x * x * T(0.07135481627260025) + T(1.5957691216057308)) * x;"
_CLAMP = "x = x < T(-40) ? T(-40) : T(40) < x ? T(40) : x;"  # The slope is constant beyond, and powers stay finite.
_GELU = {
    False: elementwise(f"template <typename T> T exact_gelu(T x) {{ return {_SHARE} * x; }}"),
    True: elementwise(f"template <typename T> T tanh_gelu(T x) {{ {_LOGIT} return x / (1 + exp(-logit)); }}"),
}
_GELU_GRAD = {
    False: elementwise(f"""template <typename T> T exact_gelu_grad(T dy, T x) {{
        {_CLAMP} return ({_SHARE} + x * exp(x * x * T(-0.5)) * T(0.3989422804014327)) * dy;
    }}"""),
    True: elementwise(f"""template <typename T> T tanh_gelu_grad(T dy, T x) {{
        {_CLAMP} {_LOGIT} T steepness = (x * x * T(0.21406444881780076) + T(1.5957691216057308)) * x;
        return (steepness / (1 + exp(logit)) + 1) / (1 + exp(-logit)) * dy;
    }}"""),
}
kernel("_Gelu")(lambda attrs, x: _GELU[attrs["approximate"]](x))
kernel("_GeluGrad")(lambda attrs, dy, x: _GELU_GRAD[attrs["approximate"]](dy, x))


@kernel("_Normalize")
@widened
def _normalize(attrs: Attrs, x: Tensor) -> list[Tensor] | None:
    if not x.numel():
        return None
    if attrs["centred"]:  # Torch's kernel takes the mean away once, and here takes away the rounding of ours.
        y, _, inverse = torch.native_layer_norm(x - x.mean(-1, True), x.shape[-1:], None, None, attrs["epsilon"])
        return [y, inverse.reciprocal_()]
    spread = (x * x).mean(-1, True).add_(attrs["epsilon"]).sqrt_()
    return [x / spread, spread]


@kernel("_NormalizeGrad")
@widened
def _normalize_grad(attrs: Attrs, dy: Tensor, y: Tensor, spread: Tensor) -> Tensor:
    if not attrs["centred"] or not y.numel():
        return torch.addcmul(dy, y, (dy * y).mean(-1, True), value=-1).div_(spread)
    # `y` stands as an input whose mean is 0 and whose spread is 1.
    rows = (*y.shape[:-1], 1)
    given = dy.contiguous(), y.contiguous(), y.shape[-1:], y.new_zeros(rows), y.new_ones(rows)
    return torch.ops.aten.native_layer_norm_backward(*given, None, None, [True, False, False])[0].div_(spread)


@kernel("_Moments")
def _moments(attrs: Attrs, x: Tensor) -> Tensor | None:
    if not x.numel():
        return None
    variance, mean = torch.var_mean(x.double(), 0, correction=0)
    rest = torch.zeros_like(mean)
    if x.dtype == torch.float64:  # Only then does the mean's rounding matter.
        variance, rest = torch.var_mean(x - mean, 0, correction=0)
    return torch.stack([mean, rest, variance, (variance + attrs["epsilon"]).sqrt_()])


def _centred(x: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """The deviations from a rounded mean, in 32 bits or more, and what that mean misses."""
    rough = moments[0].to(torch.promote_types(x.dtype, torch.float32))
    return x - rough, moments[0] - rough + moments[1]


@kernel("_Rescale")
def _rescale(attrs: Attrs, x: Tensor, scale: Tensor, offset: Tensor, moments: Tensor) -> Tensor:
    (centred, rest), factor = _centred(x, moments), scale / moments[3]
    return torch.addcmul((offset - rest * factor).to(centred.dtype), centred, factor.to(centred.dtype)).to(x.dtype)


@kernel("_BatchNorm")
def _batch_norm(attrs: Attrs, x: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor] | None:
    moments = _moments(attrs, x)
    return None if moments is None else [_rescale(attrs, x, scale, offset, moments), moments]


@kernel("_BatchNormSums")
def _batch_norm_sums(attrs: Attrs, dy: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    centred, rest = _centred(x, moments)
    flat = dy.sum(0, dtype=centred.dtype).double()
    tilt = centred.div_(moments[3].to(centred.dtype)).mul_(dy).sum(0)
    return torch.stack([tilt - rest / moments[3] * flat, flat])


@kernel("_BatchNormGrad")
def _batch_norm_grad(attrs: Attrs, dy: Tensor, x: Tensor, scale: Tensor, moments: Tensor, means: Tensor) -> Tensor:
    (centred, rest), slope = _centred(x, moments), means[0] / moments[3]
    slope, shift, factor = torch.stack([slope, means[1] - rest * slope, scale / moments[3]]).to(centred.dtype)
    return (dy - shift).addcmul_(centred, slope, value=-1).mul_(factor).to(x.dtype)


kernel("Softmax")(lambda attrs, x: x.softmax(-1))
kernel("LogSoftmax")(lambda attrs, x: x.log_softmax(-1))


@widened
def cross_entropy(attrs: Attrs, logits: Tensor, labels: Tensor) -> Any:
    """The labels must have been checked."""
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


@widened
def attention(attrs: Attrs, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> list[Tensor]:
    q, k, v = heads_first(q, k, v)
    weights, offsets = _weights(attrs, q, k, bias)
    return [*heads_first(weights @ v), offsets]


@widened
def attention_grad(attrs: Attrs, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dy: Tensor) -> list[Tensor]:
    q, k, v, dy = heads_first(q, k, v, dy)
    weights, _ = _weights(attrs, q, k, bias)
    dscores = (dy * attrs["scale"]) @ v.mT
    dscores.sub_((dscores * weights).sum(-1, True)).mul_(weights)
    return heads_first(dscores @ k, dscores.mT @ q, weights.mT @ dy)
