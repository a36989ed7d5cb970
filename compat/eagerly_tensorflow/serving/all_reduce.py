"""CollectiveReduceV2. Its ring is TensorFlow's, chunk for chunk, so that stock workers can be members too."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf import any_pb2

from eagerly_core import dtypes, tensor_codec
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError, UnimplementedError, as_error, to_status
from eagerly_core.names import full_task_name, parse_task
from eagerly_core.ops.registry import Op
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Spec, spec_of
from eagerly_core.transport.dialed_link import random_id
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.transport.protocol import ABORT_KEY
from eagerly_protos.tensorflow import worker_pb2 as pb
from eagerly_tensorflow.protocol import WORKER_SERVICE
from eagerly_tensorflow.serving.runtime import CHECK_SECONDS, StockRuntime

_MERGES = {"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
_ALIGNMENT = 64
_CHUNK_TYPE = "type.googleapis.com/tensorflow.RecvBufRespExtra"
_REMEMBERED_INSTANCES = 1 << 14


class Collectives:
    """A context's side of the RPCs of collectives. Each takes a `check` that raises once its caller has gone."""

    def __init__(self) -> None:
        self.joined: dict[int, list[pb.DeviceAttributes]] = {}  # As a member: each group's devices, by rank.
        self.agreed: dict[tuple[int, int], Spec] = {}  # As a member: the instances that the leader has accepted.
        self.chunks = Mailbox(lambda _: True)  # By "group:instance".
        self._groups: dict[int, tuple[int, dict[str, pb.DeviceAttributes]]] = {}  # As the leader.
        self._instances: dict[tuple[int, int], Spec] = {}
        self._changed = threading.Condition()

    def complete_group(self, request: pb.CompleteGroupRequest, check: Callable[[], None]) -> pb.CompleteGroupResponse:
        key, device = request.group_key, request.device_attributes
        parse_task(device.name)
        with self._changed:
            size, members = self._groups.setdefault(key, (request.group_size, {}))
            if size != request.group_size or (device.name not in members and len(members) >= size):
                raise InvalidArgumentError(
                    f"{device.name} cannot join group {key} as one of {request.group_size}: that group has the "
                    f"size {size}, and the members {sorted(members)}"
                )
            members[device.name] = device
            self._changed.notify_all()
            while len(members) < size:
                check()
                self._changed.wait(CHECK_SECONDS)
        return pb.CompleteGroupResponse(
            group_key=key,
            group_size=size,
            device_type=request.device_type,
            num_tasks=len(set(map(parse_task, members))),
            device_attributes=[members[name] for name in sorted(members, key=lambda name: (parse_task(name), name))],
        )

    def complete_instance(self, request: pb.CompleteInstanceRequest, _: object) -> pb.CompleteInstanceResponse:
        if request.type:
            raise UnimplementedError(f"{request.name[:200]}: an eagerly worker leads no collective but all-reduce")
        spec = Spec(dtypes.from_number(request.data_type), tensor_codec.shape_from_proto(request.shape))
        with self._changed:
            first = self._instances.setdefault((request.group_key, request.instance_key), spec)
            if len(self._instances) > _REMEMBERED_INSTANCES:
                del self._instances[next(iter(self._instances))]
        if first != spec:
            raise InvalidArgumentError(
                f"instance {request.instance_key} of group {request.group_key} reduces {first}, but "
                f"{request.device} gave {spec}"
            )
        return pb.CompleteInstanceResponse(instance_key=request.instance_key, source_rank=-1)

    def take_chunk(self, request: pb.RecvBufRequest, check: Callable[[], None]) -> pb.RecvBufResponse:
        key = request.buf_rendezvous_key
        content = self.chunks.take(":".join(key.split(":")[:2]), "", key, None, check, None)
        if len(content) != request.num_bytes:
            raise InvalidArgumentError(f"the chunk {key} has {len(content)} bytes, not {request.num_bytes}")
        pieces = pb.RecvBufRespExtra(tensor_content=[content]).SerializeToString()
        return pb.RecvBufResponse(transport_options=any_pb2.Any(type_url=_CHUNK_TYPE, value=pieces))


class _Member:
    """This task, in one run of one instance."""

    def __init__(self, runtime: StockRuntime, group: int, instance: int, timeout: float) -> None:
        self._runtime, self._group, self._instance = runtime, group, instance
        self._deadline = time.monotonic() + timeout if timeout > 0 else None
        self._state = runtime.state(Collectives)
        self._name = f"{group}:{instance}"

    def reduce(self, value: Array, size: int, merge: np.ufunc, divide: bool) -> Array:
        try:
            return self._ring(value, self._join(value, size), merge, divide)
        except Exception as exception:
            # The instance stays failed: a later run of it could be handed the chunks of this one.
            self._state.chunks.discard(self._name)
            self._state.chunks.put(self._name, "", ABORT_KEY, to_status(as_error(exception)))
            raise

    def _ask(self, task: str, method: str, request: Any) -> Any:
        request.context_id = self._runtime.context_id
        return self._runtime.ask(task, WORKER_SERVICE, method, request, self._deadline)

    def _join(self, value: Array, size: int) -> list[pb.DeviceAttributes]:
        self._state.chunks.check_not_aborted(self._name)
        leader, device, joined = self._runtime.leader, self._runtime.device, self._state.joined
        group: dict[str, Any] = {"group_key": self._group, "group_size": size, "device_type": "CPU"}
        if len(joined.get(self._group, ())) != size:
            reply = self._ask(leader, "CompleteGroup", pb.CompleteGroupRequest(**group, device_attributes=device))
            joined[self._group] = list(reply.device_attributes)
        agreed, instance = self._state.agreed, (self._group, self._instance)
        if agreed.get(instance) == spec_of(value):
            return joined[self._group]
        request = pb.CompleteInstanceRequest(**group, name=OP.name, instance_key=self._instance, device=device.name)
        request.data_type = dtypes.NUMBERS[value.dtype]  # type: ignore[assignment]
        request.shape.CopyFrom(tensor_codec.shape_to_proto(value.shape))
        self._ask(leader, "CompleteInstance", request)
        if len(agreed) >= _REMEMBERED_INSTANCES:
            agreed.clear()
        agreed[instance] = spec_of(value)
        return joined[self._group]

    def _ring(self, value: Array, members: list[pb.DeviceAttributes], merge: np.ufunc, divide: bool) -> Array:
        size, rank = len(members), [each.name for each in members].index(self._runtime.device.name)
        total, aligned = np.array(value, order="C"), _ALIGNMENT // value.itemsize
        length = -(-total.size // (size * aligned)) * aligned
        before = (rank - 1) % size
        # In lap 0 chunk i starts at rank i and gathers each member's share. In lap 1 its total goes round.
        for lap in (0, 1):
            for hop in range(size):
                index = (rank + lap - hop) % size
                chunk, key = total.reshape(-1)[index * length :][:length], f"{self._name}:0:0:{lap}:{index}"
                if not chunk.size:
                    continue
                if hop:
                    received = self._pull(members[before], f"{key}:{before}", chunk)
                    chunk[:] = received if lap else merge(chunk, received)
                if hop < size - 1:
                    self._state.chunks.put(self._name, "", f"{key}:{rank}", chunk.tobytes())
                elif divide and not lap:
                    chunk[:] = (chunk - np.fmod(chunk, size)) // size if chunk.dtype.kind == "i" else chunk / size
        return total

    def _pull(self, source: pb.DeviceAttributes, key: str, like: Array) -> Array:
        request = pb.RecvBufRequest(
            buf_rendezvous_key=key,
            num_bytes=like.nbytes,
            src_device=source.name,
            dst_device=self._runtime.device.name,
            request_id=random_id(),
            src_incarnation=source.incarnation,
        )
        reply = self._ask(full_task_name(source.name), "RecvBuf", request)
        pieces = pb.RecvBufRespExtra.FromString(reply.transport_options.value).tensor_content
        return tensor_codec.from_bytes(b"".join(pieces), like.dtype, like.shape)


def _reduce(
    value: Array,
    size: Array,
    group: Array,
    instance: Array,
    tokens: object,
    *,
    merge_op: str,
    final_op: str,
    timeout_seconds: float,
    runtime: StockRuntime,
) -> Array:
    if size.ndim or group.ndim or instance.ndim or size < 1:
        shown = ", ".join(str(spec_of(each) if each.ndim else each) for each in (size, group, instance))
        raise InvalidArgumentError(f"a group's size, at least 1, and its two keys must be scalars, not {shown}")
    member = _Member(runtime, int(group), int(instance), timeout_seconds)
    return member.reduce(value, int(size), _MERGES[merge_op], final_op == "Div")


OP = Op(
    "CollectiveReduceV2",
    Signature(
        "input: T, group_size: int32, group_key: int32, instance_key: int32, "
        "ordering_token: Nordering_token * resource -> data: T",
        "T: {float, index}; merge_op: {'Min', 'Max', 'Mul', 'Add'}; final_op: {'Id', 'Div'};"
        "communication_hint: string = 'auto'; timeout_seconds: float = 0; is_stateless: bool = False;"
        "Nordering_token: int = 0; max_subdivs_per_device: int = -1",
    ),
    _reduce,
    lambda value, *_: value.shape,
    stateful=True,
)
