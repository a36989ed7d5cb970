"""The port of a --tensorflow worker: large and bad messages, limits, deadlines, and the wait for calls on SIGTERM."""

import contextlib
import queue
import socket
import struct
import subprocess
import time

import grpc
import numpy as np
import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

import eagerly as eg
from eagerly import errors
from eagerly_core.tensor_codec import tensor_from_proto
from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.rpc import open_channel
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.tensorflow import worker_pb2
from eagerly_tensorflow.serving.calls import MOST_CALLS, MOST_CONNECTIONS
from faults import frozen
from raw_client import ONE, TOKEN, Client, counters, function, node, operation
from support import EAGERLY, PLUGINS, T0, T1, eventually, serving

ENQUEUE, STATUS = "/tensorflow.eager.EagerService/Enqueue", "/tensorflow.WorkerService/GetStatus"
MIB = 1 << 20
LIMIT = 400 * MIB


def start(*flags):
    return serving("worker", "--tensorflow", "--allow-code", *flags, env={"EAGERLY_TOKEN": TOKEN})


@pytest.fixture(scope="module")
def worker():
    with start("--memory-limit", LIMIT) as worker:
        yield worker


@pytest.fixture
def client(worker):
    with Client([worker.address]) as client:
        yield client


def request(client, *arguments, **keywords):
    return pb.EnqueueRequest(context_id=client.id, queue=[{"operation": operation(*arguments, **keywords)}])


def result(reply):
    parsed = pb.EnqueueResponse.FromString(reply) if isinstance(reply, bytes) else reply
    return tensor_from_proto(parsed.queue_response[0].tensor[0])


@contextlib.contextmanager
def streaming(client, *requests):
    """The replies of a StreamingEnqueue, which stays open after these requests."""
    outgoing = queue.SimpleQueue()
    for each in requests:
        outgoing.put(each if isinstance(each, bytes) else each.SerializeToString())
    replies = client.eager.stream("StreamingEnqueue", iter(outgoing.get, None), 50)
    try:
        yield replies
    finally:
        outgoing.put(None)
        replies.cancel()


def outcome(channel, path, message=b"", **options):
    """The finished call, with its `code()` and `details()`."""
    call = channel.unary_unary(path).future(message, 30, **options)
    call.exception()
    return call


@contextlib.contextmanager
def arriving(address, calls):
    """Waits, after the block, until the worker has read the requests of these calls."""
    before = counters(address)["bytes_received"]
    yield
    eventually(lambda: counters(address)["bytes_received"] >= before + sum(each.ByteSize() for each in calls), 50)


def fetch(client, name):
    key = f"{T0};{client.device.incarnation:016x};{T1};{name};0:0"
    return worker_pb2.RecvTensorRequest(step_id=client.id - 2**64, rendezvous_key=key)


def offer(client, name, value):
    incarnation = client.device.incarnation
    client.run("_Send", value, send_device=T0, recv_device=T1, tensor_name=name, send_device_incarnation=incarnation)


def waiting_op(client, name):
    """It ends when `name` is offered."""
    ends = {"send_device": T0, "recv_device": T1, "send_device_incarnation": client.device.incarnation}
    return request(client, "_Recv", tensor_name=name, **ends)


def fill(client, id, size):
    client.run("Fill", np.int32([size // 4]), ONE, id=id)


def resident(worker):
    return psutil.Process(worker.pid).memory_info().rss


def is_healthy(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 20)
    return reply.status == reply.SERVING


# Messages


def test_large_messages_pass_both_ways(client):
    value = np.arange(3 * MIB, dtype=np.float32)
    np.testing.assert_array_equal(client.run("Neg", value)[0], -value)
    offer(client, "large", value)
    reply = client.worker.call("RecvTensor", fetch(client, "large"), 20)
    np.testing.assert_array_equal(tensor_from_proto(reply.tensor), value)


def test_a_stream_carries_more_than_its_window(client):
    value = np.ones(MIB // 4, np.float32)
    with streaming(client, *[request(client, "Sum", value, np.int32(0))] * 20) as replies:
        assert [result(next(replies)) for _ in range(20)] == [value.size] * 20


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_requests_may_be_compressed(client, compression):
    value = np.zeros(100_000, np.float32)
    call = client.eager.channel.unary_unary(ENQUEUE, pb.EnqueueRequest.SerializeToString, pb.EnqueueResponse.FromString)
    reply = call(request(client, "Exp", value), 20, compression=compression)
    np.testing.assert_array_equal(tensor_from_proto(reply.queue_response[0].tensor[0]), value + 1)


def test_a_bad_message_ends_its_call_alone(client):
    channel = client.eager.channel
    malformed, empty = outcome(channel, ENQUEUE, b"\xff"), channel.stream_unary(ENQUEUE).future(iter(()), 30)
    assert malformed.code() == StatusCode.INVALID_ARGUMENT and "not a EnqueueRequest" in malformed.details()
    assert empty.code() == StatusCode.INVALID_ARGUMENT and "exactly one" in empty.details()
    assert outcome(channel, STATUS).code() == StatusCode.OK


@pytest.mark.parametrize("text", ["100% \n%41", "x" + " " * 3000, "x" + "%" * 30_000], ids=["signs", "spaces", "long"])
def test_any_text_makes_a_valid_status(client, text):
    with pytest.raises(errors.InvalidArgumentError) as raised:
        client.run("CheckNumerics", np.float32("nan"), message=text)
    assert text[:99].strip() in raised.value.message


# The memory limit


def peak(worker):
    with open(f"/proc/{worker.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) << 10


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Deflate])
def test_a_message_past_the_memory_limit_is_refused_before_it_fills_the_worker(compression):
    with start("--memory-limit", LIMIT) as worker, open_channel(worker.address, Security()) as channel:
        refused = outcome(channel, ENQUEUE, bytes(LIMIT), compression=compression)
        assert refused.code() == StatusCode.RESOURCE_EXHAUSTED, refused.details()
        assert peak(worker) < LIMIT
        assert outcome(channel, STATUS).code() == StatusCode.OK


def test_messages_that_fit_the_memory_limit_only_one_by_one_do_not_pass_it_together():
    with start("--memory-limit", LIMIT) as worker, Client([worker.address]) as client:
        message = request(client, "Size", np.zeros(LIMIT // 9, np.uint8)).SerializeToString()
        calls = [client.eager.channel.unary_unary(ENQUEUE).future(message, 50) for _ in range(16)]
        assert [result(call.result()) for call in calls] == [LIMIT // 9] * 16
        assert peak(worker) < LIMIT


def test_large_messages_of_waiting_calls_are_refused_once_they_fill_the_worker():
    with start("--memory-limit", LIMIT) as worker, Client([worker.address]) as client:
        message = waiting_op(client, "never")
        message.queue.extend(request(client, "Size", np.zeros(LIMIT // 9, np.uint8)).queue)
        calls = [client.eager.channel.unary_unary(ENQUEUE).future(message.SerializeToString(), 50) for _ in range(9)]
        eventually(lambda: any(call.done() for call in calls), 40)
        refused = next(call for call in calls if call.done())
        assert refused.code() == StatusCode.RESOURCE_EXHAUSTED and "--memory-limit" in refused.details()
        for call in calls:
            call.cancel()
        assert outcome(client.eager.channel, STATUS).code() == StatusCode.OK


def test_a_call_whose_message_never_comes_does_not_stop_the_others(client):
    outgoing = queue.SimpleQueue()
    stalled = client.eager.channel.stream_unary(ENQUEUE).future(iter(outgoing.get, None), 50)
    try:
        assert [client.run("Neg", ONE)[0] for _ in range(3)] == [-1] * 3
        outgoing.put(request(client, "Neg", ONE).SerializeToString())
        assert result(stalled.result()) == -1
    finally:
        outgoing.put(None)


def test_calls_that_wait_with_large_requests_do_not_hold_up_the_others(worker, client):
    message = waiting_op(client, "never")
    message.queue.extend(request(client, "Size", np.zeros(2 * MIB, np.uint8)).queue)
    with arriving(worker.address, [message] * 60):  # With a whole turn each, they would outlast the wait.
        calls = [client.eager.channel.unary_unary(ENQUEUE).future(message.SerializeToString(), 50) for _ in range(60)]
    assert not any(call.done() for call in calls) and client.run("Neg", ONE)[0] == -1
    for call in calls:
        call.cancel()


def test_a_refused_message_lets_those_before_it_finish(client):
    with streaming(client, waiting_op(client, "gate"), request(client, "Neg", ONE), bytes(LIMIT // 3)) as replies:
        offer(client, "gate", ONE)
        assert [result(next(replies)), result(next(replies))] == [1, -1]
        assert replies.code() == StatusCode.RESOURCE_EXHAUSTED


def test_a_failed_op_does_not_keep_its_inputs(worker, client):
    fill(client, 1, 150 * MIB)
    before = resident(worker)
    with pytest.raises(errors.InvalidArgumentError):
        client.run("GatherV2", 1, np.int32(2**30), np.int32(0))
    client.enqueue({"handle_to_decref": {"op_id": 1}})
    eventually(lambda: resident(worker) < before - 100 * MIB)  # A worker keeps freed memory for five seconds.


# Deadlines and cancellation


@pytest.mark.parametrize("ending", ["deadline", "cancel"])
def test_a_fetch_that_has_ended_does_not_take_the_tensor(worker, client, ending):
    with arriving(worker.address, [fetch(client, "late")]):
        call = client.worker.future("RecvTensor", fetch(client, "late"), 0.5 if ending == "deadline" else 30)
    if ending == "cancel":
        call.cancel()
    assert call.code() == (StatusCode.CANCELLED if ending == "cancel" else StatusCode.DEADLINE_EXCEEDED)
    assert outcome(client.worker.channel, STATUS).code() == StatusCode.OK  # It follows the cancellation on the wire.
    offer(client, "late", ONE)
    assert tensor_from_proto(client.worker.call("RecvTensor", fetch(client, "late"), 20).tensor) == 1


def test_a_deadline_stops_an_endless_loop(worker, client):
    loop = [
        node("enter", "Enter", "x", frame_name="loop"),
        node("merge", "Merge", "enter:output:0", "next:output:0"),
        node("next", "NextIteration", "merge:output:0"),
    ]
    client.register(function("spin", "x", *loop))
    with pytest.raises(errors.DeadlineExceededError):
        client.eager.call("Enqueue", request(client, "spin", ONE), 0.5)
    eventually(lambda: psutil.Process(worker.pid).cpu_percent(0.3) < 10)


# Calls that share a connection or a worker


@pytest.mark.timeout(180)
def test_calls_past_the_limit_are_refused_and_ended_ones_free_their_places():
    with start() as worker, Client([worker.address]) as client:
        never, calls = fetch(client, "never"), []
        # In batches, since grpcio drops calls once a thousand wait to be taken up.
        for _ in range(MOST_CALLS // 512):
            with arriving(worker.address, [never] * 512):
                calls += [client.worker.future("RecvTensor", never, 170) for _ in range(512)]
        refusal = outcome(client.eager.channel, STATUS)
        assert refusal.code() == StatusCode.RESOURCE_EXHAUSTED and str(MOST_CALLS) in refusal.details()
        with eg.connect({"worker": [worker.address]}, token=TOKEN, transport="grpc"):
            assert eg.ones((), device=T0).item() == 1 and is_healthy(worker.address)
        calls.pop().cancel()
        eventually(lambda: outcome(client.eager.channel, STATUS).code() == StatusCode.OK)
        for call in calls:
            call.cancel()


def test_connections_past_the_limit_are_closed():
    def is_greeted(connection):
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + struct.pack(">IBI", 4, 0, 0))
            return bool(connection.recv(1))

    if psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[0] < MOST_CONNECTIONS + 100:
        pytest.skip("this process may not open enough sockets")
    with start() as worker:
        with contextlib.ExitStack() as stack:
            opened = (socket.create_connection(split_address(worker.address), 20) for _ in range(MOST_CONNECTIONS + 5))
            assert sum(bool(is_greeted(stack.enter_context(each))) for each in opened) == MOST_CONNECTIONS
        eventually(lambda: outcome(open_channel(worker.address, Security()), STATUS).code() == StatusCode.OK)


def test_a_long_kernel_holds_up_no_other_call_on_its_connection():
    with start() as worker, Client([worker.address]) as client:
        client.run("Fill", np.int32([3000, 3000]), np.int32(2**30 + 1), id=1)
        # BLAS has no product of integers, so the second takes minutes.
        requests = request(client, "Neg", ONE), request(client, "MatMul", 1, 1, id=2)
        with contextlib.ExitStack() as stack:
            with arriving(worker.address, requests):
                replies = stack.enter_context(streaming(client, *requests))
                assert result(next(replies)) == -1
            assert client.run("Neg", ONE) == [-1]
            assert not replies.done()


def test_a_client_that_stops_reading_harms_nobody_and_can_go_on(worker, client):
    fill(client, 1, 8 * MIB)
    before = counters(worker.address)["ops"]
    with streaming(client, *[request(client, "Identity", 1)] * 100) as replies:
        eventually(lambda: counters(worker.address)["ops"] > before)
        eventually(lambda: psutil.Process(worker.pid).cpu_percent(0.3) < 10)
        assert counters(worker.address)["ops"] < before + 10
        fill(client, 2, 100 * MIB)
        assert sum(len(next(replies)) for _ in range(6)) > 40 * MIB


def test_a_fetch_has_the_value_that_a_variable_had_when_it_was_sent(client):
    value = np.zeros(100_000, np.float32)
    client.run("VarHandleOp", id=1, dtype=ONE.dtype, shape=(value.shape, "shape"))
    client.run("AssignVariableOp", 1, value)
    client.run("AssignAddVariableOp", 1, value + 1)
    client.run("ReadVariableOp", 1, id=2, dtype=ONE.dtype)
    offer(client, "weights", 2)
    client.enqueue({"handle_to_decref": {"op_id": 2}})
    client.run("AssignAddVariableOp", 1, value + 1)
    reply = client.worker.call("RecvTensor", fetch(client, "weights"), 20)
    np.testing.assert_array_equal(tensor_from_proto(reply.tensor), value + 1)


def test_finished_calls_and_connections_leave_no_threads_or_descriptors():
    def come_and_go(name):
        requests = [waiting_op(client, f"{name}.{each}") for each in range(3)]
        with open_channel(worker.address, Security()) as channel:
            with arriving(worker.address, requests):
                calls = [channel.unary_unary(ENQUEUE).future(each.SerializeToString(), 30) for each in requests]
            offer(client, f"{name}.0", ONE)
            assert result(calls[0].result()) == 1
            calls[1].cancel()
        assert is_healthy(worker.address)
        eventually(lambda: not counters(worker.address)["tensorflow_calls"])

    with start() as worker, Client([worker.address]) as client:
        process = psutil.Process(worker.pid)
        descriptors = process.num_fds()
        come_and_go("first")  # It makes the threads that the pools keep.
        threads = process.num_threads()
        for round in range(10):
            come_and_go(round)
        eventually(lambda: process.num_threads() < threads + 5 and process.num_fds() <= descriptors)


def test_ops_bytes_and_errors_are_counted(worker, client):
    before = counters(worker.address)
    client.run("Neg", np.ones(1000, np.float32), id=1)
    client.run("Identity", 1)
    offer(client, "counted", 1)
    client.worker.call("RecvTensor", fetch(client, "counted"), 20)
    with pytest.raises(errors.NotFoundError):
        client.run("Nothing")
    rise = {name: count - before[name] for name, count in counters(worker.address).items()}
    assert (rise["ops"], rise["errors"]) == (4, 1)
    assert 4000 < rise["bytes_received"] < 5000 and 8000 < rise["bytes_sent"] < 9000


# The port


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_native_clients_share_the_port(host):
    value = np.arange(5 * MIB, dtype=np.float32)
    with start("--listen", f"{host}:0", "--insecure") as worker:
        address = worker.address.replace("0.0.0.0", "127.0.0.1")
        assert is_healthy(address)
        with pytest.raises(errors.UnauthenticatedError):
            eg.connect({"worker": [address]}, token="wrong")
        for transport in ("auto", "grpc"):
            with eg.connect({"worker": [address]}, token=TOKEN, transport=transport), Client([address]) as stock:
                np.testing.assert_array_equal((-eg.asarray(value, device=T0)).numpy(), -value)
                assert stock.run("Neg", ONE) == [-1]


def test_a_connection_that_tensorflow_has_used_is_no_way_round_the_token(client):
    assert outcome(client.worker.channel, STATUS).code() == StatusCode.OK
    assert outcome(client.worker.channel, "/eagerly.v1.Worker/GetStatus").code() == StatusCode.UNAUTHENTICATED


def test_a_kernel_that_holds_the_interpreter_is_not_taken_for_a_frozen_worker(worker):
    with (
        start() as busy,
        eg.connect({"worker": [worker.address, busy.address]}, token=TOKEN, failure_timeout=1) as context,
    ):
        slow = context.upload_module(PLUGINS).sleep_holding_the_interpreter(eg.asarray(2.5, device=T1))
        time.sleep(0.2)  # A worker that holds the interpreter cannot say so.
        # The other worker has never spoken to the busy one.
        assert eg.ones(9, device=T0).to_device(T1).numpy().sum() == 9
        assert slow.item() == 2.5
        with frozen(busy.pid), pytest.raises(errors.UnavailableError, match="silent"):
            (slow + 1).item()


def refusal(*flags):
    ended = subprocess.run([*EAGERLY, "worker", "--tensorflow", *flags], capture_output=True, text=True, timeout=50)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    return ended.stderr


def test_a_port_that_is_taken_is_named(worker):
    assert f"cannot listen on {worker.address}: Address already in use" in refusal("--listen", worker.address)


def test_tls_is_refused():
    assert "--tensorflow cannot be used with TLS" in refusal("--tls-server-name", "worker.test")


def test_requests_that_have_arrived_are_finished_on_sigterm():
    value, uploads = np.arange(2 * MIB, dtype=np.float32), queue.SimpleQueue()
    with start() as worker, contextlib.ExitStack() as stack:
        client = Client([worker.address])
        stack.callback(client.eager.close)
        stack.callback(client.worker.close)
        stack.callback(uploads.put, None)
        upload = client.eager.channel.stream_unary(ENQUEUE).future(iter(uploads.get, None), 50)
        gate = waiting_op(client, "gate")
        with arriving(worker.address, [gate]):
            replies = stack.enter_context(streaming(client, gate, *[request(client, "Neg", ONE)] * 500))
        worker.terminate()
        eventually(lambda: not is_healthy(worker.address))
        offer(client, "gate", ONE)
        assert [result(next(replies)) for _ in range(501)] == [1] + [-1] * 500
        with pytest.raises(subprocess.TimeoutExpired):
            worker.wait(0.5)  # A call has begun, so the worker waits for its message.
        uploads.put(request(client, "Neg", value).SerializeToString())
        np.testing.assert_array_equal(result(upload.result()), -value)
        assert worker.wait(20) == 0
        assert replies.code() == StatusCode.UNAVAILABLE
