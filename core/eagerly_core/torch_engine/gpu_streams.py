"""A GPU's streams, and the copies between it and the host.

Kernels run on the GPU's default stream, whichever thread starts them. Large copies have a stream for each direction.
They pass through pinned memory a piece at a time, so little is pinned, and the host copies while the GPU does.
"""

import collections
import contextlib
from typing import Any

import numpy as np
import torch

from eagerly_core.dtypes import Array, DType
from eagerly_core.ops.room import room
from eagerly_core.specs import LARGE
from eagerly_core.torch_engine.tensors import Tensor, as_tensor

_PIECE_BYTES = 8 << 20
_cuda: Any = torch.cuda


class Streams:
    def __init__(self, device: Any) -> None:
        self.device, self.compute = device, _cuda.default_stream(device)
        self.inbound, self.outbound, self.capture = (_cuda.Stream(device) for _ in range(3))

    def upload(self, array: Array) -> Tensor:
        """It never waits. Later kernels on the compute stream see the result."""
        stream = self.inbound if array.nbytes >= LARGE else self.compute
        with room(0 if array.flags.c_contiguous else array.nbytes), _cuda.stream(stream):
            flat = as_tensor(array.ravel())
            tensor = torch.empty(array.shape, dtype=flat.dtype, device=self.device)
            for source, target in zip(_pieces(flat), _pieces(tensor), strict=True):
                target.copy_(_pinned_like(source).copy_(source), non_blocking=True)
        if stream is self.inbound:
            self.compute.wait_stream(stream)
            tensor.record_stream(self.compute)  # Or the next upload could reuse its memory while a kernel reads it.
        return tensor

    def download(self, tensor: Tensor, dtype: DType, ready: Any = None) -> Array:
        """Waits for the event `ready`, or without one for all kernels so far. It works on a GPU that is full."""
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        if _span(tensor) > 2 * tensor.numel():
            with contextlib.suppress(torch.OutOfMemoryError):
                tensor, ready = tensor.contiguous(), None
        span, is_plain = _span(tensor), tensor.is_contiguous()
        self.outbound.wait_event(ready or self.compute.record_event())
        with room(span * dtype.itemsize), _cuda.stream(self.outbound):
            result = np.empty(tensor.shape if is_plain else span, dtype)
            moving: collections.deque[tuple[Any, Tensor, Tensor]] = collections.deque()
            for source, target in zip(
                _pieces(tensor.as_strided((span,), (1,))), _pieces(as_tensor(result)), strict=True
            ):
                pinned = _pinned_like(source).copy_(source, non_blocking=True)
                moving.append((self.outbound.record_event(), pinned, target))
                if len(moving) > 1:
                    _land(*moving.popleft())
            _land(*moving.pop())
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        return result if is_plain else np.ndarray(tensor.shape, dtype, result, strides=strides)


def _span(tensor: Tensor) -> int:
    """How many elements lie from its first to its last, with those in its gaps."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _pieces(tensor: Tensor) -> Any:
    return tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize)


def _pinned_like(piece: Tensor) -> Tensor:
    """Torch reuses this memory only after the copies that use it have ended."""
    return torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)


def _land(arrived: Any, pinned: Tensor, target: Tensor) -> None:
    arrived.synchronize()
    target.copy_(pinned)
