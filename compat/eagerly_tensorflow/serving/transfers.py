"""`_Send` and `_Recv`. A sent tensor waits in a mailbox on its sender's task until its receiver asks for it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eagerly_core.errors import AbortedError, EagerlyError, InvalidArgumentError, to_status
from eagerly_core.names import full_task_name
from eagerly_core.tensor_codec import tensor_to_proto
from eagerly_core.transport.dialed_link import random_id
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.transport.protocol import ABORT_KEY
from eagerly_protos.tensorflow import worker_pb2 as pb
from eagerly_protos.v1.graph_pb2 import AttrValue
from eagerly_tensorflow.protocol import WORKER_SERVICE
from eagerly_tensorflow.serving import values
from eagerly_tensorflow.serving.runtime import StockRuntime

SENDS = frozenset({"_Send", "_HostSend"})
RECEIVES = frozenset({"_Recv", "_HostRecv"})

_DEAD_REPLY = pb.RecvTensorResponse(tensor=tensor_to_proto(np.zeros(0, np.float32)), is_dead=True).SerializeToString()
_TENSOR_FIELD = pb.RecvTensorResponse.TENSOR_FIELD_NUMBER


class Rendezvous:
    """A worker's sent tensors. Requests for them name a step and no context, so all contexts share this.

    None stands for a dead tensor: one on a branch that was not taken. `place` is a loop's frame and iteration.
    """

    def __init__(self, incarnation: int) -> None:
        self._incarnation = f"{incarnation:016x}"
        self._steps: dict[int, StockRuntime] = {}
        self._mailbox = Mailbox(self._steps.__contains__)

    def open(self, step: int, runtime: StockRuntime) -> None:
        self._steps.setdefault(step, runtime)

    def close(self, step: int) -> None:
        self._steps.pop(step, None)
        self._mailbox.discard(step)

    def close_all(self, runtime: StockRuntime) -> None:
        for step, owner in self._steps.copy().items():
            if owner is runtime:
                self.close(step)
        self._mailbox.ring()

    def fail(self, step: int, error: EagerlyError) -> None:
        """Whoever waits for a tensor of this step gets the error."""
        self._mailbox.put(step, "", ABORT_KEY, to_status(error))

    def send(
        self, step: int, attrs: Mapping[str, AttrValue], value: Any, runtime: StockRuntime, place: str = "0:0"
    ) -> None:
        pieces = [_DEAD_REPLY] if value is None else values.encode_as_field(_TENSOR_FIELD, value, runtime)
        self._mailbox.put(step, "", _key(attrs, place), pieces)

    def receive(self, step: int, attrs: Mapping[str, AttrValue], runtime: StockRuntime, place: str = "0:0") -> Any:
        request = pb.RecvTensorRequest(step_id=step, rendezvous_key=_key(attrs, place), request_id=random_id())
        source = full_task_name(request.rendezvous_key.partition(";")[0])
        if source == runtime.task:
            reply = pb.RecvTensorResponse.FromString(self.take(request, runtime.check_cancelled))
        else:
            reply = runtime.ask(source, WORKER_SERVICE, "RecvTensor", request)
        return None if reply.is_dead else values.decode(reply.tensor, runtime)

    def take(self, request: pb.RecvTensorRequest, check: Callable[[], None]) -> bytes:
        """Waits for the tensor, and gives the serialised reply. `check` raises once the receiver has gone."""
        step, key = request.step_id, request.rendezvous_key
        parts = key.split(";")
        if len(parts) != 5:
            raise InvalidArgumentError(f"{key[:200]!r} is not of the form 'sender;incarnation;receiver;name;0:0'")
        if parts[1].zfill(16) != self._incarnation:
            raise AbortedError(f"{parts[0][:200]} has restarted since the client connected, and its tensors are gone")
        owner = None

        def check_both() -> None:
            nonlocal owner
            check()
            owner = owner or self._steps.get(step)  # A request may come before its step has opened.
            if owner is not None and owner.closed:
                raise AbortedError(f"the context on {owner.task} was closed")

        pieces = self._mailbox.take(step, "", key, None, check_both, None)
        try:
            check()
        except EagerlyError:
            self._mailbox.put(step, "", key, pieces)  # The receiver left during the wait, and may ask again.
            raise
        return b"".join(pieces)


def _key(attrs: Mapping[str, AttrValue], place: str) -> str:
    sender, receiver, name = (attrs[each].s.decode() for each in ("send_device", "recv_device", "tensor_name"))
    return f"{sender};{attrs['send_device_incarnation'].i % 2**64:016x};{receiver};{name};{place}"
