"""Attention, on queries, keys and values with the axes [batch, length, heads, size].

`bias` has the axes [batch, heads, queries, keys], any of which may broadcast, and is added to the scores. A query that
may see no key gives zeros. The kernels work on a block of queries at a time, so the weights are never whole.

`offsets` is the logarithm of each query's total weight. The gradient does not depend on it or on `y`, but is given
both, since they spare some engines' kernels a pass.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.linalg.matmul import LONGEST_PRODUCT, product, unchecked_product
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import is_moderate, noise, total
from eagerly_core.ops.formulas import by_formula, fused
from eagerly_core.ops.registry import Node, Sample
from eagerly_core.ops.shape_rules import require_broadcast_to, require_rank
from eagerly_core.specs import Shape, Spec, compatible, format_shape

_ATTRS = "scale: float = 1; causal: bool = False; T: {float}"
_INPUTS = "q: T, k: T, v: T, bias: T"
_HEADS_FIRST = (0, 2, 1, 3)
_QUERIES_AT_ONCE, _SCORES_AT_ONCE = 128, 1 << 16
# A row whose largest score is between these needs no shift to keep its powers in range.
_LOWEST_PEAK, _HIGHEST_PEAK = -10, 60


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


def _blocks(q: Array, k: Array, bias: Array, scale: float, causal: bool) -> Iterator[tuple[Any, ...]]:
    """For each block of queries: its index, that of the keys that it sees, and its weights and offsets.

    The arrays have heads first. A head's last queries come first, since they see the most keys.
    """
    batch, heads, queries, keys = shape = (*q.shape[:3], k.shape[2])
    halved = causal and queries >= _QUERIES_AT_ONCE // 2  # The first half then skips half the keys.
    rows = math.ceil(queries / max(math.ceil(queries / _QUERIES_AT_ONCE), 1 + halved))
    width = max(_SCORES_AT_ONCE // (rows * keys), 1)
    items, has_bias = max(width // heads, 1), bias.size > 1 or bias.item() != 0
    future, ones = ~np.tri(rows, dtype=bool), np.ones(keys, q.dtype)
    for item, head, row in itertools.product(
        range(0, batch, items), range(0, heads, width), range(0, queries, rows)[::-1]
    ):
        own = np.s_[item : item + items, head : head + width, row : row + rows]
        seen = (*own[:2], slice(row + rows if causal else keys))
        scores, largest = product(q[own] * scale, k[seen].mT), 0
        if has_bias:
            scores += np.broadcast_to(bias, shape)[own][..., : scores.shape[-1]]
        if causal and (last := scores[..., row:]).size:
            np.copyto(last, -np.inf, where=future[: last.shape[-2], : last.shape[-1]])
        if not (scores[..., 0].min() > _LOWEST_PEAK and scores.max() < _HIGHEST_PEAK):
            largest = scores.max(-1, keepdims=True)
            largest[largest == -np.inf] = 0
            scores -= largest
        totals = _row_sums(np.exp(scores, scores), ones[: scores.shape[-1]])
        totals[totals == 0] = 1
        scores /= totals
        yield own, seen, scores, np.log(totals) + largest


def _row_sums(x: Array, factors: Array) -> Any:
    if x.shape[-1] > LONGEST_PRODUCT:
        return total(x * factors, -1, True).astype(x.dtype)
    return np.vecdot(x, factors)[..., None]


def _scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    (batch, queries, heads, _), (_, keys, _, _) = ([size or 0 for size in x.shape or (0,) * 4] for x in inputs[:2])
    scores = min(_SCORES_AT_ONCE + keys * _QUERIES_AT_ONCE, batch * heads * keys * queries)
    return scratch.arrays(inputs=1)(inputs, outputs) + 3 * scores * max(inputs[0].dtype.itemsize, 4)


def _by_definition(inputs: Sequence[Any], causal: bool) -> list[Any]:
    q, k, v, bias = inputs
    weights = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / 2 + bias)
    weights = np.tril(weights) if causal else weights
    totals = weights.sum(-1, keepdims=True)
    return [np.einsum("bhij,bjhd->bihd", weights / totals, v), np.log(totals)]


def _samples(backward: bool) -> list[Sample]:
    samples = []
    for causal, bias in ((False, noise(2, 1, 2, 3)), (True, np.zeros((1, 1, 1, 1)))):
        inputs, dy = [noise(2, 2, 1, 2), noise(2, 3, 1, 2), noise(2, 3, 1, 1), bias], noise(2, 2, 1, 1)
        expect = _by_definition(inputs, causal)

        def slope(at: int, index: Any, inputs: Any = inputs, dy: Any = dy, causal: bool = causal) -> Any:
            """By a step along the imaginary axis, which loses no digits."""
            moved = [x.astype(complex) for x in inputs]
            moved[at][index] += 1e-20j
            return (_by_definition(moved, causal)[0] * dy).sum().imag / 1e-20

        if backward:
            slopes = [
                np.reshape([slope(at, i) for i in np.ndindex(x.shape)], x.shape) for at, x in enumerate(inputs[:3])
            ]
            inputs, expect = [*inputs, *expect, dy], slopes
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
    if not q.size or not v.size:
        return None
    result = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    q, k, v, y = (each.swapaxes(1, 2) for each in (q, k, v, result))
    offsets = np.empty((*q.shape[:3], 1), q.dtype)
    for own, seen, weights, logarithms in _blocks(q, k, bias, scale, causal):
        unchecked_product(weights, v[seen], y[own])
        offsets[own] = logarithms
    return [result, offsets] if is_moderate(result) else None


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
    if not q.size or not v.size:
        return None
    results = [np.empty(q.shape, q.dtype), np.zeros(k.shape, q.dtype), np.zeros(v.shape, q.dtype)]
    q, k, v, dy, dq, dk, dv = (each.swapaxes(1, 2) for each in (q, k, v, dy, *results))
    for own, seen, weights, _ in _blocks(q, k, bias, scale, causal):
        dscores = (dy[own] * scale) @ v[seen].mT
        for _ in range(2):  # The second pass takes away the rounding of the first, which may be all that is left.
            dscores -= _row_sums(dscores, weights)
        dscores *= weights
        unchecked_product(dscores, k[seen], dq[own])
        for a, b, out in ((weights.mT, dy[own], dv[seen]), (dscores.mT, q[own], dk[seen])):
            if own[2].stop >= q.shape[2]:
                unchecked_product(a, b, out)
            else:
                out += unchecked_product(a, b)
    return results if all(map(is_moderate, results)) else None


attention_grad.gradient(by_formula(attention_grad))
