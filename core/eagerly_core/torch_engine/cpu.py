"""The engine of a worker's CPU. Its arrays stay NumPy's, and it lends them to torch where torch's kernel is faster."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines import Engine
from eagerly_core.engines.base import Kernel
from eagerly_core.engines.numpy import NumPyEngine
from eagerly_core.library.state.optimizer_ops import adam_in_tiles, adam_step, apply_adam
from eagerly_core.ops.floats import is_moderate
from eagerly_core.specs import Spec
from eagerly_core.torch_engine.cpu_kernels import FASTER, WITH_THREADS
from eagerly_core.torch_engine.gpu import GpuEngine
from eagerly_core.torch_engine.gpu_array import GpuArray
from eagerly_core.torch_engine.table import static_inputs
from eagerly_core.torch_engine.tensors import as_array, as_tensor


def _has_threads() -> bool:
    return bool(torch.get_num_threads() > 1)


class TorchEngine(NumPyEngine):
    # With fewer elements than this in every input, calling torch costs more than it saves.
    smallest = 1 << 13

    def __init__(self) -> None:
        self._gpus = self.find_gpus()

    def find_gpus(self) -> Sequence[Engine]:
        return [GpuEngine(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]

    def gpus(self) -> Sequence[Engine]:
        return self._gpus

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def to_host(self, array: Any) -> Array:
        return array.load() if type(array) is GpuArray else array

    def synchronize(self) -> None:
        for gpu in self._gpus:
            gpu.synchronize()

    def _adam(self, value: Array, m: Array, v: Array, count: int, grad: Array, settings: list[Any]) -> None:
        arrays = value, m, v
        if grad.size < self.smallest or not all(x.dtype == dtypes.float32 and x.flags.c_contiguous for x in arrays):
            return adam_in_tiles(value, m, v, count, grad, settings)
        names = "lr", "beta1", "beta2", "eps", "weight_decay"
        options = dict(zip(names, map(float, settings), strict=True), amsgrad=False, maximize=False)
        tensors = ([as_tensor(x)] for x in (value, grad, m, v))
        torch._fused_adamw_(*tensors, [], [torch.tensor(float(count))], **options)

    def prefers_numpy(self, op: Any) -> bool:
        return op.name not in WITH_THREADS or not _has_threads()

    def allocate(self, op: Any, output: Spec, runtime: Any) -> Array | None:
        return None if op.name in WITH_THREADS and _has_threads() else super().allocate(op, output, runtime)

    def bind(self, op: Any, attrs: Mapping[str, Any], runtime: Any) -> Kernel:
        if op is apply_adam:
            return lambda var, m, v, step, *rest: adam_step(self._adam, var, m, v, step, list(rest[:-1]), rest[-1])
        usual, faster = super().bind(op, attrs, runtime), (WITH_THREADS if _has_threads() else FASTER).get(op.name)
        if faster is None or attrs["T"] != dtypes.float32:
            return usual
        statics = static_inputs(op, attrs)
        has_one_output, smallest = op.signature.has_one_output, self.smallest

        def run(*inputs: Array, **out: Array) -> Any:
            sizes = [x.size for x in inputs]
            if out or max(sizes) < smallest or not min(sizes):
                return usual(*inputs, **out)
            if not all(shape.all() for shape in itertools.compress(inputs, statics)):  # The result is empty.
                return usual(*inputs)
            given = zip(inputs, statics, strict=True)
            result = faster(attrs, *[x.tolist() if is_static else as_tensor(x) for x, is_static in given])
            if result is not None:
                arrays = list(map(as_array, [result] if has_one_output else result))
                # Otherwise a step may have overflowed, and the usual kernel knows how to avoid that.
                if all(map(is_moderate, arrays)):
                    return arrays[0] if has_one_output else arrays
            return usual(*inputs)

        return run
