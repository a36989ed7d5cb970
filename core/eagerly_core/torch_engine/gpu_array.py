"""Arrays on a GPU, and the memory that they share."""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.specs import LARGE
from eagerly_core.torch_engine.tensors import NUMPY_DTYPES, Tensor, as_array, as_tensor

T = TypeVar("T")
# Up to this many elements may be a shape or a setting, which the host must read without waiting for the GPU.
FEW = 32
_clock = itertools.count()


class GpuArray:
    """A value that never changes. Its content is a tensor on the GPU, or an array on the host, or if small, both."""

    __slots__ = ("__weakref__", "content", "dtype", "memory", "shape", "used")

    def __init__(self, memory: "GpuMemory", tensor: Tensor, array: Array | None = None) -> None:
        self.memory, self.used = memory, next(_clock)
        self.content = tensor, array  # Replaced whole, since another thread may spill it.
        self.dtype: DType = NUMPY_DTYPES[tensor.dtype] if array is None else array.dtype
        self.shape: tuple[int, ...] = tuple(tensor.shape) if array is None else array.shape
        if array is None:
            memory.track(self)

    def tensor(self) -> Tensor:
        (tensor, array), self.used = self.content, next(_clock)
        if tensor is None:
            assert array is not None
            tensor = self.memory.upload(array)
            self.content = tensor, array if array.size <= FEW else None
            self.memory.track(self)
        return tensor

    def load(self) -> Array:
        """The content on the host, once it has been computed."""
        tensor, array = self.content
        return as_array(tensor.to("cpu", copy=True)) if array is None else array

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("NumPy cannot read an array that is on a GPU")


class GpuMemory:
    """When the GPU is full, its large arrays move to the host, those that were used longest ago first."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._large: weakref.WeakSet[GpuArray] = weakref.WeakSet()
        self._lock = threading.Lock()

    def upload(self, array: Array) -> Tensor:
        if self.device.type != "cuda":
            return as_tensor(np.array(array))
        # From pinned memory the copy joins the GPU's stream, and this thread goes on.
        return as_tensor(array).contiguous().pin_memory().to(self.device, non_blocking=True)

    def track(self, array: GpuArray) -> None:
        if (tensor := array.content[0]) is not None and tensor.nbytes >= LARGE:
            with self._lock:
                self._large.add(array)

    def with_room(self, work: Callable[[], T]) -> T:
        """Calls `work`, which must be safe to repeat, and spills more each time that it runs out of memory."""
        began, count = next(_clock), 1
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                reason = str(error)
            if not self._spill(count, began):
                raise ResourceExhaustedError(f"the op does not fit in the GPU's memory: {reason}")
            count *= 2

    def _spill(self, count: int, unused_since: int) -> bool:
        with self._lock:
            idle = sorted((x for x in self._large if x.used < unused_since), key=lambda x: x.used)[:count]
            self._large.difference_update(idle)
        for array in idle:
            array.content = None, array.load()
        return bool(idle)
