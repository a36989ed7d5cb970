"""A worker's plugin: the engine `gpus`, on which torch's kernels take even tiny tensors.

Its two GPUs are those of `fake_cuda.py`, unless REAL_GPUS is set. The second leaves no integer op to the host.

GPU_TROUBLE is `capture` to break each capture of a graph, `collection` to collect a dead graph during one, or `kernels`
to make torch's private kernels fail.
"""

import gc
import os
import warnings
from types import SimpleNamespace

import torch
from torch.cuda import jiterator

import fake_cuda
from eagerly_core.engines import ENGINES
from eagerly_core.torch_engine import gpu_attention, gpu_variables
from eagerly_core.torch_engine.cpu import TorchEngine
from eagerly_core.torch_engine.gpu import GpuEngine
from eagerly_core.torch_engine.gpu_recording import Recording
from gpu_counts import COUNTS, IS_REAL, count_wait

TROUBLE = os.environ.get("GPU_TROUBLE")


def _before(owner, method, count):
    usual = getattr(owner, method)
    setattr(owner, method, lambda *args, **keywords: count() or usual(*args, **keywords))


def _real_devices():
    assert torch.cuda.device_count(), "torch sees no GPU"
    _before(torch.cuda.Event, "synchronize", count_wait)
    _before(torch.cuda.CUDAGraph, "replay", lambda: COUNTS.update(replays=1))
    torch.cuda.set_sync_debug_mode("warn")
    warnings.filterwarnings("always", "called a synchronizing")
    warnings.showwarning = lambda message, *_: "called a synchronizing" in str(message) and count_wait()
    return [torch.device("cuda", index % torch.cuda.device_count()) for index in range(2)]


DEVICES = _real_devices() if IS_REAL else fake_cuda.install()


def _restart(recording, began, is_rehearsal, usual=Recording.restart):
    usual(recording, began, is_rehearsal)
    if not is_rehearsal:
        COUNTS["captures"] += 1
        if TROUBLE == "capture":
            torch.ones(1, device=DEVICES[0]).item()
        if TROUBLE == "collection" and gc.isenabled():
            gc.collect()
    elif TROUBLE == "collection":
        cycle = [torch.cuda.CUDAGraph()]
        cycle.append(cycle)


def _refuse(*args, **keywords):
    raise RuntimeError("no kernel image is available")


Recording.restart = _restart
if TROUBLE == "collection":
    gc.set_threshold(1 << 30)
if TROUBLE == "kernels":
    jiterator._JittedFunction.__call__ = gpu_attention._forward = gpu_attention._backward = _refuse
    gpu_variables._fused_adam = SimpleNamespace(default=_refuse, tensor_lr=_refuse)


class WithGpus(TorchEngine):
    smallest = 0

    def find_gpus(self):
        first, second = map(GpuEngine, DEVICES)
        second.most_on_host = 0
        return [first, second]


ENGINES["gpus"] = WithGpus
