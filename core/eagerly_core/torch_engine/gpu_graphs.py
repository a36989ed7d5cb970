"""Plans as CUDA graphs.

A graph works on buffers of its own. Arguments and variables are copied in, unless they are there from the last call,
and results and changed variables are copied out. So no value that anyone holds is ever written over, and a replay that
meets a wrong index can be thrown away: the plan then runs as usual, and gives the usual error.
"""

import collections
import contextlib
import gc
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from eagerly_core import dtypes
from eagerly_core.specs import Spec, total_bytes
from eagerly_core.torch_engine.gpu_array import GpuArray, GpuMemory, clock
from eagerly_core.torch_engine.gpu_recording import NOW, NotRecordableError, Recording, storage_of
from eagerly_core.torch_engine.gpu_variables import value_of
from eagerly_core.torch_engine.table import ARRAY_KERNELS
from eagerly_core.torch_engine.tensors import TORCH_DTYPES, Tensor
from eagerly_core.variables import VariableHandle

_FEWEST_OPS = 8
_BYTES_FOR_AN_OP = 4 << 20  # Copying so much in and out takes about as long as starting an op from Python.
_PLAIN_CALLS = 2
_MOST_RECORDINGS = 4
_MOST_COUNTED = 64
_capturing = threading.Lock()  # Torch allows one capture at a time in a process.
_cuda: Any = torch.cuda
_log = logging.getLogger("eagerly.worker")


def with_graphs(memory: GpuMemory, function: Any, plan: Any) -> Any:
    return _GraphedPlan(memory, function, plan) if function.size >= _FEWEST_OPS and _keeps_to_gpu(function) else plan


def _keeps_to_gpu(function: Any) -> bool:
    """Whether all its effects are on the GPU, where a rehearsal can do no harm."""
    return all(
        all(map(_keeps_to_gpu, node.functions.values()))
        if node.functions
        else not node.stateful or node.op.name in ARRAY_KERNELS
        for node in function.nodes
    )


class _GraphedPlan:
    def __init__(self, memory: GpuMemory, function: Any, plan: Any) -> None:
        self._memory, self._function, self._plan = memory, function, plan
        self.graphs: dict[tuple[Spec, ...], _Graph] = {}
        self._calls = collections.Counter[tuple[Spec, ...]]()
        self._recordings_left = _MOST_RECORDINGS
        with memory.lock:
            memory.plans.add(self)

    def __call__(self, *args: Any) -> Any:
        return self.consuming([*args])

    def consuming(self, args: list[Any]) -> Any:
        results = self._replayed(args) if self.graphs or self._recordings_left else None
        return self._plan.consuming(args) if results is None else results

    def _replayed(self, args: list[Any]) -> list[GpuArray] | None:
        """None if the plan must run as usual. Nothing has changed then."""
        with contextlib.ExitStack() as stack:
            variables = {at: arg for at, arg in enumerate(args) if type(arg) is VariableHandle}
            for variable in variables.values():
                if not variable.storage.lock.acquire(blocking=False):  # It is in use, or is given twice.
                    return None
                stack.callback(variable.storage.lock.release)
            memory = self._memory
            values: Any = [value_of(memory, x) if at in variables else memory.own(x) for at, x in enumerate(args)]
            if not all(map(_fits_a_buffer, values)):
                return None
            key = tuple([Spec(value.dtype, value.shape) for value in values])
            graph = self.graphs.get(key)
            if graph is None or not graph.suits(values):
                graph = self._recorded(key, variables, values)
            try:
                return None if graph is None else graph.replay(variables, values)
            except RuntimeError as error:  # Torch may also refuse it while another thread captures.
                if isinstance(error, torch.OutOfMemoryError):
                    self.graphs.clear()
                return None

    def _recorded(self, key: tuple[Spec, ...], variables: dict[int, VariableHandle], values: list[Any]) -> Any:
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        is_worth_it = self._calls[key] > _PLAIN_CALLS and total_bytes(key) <= _BYTES_FOR_AN_OP * self._function.size
        if not (is_worth_it and self._recordings_left):
            return None
        self._recordings_left -= 1
        self._calls[key] = 0
        self.graphs.pop(key, None)
        try:
            graph = self.graphs[key] = _Graph(self._memory, self._plan, variables, values)
        except Exception as error:  # If the mistake is the program's, the plan raises it again.
            _log.info("function %r runs without a CUDA graph: %s", self._function.name, str(error))
            self._recordings_left = 0
            return None
        return graph


class _Graph:
    def __init__(self, memory: GpuMemory, plan: Any, variables: dict[int, VariableHandle], values: list[Any]) -> None:
        self._memory, streams = memory, memory.streams
        self._buffers = [value.tensor().clone(memory_format=torch.contiguous_format) for value in values]
        self._holds: dict[int, weakref.ref[GpuArray]] = {}  # The value whose copy is in each buffer.
        self._recording = recording = Recording(streams, [value.on_host for value in values])
        recording.buffers = {storage_of(buffer): at for at, buffer in enumerate(self._buffers)}
        recording.fixed = set(range(len(values))) - variables.keys()
        # It finds what cannot be captured before CUDA does, and lets torch's libraries set themselves up.
        self._run(plan, variables, is_rehearsal=True)
        self._graph = _cuda.CUDAGraph()
        with _capturing, _without_collection(), _cuda.stream(streams.capture):
            # Freeing a graph frees the cuBLAS workspace of its stream, even if other graphs use it. So free one now,
            # and the new graph gets a workspace in its own memory.
            _capture(_cuda.CUDAGraph(), lambda: torch.zeros(1, device=memory.device))
            _cuda.empty_cache()  # A capture can neither use cached memory nor free it.
            captured = _capture(self._graph, lambda: self._run(plan, variables, is_rehearsal=False))
        self._outputs, self._written, self._doubt = captured
        finals = zip(self._written, self._outputs[len(self._outputs) - len(self._written) :], strict=True)
        self._in_place = {at for at, final in finals if _is_same(final, self._buffers[at])}

    def _run(self, plan: Any, variables: dict[int, VariableHandle], is_rehearsal: bool) -> tuple[Any, list[int], Any]:
        """The results followed by the changed variables' values, those variables' positions, and whether it failed."""
        recording = NOW.recording = self._recording
        try:
            recording.restart(next(clock), is_rehearsal)
            args = [self._stand_in(at, variables.get(at)) for at in range(len(self._buffers))]
            results = list(map(self._memory.own, plan(*args)))
            written = [at for at in variables if recording.positions.get(args[at].storage.spilled) != at]
            results += [args[at].storage.spilled for at in written]
            if not all(map(_fits_a_buffer, results)):
                raise NotRecordableError("it gives a value that a GPU cannot hold")
            doubt = torch.stack(recording.doubts).any() if recording.doubts else None
            return [each.tensor().contiguous() for each in results], written, doubt
        finally:
            NOW.recording = None

    def _stand_in(self, at: int, variable: VariableHandle | None) -> Any:
        array = GpuArray(self._memory, self._buffers[at].detach())
        self._recording.positions[array] = at
        if variable is None:
            return array
        handle = VariableHandle(variable.held, variable.name)
        handle.assign_elsewhere(array)
        return handle

    def suits(self, values: Sequence[GpuArray]) -> bool:
        conditions = self._recording.conditions.items()
        return all((array := values[key[0]].on_host) is not None and holds(array) for key, holds in conditions)

    def replay(self, variables: dict[int, VariableHandle], values: list[GpuArray]) -> list[GpuArray] | None:
        holds, self._holds, streams = self._holds, {}, self._memory.streams
        stale = [at for at, value in enumerate(values) if at not in holds or holds[at]() is not value]
        _copy([self._buffers[at] for at in stale], [values[at].tensor() for at in stale])
        self._graph.replay()
        ended = streams.compute.record_event()
        _copy(tensors := list(map(torch.empty_like, self._outputs)), self._outputs)
        results = [GpuArray(self._memory, tensor) for tensor in tensors]
        if self._doubt is not None and streams.download(self._doubt, dtypes.bool_, ended):
            return None
        self._holds = dict(enumerate(map(weakref.ref, values)))
        for at in reversed(self._written):
            variables[at].storage.spilled = value = results.pop()
            del self._holds[at]
            if at in self._in_place:
                self._holds[at] = weakref.ref(value)
        return results


def _capture(graph: Any, work: Callable[[], Any]) -> Any:
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        return work()
    finally:
        graph.capture_end()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing a dead graph would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fits_a_buffer(value: Any) -> bool:
    return type(value) is GpuArray and value.dtype in TORCH_DTYPES


def _is_same(tensor: Tensor, buffer: Tensor) -> bool:
    """Both are contiguous, and have one shape."""
    return storage_of(tensor) == storage_of(buffer) and not tensor.storage_offset()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Torch copies many tensors in one kernel if they have one dtype."""
    for dtype in {each.dtype for each in targets}:
        torch._foreach_copy_(*([each for each in side if each.dtype is dtype] for side in (targets, sources)))
