"""How a kernel gets the memory for a large output or large temporaries, alone or as a node of a function."""

from collections.abc import Sequence
from typing import Any

from eagerly_core.ops import scratch
from eagerly_core.ops.batches import may_batch
from eagerly_core.ops.registry import Kernel, Op
from eagerly_core.runtime import Runtime
from eagerly_core.specs import LARGE, Spec, total_bytes


def is_large(op: Op, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> bool:
    """Whether a call must be checked against the memory limit, or may use several cores."""
    if total_bytes(outputs) >= LARGE or may_batch(op, inputs, outputs):
        return True
    if op.scratch is not None and op.scratch(inputs, outputs) >= LARGE:
        return True
    return _is_sized_by_data(op, outputs) and total_bytes(inputs) >= LARGE


def _is_sized_by_data(op: Op, outputs: Sequence[Spec]) -> bool:
    return not (op.stateful or op.any_engine) and any(spec.size is None for spec in outputs)


def within_limit(
    op: Op, kernel: Kernel, runtime: Runtime, inputs: Sequence[Spec], outputs: Sequence[Spec], leaves: bool
) -> Kernel:
    """The kernel behind the memory limit. An output that `leaves` the process is born where it is cheap to send."""
    engine, size = runtime.engine, total_bytes(outputs)
    if not engine.uses_host_memory:
        return kernel
    needed, perhaps = size, 0
    leaves = leaves and len(outputs) == 1 and needed >= LARGE
    keeps_dtype = op.copies and inputs[0].dtype == outputs[0].dtype
    may_be_view = op.view or op.any_engine or op.stateful or keeps_dtype or op.scratch is scratch.views
    if op.scratch is not None:
        needed += op.scratch(inputs, outputs)
    elif needed < LARGE:  # The data decides the size of its output.
        perhaps = 4 * total_bytes(inputs)
    elif not (engine.overwrites(op) or op.view or op.copies or op.any_engine or op.stateful):
        perhaps = 2 * needed  # A guess at the temporaries of an op that does not state them.
    if may_be_view and not op.fresh and needed == size and (op.view or size <= total_bytes(inputs)):
        needed, perhaps = 0, perhaps * 3 // 2  # It is judged once it exists.

    def run(*values: Any) -> Any:
        host = runtime.host
        with host.claim(needed, perhaps):
            if leaves and (out := engine.allocate(op, outputs[0], runtime)) is not None:
                return kernel(*values, out=out)
            result = kernel(*values)
        if not needed:
            host.check_after(size or perhaps)
        return result

    return run
