"""What saving and restoring both ask of the tasks that hold the variables."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

from eagerly._cluster.context import Context
from eagerly._runtime.backend import Backend, Part, Value, execute_together
from eagerly._runtime.local import LocalBackend, local_device
from eagerly._runtime.scope import current_context
from eagerly_core.dtypes import Array
from eagerly_core.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError, from_status
from eagerly_core.library.state.variable_ops import assign_variable, read_variable, var_is_initialized
from eagerly_core.library.system.checkpoint_ops import arrived
from eagerly_core.ops.registry import Op
from eagerly_core.ops.signature import MOST_INPUTS
from eagerly_protos.v1.worker_pb2 import Status

_log = logging.getLogger("eagerly")
_MOST_VALUES = MOST_INPUTS // 2  # One op takes each of a worker's variables, and a value for it.


def holder(value: Value) -> Backend:
    """The backend of the value's task. All that is in the client's own process counts as one.

    The client also stands in for a task that cannot take a part, as TensorFlow's servers cannot.
    """
    backend = value.backend
    return local_device()._backend if is_local(backend) or not backend.takes_parts else backend.host


def content(value: Value) -> Any:
    """What a kernel on the client takes for a value that the client is the holder of."""
    backend, held = value.backend, value.spec.held
    if is_local(backend):
        return value.data
    return backend.download(backend.execute(read_variable, [value], (("dtype", held.dtype),))[0] if held else value)


def assign(handle: Value, array: Array) -> None:
    """Assigns a variable that the client is the holder of, and waits."""
    assert handle.spec.held is not None
    backend, array = handle.backend, array.astype(handle.spec.held.dtype, copy=False)  # For widened floats.
    if is_local(backend):
        handle.data.assign(array)
        return
    backend.execute(assign_variable, [handle, backend.upload(array)], ())
    wait_for(backend.execute(var_is_initialized, [handle], ()))


def is_local(backend: Backend) -> bool:
    return isinstance(backend, LocalBackend)


def run_on_workers(op: Op, inputs: Mapping[Backend, Sequence[Value]]) -> dict[Backend, Value]:
    """Runs an op on each worker's inputs, at one point of the issue order: no other thread's op comes between."""
    remote = {host: [_on(host, value) for value in values] for host, values in inputs.items() if not is_local(host)}
    parts = [Part(backend, op, values, (), peers=()) for backend, values in remote.items()]
    outputs = execute_together(parts) if parts else []
    return {part.backend: output for part, (output,) in zip(parts, outputs, strict=True)}


def _on(host: Backend, value: Value) -> Value:
    """A GPU's variable or tensor, for an op on its worker's CPU."""
    if value.backend is host or value.backend.host is not host:
        return value
    return Value(value.spec, host, value.data) if value.spec.held else host.copy_in(value)


def wait_for(outputs: Iterable[Value]) -> None:
    for output in outputs:
        output.backend.download(output)


def wait_until_arrived(inputs: Mapping[Backend, Sequence[Value]]) -> None:
    """Waits until the workers have these values, and raises the error of any that failed."""
    wait_for(run_on_workers(arrived, inputs).values())


def cancellation_check(values: Iterable[Value]) -> Callable[[], None]:
    """The result raises once `cancel` has been called on the current context, or on that of any of these values."""
    contexts = {current_context(), *(value.backend.context for value in values)}
    before = {each: each._cancellations for each in contexts if isinstance(each, Context)}

    def check() -> None:
        if any(context._cancellations != count for context, count in before.items()):
            raise CancelledError("the save was cancelled while it waited for another saver in its directory")

    return check


def check_counts(values: Mapping[Backend, Sized]) -> None:
    for backend, each in values.items():
        if len(each) > _MOST_VALUES and not is_local(backend):
            raise ResourceExhaustedError(
                f"the state has {len(each):,} values on {backend.device.task}, but at most {_MOST_VALUES:,} "
                "on one worker can be saved or restored at once; split it into several checkpoints"
            )


def check_shared(shared: object) -> None:
    if shared is not None and not isinstance(shared, bool):
        raise InvalidArgumentError(f"shared must be True, False or None, not {shared!r:.80}")


def did_it_itself(refusal: Value, shared: bool | None) -> bool:
    """Waits for a worker's attempt on the checkpoint's files. With `shared`, a refusal is an error."""
    status = refusal.backend.download(refusal).item()
    if not status:
        return True
    task, error = refusal.backend.device.task, from_status(Status.FromString(status))
    if shared:
        raise type(error)(f"{task} cannot use the checkpoint's files, as shared=True asks: {error.message}", task=task)
    _log.info("the checkpoint's data for %s goes through the client: %s", task, error.message)
    return False
