"""What a worker's GPUs have done, for a test to read. It does not import torch."""

import collections
import os
import shutil
import threading

import numpy as np
import pytest

import eagerly as eg

KINDS = ("waits", "waits_aside", "replays", "captures", "kernels", "allocated", "early_uploads", "early_downloads")
COUNTS = collections.Counter()
IS_REAL = bool(os.environ.get("REAL_GPUS"))
needs_compiler = pytest.mark.skipif(not (IS_REAL or shutil.which("c++")), reason="the fake GPUs need a C++ compiler")


def count_wait():
    """Those of the threads that exchange gradients are apart, since no kernel is held up by them."""
    COUNTS["waits_aside" if threading.current_thread().name.startswith("eagerly-exchange") else "waits"] += 1


@eg.register_op("GpuCounts", shape=lambda _: (len(KINDS),), dtype=eg.int64, stateful=True)
def _read(_):
    return np.array([COUNTS[kind] for kind in KINDS], np.int64)


def counted(task, work):
    """The counts that `work` adds on a task."""
    with eg.device(f"{task}/device:CPU:0"):
        before = _read(0)
    work()
    with eg.device(f"{task}/device:CPU:0"):
        return dict(zip(KINDS, (_read(0) - before).numpy().tolist(), strict=True))
