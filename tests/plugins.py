"""Ops that tests upload to workers, to hold one up at a known point."""

import ctypes
import os
import time

import numpy as np
import threadpoolctl

import eagerly as eg


@eg.register_op("WaitForFile", shape=lambda path: (), dtype=eg.float32)
def wait_for_file(path):
    if not os.path.exists(bytes(path)):
        open(bytes(path) + b".reached", "w").close()
    deadline = time.monotonic() + 50
    while not os.path.exists(bytes(path)) and time.monotonic() < deadline:
        time.sleep(0.005)
    return np.float32(1)


@eg.register_op("Slowly", shape=lambda x: x)
def slowly(x):
    time.sleep(0.05)
    return x


@eg.register_op("Touch", shape=lambda path: (), dtype=eg.bool, stateful=True)
def touch(path):
    os.close(os.open(bytes(path), os.O_CREAT))
    return np.True_


@eg.register_op("SleepHoldingTheInterpreter")
def sleep_holding_the_interpreter(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    return seconds


@eg.register_op("BlasThreads", shape=(), dtype=eg.int64)
def blas_threads(_):
    return np.int64(max(each["num_threads"] for each in threadpoolctl.threadpool_info()))


@eg.register_op("HoldUntilFile", shape=lambda path, held: [(), ()], dtype=[eg.float32, eg.float32])
def hold_until_file(path, held):
    return wait_for_file.__wrapped__(path), held[0]
