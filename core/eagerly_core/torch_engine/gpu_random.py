"""Random numbers that are drawn on a GPU. Seeded ones are those of `philox.py`, bit for bit."""

import math
from typing import Any

import torch

from eagerly_core import philox
from eagerly_core.library.statistics.random import PHILOX
from eagerly_core.torch_engine.gpu_array import GpuArray, GpuMemory
from eagerly_core.torch_engine.table import Attrs, array_kernel, elementwise
from eagerly_core.torch_engine.tensors import TORCH_DTYPES, Tensor

_UNIFORM = "StatelessRandomUniformV2"
# The ops that make or take a key, which is a uint64.
KEYED = ("_ReplicaKey", _UNIFORM, "_PhiloxRange")

# Two of the stream's words, as one int64. `at` counts such pairs from the counter, whose halves are `low` and `high`.
_pairs = elementwise("""
template <typename T> T philox_pair(T at, T key, T low, T high) {
    typedef unsigned long long wide;
    wide first = (wide)low + (wide)at / 2, second = (wide)high + (first < (wide)low);
    unsigned int a = first, b = first >> 32, c = second, d = second >> 32, k = key, l = (wide)key >> 32;
    for (int turn = 0; turn < 10; turn++) {
        wide p = 0xD2511F53ull * a, q = 0xCD9E8D57ull * c;
        a = (q >> 32) ^ b ^ k; b = q; c = (p >> 32) ^ d ^ l; d = p;
        k += 0x9E3779B9u; l += 0xBB67AE85u;
    }
    return at % 2 ? (wide)d << 32 | c : (wide)b << 32 | a;
}""")


@array_kernel("_ReplicaKey")
def _replica_key(memory: GpuMemory, attrs: Attrs, seed: GpuArray) -> list[Tensor]:
    low = seed.tensor()
    at = torch.arange(2, device=memory.device)
    mixed = _pairs(at, low.new_full((), philox.SEEDING_KEY), low, low.new_full((), attrs["replica"]))
    return [mixed[:1].view(torch.uint64), (mixed * at).view(torch.uint64)]


@array_kernel(_UNIFORM, "_PhiloxRange")
def _uniform(memory: GpuMemory, attrs: Attrs, shape: list[int], key: GpuArray, counter: GpuArray, *rest: Any) -> Tensor:
    if attrs.get("of", _UNIFORM) != _UNIFORM or rest[0].load() != PHILOX or (key.shape, counter.shape) != ((1,), (2,)):
        return None
    dtype, start, count = TORCH_DTYPES[attrs["dtype"]], attrs.get("start", 0), math.prod(shape)
    in_a_pair = 1 if dtype is torch.float64 else 2
    at = torch.arange(start // in_a_pair, -(-(start + count) // in_a_pair), device=memory.device)
    bits = _pairs(at, key.tensor().view(torch.int64), *counter.tensor().view(torch.int64))
    if dtype is torch.float64:
        bits = bits << 32 | (bits >> 32 & 0xFFFFFFFF)
    else:
        bits = bits.view(torch.int32)[start % 2 :][:count]
    step = torch.finfo(dtype).eps
    return (bits & round(1 / step) - 1).to(dtype).mul_(step).view(shape)


def _unseeded(draw: Any) -> Any:
    """Torch's own generator moves on in each replay of a graph."""

    def run(memory: GpuMemory, attrs: Attrs, shape: list[int]) -> Tensor:
        is_seeded = attrs["seed"] or attrs["seed2"]
        return None if is_seeded else draw(shape, dtype=TORCH_DTYPES[attrs["dtype"]], device=memory.device)

    return run


array_kernel("RandomUniform")(_unseeded(torch.rand))
array_kernel("RandomStandardNormal")(_unseeded(torch.randn))
