"""Arrays on a GPU, and the memory that they share."""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.specs import LARGE
from eagerly_core.torch_engine.gpu_recording import NOW, content_of, storage_of
from eagerly_core.torch_engine.gpu_streams import Streams
from eagerly_core.torch_engine.tensors import NUMPY_DTYPES, Tensor
from eagerly_core.variables import Storage

T = TypeVar("T")
# So many elements may be a shape or a setting, and so many integers may be indices. The host must read those.
FEW, MOST_INDICES = 32, 1 << 17
_MOST_SCALARS = 1024
_DTYPES = NUMPY_DTYPES | {torch.uint64: dtypes.uint64}  # For the keys of random numbers.
clock = itertools.count()


def stays_on_host(array: Array) -> bool:
    """Whether the host keeps a copy, so as to read it without waiting for the GPU."""
    return array.size <= (MOST_INDICES if array.dtype.kind in "iub" else FEW)


class GpuArray:
    """A value that never changes. Its content is a tensor on the GPU, or an array on the host, or if small, both.

    Once it has spilled, that array is in a `Storage`, from where the worker may move it to the disk.
    """

    __slots__ = ("__weakref__", "content", "dtype", "memory", "ready", "shape", "used")

    def __init__(self, memory: "GpuMemory", tensor: Tensor, array: Array | None = None) -> None:
        self.memory, self.used = memory, next(clock)
        self.content: tuple[Tensor, Array | Storage | None] = tensor, array  # Replaced whole: any thread may spill it.
        self.dtype: DType = _DTYPES[tensor.dtype] if array is None else array.dtype
        self.shape: tuple[int, ...] = tuple(tensor.shape) if array is None else array.shape
        self.ready: Any = None  # An event, so that a copy to the host need not wait for later kernels.
        if array is None and tensor.untyped_storage().nbytes() >= LARGE:  # A small view may keep much alive.
            memory.track(self)

    @property
    def on_host(self) -> Array | None:
        array = self.content[1]
        return array if isinstance(array, np.ndarray) and stays_on_host(array) else None

    def tensor(self) -> Tensor:
        tensor, recording = self.content[0], NOW.recording
        if tensor is None:
            array, self.ready = self.load(), None
            tensor = (recording or self.memory).upload(array)
            self.content = tensor, array if stays_on_host(array) else None
            if array.nbytes >= LARGE:
                self.memory.track(self)
        if recording is not None and self.used < recording.began:
            recording.constants.append(tensor)
        self.used = next(clock)
        return tensor

    def load(self) -> Array:
        """The content on the host, once it has been computed."""
        tensor, array = self.content
        if array is not None:
            return array.look() if isinstance(array, Storage) else array
        if NOW.recording is not None:
            return NOW.recording.assume(self)
        array = self.memory.streams.download(tensor, self.dtype, self.ready)
        if stays_on_host(array):
            self.content = tensor, array
        return array

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("NumPy cannot read an array that is on a GPU")


class GpuMemory:
    """A full GPU drops its graphs. Then its large arrays move to the host, the longest unused first."""

    def __init__(self, device: Any) -> None:
        self.device, self.limit = device, 0
        self.plans: weakref.WeakSet[Any] = weakref.WeakSet()  # Each has a dict of `graphs`.
        self.lock = threading.Lock()
        self._large: weakref.WeakSet[GpuArray] = weakref.WeakSet()
        self._spilled: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._scalars: dict[Any, Tensor] = {}

    @functools.cached_property
    def streams(self) -> Streams:
        """Its first use starts CUDA on the GPU, which takes some of its memory."""
        if self.limit:
            share = self.limit / torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self.device)
        return Streams(self.device)

    def own(self, value: Any) -> Any:
        return GpuArray(self, None, np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value

    def upload(self, array: Array) -> Tensor:
        if array.size > FEW:
            return self.streams.upload(array)
        if (tensor := self._scalars.get(key := content_of(array))) is None:
            if len(self._scalars) >= _MOST_SCALARS:
                self._scalars.clear()
            tensor = self._scalars[key] = self.streams.upload(array)
        return tensor

    def track(self, array: GpuArray) -> None:
        if NOW.recording is None:
            array.ready = self.streams.compute.record_event()
            with self.lock:
                self._large.add(array)

    def spilled(self) -> list[Storage]:
        with self.lock:
            return list(self._spilled)

    def with_room(self, work: Callable[..., T], *args: Any) -> T:
        """Calls `work`, which must be safe to repeat, and frees more each time that it runs out of memory."""
        began, count = next(clock), 1
        while True:
            try:
                return work(*args)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            if NOW.recording is not None or not (self._drop_graphs() or self._spill(count, began)):
                raise ResourceExhaustedError(f"the op does not fit in the GPU's memory: {reason}")
            count *= 2

    def _drop_graphs(self) -> bool:
        with self.lock:
            plans = [plan for plan in self.plans if plan.graphs]
        for plan in plans:
            plan.graphs.clear()
        return bool(plans)

    def _spill(self, count: int, unused_since: int) -> bool:
        with self.lock:
            idle = sorted((x for x in self._large if x.used < unused_since), key=lambda x: x.used)[:count]
        for array in idle:
            storage = Storage(array.load())
            with self.lock:
                array.content = None, storage
                self._large.discard(array)
                self._spilled.add(storage)
        return bool(idle)


def _holders(values: list[GpuArray]) -> tuple[int, ...]:
    """The references to the first array, to its tensor and to its memory. A graph's own buffer is not counted."""
    if (tensor := values[0].content[0]) is None or not tensor.is_contiguous():
        return ()
    address = storage_of(tensor)
    views = torch._C._storage_Use_Count(address) - (NOW.recording is not None and address in NOW.recording.buffers)
    return sys.getrefcount(values[0]), sys.getrefcount(tensor), views


# Measured, because interpreters and releases of torch differ in how many references the asking itself takes.
_PROBE = GpuArray(GpuMemory("cpu"), torch.empty(1))
_SOLE = _holders([_PROBE])


def is_sole(values: list[GpuArray]) -> bool:
    """Whether only the list and one other place hold its first array, and nothing shares that one's memory."""
    return _holders(values) == _SOLE
