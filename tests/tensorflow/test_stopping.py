"""Work that a stock client leaves behind does not keep a worker from stopping."""

import contextlib

import grpc
import numpy as np
import psutil
import pytest

from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.tensorflow import worker_pb2
from raw_client import ONE, Client, function, node, operation
from support import T0, T1, eventually, serving


def test_sigterm_ends_a_worker_in_the_middle_of_a_long_kernel():
    with serving("worker", "--tensorflow", "--drain-timeout", "0") as worker:
        client, process = Client([worker.address]), psutil.Process(worker.pid)
        client.enqueue({"operation": operation("Fill", np.int32([4000, 4000]), np.int32(2**30 + 1), id=1)})
        idle = process.cpu_times().user
        # BLAS has no product of integers, so this takes minutes.
        product = pb.EnqueueRequest(context_id=client.id, queue=[{"operation": operation("MatMul", 1, 1, id=2)}])
        call = client.eager.future("Enqueue", product, None)
        eventually(lambda: process.cpu_times().user > idle + 0.2)
        assert not call.done()
        worker.terminate()
        assert worker.wait(20) == 0
        client.eager.close()
        client.worker.close()


@pytest.mark.parametrize("other_clients", [0, 100])
def test_a_worker_stops_with_an_endless_loop_and_a_fetch_in_flight(other_clients):
    spin = function(
        "spin",
        "x",
        node("enter", "Enter", "x", frame_name="loop"),
        node("merge", "Merge", "enter:output:0", "next:output:0"),
        node("next", "NextIteration", "merge:output:0"),
        node("started", "_Send", "x", send_device=T0, recv_device=T1, tensor_name="started"),
    )
    with serving("worker", "--tensorflow", "--drain-timeout", "0.2") as worker, contextlib.ExitStack() as stack:
        client = Client([worker.address])
        stack.callback(client.eager.close)
        stack.callback(client.worker.close)
        # These connect after the loop's channel and before the fetch's, so the loop is cancelled well before the fetch.
        for _ in range(other_clients):
            other = Client([worker.address])
            stack.callback(other.eager.close)
            stack.callback(other.worker.close)
        spin.node_def[-1].attr["send_device_incarnation"].i = client.device.incarnation
        client.register(spin)
        request = pb.RunComponentFunctionRequest(context_id=client.id, operation=operation("spin", ONE, step=5))
        keys = [f"{T0};{client.device.incarnation:016x};{T1};{name};0:0" for name in ("never", "started")]
        never, started = (worker_pb2.RecvTensorRequest(step_id=5, rendezvous_key=key) for key in keys)
        calls = [
            client.eager.future("RunComponentFunction", request, 30),
            client.worker.future("RecvTensor", never, 30),
        ]
        client.worker.call("RecvTensor", started, 30)
        worker.terminate()
        assert worker.wait(30) == 0
        assert {call.code() for call in calls} <= {grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE}
