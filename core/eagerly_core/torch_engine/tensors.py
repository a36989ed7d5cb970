"""NumPy's arrays as torch's tensors and back, over the same memory."""

import warnings
from typing import Any, TypeAlias

import numpy as np
import torch

from eagerly_core import dtypes
from eagerly_core.dtypes import Array

Tensor: TypeAlias = Any

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

# No kernel writes to its inputs.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", UserWarning)


def as_tensor(value: Any) -> Tensor:
    array = np.asarray(value)
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> Array:
    is_foreign = tensor.dtype == torch.bfloat16
    array: Array = tensor.view(torch.int16).numpy().view(dtypes.bfloat16) if is_foreign else tensor.numpy()
    return array
