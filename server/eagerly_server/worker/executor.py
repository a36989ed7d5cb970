"""Runs one context's code in order, in one thread.

A handle is in `values`, or failed and in `errors`, or unfinished and in `parked`, or on disk and in `spilled`. So the
fast path looks only in `values`, and everything else follows from its KeyError. Another thread may spill a tensor at
any moment, so a handle is looked up in `values` once, and never tested first.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from eagerly_core import dtypes
from eagerly_core.engines.chains import CHAINED_FROM, is_sole
from eagerly_core.errors import (
    CancelledError,
    EagerlyError,
    InvalidArgumentError,
    ResourceExhaustedError,
    as_error,
    from_status,
    to_status,
)
from eagerly_core.parked import Parked
from eagerly_core.specs import LARGE, spec_of
from eagerly_core.timeline import Label
from eagerly_core.transport.protocol import OUTPUT_STRIDE
from eagerly_core.variables import VariableHandle
from eagerly_protos.v1.worker_pb2 import FETCH, FORGIVE, STATS, SYNC, Status, Template
from eagerly_server.worker.lookahead import find_run, releases
from eagerly_server.worker.peers import PeerRuntime
from eagerly_server.worker.spilling import Holdings
from eagerly_server.worker.steps import Step

MOST_TEMPLATES = 1 << 16
MOST_PARKED = 256
_CANCELLED = CancelledError.code.value[0]
_WORDS_PER_MEMORY_CHECK = 512


class Batch(NamedTuple):
    seq: int
    templates: Sequence[Template]
    values: list[tuple[int, Any, bool]]  # Handle, tensor or Status, and whether it is a constant.
    code: Sequence[int]
    work: int


class Client(Protocol):
    def answer(self, request: int, tensor: Any, **fields: Any) -> None: ...
    def report(self, failure: Status) -> None: ...
    def counters(self) -> dict[str, int]: ...
    def next_releases(self) -> list[int]: ...


class Executor:
    def __init__(self, runtime: PeerRuntime, client: Client) -> None:
        self._holdings = Holdings(runtime.mailbox, runtime.sending)
        self.values, self.spilled = self._holdings.values, self._holdings.spilled
        self.errors: dict[int, Status] = {}
        self.parked: dict[int, Future[Any]] = {}
        self.ops = 0
        self._runtime = runtime
        self._client = client
        self._steps: dict[int, Step] = {}
        self._constants: set[int] = set()
        self._tainted: dict[int, Any] = {}  # Variables whose handles stand in `errors` until those are forgiven.
        self._unfinished: dict[Future[Any], tuple[Step, int]] = {}
        self._unchecked_words = 0
        self._short_of_memory = False
        runtime.host.memory.contexts.add(self._holdings)

    def run(self, batch: Batch) -> None:
        """Raises only if the batch is malformed."""
        runtime = self._runtime
        for template in batch.templates:
            if len(self._steps) >= MOST_TEMPLATES:
                raise ResourceExhaustedError(f"a context may hold at most {MOST_TEMPLATES} templates")
            self._steps[template.id] = Step(template, runtime)
        if batch.values:
            self._store(batch.values)
        code = batch.code[:]
        self._unchecked_words += len(code)
        if self._short_of_memory or self._unchecked_words >= _WORDS_PER_MEMORY_CHECK:
            self._watch_memory()
        runtime.begin_batch(batch.seq, self._short_of_memory)
        try:
            self._run_code(code)
        except IndexError:
            raise InvalidArgumentError("a frame's code ends inside an instruction") from None

    def clear(self) -> None:
        for table in (self.values, self.errors, self.parked, self._steps, self._tainted, self._unfinished):
            table.clear()
        self.spilled.clear()
        self._runtime.host.memory.contexts.discard(self._holdings)

    def _store(self, values: list[tuple[int, Any, bool]]) -> None:
        while values:
            handle, tensor, constant = values.pop()
            if isinstance(tensor, Status):
                self.errors[handle] = self._blame(from_status(tensor), handle, None)
                continue
            self.values[handle] = self._runtime.engine.from_host(tensor)
            if constant:
                self._constants.add(handle)
            elif tensor.nbytes >= LARGE:
                self._holdings.touch([handle])
        if len(self._constants) > 2 * (len(self.values) + len(self.spilled)) + 1024:
            self._constants.intersection_update(self.values.copy() | self.spilled.copy())

    def _watch_memory(self) -> None:
        """Small ops are checked one by one only once the worker is near its limit."""
        self._unchecked_words = 0
        self._short_of_memory = self._runtime.host.memory.is_nearly_full()

    def _run_code(self, code: Sequence[int]) -> None:
        values, find_step, runtime = self.values, self._steps.get, self._runtime
        at, end, ops = 0, len(code), 0
        while at < end:
            word = code[at]
            if word < 0:
                at += 1
                if values.pop(-word, None) is None:
                    self._release(-word)
                continue
            step = find_step(word)
            if step is None:
                self.ops, ops = self.ops + ops, 0
                at = self._obey(code, at)
                continue
            ops += 1
            count = step.plain
            if count < 0 or runtime.careful:
                if step.is_elementwise and (after := self._run_chain(code, at)):
                    at = after
                    continue
                self._run_step(step, code, at, None)
                at += 2 + step.inputs
                continue
            try:
                if count == 2:
                    values[code[at + 1]] = step.kernel(values[code[at + 2]], values[code[at + 3]])
                elif count == 1:
                    values[code[at + 1]] = step.kernel(values[code[at + 2]])
                else:
                    values[code[at + 1]] = step.kernel(*[values[handle] for handle in code[at + 2 : at + 2 + count]])
            except Exception as exception:
                self._run_step(step, code, at, exception)
            at += 2 + count
        self.ops += ops

    def _run_chain(self, code: Sequence[int], at: int) -> int:
        """Runs large elementwise ops together, and gives the position after them, or 0 to have them run one by one."""
        runtime = self._runtime
        run = None if runtime.timeline else find_run(code, at, self._steps, self.values, self._client.next_releases)
        inputs: list[Any] = list(map(self.values.get, run.inputs)) if run else []
        if run is None or any(each is None for each in inputs):
            return 0
        runtime.begin_op(run.ops[-1][1], run.ops[-1][0])
        try:
            runtime.check_cancelled()
            self._holdings.touch([*run.inputs, *run.kept])
            self.values.update(zip(run.kept, run.chain.run(inputs, runtime), strict=True))
        except Exception as exception:
            exception.__traceback__ = None
            if isinstance(exception, ResourceExhaustedError | CancelledError):  # Nothing has been written yet.
                return 0
            error = as_error(exception)
            for step, op_id in run.ops:
                self._fail(step, op_id, (), error, False)
        runtime.end_op()
        self.ops += len(run.ops) - 1
        for handle in run.released:
            if self.values.pop(handle, None) is None:
                self._release(handle)
        return run.end

    def _may_overwrite(self, inputs: list[Any], handle: int, code: Sequence[int], end: int) -> bool:
        """Whether an op's first input is released right after it, and shares its memory with nothing."""
        if not is_sole(inputs, 0):
            return False
        released = releases(code, end)
        is_worth_a_wait = end + len(released) == len(code) and inputs[0].nbytes >= CHAINED_FROM
        return handle in released or (is_worth_a_wait and handle in self._client.next_releases())

    def _run_step(self, step: Step, code: Sequence[int], at: int, raised: Exception | None) -> None:
        """The general path. `raised` is what the fast path raised, if the op was tried there."""
        op_id, handles = code[at + 1], code[at + 2 : at + 2 + step.inputs]
        if len(handles) != step.inputs:
            raise IndexError
        runtime = self._runtime
        runtime.begin_op(op_id, step)
        skipped = True
        try:
            if runtime.careful:
                runtime.check_cancelled()
            if self._short_of_memory or not step.small:
                self._holdings.touch([op_id, *handles])
                self._holdings.writing = handles if step.op is not None and step.op.writes else ()
            if step.alone:
                self._holdings.running = threading.get_ident(), op_id, handles
            try:
                inputs = list(map(self.values.__getitem__, handles))
            except KeyError:
                raised, inputs = None, None
            if inputs is None:
                inputs = self._inputs(handles)
            if raised is not None:
                raise raised
            if self._short_of_memory:
                runtime.host.reserve(0)
            skipped = False
            if runtime.timeline is None:
                overwrites = step.in_place and self._may_overwrite(inputs, handles[0], code, at + 2 + step.inputs)
                result = step.kernel(*inputs, out=inputs[0]) if overwrites else step.call(inputs)
            else:
                label = Label("op", step.name) if step.op is None else step.op.label(step.attrs, step.source)
                result = runtime.timeline.op(label, runtime.task, op_id, inputs, step.call, inputs)
            if type(result) is Parked:
                self._park(step, op_id, result.finish)
            else:
                self._keep(step, op_id, result)
        except Exception as exception:
            self._fail(step, op_id, handles, as_error(exception), skipped)
            # The traceback holds this frame, and through it the inputs.
            exception.__traceback__ = None
        self._holdings.writing, self._holdings.running = (), None
        runtime.end_op()

    def _inputs(self, handles: Sequence[int]) -> list[Any]:
        # Holding those that are in memory keeps them there while the others are read from disk.
        found = list(map(self.values.get, handles))
        return [self._input(handle) if value is None else value for handle, value in zip(handles, found, strict=True)]

    def _input(self, handle: int) -> Any:
        if handle in self.parked:
            self._settle(self.parked[handle])
        if (value := self.values.get(handle)) is not None:
            return value
        if handle in self.spilled:
            return self._holdings.bring_back(handle, self._runtime.engine)
        if handle in self.errors:
            raise from_status(self.errors[handle])
        raise InvalidArgumentError(f"this context has no tensor with the handle {handle}")

    def _keep(self, step: Step, op_id: int, result: Any) -> None:
        if step.op is not None and step.op.signature.has_one_output:
            self.values[op_id] = result
        elif step.outputs:
            self.values.update(zip(_handles(step, op_id), result, strict=True))

    # Failures

    def _fail(self, step: Step, op_id: int, handles: Sequence[int], error: EagerlyError, skipped: bool) -> None:
        status = self._blame(error, op_id, step)
        for handle in _handles(step, op_id):
            self.values.pop(handle, None)
            self.errors[handle] = status
        self._runtime.abort_peers(status)
        op = step.op
        if op is not None and skipped and op.on_skip is not None:
            op.on_skip(from_status(status), self._runtime, step.attrs)
        if op is not None and op.writes and status.code != _CANCELLED:
            for handle in handles:
                # Compiled functions are resources too, but hold no value.
                if getattr(self.values.get(handle), "held", None) is not None:
                    self._tainted[handle] = self.values.pop(handle)
                    self.errors[handle] = status
                    if status.op_id != op_id:
                        self._client.report(_as_skipped_write(status, op_id))

    def _blame(self, error: EagerlyError, op_id: int, step: Step | None) -> Status:
        """An error that has no origin yet starts at this op, and the client is told."""
        if error._op_id:
            return to_status(error)
        error._op_id, error.task = op_id, error.task or self._runtime.task
        if step is not None:
            error.op, error.device = error.op or step.name, error.device or step.device
            error.source = error.source or step.source
        status = to_status(error)
        if status.code != _CANCELLED:
            self._client.report(status)
        return status

    def _forgive(self, op_id: int) -> None:
        for handle in [handle for handle in self._tainted if op_id in (0, self.errors[handle].op_id)]:
            del self.errors[handle]
            self.values[handle] = self._tainted.pop(handle)

    def _release(self, handle: int) -> None:
        for table in (self._steps, self.errors, self._tainted, self.parked, self.spilled):
            table.pop(handle, None)

    # Ops that wait for other clients

    def _park(self, step: Step, op_id: int, finish: Callable[[], Any]) -> None:
        for earlier in [each for each in self._unfinished if each.done()]:
            self._settle(earlier)
        if len(self._unfinished) >= MOST_PARKED:
            self._settle(next(iter(self._unfinished)))
        future = Future[Any]()
        finish = self._runtime.carried_over(finish)

        def run() -> None:
            try:
                with np.errstate(all="ignore"):
                    future.set_result(finish())
            except Exception as exception:
                future.set_result(self._blame(as_error(exception), op_id, step))

        self._unfinished[future] = (step, op_id)
        self.parked.update(dict.fromkeys(_handles(step, op_id), future))
        threading.Thread(target=run, name="eagerly-parked", daemon=True).start()

    def _settle(self, future: Future[Any]) -> None:
        """Waits for a parked op, and stores those of its outputs that have not been released."""
        result = future.result()
        step, op_id = self._unfinished.pop(future)
        for handle in _handles(step, op_id):
            if self.parked.pop(handle, None) is not None:
                output = _parked_output(step, result, handle)
                (self.errors if isinstance(output, Status) else self.values)[handle] = output

    def settle_all(self) -> None:
        for future in list(self._unfinished):
            self._settle(future)

    # Instructions

    def _obey(self, code: Sequence[int], at: int) -> int:
        word, operand = code[at], code[at + 1]
        if word == FETCH:
            self._fetch(operand, code[at + 2])
            return at + 3
        if word == FORGIVE:
            self._forgive(operand)
        elif word == SYNC:
            self.settle_all()
            self._runtime.engine.synchronize()
            self._client.answer(operand, None)
        elif word == STATS:
            self.settle_all()
            self._client.answer(operand, None, stats=self.stats() | self._client.counters())
        else:
            raise InvalidArgumentError(f"{word} is neither an instruction nor a template")
        return at + 2

    def _fetch(self, handle: int, request: int) -> None:
        answer = self._answer
        if (value := self.values.get(handle)) is not None:
            return answer(request, value)
        if (future := self.parked.get(handle)) is not None:
            step, _ = self._unfinished[future]
            return future.add_done_callback(lambda _: answer(request, _parked_output(step, future.result(), handle)))
        try:
            return answer(request, self._input(handle))
        except EagerlyError as error:
            return answer(request, to_status(error))

    def _answer(self, request: int, result: Any) -> None:
        is_array = getattr(result, "dtype", dtypes.resource) is not dtypes.resource
        try:
            result = self._runtime.engine.to_host(result) if is_array else result
        except EagerlyError as error:  # The host may have no room for what is on a GPU.
            result = to_status(error)
        self._client.answer(request, result)

    def stats(self) -> dict[str, int]:
        tensors = variables = constants = nbytes = 0
        held: dict[int, Any] = self.values.copy() | self.spilled.copy() | self._tainted
        for handle, value in held.items():
            if handle in self._constants:
                constants += 1
            elif getattr(value, "dtype", None) is not dtypes.resource:
                tensors += 1
                nbytes += spec_of(dtypes.boxed(value)).nbytes or 0
            elif value.held is not None:
                variables += 1
                nbytes += value.held.nbytes or 0
        tensors += len(self.errors) - len(self._tainted)
        return {
            "tensors": tensors + variables,
            "variables": variables,
            "bytes": nbytes,
            "spilled_bytes": self._holdings.spilled_bytes(v for v in held.values() if isinstance(v, VariableHandle)),
            "constants": constants,
            "templates": len(self._steps),
        }


def _as_skipped_write(cause: Status, op_id: int) -> Status:
    status = Status(skipped_write=op_id)
    status.MergeFrom(cause)
    return status


def _handles(step: Step, op_id: int) -> range:
    return range(op_id, op_id + step.outputs * OUTPUT_STRIDE, OUTPUT_STRIDE)


def _parked_output(step: Step, result: Any, handle: int) -> Any:
    whole = isinstance(result, Status) or (step.op is not None and step.op.signature.has_one_output)
    return result if whole else result[handle // OUTPUT_STRIDE]
