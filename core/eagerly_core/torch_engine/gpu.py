"""The engine of one GPU. Its kernels and copies all go to that GPU's default stream, so they run in order."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.base import Engine, Kernel
from eagerly_core.timeline import Label, describe
from eagerly_core.torch_engine import arithmetic, arranging, images, layers  # noqa: F401
from eagerly_core.torch_engine.gpu_array import FEW, GpuArray, GpuMemory
from eagerly_core.torch_engine.gpu_variables import VARIABLE_KERNELS
from eagerly_core.torch_engine.table import KERNELS, static_inputs
from eagerly_core.torch_engine.tensors import TORCH_DTYPES
from eagerly_core.variables import VariableHandle


class GpuEngine(Engine):
    """Its arrays are `GpuArray`s, or NumPy's for constants and for the dtypes that torch lacks."""

    uses_host_memory = False

    def __init__(self, device: Any) -> None:
        self.memory = GpuMemory(device)
        self._is_used = False
        # Torch would otherwise round float32 to 10 bits in convolutions, and add 16-bit products in 16 bits.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def from_host(self, array: Array) -> Any:
        if array.dtype not in TORCH_DTYPES:
            return array
        own = GpuArray(self.memory, None, np.asarray(array))
        if array.size > FEW:
            self.memory.with_room(own.tensor)
        return own

    def to_host(self, array: Any) -> Array:
        return array.load() if type(array) is GpuArray else array

    def synchronize(self) -> None:
        # Waiting for an unused GPU would start CUDA on it, which takes some of its memory.
        if self._is_used and self.memory.device.type == "cuda":
            torch.cuda.synchronize(self.memory.device)

    def bind(self, op: Any, attrs: Mapping[str, Any], runtime: Any) -> Kernel:
        self._is_used = True
        on_host = super().bind(op, attrs, runtime)
        if op.any_engine:
            return on_host
        if op.shape_only and op.name not in KERNELS:
            return lambda *inputs: on_host(*map(_hollow, inputs))
        on_gpu, trip = self._kernel(op, attrs), Label("copy", f"{op.name} on the host")

        def run(*inputs: Any) -> Any:
            if on_gpu is not None and all(map(_suits, inputs)):
                result = self.memory.with_room(lambda: on_gpu(*map(self._own, inputs)))
                if result is not None:
                    return result
            timeline = runtime.timeline
            return on_host(*inputs) if timeline is None else timeline.run(trip, describe(inputs), (), on_host, *inputs)

        return run

    def _own(self, value: Any) -> Any:
        return GpuArray(self.memory, None, np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value

    def _kernel(self, op: Any, attrs: Mapping[str, Any]) -> Kernel | None:
        if op.name in VARIABLE_KERNELS:
            return functools.partial(VARIABLE_KERNELS[op.name], self.memory, attrs)
        if (kernel := KERNELS.get(op.name)) is None:
            return None
        statics, own = static_inputs(op, attrs), functools.partial(GpuArray, self.memory)

        def run(*inputs: GpuArray) -> Any:
            given = [x.load().tolist() if static else x.tensor() for x, static in zip(inputs, statics, strict=True)]
            try:
                result = kernel(attrs, *given)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError):
                return None  # Torch lacks the case, or it is a mistake, for which NumPy's kernel has our own error.
            if result is None:
                return None
            return own(result) if op.signature.has_one_output else list(map(own, result))

        return run


def _suits(value: Any) -> bool:
    """A stand-in for a variable keeps its writes on the host."""
    if type(value) is VariableHandle:
        return value.held.dtype in TORCH_DTYPES
    return dtypes.boxed(value).dtype in TORCH_DTYPES


def _hollow(value: Any) -> Any:
    """An array of the same dtype and shape, for an op that reads no elements."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if type(value) is GpuArray else value
