"""A client that writes TensorFlow's requests by hand."""

import itertools

import numpy as np

from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.tensor_codec import tensor_from_proto, tensor_to_proto
from eagerly_core.transport.protocol import WORKER_SERVICE as NATIVE_SERVICE
from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.v1.graph_pb2 import FunctionDef, NodeDef
from eagerly_protos.v1.tensor_pb2 import DT_FLOAT, TensorProto
from eagerly_protos.v1.worker_pb2 import GetStatusRequest
from eagerly_tensorflow.protocol import EAGER_SERVICE, WORKER_SERVICE

TOKEN = "for-native-clients"
ONE = np.float32(1)
context_ids = itertools.count(2**63 + 1)


def protos(attrs):
    return {name: attr_kinds.to_proto(*v if type(v) is tuple else [v]) for name, v in attrs.items()}


def operation(name, *inputs, id=-1, step=0, **attrs):
    """An input is an array, a TensorProto, or the id of an op."""
    given = [
        {"remote_handle": {"op_id": x}}
        if type(x) is int
        else {"tensor": x if isinstance(x, TensorProto) else tensor_to_proto(x)}
        for x in inputs
    ]
    return pb.Operation(id=id, name=name, op_inputs=given, attrs=protos(attrs), func_step_id=step)


def node(name, op, *inputs, **attrs):
    return NodeDef(name=name, op=op, input=inputs, attr=protos(attrs))


def function(name, result, *nodes):
    """Of one float, `x`."""
    arguments = {"input_arg": [{"name": "x", "type": DT_FLOAT}], "output_arg": [{"name": "y", "type": DT_FLOAT}]}
    return FunctionDef(signature={"name": name, **arguments}, node_def=nodes, ret={"y": result})


class Client:
    """A context on one task."""

    def __init__(self, workers, index=0, lease=0, id=None):
        self.id = id or next(context_ids)
        self.eager, self.worker = (Stub(each, workers[index], Security()) for each in (EAGER_SERVICE, WORKER_SERVICE))
        cluster = {"job": [{"name": "worker", "tasks": dict(enumerate(workers))}]}
        server_def = {"cluster": cluster, "job_name": "worker", "task_index": index}
        self.creation = pb.CreateContextRequest(server_def=server_def, context_id=self.id, keep_alive_secs=lease)
        (self.device,) = self.eager.call("CreateContext", self.creation, 30).device_attributes

    def enqueue(self, *items):
        return self.eager.call("Enqueue", pb.EnqueueRequest(context_id=self.id, queue=items), 30).queue_response

    def run(self, *arguments, **keywords):
        (reply,) = self.enqueue({"operation": operation(*arguments, **keywords)})
        return list(map(tensor_from_proto, reply.tensor))

    def register(self, *functions):
        self.enqueue(*({"register_function": {"function_def": each}} for each in functions))

    def view(self):
        return self.eager.call("KeepAlive", pb.KeepAliveRequest(context_id=self.id), 30).context_view_id

    def close(self, view=99):
        self.eager.call("CloseContext", pb.CloseContextRequest(context_id=self.id, context_view_id=view), 30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self.eager.close()
        self.worker.close()


def counters(address):
    with Stub(NATIVE_SERVICE, address, Security(TOKEN)) as stub:
        return stub.call("GetStatus", GetStatusRequest(), 30).counters
