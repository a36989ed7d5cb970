"""Running a large op on all of a worker's cores: each takes batches of the first axis, if the op's `axes` allow it."""

import contextlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly_core.dtypes import FAMILIES, Array
from eagerly_core.engines.tiles import allocated, memory_order
from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import spell_out
from eagerly_core.ops.registry import Kernel, Op
from eagerly_core.ops.room import this_thread
from eagerly_core.runtime import Host, Runtime
from eagerly_core.specs import Spec, total_bytes

# Of inputs and outputs. With less, the threads would spend their time waking each other.
_BATCHED_FROM, _BATCH_BYTES = 4 << 20, 1 << 20
_BATCHES_FOR_A_THREAD = 4
_Batch: TypeAlias = tuple[slice, list[Any]]  # A span of the first axis, and the inputs for it.


def may_batch(op: Op, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> bool:
    """Only for ops that state their temporaries. Chains serve the elementwise ones."""
    if op.axes is None or op.scratch in (None, scratch.views) or op.stateful or op.is_elementwise:
        return False
    specs = [*inputs, *outputs]
    if total_bytes(specs) < _BATCHED_FROM or any(x.size is None or x.dtype.hasobject for x in specs):
        return False
    # An op that takes any dtype only moves elements, and joining its batches would take as long again.
    return "T" not in op.signature.attrs or op.signature.attrs["T"].allowed != FAMILIES["data"]


def in_batches(
    op: Op, attrs: Mapping[str, Any], kernel: Kernel, runtime: Runtime, inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> Kernel:
    """A kernel that does the same on several threads, or this one if the op cannot be cut."""
    if op.axes is None or not may_batch(op, inputs, outputs) or not runtime.engine.prefers_numpy(op):
        return kernel
    axes = spell_out(op.axes, inputs, attrs, outputs)
    label = next(iter(axes.outputs[0]), None)
    cut = [at for at, term in enumerate(axes.inputs) if label in term]
    terms = [*axes.outputs, *(axes.inputs[at] for at in cut)]
    if label is None or any(term[:1] != (label,) or label in term[1:] for term in terms):
        return kernel
    # Each batch reads the other inputs whole, so it must be large beside them.
    whole = total_bytes(x for at, x in enumerate(inputs) if at not in cut)
    size, nbytes = axes.sizes[label], total_bytes([*inputs, *outputs]) - whole
    most = min(size, nbytes // max(whole, 1))

    def run(*values: Any, out: Array | None = None) -> Any:
        host, threads = runtime.host, runtime.host.threads
        count = min(most, nbytes // _BATCH_BYTES, _BATCHES_FOR_A_THREAD * threads)
        count -= count % threads if count > threads else 0
        # With fewer batches than half the threads, BLAS's own threads do better on the whole.
        if min(count, threads) > 1 and 2 * most >= threads and host.has_room(total_bytes(outputs)):
            spans = [slice(size * at // count, size * (at + 1) // count) for at in range(count)]
            batches = [
                (span, [_part(x, span, at in axes.shapes) if at in cut else x for at, x in enumerate(values)])
                for span in spans
            ]
            with contextlib.suppress(InvalidArgumentError, ResourceExhaustedError):
                return _Batched(op, kernel, host, outputs, out).run(batches)
        # After a failure too: the whole op makes room if it can, and its error speaks of the whole.
        return kernel(*values) if out is None else kernel(*values, out=out)

    return run


def _part(value: Array, span: slice, is_shape: bool) -> Array:
    return np.array([span.stop - span.start, *value[1:]], value.dtype) if is_shape else value[span]


class _Batched(Host):
    """One call. It is also its threads' host, which has no more threads to give and never waits for memory."""

    def __init__(self, op: Op, kernel: Kernel, host: Host, outputs: Sequence[Spec], out: Array | None) -> None:
        self._op, self._kernel, self._host, self._outputs = op, kernel, host, outputs
        self._takes_out = "out" in op.kernel_keywords
        if self._takes_out and out is None:
            out = allocated(np.empty, outputs[0], None)
        self._results: list[Array] = [] if out is None else [out]
        self._allocating = threading.Lock()

    def reserve(self, nbytes: int) -> None:
        if not self._host.has_room(nbytes * self._host.threads):
            raise ResourceExhaustedError("there is no room for several batches at once")

    def run(self, batches: Sequence[_Batch]) -> Any:
        self._host.in_parallel(self._run_some, batches, multiplies=True)
        return self._results[0] if self._op.signature.has_one_output else self._results

    def _run_some(self, batches: Iterable[_Batch]) -> None:
        before, this_thread.host = this_thread.host, self
        try:
            for span, inputs in batches:
                self._run_one(span, inputs)
        finally:
            this_thread.host = before

    def _run_one(self, span: slice, inputs: Sequence[Any]) -> None:
        made = self._kernel(*inputs, out=self._results[0][span]) if self._takes_out else self._kernel(*inputs)
        made = [made] if self._op.signature.has_one_output else made
        with self._allocating:
            if not self._results:
                self._results = list(map(_like, self._outputs, made))
        for result, part in zip(self._results, made, strict=True):
            result[span] = part  # NumPy does nothing if the kernel has written it there.


def _like(whole: Spec, part: Array) -> Array:
    order = memory_order(part)
    return allocated(np.empty, whole, order and (0, *(axis for axis in order if axis)))
