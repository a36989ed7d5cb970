"""A worker's plugin: the engine `gpus`, on which torch's kernels take even tiny tensors.

It has two GPUs that are really torch's CPU, unless REAL_GPUS is set. NumPy cannot read their arrays either way.
GPU_BYTES limits the memory of each.
"""

import os

import torch

from eagerly_core.engines import ENGINES
from eagerly_core.torch_engine.cpu import TorchEngine
from eagerly_core.torch_engine.gpu import GpuEngine
from eagerly_core.torch_engine.gpu_array import GpuMemory

LIMIT = int(os.environ.get("GPU_BYTES", 0))


class FakeMemory(GpuMemory):
    def track(self, array):
        if LIMIT and sum(x.content[0].nbytes for x in {*self._large, array}) > LIMIT:
            array.content = None, array.load()
            raise torch.OutOfMemoryError("the fake GPU is full")
        super().track(array)


def fake_gpu():
    gpu = GpuEngine(torch.device("cpu"))
    gpu.memory = FakeMemory(gpu.memory.device)
    return gpu


class WithGpus(TorchEngine):
    smallest = 0

    def find_gpus(self):
        if not os.environ.get("REAL_GPUS"):
            return [fake_gpu(), fake_gpu()]
        found = super().find_gpus()
        assert found, "torch sees no GPU"
        if LIMIT:
            torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.get_device_properties(0).total_memory, 0)
        return [found[0], found[1] if len(found) > 1 else GpuEngine(torch.device("cuda", 0))]


ENGINES["gpus"] = WithGpus
