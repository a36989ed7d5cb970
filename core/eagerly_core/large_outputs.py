"""How a kernel gets the memory for a large output, alone or as a node of a function."""

from collections.abc import Sequence
from typing import Any

from eagerly_core.ops.registry import Kernel, Op
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Spec


def total_bytes(specs: Sequence[Spec]) -> int:
    """A variable counts as its value, and an unknown size as nothing."""
    return sum((spec.held or spec).nbytes or 0 for spec in specs)


def within_limit(
    op: Op, kernel: Kernel, runtime: Runtime, inputs: Sequence[Spec], outputs: Sequence[Spec], leaves: bool
) -> Kernel:
    """The kernel behind the memory limit. An output that `leaves` the process is born where it is cheap to send."""
    engine, needed = runtime.engine, total_bytes(outputs)
    may_be_view = not op.fresh and "out" not in op.kernel_keywords
    if may_be_view and needed <= total_bytes(inputs):
        needed = 0  # It is judged once it exists.

    def run(*values: Any) -> Any:
        if leaves and len(outputs) == 1 and (out := engine.allocate(op, outputs[0], runtime)) is not None:
            return kernel(*values, out=out)
        runtime.host.reserve(needed)
        result = kernel(*values)
        if may_be_view:
            runtime.host.reserve(0)
        return result

    return run
