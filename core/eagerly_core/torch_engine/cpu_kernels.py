"""The float32 kernels that are faster on a CPU than NumPy's, and as accurate.

GELU is not among them, since torch's kernel loses the digits of negative inputs. Nor is a filter's gradient, for which
torch keeps one running total over all of a batch's positions.
"""

import math
from typing import Any

import torch

from eagerly_core.library.linalg.matmul import LONGEST_PRODUCT
from eagerly_core.ops.registry import Kernel
from eagerly_core.torch_engine import arithmetic, images  # noqa: F401
from eagerly_core.torch_engine.layers import heads_first
from eagerly_core.torch_engine.table import KERNELS, Attrs
from eagerly_core.torch_engine.tensors import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# The backward kernel finds the weights from the rounded offsets, so larger ones would cost it digits.
_LARGEST_OFFSET = 32
# Torch adds terms up in one or a few running totals, which lose digits if there are more.
_LONGEST_SUM = 1024


def _on_short_rows(kernel: Kernel) -> Kernel:
    return lambda attrs, x: kernel(attrs, x) if x.shape[-1] <= _LONGEST_SUM else None


def _operands(*tensors: Tensor) -> list[Tensor]:
    return heads_first(*(x if x.stride(-1) == 1 else x.contiguous() for x in tensors))


def _options(attrs: Attrs, q: Tensor, k: Tensor, bias: Tensor) -> dict[str, Any]:
    mask = None
    if bias.numel() > 1 or bias.item():
        mask = bias.expand(-1, -1, -1, k.shape[1]).contiguous().expand(-1, -1, q.shape[1], -1)
    return {"dropout_p": 0.0, "is_causal": attrs["causal"], "attn_mask": mask, "scale": attrs["scale"]}


def _suits(attrs: Attrs, q: Tensor, v: Tensor) -> bool:
    return bool(q.shape[3] == v.shape[3] and attrs["scale"] > 0)


def _attention(attrs: Attrs, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
    if not _suits(attrs, q, v):
        return None
    y, offsets = _forward(*_operands(q, k, v), **_options(attrs, q, k, bias))
    # Torch gives 0 for a query whose scores are all masked, but also if they are NaN or have overflowed.
    return [*heads_first(y), offsets[..., None]] if offsets.all() else None


def _attention_grad(
    attrs: Attrs, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, y: Tensor, offsets: Tensor, dy: Tensor
) -> Any:
    if not _suits(attrs, q, v) or offsets.abs().max() > _LARGEST_OFFSET:
        return None
    return heads_first(*_backward(*_operands(dy, q, k, v, y), offsets[..., 0], **_options(attrs, q, k, bias)))


def _normalize_grad(attrs: Attrs, dy: Tensor, y: Tensor, spread: Tensor) -> Any:
    return KERNELS["_NormalizeGrad"](attrs, dy, y, spread) if attrs["centred"] and y.shape[-1] <= _LONGEST_SUM else None


def _product(name: str, turned: str) -> Kernel:
    def run(attrs: Attrs, x: Tensor, y: Tensor) -> Any:
        # A plan has its own shortcut for small operands, and must give what ops one by one do.
        suits = x.shape[-2 if attrs[turned] else -1] <= LONGEST_PRODUCT < max(x.numel(), y.numel())
        return KERNELS[name](attrs, x, y) if suits else None

    return run


def _convolve(attrs: Attrs, x: Tensor, w: Tensor) -> Any:
    return KERNELS["Conv2D"](attrs, x, w) if math.prod(w.shape[:3]) <= _LONGEST_SUM else None


def _to_images(attrs: Attrs, sizes: list[int], w: Tensor, dy: Tensor) -> Any:
    terms = w.numel() // sizes[attrs["data_format"].index("C")]
    return KERNELS["Conv2DBackpropInput"](attrs, sizes, w, dy) if terms <= _LONGEST_SUM else None


def _max_pool_grad(attrs: Attrs, x: Tensor, pooled: Tensor, dy: Tensor) -> Any:
    """Torch has other winners for windows of NaN or of minus infinity."""
    return KERNELS["MaxPoolGrad"](attrs, x, pooled, dy) if pooled.sum().isfinite() else None


def _mean_pool_grad(attrs: Attrs, sizes: list[int], dy: Tensor) -> Any:
    """NumPy only has to repeat elements if the windows do not overlap."""
    return KERNELS["AvgPoolGrad"](attrs, sizes, dy) if attrs["ksize"] != attrs["strides"] else None


_AS_THEY_ARE = "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput MaxPool Erf Erfc Softplus"
FASTER: dict[str, Kernel] = {name: KERNELS[name] for name in _AS_THEY_ARE.split()} | {
    "Conv2D": _convolve,
    "Conv2DBackpropInput": _to_images,
    "MaxPoolGrad": _max_pool_grad,
    "AvgPoolGrad": _mean_pool_grad,
    "Softmax": _on_short_rows(KERNELS["Softmax"]),
    "LogSoftmax": _on_short_rows(KERNELS["LogSoftmax"]),
    "_NormalizeGrad": _normalize_grad,
    "_Attention": _attention,
    "_AttentionGrad": _attention_grad,
}
# With several threads torch does the products too: its idle threads spin, and would hold up those of NumPy's BLAS.
WITH_THREADS = FASTER | {
    "MatMul": _product("MatMul", "transpose_a"),
    "BatchMatMulV2": _product("BatchMatMulV2", "adj_x"),
}
