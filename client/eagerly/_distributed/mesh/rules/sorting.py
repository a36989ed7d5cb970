"""Sorting along the split axis, and what stands on it."""

from typing import Any

import numpy as np

from eagerly._distributed.mesh.call import Call, rule
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.collectives.sorting import sample_sort
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.specs import Spec


@rule("Sort", "ArgSort")
def _(call: Call, x: Tensor) -> Any:
    """With a line for each member, `axes` gives each whole lines. With fewer, all members sort each one together."""
    mesh, (axis, bounds) = call.mesh, call.split(x)
    if call.attrs["axis"] % x.ndim != axis or not x.size or x.size // x.shape[axis] >= max(mesh.size, 2):
        return None
    if x.ndim > 1:
        other = axis - 1 if axis else 1
        lines = [x[(slice(None),) * other + (at,)] for at in range(x.shape[other])]
        return raw_ops.Pack([call.again(line, axis=axis - (other < axis)) for line in lines], axis=other)
    outputs = [Spec(call.outputs[0].dtype, (len(run),)) for run in call.split(x).runs]
    options = {name: call.attrs[name] for name in ("descending", "stable")}
    return mesh.joined(
        mesh.run(sample_sort, [x], outputs, bounds=bounds, positions=call.op.name == "ArgSort", **options), 0
    )


@rule("IsIn")
def _(call: Call, x: Tensor, candidates: Tensor) -> Any:
    return raw_ops.LogicalNot(call.again(x, candidates, invert=False)) if call.attrs["invert"] else None


def _can_sort(x: Tensor) -> bool:
    return SCOPE.get().tracer is None and x.size > 0 and x.dtype not in dtypes.COMPLEX | {dtypes.string}


def _starts_a_run(ordered: Tensor) -> Any:
    return raw_ops.ConcatV2([np.array([True]), raw_ops.NotEqual(ordered[1:], ordered[:-1])], 0)


@rule("UniqueValues")
def _(call: Call, x: Tensor) -> Any:
    if not _can_sort(x):
        return None
    ordered = raw_ops.Sort(call.mesh.joined(call.mesh.each(lambda _, part: call.again(part), x), 0))
    return ordered[_starts_a_run(ordered)]


@rule("UniqueAll")
def _(call: Call, x: Tensor) -> Any:
    """Each member finds its own distinct values first, which leaves little to sort if they repeat a lot."""
    if not _can_sort(x):
        return None
    mesh = call.mesh
    flat, split = mesh.split_along(raw_ops.Reshape(x, (-1,)), 0)
    found = mesh.each(lambda _, part: call.again(part), flat)
    values, inverse, counts = (mesh.joined([own[at] for own in found], 0) for at in (0, 2, 3))
    firsts = mesh.joined(mesh.each(lambda rank: found[rank][1] + split.bounds[rank]), 0)
    order = raw_ops.ArgSort(values)
    starts = _starts_a_run(ordered := values[order])
    numbers = raw_ops.Cumsum(cast(raw_ops, starts, dtypes.int64), 0) - 1
    renumbered = mesh.laid_out(raw_ops.ScatterNd(order[:, None], numbers, order.shape), call.split(values))
    inverse = mesh.joined(mesh.each(lambda _, table, own: table[own], renumbered, inverse), 0)
    before = raw_ops.Cumsum(counts[order], 0, exclusive=True)[starts]
    totals = raw_ops.ConcatV2([before[1:], np.array([x.size])], 0) - before
    return [ordered[starts], firsts[order][starts], raw_ops.Reshape(inverse, x.shape), totals]
