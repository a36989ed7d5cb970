"""One stock client's state on this worker, and the items of its queue."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from eagerly_core import dtypes
from eagerly_core.errors import (
    EagerlyError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    UnimplementedError,
    as_error,
    from_status,
    to_status,
)
from eagerly_core.graph import function_def
from eagerly_core.graph.schedule import Plan
from eagerly_core.library.state.variable_ops import read_variable
from eagerly_core.names import full_task_name
from eagerly_core.transport.rpc import MOST_CALLS
from eagerly_core.variables import VariableHandle
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.v1.graph_pb2 import AttrValue, NodeDef
from eagerly_protos.v1.worker_pb2 import Status
from eagerly_tensorflow.protocol import UNSTORED
from eagerly_tensorflow.serving import values
from eagerly_tensorflow.serving.components import Step
from eagerly_tensorflow.serving.library import Compiler, Library
from eagerly_tensorflow.serving.runtime import StockRuntime
from eagerly_tensorflow.serving.transfers import RECEIVES, SENDS, Rendezvous

_MARK_STALE = "_EagerlyMarkStale"  # How one of our workers tells another that a function on its variables failed.
_MOST_PLANS = 2048
_REMEMBERED_FAILURES = 32
_LONGEST_PLAN_KEY = 4096  # A longer one holds a constant that is unlikely to come again.


class StockContext:
    """Each call runs in its own thread. None is ordered after another, since a client waits for an op's inputs."""

    def __init__(self, runtime: StockRuntime, rendezvous: Rendezvous, view: int, lease: float, now: float) -> None:
        self.runtime, self.view, self.lease, self.last_heard = runtime, view, lease, now
        self.tensors: dict[tuple[int, int], Any] = {}
        self._rendezvous = rendezvous
        self._library = Library(runtime)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._stale: weakref.WeakKeyDictionary[VariableHandle, Status] = weakref.WeakKeyDictionary()
        self._failures: collections.deque[tuple[int, Status]] = collections.deque(maxlen=_REMEMBERED_FAILURES)
        self._threads = ThreadPoolExecutor(MOST_CALLS, "eagerly-tensorflow")
        self._eager_step = runtime.context_id - (runtime.context_id >> 63 << 64)  # The id, read as signed.
        rendezvous.open(self._eager_step, runtime)

    def has_expired(self, now: float) -> bool:
        return 0 < self.lease < now - self.last_heard

    def close(self) -> None:
        self.runtime.close()
        self._threads.shutdown(wait=False)
        self._rendezvous.close_all(self.runtime)
        self.tensors.clear()

    def apply(self, item: pb.QueueItem, reply: pb.QueueResponse) -> None:
        kind = item.WhichOneof("item")
        if kind in ("operation", "send_tensor", "register_function"):
            self.runtime.host.reserve(0)
        match kind:
            case "operation":
                self.execute(item.operation, (), reply)
            case "handle_to_decref":
                # A client also releases the outputs of ops that failed.
                self.tensors.pop((item.handle_to_decref.op_id, item.handle_to_decref.output_num), None)
            case "send_tensor":
                for number, tensor in enumerate(item.send_tensor.tensors):
                    self.tensors[item.send_tensor.op_id, number] = values.decode(tensor, self.runtime)
            case "register_function":
                self._library.register(item.register_function.function_def, item.register_function.library.function)
            case "remove_function":
                self._library.remove(item.remove_function.function_name)
            case "cleanup_function":
                self._rendezvous.close(item.cleanup_function.step_id)
            case "sync_remote_executor_for_stream":
                pass  # Every earlier item of its stream has run.
            case _:
                raise UnimplementedError(f"an eagerly worker does not take {kind or 'this kind of queue item'}")

    def execute(
        self, operation: pb.Operation, numbers: Sequence[int], reply: pb.QueueResponse | pb.RunComponentFunctionResponse
    ) -> None:
        """Runs an op or a function, and stores its outputs under `numbers`, or else in their order."""
        op_id, task = operation.id, self.runtime.task
        if op_id == UNSTORED and operation.device and full_task_name(operation.device) != task:
            # If two tasks were listed at one address, this worker would forward the request to itself for ever.
            raise InvalidArgumentError(f"an op for {operation.device[:200]} reached {task}; check their addresses")
        try:
            outputs = self._run_component(operation) if operation.is_component_function else self._run(operation)
        except Exception as exception:
            if op_id != UNSTORED:
                self._failures.append((op_id, to_status(as_error(exception))))
            raise
        if op_id == UNSTORED:
            reply.tensor.extend(values.encode(value, self.runtime) for value in outputs)
            return
        if numbers and len(numbers) != len(outputs):
            raise InvalidArgumentError(f"{operation.name} has {len(outputs)} outputs, not {len(numbers)}")
        for number, value in zip(numbers or range(len(outputs)), outputs, strict=True):
            self.tensors[op_id, number] = value
            dims = reply.shape.add().dim
            for size in () if value.dtype is dtypes.resource else value.shape:
                dims.add(size=size)

    def _run_component(self, operation: pb.Operation) -> Sequence[Any]:
        step = operation.func_step_id
        self._rendezvous.open(step, self.runtime)
        try:
            return self._run(operation)
        except Exception as exception:
            self._rendezvous.fail(step, as_error(exception))
            raise

    def _run(self, operation: pb.Operation) -> Sequence[Any]:
        name, inputs = operation.name, list(map(self._input, operation.op_inputs))
        step = operation.func_step_id if operation.is_component_function else self._eager_step
        if name in SENDS and len(inputs) == 1:
            self._rendezvous.send(step, operation.attrs, inputs[0], self.runtime)
            return ()
        if name in RECEIVES:
            return [self._rendezvous.receive(step, operation.attrs, self.runtime)]
        if name == _MARK_STALE:
            self._stale.update(dict.fromkeys(_variables(inputs), Status.FromString(operation.attrs["status"].s)))
            return ()
        function = self._library.functions.get(name)
        if function is None:
            if self._stale and name == read_variable.name:
                self._check_not_stale(inputs)
            return self._plan(operation, inputs)(*inputs)
        attrs = tuple(function_def.node_attrs(_as_node(operation), {}).items())
        try:
            return function.call(
                attrs, inputs, functools.partial(Step, step, self.runtime, self._rendezvous, self._threads)
            )
        except Exception as exception:
            error = as_error(exception)
            refused = isinstance(error, NotFoundError | UnimplementedError)
            # The end of a dataset is how a loop over it stops, and no failure.
            if refused or (function.writes and not isinstance(error, OutOfRangeError)):
                status = to_status(error)
                outcome = "was refused" if refused else "failed"
                status.message = f"a function that takes this variable {outcome}: {status.message}"
                self._mark_stale(inputs, status)
            raise

    def _mark_stale(self, inputs: Sequence[Any], status: Status) -> None:
        self._stale.update(dict.fromkeys(_variables(inputs), status))
        foreign = [value for value in inputs if isinstance(value, values.Foreign)]
        for device in {value.device for value in foreign}:
            theirs = [value for value in foreign if value.device == device]
            with contextlib.suppress(EagerlyError):  # That task may be dead, or be TensorFlow's own server.
                attrs = {"status": AttrValue(s=status.SerializeToString())}
                values.outputs_at(device, _MARK_STALE, theirs, attrs, self.runtime)

    def _check_not_stale(self, inputs: Sequence[Any]) -> None:
        """A client hears of a failure only through its outputs. Keras reads none, only variables, which would lack
        the function's writes. So the first read of any variable of a failed function raises the failure."""
        for variable in _variables(inputs):
            if (failure := self._stale.get(variable)) is not None:
                self._stale.clear()
                raise from_status(failure)

    def _input(self, given: pb.Operation.Input) -> Any:
        if given.HasField("tensor"):
            return values.decode(given.tensor, self.runtime)
        handle = given.remote_handle
        value = self.tensors.get((handle.op_id, handle.output_num))
        if value is not None:
            return value
        if handle.device and full_task_name(handle.device) != self.runtime.task:
            return values.from_other_task(given, self.runtime)
        # A failure ends its stream, and with it the ops behind it, whose ids are higher. The client may use their
        # outputs on its next stream before it has marked them as failed, and must get the same error either way.
        if earlier := [failure for failure in list(self._failures) if failure[0] <= handle.op_id]:
            raise from_status(max(earlier, key=lambda failure: failure[0])[1])
        raise InvalidArgumentError(
            f"{self.runtime.task} has no output {handle.output_num} of op {handle.op_id}: that op failed, or the "
            "tensor was released"
        )

    def _plan(self, operation: pb.Operation, inputs: Sequence[Any]) -> Plan:
        # Without its id and inputs, the operation is the key of its plan.
        operation.ClearField("id")
        operation.ClearField("op_inputs")
        described = operation.SerializeToString(deterministic=True)
        key = (described, *(value.dtype for value in inputs))
        plan = self._plans.get(key)
        if plan is None:
            node = _as_node(operation)
            plan = Compiler(self._library.definitions, self.runtime).op_plan(node, inputs)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            # An op that names a function is not cached, since the name may later be given to another function.
            if len(described) <= _LONGEST_PLAN_KEY and not any(each.HasField("func") for each in node.attr.values()):
                self._plans[key] = plan
        return plan


def _variables(inputs: Sequence[Any]) -> list[VariableHandle]:
    return [value for value in inputs if type(value) is VariableHandle]


def _as_node(operation: pb.Operation) -> NodeDef:
    node = NodeDef(name=operation.name, op=operation.name, attr=operation.attrs)
    values.relabel_attrs(node.attr)
    return node
