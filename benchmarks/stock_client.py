"""TensorFlow's own client on two of our workers, and on two of its own servers.

It needs TensorFlow and Linux: python tests/loopback_only.py python benchmarks/stock_client.py [WORKLOAD...]

The two kinds take turns, so that both meet the same noise, and each figure is a median over those turns.
Start-up runs from the launch until the server has answered TensorFlow's GetStatus.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
import tensorflow as tf

from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow.worker_pb2 import GetStatusRequest
from eagerly_tensorflow.protocol import WORKER_SERVICE
from harness import WORKLOADS, figure, free_address, print_table
from peers.tensorflow_servers import TensorFlow

TURNS = 3
KINDS = ["eagerly", "stock"]
DEFAULT_WORKLOADS = ["roundtrip", "stream", "step_eager", "step_traced", "put", "get", "allreduce_small"]


def command(kind, addresses, index):
    if kind == "eagerly":
        return [sys.executable, "-m", "eagerly_server", "worker", "--tensorflow", "--listen", addresses[index]]
    return [sys.executable, "-c", f"from peers.tensorflow_servers import serve; serve({addresses}, {index})"]


@contextlib.contextmanager
def started(kind, addresses, index):
    """The seconds that a server took to start, and its resident megabytes."""
    began, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(command(kind, addresses, index), cwd=Path(__file__).parent, **quiet) as process:
        try:
            often = {"grpc.max_reconnect_backoff_ms": 100}
            with Stub(WORKER_SERVICE, addresses[index], Security(), options=often) as stub:
                stub.call("GetStatus", GetStatusRequest(), 300, wait_for_ready=True)
            yield time.perf_counter() - began, process.memory_info().rss / 1e6
        finally:
            process.kill()


def client(addresses, names):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
    return {f"{WORKLOADS[name].meaning}, {WORKLOADS[name].unit}": figure(TensorFlow(), name) for name in names}


def main(names):
    figures = defaultdict(lambda: defaultdict(list))
    clusters = {kind: [free_address(), free_address()] for kind in KINDS}
    # TensorFlow connects once in a process, so each turn has a client of its own.
    clients = multiprocessing.get_context("forkserver")
    clients.set_forkserver_preload(["tensorflow"])
    with contextlib.ExitStack() as stack:
        for index in (0, 1):
            for kind in KINDS:
                seconds, megabytes = stack.enter_context(started(kind, clusters[kind], index))
                figures["start-up, s"][kind].append(seconds)
                figures["idle memory, MB"][kind].append(megabytes)
        for kind in KINDS * TURNS:
            with clients.Pool(1) as pool:
                for label, value in pool.apply(client, (clusters[kind], names)).items():
                    figures[label][kind].append(value)
    rows = [[label, *(statistics.median(found[kind]) for kind in KINDS)] for label, found in figures.items()]
    print_table(["", *KINDS, "eagerly / stock"], [[*row, row[1] / row[2]] for row in rows])


if __name__ == "__main__":
    main(sys.argv[1:] or DEFAULT_WORKLOADS)
