"""Names and helpers that many tests use."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import eagerly as eg
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import GetStatusRequest

LOCAL = "/job:localhost/replica:0/task:0/device:CPU:0"
TASKS = [f"/job:worker/replica:0/task:{index}" for index in range(4)]
T0, T1, T2, T3 = (f"{task}/device:CPU:0" for task in TASKS)

M = [[1.0, 2.0], [3.0, 4.0]]
MM = [[7.0, 10.0], [15.0, 22.0]]

ROOT = Path(__file__).parents[1]
PLUGINS = Path(__file__).with_name("plugins.py")
EAGERLY = [sys.executable, "-m", "eagerly_server"]


def eventually(condition, timeout=10):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(*arguments, env=None, prefix=(), **options):
    """Runs `eagerly worker` or `eagerly coordinator`, and gives its process, with `.address` set."""
    command = [*prefix, *EAGERLY, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}), **options
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), f"{command} printed {line!r}"
            process.address = line.split()[-1]
            yield process
        finally:
            process.kill()


def failing(device):
    """A tensor of one float whose op passes the client's checks and fails on the worker."""
    return eg.raw_ops.GatherV2(eg.ones(2, device=device), eg.asarray([7], device=device), 0)


def worker_counters(cluster, task):
    """The totals of one worker of a LocalCluster, as another client would ask for them."""
    with Stub(WORKER_SERVICE, cluster.server_def.tasks[task], Security.from_environment(cluster.token)) as stub:
        return dict(stub.call("GetStatus", GetStatusRequest(), timeout=10).counters)
