"""A worker's plugin: the engine `gpus`, on which torch's kernels take even tiny tensors.

Its two GPUs are those of `fake_cuda.py`, unless REAL_GPUS is set. The second leaves no integer op to the host. With
CAPTURES_FAIL set, every capture of a graph ends in an error.
"""

import os
import warnings

import torch

import fake_cuda
from eagerly_core.engines import ENGINES
from eagerly_core.torch_engine.cpu import TorchEngine
from eagerly_core.torch_engine.gpu import GpuEngine
from gpu_counts import COUNTS, IS_REAL, count_wait


def _before(owner, method, count):
    usual = getattr(owner, method)
    setattr(owner, method, lambda *args, **keywords: count() or usual(*args, **keywords))


def _real_devices():
    assert torch.cuda.device_count(), "torch sees no GPU"
    _before(torch.cuda.Event, "synchronize", count_wait)
    _before(torch.cuda.CUDAGraph, "capture_begin", lambda: COUNTS.update(captures=1))
    _before(torch.cuda.CUDAGraph, "replay", lambda: COUNTS.update(replays=1))
    torch.cuda.set_sync_debug_mode("warn")
    warnings.filterwarnings("always", "called a synchronizing")
    warnings.showwarning = lambda message, *_: "called a synchronizing" in str(message) and count_wait()
    return [torch.device("cuda", index % torch.cuda.device_count()) for index in range(2)]


DEVICES = _real_devices() if IS_REAL else fake_cuda.install()

if os.environ.get("CAPTURES_FAIL"):
    _end = torch.cuda.CUDAGraph.capture_end

    def _end_badly(graph):
        _end(graph)
        raise RuntimeError("the capture failed")

    torch.cuda.CUDAGraph.capture_end = _end_badly


class WithGpus(TorchEngine):
    smallest = 0

    def find_gpus(self):
        first, second = map(GpuEngine, DEVICES)
        second.most_on_host = 0
        return [first, second]


ENGINES["gpus"] = WithGpus
