"""Attention and its gradient in NumPy, a block of queries at a time. Each gives None if a step has overflowed."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.library.linalg.matmul import LONGEST_PRODUCT, product, unchecked_product
from eagerly_core.ops.floats import is_moderate, total
from eagerly_core.ops.room import in_parallel

QUERIES_AT_ONCE, SCORES_AT_ONCE = 128, 1 << 16
# A row whose largest score is between these needs no shift to keep its powers in range.
_LOWEST_PEAK, _HIGHEST_PEAK = -10, 60
# With more, a block for each thread would take much memory, and BLAS's own threads do well on it.
_MOST_KEYS_IN_THREADS = 4096
_FUTURE = ~np.tri(QUERIES_AT_ONCE, dtype=bool)


def _for_blocks(work: Callable[..., None], q: Array, k: Array, causal: bool, kept: Array | None) -> None:
    """Calls `work` with each block of queries' index, that of the keys that it sees, and its part of `kept`.

    The arrays have heads first. One thread takes all of a head's blocks, from the last, which sees the most keys.
    """
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    halved = causal and queries >= QUERIES_AT_ONCE // 2  # The first half then skips half the keys.
    rows = math.ceil(queries / max(math.ceil(queries / QUERIES_AT_ONCE), 1 + halved))
    width = max(SCORES_AT_ONCE // (rows * keys), 1)
    items = max(width // heads, 1)

    def run(starts: Iterable[tuple[int, int]]) -> None:
        for item, head in starts:
            used = (item * heads + head) * queries * keys
            for row in range(0, queries, rows)[::-1]:
                own = np.s_[item : item + items, head : head + width, row : row + rows]
                seen = (*own[:2], slice(row + rows if causal else keys))
                shape = (*q[own].shape[:3], k[seen].shape[2])
                work(own, seen, None if kept is None else kept[used : (used := used + math.prod(shape))].reshape(shape))

    starts = list(itertools.product(range(0, batch, items), range(0, heads, width)))
    if keys > _MOST_KEYS_IN_THREADS:
        run(starts)
    else:
        in_parallel(run, starts, multiplies=True)


def _weights(
    q: Array, k: Array, bias: Array, own: Any, seen: Any, out: Any, scale: float, causal: bool
) -> tuple[Array, Array]:
    """One block's weights, and its offsets."""
    scores, largest = product(q[own] * scale, k[seen].mT, out), np.zeros((), q.dtype)
    if bias.size > 1 or bias.item() != 0:
        scores += np.broadcast_to(bias, (*q.shape[:3], k.shape[2]))[own][..., : scores.shape[-1]]
    if causal and (last := scores[..., own[2].start :]).size:
        np.copyto(last, -np.inf, where=_FUTURE[: last.shape[-2], : last.shape[-1]])
    if not (scores[..., 0].min() > _LOWEST_PEAK and scores.max() < _HIGHEST_PEAK):
        largest = scores.max(-1, keepdims=True)
        largest[largest == -np.inf] = 0
        scores -= largest
    totals = _row_sums(np.exp(scores, scores), np.ones(scores.shape[-1], q.dtype))
    totals[totals == 0] = 1
    scores /= totals
    return scores, np.log(totals) + largest


def _row_sums(x: Array, factors: Array) -> Any:
    if x.shape[-1] > LONGEST_PRODUCT:
        return total(x * factors, -1, True).astype(x.dtype)
    return np.vecdot(x, factors)[..., None]


def forward(q: Array, k: Array, v: Array, bias: Array, scale: float, causal: bool, kept: Array | None = None) -> Any:
    """It leaves the weights in `kept`, if that is given: a flat array with room for all of them."""
    if not q.size or not v.size:
        return None
    result = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    q, k, v, y = (each.swapaxes(1, 2) for each in (q, k, v, result))
    offsets = np.empty((*q.shape[:3], 1), q.dtype)

    def work(own: Any, seen: Any, space: Array | None) -> None:
        weights, offsets[own] = _weights(q, k, bias, own, seen, space, scale, causal)
        unchecked_product(weights, v[seen], y[own])

    _for_blocks(work, q, k, causal, kept)
    return [result, offsets] if is_moderate(result) else None


def backward(
    q: Array, k: Array, v: Array, bias: Array, dy: Array, scale: float, causal: bool, kept: Array | None = None
) -> Any:
    if not q.size or not v.size:
        return None
    results = [np.empty(q.shape, q.dtype), np.zeros(k.shape, q.dtype), np.zeros(v.shape, q.dtype)]
    q, k, v, dy, dq, dk, dv = (each.swapaxes(1, 2) for each in (q, k, v, dy, *results))

    def work(own: Any, seen: Any, weights: Array | None) -> None:
        if weights is None:
            weights = _weights(q, k, bias, own, seen, None, scale, causal)[0]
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

    _for_blocks(work, q, k, causal, kept)
    return results if all(map(is_moderate, results)) else None
