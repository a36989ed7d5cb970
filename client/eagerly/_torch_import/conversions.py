"""PyTorch's dtypes and tensors as NumPy's, and back."""

from typing import Any

import numpy as np
import torch

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import UnimplementedError


def dtype_of(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        return dtypes.bfloat16
    try:
        return dtypes.as_dtype(torch.empty(0, dtype=dtype).numpy().dtype)
    except TypeError:
        raise UnimplementedError(f"eagerly has no dtype for {dtype}") from None


def to_array(tensor: Any) -> Array:
    """It shares the memory of a tensor that is on the CPU."""
    dtype = dtype_of(tensor.dtype)
    array: Array = (tensor.detach().view(torch.int16) if dtype == dtypes.bfloat16 else tensor).numpy(force=True)
    return array.view(dtype)


def to_torch(array: Array) -> Any:
    if array.dtype == dtypes.bfloat16:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))
