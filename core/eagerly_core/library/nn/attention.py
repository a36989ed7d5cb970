"""Attention, on queries, keys and values with the axes [batch, length, heads, size].

`bias` has the axes [batch, heads, queries, keys], any of which may broadcast, and is added to the scores. A query that
may see no key gives zeros. The kernels work on a block of queries at a time, so long inputs' weights are never whole.

`offsets` is the logarithm of each query's total weight. The gradient does not depend on it or on `y`, but is given
both, since they spare some engines' kernels a pass.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.nn import attention_kernels as kernels
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import WIDER, noise
from eagerly_core.ops.formulas import by_formula, fused
from eagerly_core.ops.registry import Node, Op, Reuse, Sample
from eagerly_core.ops.samples import slopes
from eagerly_core.ops.shape_rules import require_broadcast_to, require_rank
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Shape, Spec, compatible, format_shape

_ATTRS = "scale: float = 1; causal: bool = False; T: {float}"
_INPUTS = "q: T, k: T, v: T, bias: T"
_HEADS_FIRST = (0, 2, 1, 3)
# A plan keeps the weights for the gradient if they take at most this, and no more than `q`, `k`, `v` and `y` do.
_MOST_KEPT = 16 << 20


def _scores(f: OpBuilder, q: Any, k: Any, bias: Any, scale: float, causal: bool) -> Any:
    scores = f.BatchMatMulV2(f.Transpose(q * scale, _HEADS_FIRST), f.Transpose(k, _HEADS_FIRST), adj_y=True) + bias
    return f.SelectV2(f.Equal(f.MatrixBandPart(f.OnesLike(scores), -1, 0), 1), scores, -np.inf) if causal else scores


def _weights(f: OpBuilder, scores: Any) -> tuple[Any, Any]:
    largest = f.StopGradient(f.Max(scores, -1, keep_dims=True))
    largest = f.SelectV2(f.IsInf(largest), 0, largest)
    powers = f.Exp(scores - largest)
    totals = f.Sum(powers, -1, keep_dims=True)
    totals = f.SelectV2(f.Equal(totals, 0), 1, totals)
    return powers / totals, f.Log(totals) + largest


def _forward(f: OpBuilder, q: Any, k: Any, v: Any, bias: Any, *, scale: float, causal: bool) -> list[Any]:
    weights, offsets = _weights(f, _scores(f, q, k, bias, scale, causal))
    return [f.Transpose(f.BatchMatMulV2(weights, f.Transpose(v, _HEADS_FIRST)), _HEADS_FIRST), offsets]


def _backward(f: OpBuilder, q: Any, k: Any, v: Any, bias: Any, *given: Any, scale: float, causal: bool) -> list[Any]:
    weights, times = _weights(f, _scores(f, q, k, bias, scale, causal))[0], f.BatchMatMulV2
    q, k, v, dy = (f.Transpose(each, _HEADS_FIRST) for each in (q, k, v, given[-1]))
    dweights = times(dy, v, adj_y=True)
    dscores = (dweights - f.Sum(dweights * weights, -1, keep_dims=True)) * weights * scale
    found = times(dscores, k), times(dscores, q, adj_x=True), times(weights, dy, adj_x=True)
    return [f.Transpose(each, _HEADS_FIRST) for each in found]


def _shapes(q: Spec, k: Spec, v: Spec, bias: Spec) -> list[Shape]:
    (batch, queries, heads, size), keys, values = (require_rank(x, 4, "each of q, k and v") for x in (q, k, v))
    if not compatible(keys, (batch, None, heads, size)) or not compatible(keys[:3], values[:3]):
        found = ", ".join(format_shape(x.shape) for x in (q, k, v))
        raise InvalidArgumentError(
            f"q, k and v must be [batch, length, heads, size] and fit each other, but are {found}"
        )
    if keys[1] == 0:
        raise InvalidArgumentError("there must be at least one key")
    require_broadcast_to(require_rank(bias, 4, "the bias"), (batch, heads, queries, keys[1]))
    return [(batch, queries, heads, values[3]), (batch, heads, queries, 1)]


def _scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    (batch, queries, heads, _), (_, keys, _, _) = ([size or 0 for size in x.shape or (0,) * 4] for x in inputs[:2])
    scores = min(kernels.SCORES_AT_ONCE + keys * kernels.QUERIES_AT_ONCE, batch * heads * keys * queries)
    return scratch.arrays(inputs=1)(inputs, outputs) + 3 * scores * max(inputs[0].dtype.itemsize, 4)


def _by_definition(q: Array, k: Array, v: Array, *, bias: Array, causal: bool) -> list[Any]:
    weights = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / 2 + bias)
    weights = np.tril(weights) if causal else weights
    totals = weights.sum(-1, keepdims=True)
    return [np.einsum("bhij,bjhd->bihd", weights / totals, v), np.log(totals)]


def _samples(backward: bool) -> list[Sample]:
    samples = []
    for causal, bias in ((False, noise(2, 1, 2, 3)), (True, np.zeros((1, 1, 1, 1)))):
        inputs, dy = [noise(2, 2, 1, 2), noise(2, 3, 1, 2), noise(2, 3, 1, 1), bias], noise(2, 2, 1, 1)
        define = functools.partial(_by_definition, bias=bias, causal=causal)
        expect = define(*inputs[:3])
        if backward:
            inputs, expect = [*inputs, *expect, dy], slopes(define, inputs[:3], dy)
        samples.append(Sample(*inputs, scale=0.5, causal=causal, expect=expect))
    return samples


@fused(
    "_Attention",
    f"{_INPUTS} -> y: T, offsets: T",
    _ATTRS,
    _forward,
    shape=_shapes,
    axes="b_h_,b_h_,b_h_,bh__->b_h_,bh__",
    scratch=_scratch,
    samples=lambda: _samples(backward=False),
)
def attention(q: Array, k: Array, v: Array, bias: Array, *, scale: float, causal: bool) -> Any:
    return kernels.forward(q, k, v, bias, scale, causal)


@attention.gradient
def _(f: OpBuilder, node: Node, dy: Any, doffsets: Any) -> Any:
    if doffsets is not None or node.needed[3]:
        return by_formula(attention)(f, node, dy, doffsets)
    return f._AttentionGrad(*node.inputs, *node.outputs, dy, **node.attrs)


def _backward_shapes(q: Spec, k: Spec, v: Spec, bias: Spec, y: Spec, offsets: Spec, dy: Spec) -> list[Shape]:
    result, rows = _shapes(q, k, v, bias)
    if not (compatible(y.shape, result) and compatible(dy.shape, result) and compatible(offsets.shape, rows)):
        raise InvalidArgumentError("y, offsets and dy must have the shapes of the forward op's outputs")
    return [q.shape, k.shape, v.shape]


@fused(
    "_AttentionGrad",
    f"{_INPUTS}, y: T, offsets: T, dy: T -> dq: T, dk: T, dv: T",
    _ATTRS,
    _backward,
    shape=_backward_shapes,
    axes="b_h_,b_h_,b_h_,bh__,b_h_,bh__,b_h_->b_h_,b_h_,b_h_",
    scratch=_scratch,
    samples=lambda: _samples(backward=True),
)
def attention_grad(
    q: Array, k: Array, v: Array, bias: Array, y: Array, offsets: Array, dy: Array, *, scale: float, causal: bool
) -> Any:
    return kernels.backward(q, k, v, bias, dy, scale, causal)


attention_grad.gradient(by_formula(attention_grad))


def _weights_count(q: Any, k: Any) -> int:
    return int(math.prod(q.shape[:3]) * k.shape[1])


def _are_few(q: Any, k: Any, v: Any, bias: Spec) -> bool:
    nbytes = _weights_count(q, k) * q.dtype.itemsize
    return q.dtype not in WIDER and nbytes <= min(_MOST_KEPT, 2 * (q.nbytes + v.nbytes))


def _keeping(q: Array, k: Array, v: Array, bias: Array, *, scale: float, causal: bool) -> list[Array]:
    kept = np.empty(_weights_count(q, k), q.dtype)
    if (results := kernels.forward(q, k, v, bias, scale, causal, kept)) is None:
        kept.fill(np.nan)  # This sends the gradient the long way too.
        results = attention.kernel(q, k, v, bias, scale=scale, causal=causal)
    return [*results, kept]


def _using(q: Array, k: Array, v: Array, bias: Array, y: Array, kept: Array, dy: Array, **attrs: Any) -> Any:
    found = kernels.backward(q, k, v, bias, dy, attrs["scale"], attrs["causal"], kept)
    return found or attention_grad.kernel(q, k, v, bias, y, y, dy, **attrs)


attention_grad.reuse = Reuse(
    attention,
    shared=slice(4),
    pays=_are_few,
    keeping=Op(
        "_AttentionWithWeights",
        Signature(f"{_INPUTS} -> y: T, offsets: T, weights: T", _ATTRS),
        _keeping,
        lambda q, k, v, bias: [*_shapes(q, k, v, bias), (_weights_count(q, k),)],
        scratch=_scratch,
    ),
    using=Op(
        "_AttentionGradFromWeights",
        Signature(f"{_INPUTS}, y: T, weights: T, dy: T -> dq: T, dk: T, dv: T", _ATTRS),
        _using,
        lambda q, k, v, *others: [q.shape, k.shape, v.shape],
        scratch=_scratch,
    ),
    replaced=5,
)
