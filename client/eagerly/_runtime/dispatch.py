"""The one function through which every op passes, whether it is run, recorded or traced."""

import threading
from collections.abc import Sequence
from functools import partial

from eagerly._runtime.backend import Backend, Device, Value
from eagerly._runtime.devices import home_device
from eagerly._runtime.placement import strongest, transfer
from eagerly._runtime.scope import SCOPE, Scope
from eagerly._runtime.split import execute_split
from eagerly._runtime.weak import execute_weak
from eagerly_core.dtypes import resource
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.control.identity import identity
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op


class _Writes(threading.local):
    """How many calls that may change a variable this thread has made."""

    count = 0


writes = _Writes()


def execute(
    op: Op, inputs: Sequence[Value], attrs: Attrs = (), device: Device | None = None, settled: bool = False
) -> Sequence[Value]:
    """`settled` says that no input is weak, or that the weak ones have been given their dtypes."""
    if not settled:
        for value in inputs:
            if value.weak:
                return execute_weak(partial(execute, settled=True), op, inputs, attrs, device)
    scope = SCOPE.get()
    if scope.tracer is None and not op.stateful:
        outputs = place(inputs, device, scope).execute(op, inputs, attrs)
    else:
        if op.writes:
            writes.count += 1
        if scope.tracer is not None:
            outputs = scope.tracer.execute(op, inputs, attrs, device)
        elif op.split is not None:
            outputs = execute_split(op, inputs, attrs)
        else:
            given = inputs if scope.staging is None else scope.staging.inputs_for(inputs, op.writes)
            outputs = place(inputs, device, scope).execute(op, given, attrs)
    for recorder in scope.recorders:
        recorder.record(op, inputs, attrs, outputs)
    return outputs


def place(inputs: Sequence[Value], device: Device | None, scope: Scope) -> Backend:
    """`device` first, then a variable's own device, then the scope, then the inputs, else home."""
    if scope.batching and (batch := strongest(inputs)) is not None and batch.is_batch:
        return batch
    if device is not None:
        return device._backend
    if inputs and inputs[0].spec.dtype is resource:
        return inputs[0].backend
    allowed = scope.devices
    if len(allowed) == 1:
        return allowed[0]._backend
    backend = strongest(inputs)
    if allowed and (backend is None or backend.device not in allowed):
        return allowed[0]._backend
    if backend is None:
        return home_device()._backend
    if backend.strict and not allowed:
        raise InvalidArgumentError(
            f"an input is on {backend.device}, which runs only the ops that are placed on it; "
            "use `with eg.device(...)`, or unpack the tensor"
        )
    return backend


def move(value: Value, device: Device) -> Value:
    """An explicit copy. To tapes and tracers it is an Identity on `device`."""
    if SCOPE.get().tracer is not None:
        return execute(identity, (value,), (), device)[0]
    backend = device._backend
    return value if value.backend is backend else recorded_copy(value, transfer(value, backend))


def split_like(value: Value, like: Value) -> Value:
    """`Backend.split_like`, which to tapes is an Identity."""
    moved = value if value.backend.is_batch > like.backend.is_batch else like.backend.split_like(value, like)
    return value if moved is value else recorded_copy(value, moved)


def recorded_copy(value: Value, copy: Value, op: Op = identity) -> Value:
    copy.weak = value.weak
    for recorder in SCOPE.get().recorders:
        recorder.record(op, (value,), (), (copy,))
    return copy
