"""The engine of one GPU."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.base import Engine, Kernel
from eagerly_core.timeline import Label, describe
from eagerly_core.torch_engine import (  # noqa: F401
    arithmetic,
    arranging,
    gpu_attention,
    gpu_indexing,
    gpu_pooling,
    gpu_variables,
    images,
    layers,
)
from eagerly_core.torch_engine.gpu_array import MOST_INDICES, GpuArray, GpuMemory, is_sole, stays_on_host
from eagerly_core.torch_engine.gpu_exchanges import BEGIN, begin
from eagerly_core.torch_engine.gpu_graphs import with_graphs
from eagerly_core.torch_engine.gpu_random import KEYED
from eagerly_core.torch_engine.gpu_recording import NOW, NotRecordableError
from eagerly_core.torch_engine.table import ARRAY_KERNELS, IN_PLACE, KERNELS, static_inputs
from eagerly_core.torch_engine.tensors import TORCH_DTYPES
from eagerly_core.variables import VariableHandle

_log = logging.getLogger("eagerly.worker")


class GpuEngine(Engine):
    """Its arrays are `GpuArray`s, or NumPy's for constants and for the dtypes that torch lacks."""

    uses_host_memory = False
    # Integer ops up to this size run on the host while their inputs are there. It can then check indices, follow
    # shapes and count loops without waiting for the GPU.
    most_on_host = MOST_INDICES

    def __init__(self, device: Any) -> None:
        self.memory = GpuMemory(device)
        self._streams: Any = None  # Until it is used.
        self._failed: set[str] = set()  # The ops for which a failure has been logged.
        # Torch would otherwise round float32 to 10 bits in convolutions, and add 16-bit products in 16 bits.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def from_host(self, array: Array) -> Any:
        if array.dtype not in TORCH_DTYPES:
            return array
        own = self.memory.own(array)
        if not stays_on_host(array):
            self.memory.with_room(own.tensor)
        return own

    def to_host(self, array: Any) -> Array:
        return array.load() if type(array) is GpuArray else array

    def may_overwrite(self, inputs: list[Any]) -> bool:
        return type(inputs[0]) is GpuArray and is_sole(inputs)

    def limit_memory(self, nbytes: int) -> None:
        self.memory.limit = nbytes

    def spilled_to_host(self) -> Sequence[Any]:
        return self.memory.spilled()

    def synchronize(self) -> None:
        # Not the whole GPU, which would break a capture in another thread.
        if self._streams is not None:
            self._streams.compute.synchronize()

    def repeated(self, function: Any, plan: Any) -> Any:
        return with_graphs(self.memory, function, plan)

    def bind(self, op: Any, attrs: Mapping[str, Any], runtime: Any) -> Kernel:
        self._streams = self.memory.streams
        on_host = super().bind(op, attrs, runtime)
        if op.any_engine:
            return on_host
        if op.name == BEGIN:
            return functools.partial(begin, op, attrs, runtime)
        if op.shape_only and op.name not in KERNELS:
            return lambda *inputs: on_host(*map(_hollow, inputs))
        on_gpu, trip = self._kernel(op, attrs), Label("copy", f"{op.name} on the host")
        counts, with_room = _only_counts(op, attrs), self.memory.with_room
        in_place: Any = self._kernel(op, {**attrs, IN_PLACE: True}) if op.in_place else None

        def run(*inputs: Any, out: Any = None) -> Any:
            if (recording := NOW.recording) is not None:
                recording.count_op()
            if counts and self._is_small_on_host(op, attrs, inputs):
                return on_host(*inputs)
            if on_gpu is not None and (result := with_room(on_gpu if out is None else in_place, inputs)) is not None:
                return result
            if recording is not None:
                raise NotRecordableError(f"{op.name} needs the host")
            timeline = runtime.timeline
            return on_host(*inputs) if timeline is None else timeline.run(trip, describe(inputs), (), on_host, *inputs)

        return run

    def _is_small_on_host(self, op: Any, attrs: Mapping[str, Any], inputs: Sequence[Any]) -> bool:
        arrays = [self.memory.own(each).on_host for each in inputs]
        if any(each is None for each in arrays):
            return False
        return all((spec.size or 1) <= self.most_on_host for spec in op.infer(op.specs_of(arrays, attrs), attrs))

    def _kernel(self, op: Any, attrs: Mapping[str, Any]) -> Kernel | None:
        memory, takes_arrays = self.memory, op.name in ARRAY_KERNELS
        kernel = functools.partial(ARRAY_KERNELS[op.name], memory) if takes_arrays else KERNELS.get(op.name)
        others = {dtypes.resource} if takes_arrays else set()
        taken = TORCH_DTYPES.keys() | others | ({dtypes.uint64} if op.name in KEYED else set())
        if kernel is None or not taken.issuperset(_dtypes(op.signature.inputs, attrs)):
            return None
        readers = [
            _listed if each else _whole if takes_arrays else GpuArray.tensor for each in static_inputs(op, attrs)
        ]
        has_one_output = op.signature.has_one_output

        def run(inputs: Sequence[Any]) -> Any:
            if takes_arrays and not all(map(_suits, inputs)):
                return None
            given = [read(x if type(x) is GpuArray else memory.own(x)) for read, x in zip(readers, inputs, strict=True)]
            try:
                result = kernel(attrs, *given)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError) as error:
                # Torch lacks the case, or it is a mistake, for which NumPy's kernel has our own error.
                if op.name not in self._failed:
                    self._failed.add(op.name)
                    _log.info("%s runs on the host, since torch failed: %s", op.name, str(error))
                return None
            if result is None or type(result) is GpuArray:
                return result
            if has_one_output:
                return GpuArray(memory, result)
            return [each if type(each) is GpuArray else GpuArray(memory, each) for each in result]

        return run


def _dtypes(args: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
    return [dtype for arg in args for dtype in arg.dtypes_under(attrs)]


def _only_counts(op: Any, attrs: Mapping[str, Any]) -> bool:
    """Whether it is a function from integers and bools to those."""
    kinds = {dtype.kind for dtype in _dtypes([*op.signature.inputs, *op.signature.outputs], attrs)}
    return kinds <= set("iub") and (not op.stateful or op.name in KEYED)


def _listed(x: GpuArray) -> Any:
    return x.load().tolist()


def _whole(x: Any) -> Any:
    return x


def _suits(value: Any) -> bool:
    """A stand-in for a variable keeps its writes on the host."""
    return value.dtype is not dtypes.resource or (type(value) is VariableHandle and value.held.dtype in TORCH_DTYPES)


def _hollow(value: Any) -> Any:
    """An array of the same dtype and shape, for an op that reads no elements."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if type(value) is GpuArray else value
