"""The worker as another client would meet it: plain gRPC, and what worker.proto says."""

import contextlib
import itertools
import queue
import secrets
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import eagerly as eg
from eagerly_protos.v1 import worker_pb2 as pb
from eagerly_protos.v1.graph_pb2 import AttrValue
from eagerly_protos.v1.tensor_pb2 import DT_FLOAT
from support import ROOT, T0, TASKS, serving

PROTOS = ROOT / "protos"
CODES = {code.value[0]: code.name for code in grpc.StatusCode}
ADD = {"id": 20, "op": "AddV2", "attrs": {"T": AttrValue(type=DT_FLOAT)}, "inputs": 2, "outputs": 1}
TWO = {"id": 21, "dtype": DT_FLOAT, "shape": [1], "content": np.float32(2).tobytes()}


class PlainClient:
    def __init__(self, channel, token):
        self.channel = channel
        self.metadata = [("authorization", f"Bearer {token}")]

    def open_link(self, context=None, **fields):
        request = pb.OpenLinkRequest(
            target=pb.Endpoint(task=TASKS[0], context=context or secrets.randbits(62) + 1),
            options=pb.ContextOptions(lease_seconds=30, failure_seconds=10),
            **{"link": secrets.randbits(62), "epoch": 1} | fields,
        )
        call = self.channel.unary_unary("/eagerly.v1.Worker/OpenLink", None, pb.OpenLinkResponse.FromString)
        return call(request.SerializeToString(), 10, self.metadata)

    @contextlib.contextmanager
    def stream(self, ticket=None):
        """Gives `exchange(**fields)`, which sends a frame and returns the next with a value or a fatal error."""
        outbox, seq = queue.SimpleQueue(), itertools.count(1)
        outbox.put(pb.Frame(ticket=ticket or self.open_link().ticket))
        call = self.channel.stream_stream("/eagerly.v1.Worker/Stream", pb.Frame.SerializeToString, pb.Frame.FromString)
        replies = call(iter(outbox.get, None), 20, self.metadata)

        def exchange(answered=True, **fields):
            outbox.put(pb.Frame(**{"seq": next(seq)} | fields))
            return answered and next(frame for frame in replies if frame.values or frame.HasField("fatal"))

        try:
            next(replies)
            yield exchange
            outbox.put(pb.Frame(fatal=pb.Status(code=1)))
            list(replies)
        finally:
            outbox.put(None)


@contextlib.contextmanager
def plain_client(address, token):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield PlainClient(channel, token)


@pytest.fixture
def plain(cluster):
    with plain_client(cluster.server_def.tasks[TASKS[0]], cluster.token) as client:
        yield client
    with eg.connect(cluster):
        assert eg.ones(1, device=T0).item() == 1, "the worker serves on"


def test_the_generated_code_is_not_stale(tmp_path):
    sources = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'all.pb'}", *sources]
    subprocess.run(command, cwd=PROTOS, check=True)
    compiled = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "all.pb").read_bytes()).file
    assert len(compiled) == len(list(PROTOS.rglob("*_pb2.py")))

    def without_json_names(message):
        for field in getattr(message, "field", ()):
            field.ClearField("json_name")
        for nested in getattr(message, "nested_type", getattr(message, "message_type", ())):
            without_json_names(nested)
        return message

    for fresh in compiled:
        module = __import__(fresh.name.removesuffix(".proto").replace("/", ".") + "_pb2", fromlist=["DESCRIPTOR"])
        committed = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        assert without_json_names(committed) == without_json_names(fresh), f"{fresh.name} changed: run `make protos`"


def test_importing_eagerly_starts_no_thread_and_opens_no_socket():
    script = (
        "import eagerly, psutil, threading; print(threading.active_count(), psutil.Process().net_connections('all'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 []\n"


def test_the_steps_in_the_proto_file_run_an_op(plain):
    with plain.stream() as exchange:
        (answer,) = exchange(templates=[ADD], values=[TWO], code=[20, 22, 21, 21, -21, pb.FETCH, 22, 23]).values
    assert (answer.id, answer.dtype, answer.shape, answer.content) == (23, DT_FLOAT, [1], np.float32(4).tobytes())


def test_health_needs_no_token_and_everything_else_does(plain):
    answer = health_pb2_grpc.HealthStub(plain.channel).Check(health_pb2.HealthCheckRequest(), 10)
    assert answer.status == answer.SERVING
    reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    for method in [
        reflection,
        *(f"/eagerly.v1.Worker/{name}" for name in pb.DESCRIPTOR.services_by_name["Worker"].methods_by_name),
    ]:
        for metadata in ([], [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError) as caught:
                plain.channel.unary_unary(method)(b"", 10, metadata)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("command", ["worker", "coordinator"])
def test_reflection_describes_the_services(command):
    with serving(command, "--listen", "127.0.0.1:0") as server, plain_client(server.address, "") as client:
        database = ProtoReflectionDescriptorDatabase(client.channel)
        assert {f"eagerly.v1.{command.title()}", "grpc.health.v1.Health"} <= set(database.get_services())
        assert database.FindFileContainingSymbol("eagerly.v1.Frame").name == pb.DESCRIPTOR.name


@pytest.mark.parametrize(
    ("template", "value", "code", "text"),
    [
        ({"op": "Nonesuch"}, {}, "NOT_FOUND", "Nonesuch"),
        ({"attrs": {}}, {}, "INVALID_ARGUMENT", "attr T"),
        ({"outputs": 2}, {}, "INVALID_ARGUMENT", "gives 1"),
        ({}, {"id": 99}, "INVALID_ARGUMENT", "handle 21"),
        ({}, {"shape": [1 << 40]}, "INVALID_ARGUMENT", "bytes"),
        ({}, {"shape": [1] * 33}, "INVALID_ARGUMENT", "rank is at most 32"),
        ({}, {"shape": [-1]}, "INVALID_ARGUMENT", "negative"),
        ({}, {"dtype": 20}, "INVALID_ARGUMENT", "resource"),
        ({}, {"dtype": 99}, "INVALID_ARGUMENT", "99"),
    ],
)
def test_a_bad_template_or_value_fails_its_op_and_the_context_goes_on(plain, template, value, code, text):
    with plain.stream() as exchange:
        (answer,) = exchange(templates=[ADD | template], values=[TWO | value], code=[20, 22, 21, 21, 1, 22, 23]).values
        assert CODES[answer.error.code] == code and text in answer.error.message
        assert exchange(values=[TWO | {"id": 30}], code=[pb.FETCH, 30, 31]).values[0].content == TWO["content"]


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ({"code": [77, 1, 2]}, "INVALID_ARGUMENT"),
        ({"templates": [ADD], "code": [20, 22, 21]}, "INVALID_ARGUMENT"),
        ({"templates": [ADD | {"inputs": 1 << 30}]}, "INVALID_ARGUMENT"),
        ({"seq": 5}, "INVALID_ARGUMENT"),
        ({"attachments": [pb.Attachment(size=8, loan=1)]}, "RESOURCE_EXHAUSTED"),
        ({"templates": [pb.Template(id=100 + k, op="NoOp") for k in range(65_537)]}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_malformed_frame_ends_only_its_own_context(plain, frame, code):
    with plain.stream() as exchange:
        assert CODES[exchange(**frame).fatal.code] == code


def test_queued_work_is_limited(plain):
    wait = {"id": 20, "op": "_RecvFrom", "outputs": 1, "peers": [pb.Endpoint(task="peer", context=1)]}
    wait["attrs"] = {"T": AttrValue(type=DT_FLOAT), "from_task": AttrValue(s=b"peer"), "key": AttrValue(s=b"k")}
    with plain.stream() as exchange:
        exchange(templates=[wait], code=[pb.SYNC, 30, 20, 22])
        exchange(code=[-30] * (1 << 23), answered=False)
        assert CODES[exchange(code=[-30] * (1 << 23)).fatal.code] == "RESOURCE_EXHAUSTED"


def test_a_message_over_the_size_limit_is_refused(plain):
    with pytest.raises(grpc.RpcError) as caught:
        plain.channel.unary_unary("/eagerly.v1.Worker/GetStatus")(bytes(18 << 20), 10, plain.metadata)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_one_client_cannot_name_anothers_tensors_or_take_its_context(plain, ctx):
    private = [eg.full((1,), 7.0, device=T0) for _ in range(5)]
    ctx.sync()
    with plain.stream() as exchange:
        for handle in range(pb.FIRST_ID, 60):
            assert CODES[exchange(code=[pb.FETCH, handle, 100]).values[0].error.code] == "INVALID_ARGUMENT"
    assert private[0].item() == 7
    with plain.stream(plain.open_link(context=12345).ticket), pytest.raises(grpc.RpcError, match="another link"):
        plain.open_link(context=12345)


def test_a_lane_needs_an_unused_ticket(plain):
    offer = plain.open_link()
    with plain.stream(offer.ticket):
        for ticket in (offer.ticket, b"guessed"):
            greeting = pb.Frame(ticket=ticket).SerializeToString()
            with socket.create_connection(("127.0.0.1", offer.tcp_port), 10) as lane:
                lane.sendall(len(greeting).to_bytes(4, "little") + greeting)
                assert lane.recv(10) == b""
            with pytest.raises(grpc.RpcError, match="ticket"), plain.stream(ticket):
                pass


def test_the_number_of_contexts_is_limited():
    with serving("worker") as worker, plain_client(worker.address, "") as client, contextlib.ExitStack() as connected:
        for _ in range(256):
            connected.enter_context(client.stream())
        with pytest.raises(eg.errors.ResourceExhaustedError, match="256"), eg.connect({"worker": [worker.address]}):
            eg.ones(1, device=T0).numpy()
