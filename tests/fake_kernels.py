"""For the fake GPUs, the kernels that torch has only for CUDA, and those that demand more there than on a CPU."""

import ctypes
import functools
import math
import subprocess
import tempfile

import torch

aten = torch.ops.aten
_C_TYPES = {torch.float32: "float", torch.float64: "double", torch.int64: "long long"}


@functools.cache
def _library(source, name, count, kind):
    call = f"x[{count}][i] = {name}<{kind}>({', '.join(f'x[{at}][i]' for at in range(count))})"
    loop = f'extern "C" void run(long long n, {kind}** x) {{ for (long long i = 0; i < n; i++) {call}; }}'
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-x", "c++", "-O1", "-shared", "-fPIC", "-o", f"{folder}/kernel.so", "-"]
        try:
            subprocess.run(command, input=f"#include <math.h>\n{source}\n{loop}", text=True, check=True, timeout=60)
        except FileNotFoundError:
            raise RuntimeError("there is no compiler") from None
        return ctypes.CDLL(f"{folder}/kernel.so")


def compiled(function):
    """A jiterator's function, from the same source and under the name that torch found in it."""

    def run(*tensors):
        (dtype,) = {x.dtype for x in tensors}
        wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)
        arrays = [x.to(wide).contiguous() for x in torch.broadcast_tensors(*tensors)]
        arrays.append(torch.empty_like(arrays[0]))
        library = _library(function.code_string, function.kernel_name, len(tensors), _C_TYPES[wide])
        pointers = (ctypes.c_void_p * len(arrays))(*[x.data_ptr() for x in arrays])
        library.run(ctypes.c_longlong(arrays[0].numel()), pointers)
        return arrays[-1].to(dtype)

    return run


def _scores(q, k, v, bias, causal, scale):
    for x in (q, k, v) if bias is None else (q, k, v, bias):
        assert x.dtype == torch.float32 and x.numel() and x.stride(3) == 1
        assert not any(each % 4 for each in (x.storage_offset(), *x.stride()[:3])), "it is not aligned"
    assert not q.shape[3] % 4 and not v.shape[3] % 4
    scores = q @ k.mT * scale
    assert bias is None or bias.shape == scores.shape
    scores = scores if bias is None else scores + bias
    return scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf) if causal else scores


def _heads_inside(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _attention(q, k, v, bias, wants_totals, dropout=0.0, causal=False, *, scale):
    assert wants_totals and not dropout
    scores = _scores(q, k, v, bias, causal, scale)
    totals = scores.logsumexp(-1)
    is_blind = totals == -math.inf
    y = scores.softmax(-1).masked_fill(is_blind[..., None], 0) @ v
    padded = torch.nn.functional.pad(totals.masked_fill(is_blind, 0), (0, -q.shape[2] % 32), value=math.inf)
    return _heads_inside(y), padded, torch.tensor(0), torch.tensor(0)


def _attention_grad(dy, q, k, v, bias, y, totals, seed, offset, dropout, wanted, causal=False, *, scale):
    queries = q.shape[2]
    assert totals.shape == (*q.shape[:2], queries + -queries % 32) and totals.is_contiguous()
    assert y.transpose(1, 2).is_contiguous() and not y.storage_offset() % 4 and not dy.storage_offset() % 4
    weights = (_scores(q, k, v, bias, causal, scale) - totals[..., :queries, None]).exp()
    dscores = (dy @ v.mT - (dy * y).sum(-1, True)) * weights * scale
    return *map(_heads_inside, (dscores @ k, dscores.mT @ q, weights.mT @ dy)), None


def _adam(values, grads, firsts, seconds, largest, counts, *, lr, **options):
    for tensors in zip(values, grads, firsts, seconds, strict=True):
        assert all(x.is_contiguous() and (x.dtype, x.shape) == (tensors[0].dtype, tensors[0].shape) for x in tensors)
    assert all(x.dtype == torch.float32 for x in [*counts, *[lr] * torch.is_tensor(lr)])
    aten._fused_adamw_(values, grads, firsts, seconds, largest, counts, lr=lr, **options)


def _mean_pool_grad(dy, x, size, strides, padding, *rest):
    """In some releases, torch's CUDA kernel for channels last forgets the padding."""
    dx = aten.avg_pool2d_backward(dy, x, size, strides, padding, *rest)
    return dx.roll(padding, (2, 3)) if x.stride(1) < x.stride(3) else dx


OWN = {
    aten.avg_pool2d_backward: _mean_pool_grad,
    aten._scaled_dot_product_efficient_attention: _attention,
    aten._scaled_dot_product_efficient_attention_backward: _attention_grad,
    aten._fused_adamw_: _adam,
}
