"""A stock TensorFlow server's CPU, as the client sees it. Ops are lowered, queued on its link, and return at once."""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from eagerly._cluster.router import Router
from eagerly._cluster.task_backend import TaskBackend
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.call_site import describe, user_frame
from eagerly._runtime.placement import localize
from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, ResourceExhaustedError, UnimplementedError
from eagerly_core.library.control import function_ops
from eagerly_core.library.control.identity import identity
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Call, Op
from eagerly_core.specs import Spec, spec_of
from eagerly_core.tensor_codec import tensor_from_proto, tensor_to_proto
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.v1.worker_pb2 import Endpoint, Status
from eagerly_tensorflow.driving.link import Request, Slot, StockLink
from eagerly_tensorflow.driving.lowering import Lowering, Term
from eagerly_tensorflow.protocol import UNSTORED

# A request is one protobuf message.
_LARGEST_TRANSFER = (2 << 30) - (1 << 20)


def _check_size(nbytes: int | None) -> None:
    if (nbytes or 0) > _LARGEST_TRANSFER:
        raise ResourceExhaustedError(
            f"{nbytes:,} bytes cannot travel to or from a TensorFlow worker at once; the limit is "
            f"{_LARGEST_TRANSFER:,}, so move the tensor in slices"
        )


def _check_dtypes(*specs: Spec) -> None:
    for spec in specs:
        if spec.dtype in dtypes.TIME:
            raise UnimplementedError(f"a TensorFlow worker has no {spec.dtype}; cast it to int64 with astype")


class StockBackend(TaskBackend):
    """`Value.data` is a `Slot`, except for a loop's history, which stays here as a pair of the rest and the top."""

    link: StockLink
    takes_parts = runs_every_op = False

    def __init__(self, device: Device, router: Router, target: Endpoint, own_name: str) -> None:
        super().__init__(device)
        self.link = StockLink(router, target, own_name)

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        specs = op.resolve(tuple([value.spec for value in inputs]), attrs).outputs
        _check_dtypes(*(value.spec for value in inputs), *specs)
        inputs = [localize(value, self) if value.backend.pull else value for value in inputs]
        if op is function_ops.empty_history or op is function_ops.push:
            return [Value(specs[0], self, tuple(inputs))]
        if op is function_ops.pop:
            return inputs[0].data  # type: ignore[no-any-return]
        writes = [value.data for value in inputs if op.writes and value.spec.dtype is dtypes.resource]
        f = _Builder(self, op.name, writes)
        terms = [Term(f, x.spec, x if x.backend is self else np.asarray(x.data)) for x in inputs]
        try:
            outputs = [f.owned(term) for term in f.lower(op, terms, attrs)]
            f.submit()
        except EagerlyError as error:
            if error.op is None and error.task is None:
                error.op, error.device, error.task = op.name, str(self.device), self.link.task
            raise
        finally:
            f.made.clear()
        for value, spec in zip(outputs, specs, strict=True):
            value.spec = spec
        return outputs

    def upload(self, array: Array, borrowed: bool = False) -> Value:
        _check_dtypes(spec_of(array))
        f = _Builder(self, "")
        value = f.owned(Term(f, spec_of(array), np.asarray(array)))
        f.submit()
        f.made.clear()
        return value

    def _fetch(self, value: Value) -> Request:
        _check_size(value.spec.nbytes)
        item = pb.QueueItem(operation=pb.Operation(id=UNSTORED, name=identity.name, device=self.link.device))
        item.operation.attrs["T"].type = dtypes.NUMBERS[value.spec.dtype]  # type: ignore[assignment]
        self.refer(item.operation.op_inputs.add().remote_handle, value)
        return Request([item], reads=[value.data])

    def refer(self, handle: pb.RemoteTensorHandle, value: Value) -> None:
        handle.op_id, handle.output_num = value.data.op_id, value.data.port
        handle.device = handle.op_device = self.link.device
        handle.dtype = dtypes.NUMBERS[value.spec.dtype]  # type: ignore[assignment]

    def download(self, value: Value) -> Array:
        return _content(self.link.answer(self.link.ask(self._fetch(value))))

    async def download_async(self, value: Value) -> Array:
        loop, request = asyncio.get_running_loop(), self._fetch(value)
        future: asyncio.Future[Any] = loop.create_future()

        def take(answer: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(answer))

        request.take = take
        self.link.submit(request)
        if isinstance(answer := await future, Status):
            raise self.link.router.seen(answer)
        return _content(answer)

    def drain(self) -> None:
        self.link.drain()

    def cancel(self) -> None:
        self.link.cancel()

    def close(self, reason: Status) -> None:
        self.link.close(reason)

    def stats(self) -> dict[str, int]:
        """What the client can count. The protocol has no counters."""
        self.link.drain()
        self.link.check()
        return dict(self.link.counters)


def _content(reply: pb.EnqueueResponse) -> Array:
    return tensor_from_proto(reply.queue_response[-1].tensor[0])


class _Builder(Lowering):
    """Gathers what one op is lowered to in one request, or in several if a rule waits for a value."""

    def __init__(self, backend: StockBackend, name: str, writes: Sequence[Slot] = ()) -> None:
        super().__init__()
        self._backend, self._link, self._writes = backend, backend.link, writes
        self._origin = Status(
            op_id=next(backend.link.router.ids),
            op=name,
            device=str(backend.device),
            source=describe(user_frame(sys._getframe(1))),
        )
        self._request, self._nbytes = Request(origin=self._origin, writes=writes), 0
        # The values made so far, each with whether it is still free to be an output. Holding them until the last
        # request is queued keeps their releases behind it.
        self.made: dict[Value, bool] = {}

    def _emit(self, op: Op, inputs: Sequence[Term], call: Call) -> Sequence[Value]:
        link, request, declared = self._link, self._request, op.signature.attrs
        self._nbytes += sum(term.data.nbytes for term in inputs if term.is_constant)
        _check_size(self._nbytes)
        item = pb.QueueItem()
        operation = item.operation
        operation.id, operation.name, operation.device = next(link.router.ids), op.name, link.device
        for name, value in call.attrs.items():
            # TensorFlow's eager runtime fills in no default for an attr that gives a dtype.
            if value != declared[name].default or declared[name].kind == "type":
                operation.attrs[name].CopyFrom(attr_kinds.to_proto(value, declared[name].kind))
        for term in inputs:
            if term.is_constant:
                operation.op_inputs.add(tensor=tensor_to_proto(term.data))
            else:
                self._backend.refer(operation.op_inputs.add().remote_handle, term.data)
                request.reads.append(term.data.data)
        request.items.append(item)
        return [self._output(spec, Slot(operation.id, port)) for port, spec in enumerate(call.outputs)]

    def _output(self, spec: Spec, slot: Slot) -> Value:
        value = Value(spec, self._backend, slot)
        value.__del__ = partial(self._link.waiting.append, slot)  # type: ignore[attr-defined]
        self._request.makes.append(slot)
        self.made[value] = True
        return value

    def _fetch(self, term: Term) -> Array:
        self.submit()
        return self._backend.download(term.data)

    def owned(self, term: Term) -> Value:
        """A new value for the term: a copy, if the rule answered with an input, a constant or an earlier output."""
        value: Value = term.data if not term.is_constant and self.made.get(term.data) else self.Identity(term).data
        self.made[value] = False
        return value

    def submit(self) -> None:
        request, nbytes, link = self._request, self._nbytes, self._link
        self._request, self._nbytes = Request(origin=self._origin, writes=self._writes), 0
        if request.items:
            link.submit(request, nbytes)
        if link.router.synchronous:
            link.drain()
            link.check()
            link.router.raise_unseen(self._origin.op_id)
