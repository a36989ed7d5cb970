"""Our messages have TensorFlow's field numbers, and both libraries load in one process."""

import mmap
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool

from eagerly_core.tensor_codec import read_varint, varint
from eagerly_core.transport.rpc import wire_name
from eagerly_protos.tensorflow import eager_pb2, worker_pb2
from eagerly_protos.v1 import cluster_pb2, graph_pb2, tensor_pb2

FILES = [module.DESCRIPTOR for module in (eager_pb2, worker_pb2, cluster_pb2, graph_pb2, tensor_pb2)]
OUR_FIELD = 1000
SYNTAX_FIELD, LAST_FIELD = 12, 14


def embedded(libraries, name):
    """The wheel has no modules for the services, but its libraries hold every file's serialised descriptor."""
    marker = b"\x0a" + varint(len(name)) + name.encode() + b"\x12"
    library, start = next((each, found) for each in libraries if (found := each.find(marker)) >= 0)
    end, number = start, 0
    while number != SYNTAX_FIELD:
        tag, position = read_varint(library, end)
        if not max(number, 1) <= tag >> 3 <= LAST_FIELD or tag & 7 not in (0, 2):
            break
        number, (size, position) = tag >> 3, read_varint(library, position)
        end = position + size * (tag & 7 == 2)
    return descriptor_pb2.FileDescriptorProto.FromString(library[start:end])


@pytest.fixture(scope="module")
def theirs():
    libraries, pool, loaded = [], descriptor_pool.DescriptorPool(), set()
    for name in ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2"):
        with Path(tf.__file__).with_name(name).open("rb") as file:
            libraries.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def load(name):
        if name not in loaded:
            loaded.add(name)
            described = embedded(libraries, name)
            for needed in described.dependency:
                load(needed)
            pool.Add(described)

    for name in ("eager_service", "worker", "transport_options"):
        load(f"tensorflow/core/protobuf/{name}.proto")
    return pool


def their_name(name):
    return name.replace("eagerly.v1.", "tensorflow.").removeprefix("eagerly.")


def compare(ours, theirs):
    for field in ours.fields:
        if field.number == OUR_FIELD:
            assert OUR_FIELD not in theirs.fields_by_number
            continue
        other = theirs.fields_by_name[field.name]
        assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated), field
        assert bool(field.containing_oneof) == bool(other.containing_oneof), field
        if field.message_type:
            assert field.message_type.name == other.message_type.name, field
    for inner in ours.nested_types:
        compare(inner, theirs.nested_types_by_name[inner.name])


@pytest.mark.parametrize(
    "ours", [m for file in FILES for m in file.message_types_by_name.values()], ids=lambda m: m.name
)
def test_each_field_has_tensorflows_number_type_and_repetition(theirs, ours):
    name = "tensorflow.ServerDef" if ours.name == "ServerDef" else their_name(ours.full_name)
    name = name.replace("eager.ResourceHandleProto", "ResourceHandleProto")
    compare(ours, theirs.FindMessageTypeByName(name))


def test_each_dtype_has_tensorflows_number(theirs):
    numbers = {value.name: value.number for value in theirs.FindEnumTypeByName("tensorflow.DataType").values}
    assert dict(tensor_pb2.DataType.items()).items() <= numbers.items()


def test_each_method_has_tensorflows_messages(theirs):
    def described(method):
        return method.input_type.name, method.output_type.name, method.client_streaming, method.server_streaming

    ours = eager_pb2.DESCRIPTOR.services_by_name["EagerService"]
    other = theirs.FindServiceByName(wire_name(ours))
    for method in ours.methods:
        assert described(method) == described(other.methods_by_name[method.name])


@pytest.mark.timeout(180)
@pytest.mark.parametrize("order", [1, -1], ids=["ours-first", "tensorflow-first"])
def test_both_libraries_load_in_one_process(order):
    imports = ["import eagerly as eg, eagerly_tensorflow.serving.service", "import tensorflow as tf"][::order]
    program = "\n".join([*imports, "print(eg.sum(eg.asarray(tf.range(4).numpy())).item())"])
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "6\n"
