"""Tensors and resources as TensorProtos.

A resource travels as a handle that names its device. A variant, such as a dataset, is a resource to our
ops and plans, and never travels.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from eagerly_core import dtypes, tensor_codec
from eagerly_core.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, UnimplementedError
from eagerly_core.names import full_task_name
from eagerly_core.specs import MAX_RANK, spec_of
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.v1.graph_pb2 import AttrValue, FunctionDef
from eagerly_protos.v1.tensor_pb2 import DT_RESOURCE, TensorProto
from eagerly_tensorflow.protocol import EAGER_SERVICE, LARGEST_MESSAGE, UNSTORED
from eagerly_tensorflow.serving.runtime import StockRuntime

DT_VARIANT = 21
_ENVELOPE = 1 << 12
_LENGTH_DELIMITED = 2
_STAYS = "a variant tensor, such as a dataset, cannot leave its task; use it in the device scope where it was made"


class Opaque:
    """A value that is not an array."""

    dtype = dtypes.resource
    held = None


class Variant(Opaque):
    pass


class Foreign(Opaque):
    """A value on another task. `given` names it in a request to that task."""

    def __init__(self, device: str, given: pb.Operation.Input) -> None:
        self.device = device
        self.given = pb.Operation.Input.FromString(given.SerializeToString())  # A copy, so the request can be freed.


def encode(value: Any, runtime: StockRuntime) -> TensorProto:
    if value.dtype is not dtypes.resource:
        _check_size(value, runtime)
        return tensor_codec.tensor_to_proto(value)
    if isinstance(value, Variant):
        raise UnimplementedError(_STAYS)
    if isinstance(value, Foreign):
        return value.given.tensor if value.given.HasField("tensor") else _identity(value, runtime)
    handle = pb.ResourceHandleProto(device=runtime.device.name, name=runtime.export(value))
    content = tensor_codec.to_bytes(np.array(handle.SerializeToString(), object)).tobytes()
    return TensorProto(dtype=DT_RESOURCE, tensor_shape=tensor_codec.shape_to_proto(()), tensor_content=content)


def encode_as_field(number: int, value: Any, runtime: StockRuntime) -> list[bytes | memoryview]:
    """The pieces of a serialised message with this one tensor. Protobuf would copy its elements four times."""
    pieces: list[bytes | memoryview]
    if value.dtype.hasobject:
        pieces = [encode(value, runtime).SerializeToString()]
    else:
        _check_size(value, runtime)
        head = TensorProto(tensor_shape=tensor_codec.shape_to_proto(value.shape))
        head.dtype = dtypes.NUMBERS[value.dtype]  # type: ignore[assignment]
        content = _field_start(TensorProto.TENSOR_CONTENT_FIELD_NUMBER, value.nbytes)
        pieces = [head.SerializeToString(), content, tensor_codec.to_bytes(value).data]
    return [_field_start(number, sum(map(len, pieces))), *pieces]


def _field_start(number: int, length: int) -> bytes:
    return tensor_codec.varint(number << 3 | _LENGTH_DELIMITED) + tensor_codec.varint(length)


def _check_size(value: Any, runtime: StockRuntime) -> None:
    if value.nbytes > LARGEST_MESSAGE - _ENVELOPE:
        raise ResourceExhaustedError(f"{spec_of(value)} does not fit the 2 GiB of one message; send it in slices")
    runtime.host.reserve(2 * value.nbytes)


def decode(proto: TensorProto, runtime: StockRuntime) -> Any:
    if proto.dtype == DT_VARIANT:
        raise UnimplementedError(_STAYS)
    if proto.dtype != DT_RESOURCE:
        count = math.prod(dim.size for dim in proto.tensor_shape.dim[: MAX_RANK + 1])
        runtime.host.reserve(count * dtypes.from_number(proto.dtype).itemsize)
        return tensor_codec.tensor_from_proto(proto)
    try:
        content = tensor_codec.from_bytes(proto.tensor_content, dtypes.string, ())
        handle = pb.ResourceHandleProto.FromString(content.item())
    except (DecodeError, InvalidArgumentError):
        raise InvalidArgumentError("a resource tensor must hold one handle in its tensor_content") from None
    if full_task_name(handle.device) != runtime.task:
        return Foreign(handle.device, pb.Operation.Input(tensor=proto))
    resource = runtime.exported.get(handle.name)
    if resource is None:
        raise NotFoundError(f"the resource {handle.name[:100]!r} no longer exists on {runtime.task}")
    return resource


def from_other_task(given: pb.Operation.Input, runtime: StockRuntime) -> Any:
    """What another task's handle stands for. A tensor is fetched; a resource stays where it is."""
    handle = given.remote_handle
    if handle.dtype == DT_VARIANT:
        raise UnimplementedError(_STAYS)
    foreign = Foreign(handle.device, given)
    return foreign if handle.dtype == DT_RESOURCE else decode(_identity(foreign, runtime), runtime)


def _identity(value: Foreign, runtime: StockRuntime) -> TensorProto:
    (tensor,) = outputs_at(
        value.device, "Identity", [value], {"T": AttrValue(type=value.given.remote_handle.dtype)}, runtime
    )
    return tensor


def outputs_at(
    device: str, op: str, inputs: Sequence[Any], attrs: Mapping[str, AttrValue], runtime: StockRuntime
) -> list[TensorProto]:
    """The outputs of one op, run by another task."""
    given = [x.given if isinstance(x, Foreign) else pb.Operation.Input(tensor=encode(x, runtime)) for x in inputs]
    operation = pb.Operation(id=UNSTORED, name=op, attrs=attrs, device=device, op_inputs=given)
    request = pb.EnqueueRequest(context_id=runtime.context_id, queue=[pb.QueueItem(operation=operation)])
    return list(runtime.ask(full_task_name(device), EAGER_SERVICE, "Enqueue", request).queue_response[0].tensor)


def relabel_attrs(attrs: Mapping[str, AttrValue]) -> None:
    """Declares each variant to be a resource."""
    for value in attrs.values():
        if value.type == DT_VARIANT:
            value.type = DT_RESOURCE
        elif DT_VARIANT in value.list.type:
            value.list.type[:] = [DT_RESOURCE if each == DT_VARIANT else each for each in value.list.type]


def relabelled(function: FunctionDef) -> FunctionDef:
    """A copy in which each variant is declared to be a resource."""
    copy = FunctionDef()
    copy.CopyFrom(function)
    for arg in (*copy.signature.input_arg, *copy.signature.output_arg):
        if arg.type == DT_VARIANT:
            arg.type = DT_RESOURCE
    for node in copy.node_def:
        relabel_attrs(node.attr)
    return copy
