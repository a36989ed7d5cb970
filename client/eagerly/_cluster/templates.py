"""What a worker needs to be told only once about an op, and what the client needs to work out only once."""

from collections.abc import Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any

from eagerly._cluster.worker_link import WorkerLink
from eagerly._runtime.backend import Value
from eagerly._runtime.call_site import describe
from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core.large_outputs import is_large
from eagerly_core.names import LOCAL_TASK
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Call, Op
from eagerly_core.ops.signature import LONGEST_LIST, MOST_INPUTS
from eagerly_core.specs import Spec
from eagerly_core.transport.protocol import LARGEST_INLINE
from eagerly_protos.v1.worker_pb2 import Endpoint, Template

_MOST_KEPT = 4096
_LARGEST_TEMPLATE = 8 << 20
_CLIENT = Endpoint(task=LOCAL_TASK)


class _Sent:
    """A template on the worker. It is released when this dies, so never before an op that a thread is queuing."""

    __slots__ = ("__del__", "caller", "id")

    def __init__(self, number: int, caller: CodeType) -> None:
        self.id = number
        self.caller = caller  # Keys hold its `id`, which is faster to hash, so it must stay alive.


class Prepared:
    """A template, with the outputs that it gives for inputs of certain specs."""

    __slots__ = ("id", "outputs", "read_output", "sent")

    def __init__(self, sent: _Sent, outputs: tuple[Spec, ...]) -> None:
        self.id = sent.id
        self.outputs = outputs
        self.sent = sent
        self.read_output: int | None = None  # The one that the prefetcher expects to be read.


class Templates:
    def __init__(self, link: WorkerLink, device: str) -> None:
        self.by_specs: dict[tuple[Any, ...], Prepared] = {}
        self._sent: dict[tuple[Any, ...], _Sent] = {}
        self._link = link
        self._device = device

    def prepare(
        self,
        key: tuple[Any, ...],
        op: Op,
        inputs: Sequence[Value],
        attrs: Attrs,
        frame: FrameType,
        peers: tuple[WorkerLink | None, ...] = (),
    ) -> Prepared:
        """Checks a call, and keeps the result under `key`. Calls that differ only in shapes share a template."""
        specs = tuple([value.spec for value in inputs])
        call = op.resolve(specs, attrs)
        small = all(spec.size is not None for spec in (*specs, *call.outputs)) and not is_large(op, specs, call.outputs)
        if len(self.by_specs) >= _MOST_KEPT:
            self.clear()
        name = (op, tuple(call.attrs.items()), id(frame.f_code), frame.f_lasti, small, peers)
        sent = self._sent.get(name)
        if sent is None:
            sent = self._sent[name] = self._send(op, call, len(inputs), frame, small, peers)
        prepared = self.by_specs[key] = Prepared(sent, call.outputs)
        return prepared

    def _send(
        self, op: Op, call: Call, inputs: int, frame: FrameType, small: bool, peers: Sequence[WorkerLink | None]
    ) -> _Sent:
        if inputs > MOST_INPUTS or len(call.outputs) > LONGEST_LIST:
            raise InvalidArgumentError(f"{op.name} may have at most {MOST_INPUTS} inputs and {LONGEST_LIST} outputs")
        link, declared = self._link, op.signature.attrs
        message = Template(
            id=next(link.router.ids),
            op=op.name,
            attrs={
                name: attr_kinds.to_proto(value, declared[name].kind)
                for name, value in call.attrs.items()
                if value is not declared[name].default
            },
            device=self._device,
            source=describe(frame),
            small=small,
            peers=[_CLIENT if peer is None else peer.target for peer in peers],
            inputs=inputs,
            outputs=len(call.outputs),
        )
        size = message.ByteSize()
        if size > _LARGEST_TEMPLATE:
            raise ResourceExhaustedError(f"{op.name}'s attrs take {size:,} bytes; the limit is {_LARGEST_TEMPLATE:,}")
        sent = _Sent(message.id, frame.f_code)
        sent.__del__ = partial(link.code.append, -sent.id)  # type: ignore[attr-defined]
        link.templates.append(message)
        if size > LARGEST_INLINE:
            link.flush()
        return sent

    def clear(self) -> None:
        self.by_specs.clear()
        self._sent.clear()
