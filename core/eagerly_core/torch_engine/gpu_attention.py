"""Attention by torch's memory-efficient kernel, which never holds all the weights. Other cases use the formula."""

import math
from typing import Any

import torch
from torch.nn import functional

from eagerly_core.torch_engine.gpu_array import GpuArray, GpuMemory
from eagerly_core.torch_engine.layers import attention, attention_grad, heads_first
from eagerly_core.torch_engine.table import Attrs, array_kernel
from eagerly_core.torch_engine.tensors import Tensor

_forward = torch.ops.aten._scaled_dot_product_efficient_attention
_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward
_ALIGNED = 4  # The kernel reads 16 bytes at a time.
_BIAS_ALIGNED, _OFFSETS_ALIGNED = 16, 32
_MOST_BLOCKS = 65535  # Along the axes of its grid for the batch and the heads.


def _suits(attrs: Attrs, q: Tensor, v: Tensor) -> bool:
    is_aligned = not (q.shape[3] % _ALIGNED or v.shape[3] % _ALIGNED)
    fits = q.numel() and v.numel() and max(q.shape[0], q.shape[2]) <= _MOST_BLOCKS
    return bool(q.dtype is torch.float32 and attrs["scale"] > 0 and is_aligned and fits)


def _aligned(x: Tensor, densely: bool = False) -> Tensor:
    *strides, last = x.stride()
    is_fine = last == 1 and not any(each % _ALIGNED for each in (x.storage_offset(), *strides))
    return x if is_fine and (x.is_contiguous() or not densely) else x.clone(memory_format=torch.contiguous_format)


def _is_zero(bias: GpuArray) -> bool:
    return math.prod(bias.shape) == 1 and not bias.load().any()


def _shifted(attrs: Attrs, q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The bias less each query's largest, and those. The offsets would otherwise lose their digits beside -1e9."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    bias = bias.expand(-1, -1, -1, keys)
    if attrs["causal"]:
        bias = bias.masked_fill(q.new_ones((queries, keys), dtype=torch.bool).triu_(1), -math.inf)
    largest = bias.amax(-1, True)
    largest.masked_fill_(largest == -math.inf, 0)
    padded = q.new_empty((*bias.shape[:3], keys + -keys % _BIAS_ALIGNED))[..., :keys].copy_(bias).sub_(largest)
    return padded.expand(batch, heads, queries, keys), largest


@array_kernel("_Attention")
def _attention(memory: GpuMemory, attrs: Attrs, *inputs: GpuArray) -> Any:
    q, k, v = (each.tensor() for each in inputs[:3])
    if not _suits(attrs, q, v):
        return attention(attrs, q, k, v, inputs[3].tensor())
    bias, largest = (None, None) if _is_zero(inputs[3]) else _shifted(attrs, q, k, inputs[3].tensor())
    operands = heads_first(*map(_aligned, (q, k, v)))
    y, offsets, *_ = _forward(*operands, bias, True, 0.0, attrs["causal"], scale=attrs["scale"])
    offsets = offsets[..., : q.shape[1], None]
    return [*heads_first(y), offsets if largest is None else offsets + largest]


@array_kernel("_AttentionGrad")
def _attention_grad(memory: GpuMemory, attrs: Attrs, *inputs: GpuArray) -> Any:
    q, k, v, y, offsets, dy = (each.tensor() for each in (*inputs[:3], *inputs[4:]))
    if not _suits(attrs, q, v):
        return attention_grad(attrs, q, k, v, inputs[3].tensor(), dy)
    operands, causal, scale = heads_first(*map(_aligned, (q, k, v))), attrs["causal"], attrs["scale"]
    if _is_zero(inputs[3]):
        bias, offsets = None, functional.pad(offsets[..., 0], (0, -q.shape[1] % _OFFSETS_ALIGNED), value=math.inf)
    else:  # Those that were given have been rounded together with the shift.
        bias, _ = _shifted(attrs, q, k, inputs[3].tensor())
        offsets = _forward(*operands, bias, True, 0.0, causal, scale=scale)[1]
    dy, y = heads_first(_aligned(dy, densely=True), _aligned(y, densely=True))
    no_seed, wanted = torch.zeros((), dtype=torch.int64), [True, True, True, False]
    found = _backward(dy, *operands, bias, y, offsets.contiguous(), no_seed, no_seed, 0.0, wanted, causal, scale=scale)
    return heads_first(*found[:3])
