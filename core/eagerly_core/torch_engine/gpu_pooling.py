"""Max pooling with padding that torch lacks, such as the uneven one at the start of a ResNet."""

import math

from torch.nn import functional

from eagerly_core.library.nn.windows import Windows, spatial
from eagerly_core.torch_engine.gpu_array import GpuArray, GpuMemory
from eagerly_core.torch_engine.table import KERNELS, Attrs, array_kernel
from eagerly_core.torch_engine.tensors import Tensor


def _margins(attrs: Attrs, x: Tensor) -> list[int]:
    """As `pad` takes them, from the last axis back."""
    sides = Windows(tuple(x.shape), spatial(attrs, "ksize"), attrs).paddings
    return [0, 0] * (attrs["data_format"] == "NHWC") + [side for pair in reversed(sides) for side in pair]


def _padded(name: str, attrs: Attrs, x: Tensor, *rest: Tensor) -> Tensor:
    return KERNELS[name]({**attrs, "padding": "VALID"}, functional.pad(x, _margins(attrs, x), value=-math.inf), *rest)


@array_kernel("MaxPool")
def _max_pool(memory: GpuMemory, attrs: Attrs, x: GpuArray) -> Tensor:
    y = KERNELS["MaxPool"](attrs, x.tensor())
    return _padded("MaxPool", attrs, x.tensor()) if y is None else y


@array_kernel("MaxPoolGrad")
def _max_pool_grad(memory: GpuMemory, attrs: Attrs, *inputs: GpuArray) -> Tensor:
    x, *rest = (each.tensor() for each in inputs)
    if (dx := KERNELS["MaxPoolGrad"](attrs, x, *rest)) is not None:
        return dx
    return functional.pad(_padded("MaxPoolGrad", attrs, x, *rest), [-each for each in _margins(attrs, x)])
