"""`eagerly worker --tensorflow` under requests that we write ourselves: bad input, limits, leases and the token.

The tests in `installed` use TensorFlow's own client.
"""

import contextlib
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from eagerly_core.ops.attrs import FunctionRef
from eagerly_core.tensor_codec import tensor_to_proto
from eagerly_core.transport.protocol import WORKER_SERVICE as NATIVE_SERVICE
from eagerly_core.transport.rpc import Stub, rpc_error
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.tensorflow import worker_pb2
from eagerly_protos.v1.tensor_pb2 import DT_FLOAT, TensorProto
from eagerly_protos.v1.worker_pb2 import GetStatusRequest
from eagerly_tensorflow.protocol import WORKER_SERVICE
from eagerly_tensorflow.serving.frame_ids import frame_id
from eagerly_tensorflow.serving.service import MOST_CONTEXTS
from raw_client import ONE, TOKEN, Client, context_ids, counters, function, node, operation
from support import EAGERLY, LOCAL, PLUGINS, T0, T1, eventually, free_port, serving


@pytest.fixture(scope="module")
def workers():
    flags = ("worker", "--tensorflow", "--allow-code", "--allow-path", "*", "--memory-limit", "1GiB")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serving(*flags, env={"EAGERLY_TOKEN": TOKEN})).address for _ in range(2)]


@pytest.fixture
def client(workers):
    with Client(workers) as client:
        yield client


def test_the_protocol_is_off_by_default():
    with (
        serving("worker", env={"EAGERLY_TOKEN": TOKEN}) as worker,
        Stub(WORKER_SERVICE, worker.address, Security()) as stub,
        pytest.raises(errors.UnimplementedError, match="--tensorflow"),
    ):
        stub.call("GetStatus", worker_pb2.GetStatusRequest(), 30)


def test_beyond_loopback_a_token_does_not_stand_for_insecure():
    command = [*EAGERLY, "worker", "--tensorflow", "--listen", "0.0.0.0:0"]
    environment = os.environ | {"EAGERLY_TOKEN": TOKEN}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=50)
    assert ended.returncode == 1 and "--insecure" in ended.stderr


def test_the_native_service_still_needs_the_token(workers):
    with Stub(NATIVE_SERVICE, workers[0], Security()) as stub, pytest.raises(errors.UnauthenticatedError):
        stub.call("GetStatus", GetStatusRequest(), 30)


@pytest.mark.parametrize("method", ["WorkerService/RunGraph", "MasterService/CreateSession"])
def test_an_unsupported_rpc_is_refused_by_name(client, method):
    with pytest.raises(grpc.RpcError) as raised:
        client.worker.channel.unary_unary(f"/tensorflow.{method}")(b"", 30)
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED and method in raised.value.details()


def test_a_refused_function_fails_one_read_of_its_variables_and_none_of_others(client):
    for handle in (1, 2):
        client.run("VarHandleOp", id=handle, dtype=ONE.dtype, shape=((), "shape"))
        client.run("AssignVariableOp", handle, ONE)
    client.register(function("step", "x", node("missing", "Lgamma", "x")))
    with pytest.raises(errors.NotFoundError, match="Lgamma"):
        client.run("step", 1)
    assert client.run("ReadVariableOp", 2, dtype=ONE.dtype) == [1]
    with pytest.raises(errors.NotFoundError, match=r"takes this variable was refused.*Lgamma"):
        client.run("ReadVariableOp", 1, dtype=ONE.dtype)
    assert client.run("ReadVariableOp", 1, dtype=ONE.dtype) == [1]


def test_shared_variables_are_shared_among_stock_contexts_alone(workers, client):
    handle = {"id": 1, "dtype": ONE.dtype, "shape": ((), "shape"), "shared_name": "secret"}
    with eg.connect({"worker": workers}, token=TOKEN), eg.device(T0), Client(workers) as other:
        native = eg.Variable(7.0, shared_name="secret")
        assert native.item() == 7
        for each in (client, other):
            each.run("VarHandleOp", **handle)
        with pytest.raises(errors.FailedPreconditionError, match="no value"):
            client.run("ReadVariableOp", 1, dtype=ONE.dtype)
        client.run("AssignVariableOp", 1, ONE)
        assert other.run("ReadVariableOp", 1, dtype=ONE.dtype) == [1]
        assert native.item() == 7


def test_no_internal_or_uploaded_op_runs_however_it_is_reached(workers, client):
    with eg.connect({"worker": workers}, token=TOKEN) as native:
        native.upload_module(PLUGINS)
    names = ["_LoadFile", "_LoadModule", "_DefineFunction", "_SendTo", "_GroupCollective", "SleepHoldingTheInterpreter"]
    for name in names:
        inner = function(f"inner{name}", "x", node("hidden", name, "x"))
        outer = function(f"outer{name}", "x", node("call", f"inner{name}", "x"))
        flowing = function(f"flowing{name}", "x", node("merge", "Merge", "x"), node("call", f"inner{name}", "x"))
        client.register(inner, outer, flowing)
        for way in (name, f"inner{name}", f"outer{name}", f"flowing{name}"):
            with pytest.raises(errors.NotFoundError, match=f"no op or function named '{name}'"):
                client.run(way, ONE)
        with pytest.raises(errors.NotFoundError, match=f"no op or function named '{name}'"):
            client.run("PartitionedCall", ONE, f=FunctionRef(f"inner{name}"), Tout=[ONE.dtype])


def test_a_peer_is_never_shown_the_token(workers):
    seen = []

    class Peer(grpc.GenericRpcHandler):
        def service(self, details):
            seen.append(str(details.invocation_metadata))

    with ThreadPoolExecutor(1) as threads:
        peer = grpc.server(threads, [Peer()])
        port = peer.add_insecure_port("127.0.0.1:0")
        peer.start()
        with Client([workers[0], f"127.0.0.1:{port}"]) as client, pytest.raises(errors.UnimplementedError):
            client.run("_Recv", send_device=T1, recv_device=T0, tensor_name="t")
        peer.stop(0).wait()
    assert seen and TOKEN not in str(seen)


def test_an_absent_peer_is_named(workers):
    with Client([workers[0], f"127.0.0.1:{free_port()}"]) as client:
        with pytest.raises(errors.UnavailableError, match="task:1 at"):
            client.run("_Recv", send_device=T1, recv_device=T0, tensor_name="t")
        with pytest.raises(errors.InvalidArgumentError, match="not in the cluster"):
            client.run("_Recv", send_device=LOCAL, recv_device=T0, tensor_name="t")


def test_a_worker_that_is_listed_twice_does_not_ask_itself_for_ever(workers):
    elsewhere = pb.Operation(id=1, name="Neg", op_inputs=[{"remote_handle": {"op_id": 9, "device": T1, "dtype": 1}}])
    with Client([workers[0]] * 2) as client, pytest.raises(errors.InvalidArgumentError, match="their addresses"):
        client.enqueue({"operation": elsewhere})


HUGE = TensorProto(dtype=DT_FLOAT, tensor_shape={"dim": [{"size": 2**33}]}, float_val=[1, 2])


@pytest.mark.parametrize(
    ("item", "error", "message"),
    [
        ({"operation": operation("Nothing")}, errors.NotFoundError, "'Nothing'"),
        ({"operation": operation("Neg", 404)}, errors.InvalidArgumentError, "op 404"),
        ({"operation": operation("Neg", ONE, ONE)}, errors.InvalidArgumentError, "got 2 inputs"),
        ({"operation": operation("Neg", ONE, T=np.dtype("i4"))}, errors.InvalidArgumentError, "must be int32"),
        ({"operation": operation("MatMul", ONE, ONE)}, errors.InvalidArgumentError, "MatMul"),
        ({"operation": operation("Neg", TensorProto(dtype=1, tensor_content=b"x"))}, ValueError, "4 bytes, not 1"),
        ({"operation": operation("Identity", TensorProto(dtype=20))}, errors.InvalidArgumentError, "one handle"),
        ({"operation": operation("Identity", TensorProto(dtype=21))}, errors.UnimplementedError, "variant"),
        ({"operation": operation("Neg", HUGE)}, errors.ResourceExhaustedError, "--memory-limit"),
        ({"operation": operation("Fill", np.array([2**33]), ONE)}, errors.ResourceExhaustedError, "--memory-limit"),
        ({"send_packed_handle": {}}, errors.UnimplementedError, "send_packed_handle"),
        ({}, errors.UnimplementedError, "queue item"),
    ],
)
def test_a_bad_item_ends_its_batch_and_nothing_else(client, item, error, message):
    before, after = ({"operation": operation("Neg", ONE, id=id)} for id in (1, 2))
    with pytest.raises(error, match=message):
        client.enqueue(before, item, after)
    assert client.run("Identity", 1) == [-1]
    with pytest.raises(errors.InvalidArgumentError, match="op 2"):
        client.run("Identity", 2)


def test_the_outputs_of_a_failed_op_and_of_those_behind_it_give_its_error(client):
    with pytest.raises(errors.NotFoundError):
        client.enqueue({"operation": operation("Lgamma", ONE, id=2)}, {"operation": operation("Neg", ONE, id=3)})
    with pytest.raises(errors.InvalidArgumentError):
        client.run("MatMul", ONE, ONE, id=4)
    for failed, error, message in [
        (2, errors.NotFoundError, "Lgamma"),
        (3, errors.NotFoundError, "Lgamma"),
        (4, errors.InvalidArgumentError, "MatMul"),
        (1, errors.InvalidArgumentError, "no output 0 of op 1"),
    ]:
        with pytest.raises(error, match=message):
            client.run("Neg", failed, id=10 + failed)


def test_a_function_keeps_its_body_until_it_is_removed(client):
    negate, double = function("f", "n:y:0", node("n", "Neg", "x")), function("f", "n:z:0", node("n", "AddV2", "x", "x"))
    client.register(negate, negate)
    with pytest.raises(errors.InvalidArgumentError, match="already registered"):
        client.register(double)
    assert client.run("f", ONE) == [-1]
    client.enqueue({"remove_function": {"function_name": "f"}})
    client.register(double)
    assert client.run("f", ONE) == [2]


def test_a_graph_that_can_give_no_result_fails_and_does_not_hang(client):
    client.register(function("stuck", "a:output:0", node("a", "Merge", "b:y:0"), node("b", "Neg", "a:output:0")))
    with pytest.raises(errors.InvalidArgumentError, match="no value"):
        client.run("stuck", ONE)


@pytest.mark.parametrize("first", ["a", "b"])
def test_a_component_takes_its_receives_in_the_order_in_which_they_arrive(client, first):
    ends = {"send_device": T0, "recv_device": T1, "send_device_incarnation": client.device.incarnation}
    nodes = [node("sum", "AddV2", "a:tensor:0", "b:tensor:0")]
    for name in "ab":
        nodes.append(node(name, "_Recv", tensor_name=name, **ends))
        nodes.append(node(f"negated_{name}", "Neg", f"{name}:tensor:0"))
        nodes.append(node(f"send_{name}", "_Send", f"negated_{name}:y:0", tensor_name=f"negated_{name}", **ends))
    client.register(function("part", "sum:z:0", *nodes))
    with ThreadPoolExecutor(1) as threads:
        total = threads.submit(client.run, "part", ONE)
        client.run("_Send", ONE, tensor_name=first, **ends)
        (answer,) = client.run("_Recv", tensor_name=f"negated_{first}", **ends)
        client.run("_Send", 3 * answer, tensor_name="ab".replace(first, ""), **ends)
        assert total.result() == [-2]


@pytest.mark.parametrize(("start", "expected"), [(1, 128), (100, 100)])
def test_a_lowered_loop_runs_until_its_condition_fails(client, start, expected):
    doubling = [
        node("limit", "Const", value=np.array(100, np.float32), dtype=ONE.dtype),
        node("bound", "Enter", "limit:output:0", frame_name="loop", is_constant=True),
        node("enter", "Enter", "x", frame_name="loop"),
        node("merge", "Merge", "enter:output:0", "next:output:0"),
        node("less", "Less", "merge:output:0", "bound:output:0"),
        node("cond", "LoopCond", "less:z:0"),
        node("switch", "Switch", "merge:output:0", "cond:output:0"),
        node("double", "AddV2", "switch:output_true:0", "switch:output_true:0"),
        node("next", "NextIteration", "double:z:0"),
        node("exit", "Exit", "switch:output_false:0"),
    ]
    client.register(function("doubling", "exit:output:0", *doubling))
    assert client.run("doubling", np.float32(start)) == [expected]


def test_a_failed_component_fails_those_who_wait_for_its_step(client):
    key = f"{T0};{client.device.incarnation:016x};{T1};edge;0:0"
    waiting = client.worker.future("RecvTensor", worker_pb2.RecvTensorRequest(step_id=5, rendezvous_key=key), 30)
    client.register(function("part", "n:product:0", node("n", "MatMul", "x", "x")))
    request = pb.RunComponentFunctionRequest(context_id=client.id, operation=operation("part", ONE, step=5))
    with pytest.raises(errors.InvalidArgumentError) as raised:
        client.eager.call("RunComponentFunction", request, 30)
    assert rpc_error(waiting.exception(), "").message == raised.value.message


def test_closing_a_context_aborts_an_op_that_waits_for_another_task(workers, client):
    with Client(workers, 1, id=client.id) as sender:
        receive = operation("_Recv", send_device=T1, recv_device=T0, tensor_name="never")
        receive.attrs["send_device_incarnation"].i = sender.device.incarnation
        before = counters(workers[1])["bytes_received"]
        request = pb.EnqueueRequest(context_id=client.id, queue=[{"operation": receive}])
        waiting = client.eager.future("Enqueue", request, 30)
        eventually(lambda: counters(workers[1])["bytes_received"] > before)
        client.close()
        assert waiting.code() == grpc.StatusCode.ABORTED


def test_a_key_from_before_a_restart_is_aborted(client):
    request = worker_pb2.RecvTensorRequest(rendezvous_key=f"{T0};{1:016x};{T1};edge;0:0")
    with pytest.raises(errors.AbortedError, match="restarted"):
        client.worker.call("RecvTensor", request, 30)


def test_frame_ids_are_those_that_tensorflow_gives():
    outer = frame_id(0, 0, b"while")
    assert (outer, frame_id(outer, 1, b"while/body/_1/while/while")) == (6315961604705615773, 1524684700944194831)


def test_views_rise_by_one_and_a_stale_close_is_ignored(client):
    with pytest.raises(errors.InvalidArgumentError, match="view"):
        client.eager.call("UpdateContext", pb.UpdateContextRequest(context_id=client.id, context_view_id=2), 30)
    client.eager.call("UpdateContext", pb.UpdateContextRequest(context_id=client.id, context_view_id=1), 30)
    client.close(view=0)
    assert client.view() == 1
    client.close(view=1)
    with pytest.raises(errors.AbortedError, match="closed"):
        client.view()


def test_releases_and_expiry_free_tensors(workers, client):
    client.run("Neg", ONE, id=1)
    with Client(workers, lease=2) as brief:
        brief.enqueue({"send_tensor": {"op_id": 1, "tensors": [tensor_to_proto(ONE)] * 2}})
        for _ in range(12):
            time.sleep(0.25)
            brief.view()
        assert counters(workers[0])["tensorflow_tensors"] == 3
        eventually(lambda: counters(workers[0])["tensorflow_tensors"] == 1)
        with pytest.raises(errors.AbortedError, match="expired"):
            brief.view()
    client.enqueue({"handle_to_decref": {"op_id": 1}})
    assert counters(workers[0])["tensorflow_tensors"] == 0


def test_contexts_are_limited_apart_from_native_ones(workers, client):
    ids, request = [next(context_ids) for _ in range(MOST_CONTEXTS)], client.creation
    with pytest.raises(errors.ResourceExhaustedError, match=str(MOST_CONTEXTS)):
        for request.context_id in ids:
            client.eager.call("CreateContext", request, 30)
    with eg.connect({"worker": workers}, token=TOKEN):
        assert eg.ones((), device=T0).item() == 1
    for id in ids:
        client.eager.call("CloseContext", pb.CloseContextRequest(context_id=id), 30)
    assert counters(workers[0])["tensorflow_contexts"] == 1


def reduce(client, value, timeout=30.0):
    keys = map(np.int32, (2, 1, 1))
    return client.run("CollectiveReduceV2", value, *keys, merge_op="Add", final_op="Id", timeout_seconds=timeout)[0]


def test_two_clients_that_chose_the_same_keys_do_not_meet(workers):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        ids = [next(context_ids), next(context_ids)]
        members = [stack.enter_context(Client(workers, index, id=id)) for id in ids for index in (0, 1)]
        assert list(threads.map(reduce, members, np.float32([1, 2, 10, 20]))) == [3, 3, 30, 30]


def test_members_that_disagree_on_the_shape_both_fail(workers, client):
    with Client(workers, 1, id=client.id) as other, ThreadPoolExecutor(2) as threads:
        for outcome in [threads.submit(reduce, client, np.ones((2, 3))), threads.submit(reduce, other, np.ones(6))]:
            with pytest.raises(errors.InvalidArgumentError, match="instance 1 of group 1"):
                outcome.result()


def test_another_tasks_member_inside_a_call_is_refused_and_does_not_hang(client):
    two = node("two", "Const", value=np.array(2, np.int32), dtype=np.dtype("i4"))
    member = node("member", "CollectiveReduceV2", "x", *["two:output:0"] * 3, merge_op="Add", final_op="Id")
    call = node("call", "inner", "x")
    call.device = T1
    client.register(function("inner", "member:data:0", two, member), function("outer", "call:y:0", call))
    with pytest.raises(errors.UnimplementedError, match="outside any worker's device scope"):
        client.run("outer", ONE)


def test_a_member_that_is_left_alone_reaches_its_timeout(client):
    with pytest.raises(errors.DeadlineExceededError, match="timeout"):
        reduce(client, ONE, timeout=0.3)
