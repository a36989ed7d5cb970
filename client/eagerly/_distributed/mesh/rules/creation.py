"""Ops whose elements depend on their positions, and ops that only report a shape."""

import math
from typing import Any

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.call import Call, rule, zeros
from eagerly._tensor import Tensor, from_host, raw_ops
from eagerly_core import dtypes
from eagerly_core.ops.gradient_tools import cast


@rule("Shape", "Size", "Rank", "VariableShape")
def _(call: Call, x: Tensor) -> Tensor:
    shape: Any = (x._spec.held or x).shape
    answer = {"Size": math.prod(shape), "Rank": len(shape)}.get(call.op.name, shape)
    return from_host(np.array(answer, call.outputs[0].dtype))


@rule("ShapeN")
def _(call: Call, xs: list[Tensor]) -> list[Tensor]:
    return [from_host(np.array(x.shape, call.outputs[0].dtype)) for x in xs]


def _positions(call: Call, length: int) -> Tensor:
    runs = splits.even(0, length, call.mesh.size).runs
    pieces = call.mesh.each(lambda rank: raw_ops.Range(runs[rank].start, runs[rank].stop, 1, Tidx=dtypes.int64))
    return call.mesh.joined(pieces, 0)


@rule("Range", always=True)
def _(call: Call, start: Any, limit: Any, delta: Any) -> Any:
    if not splits.is_large(spec := call.outputs[0]):
        return None
    counted = cast(raw_ops, _positions(call, call.shape[0]), spec.dtype if type(delta) is int else dtypes.float64)
    counted = counted if delta == 1 else counted * delta
    return cast(raw_ops, counted + start if start else counted, spec.dtype)


@rule("LinSpace", always=True)
def _(call: Call, start: Tensor, stop: Tensor, count: int) -> Any:
    if not splits.is_large(spec := call.outputs[0]):
        return None
    wide, steps = np.result_type(spec.dtype, dtypes.float64), count - call.attrs["endpoint"]
    first, last, positions = (cast(raw_ops, x, wide) for x in (start, stop, _positions(call, count)))
    # In halves, since the distance between the ends may not fit the dtype.
    spaced = (positions * ((last * 0.5 - first * 0.5) / steps) + first * 0.5) * 2
    return cast(raw_ops, raw_ops.SelectV2(positions == steps, last, spaced), spec.dtype)


@rule("Eye", always=True)
def _(call: Call, shape: tuple[int, int]) -> Any:
    if not splits.is_large(call.outputs[0]):
        return None
    runs, k = splits.even(0, shape[0], call.mesh.size).runs, call.attrs["k"]
    return call.mesh.joined(call.mesh.each(lambda at: call.again((len(runs[at]), shape[1]), k=k + runs[at].start)), 0)


@rule("Triangle")
def _(call: Call, x: Tensor) -> Any:
    axis, bounds = call.split(x)
    if axis < x.ndim - 2:
        return None
    sign, k = 1 if axis == x.ndim - 2 else -1, call.attrs["k"]
    return call.mesh.joined(call.mesh.each(lambda rank, part: call.again(part, k=k + sign * bounds[rank]), x), axis)


@rule("MatrixBandPart")
def _(call: Call, x: Tensor, below: Tensor, above: Tensor) -> Any:
    rows, columns = raw_ops._Positions(x, N=x.ndim)[-2:]
    below, above = (cast(raw_ops, each, dtypes.int64) for each in (below, above))
    inside = ((below < 0) | (rows - below <= columns)) & ((above < 0) | (columns <= rows + above))
    return raw_ops.SelectV2(inside, x, zeros(call.mesh, (), x.dtype, None))


@rule("_Positions")
def _(call: Call, x: Tensor) -> list[Tensor]:
    split, ranges = call.split(x), [raw_ops.Range(0, size, 1, Tidx=dtypes.int64) for size in x.shape]
    runs = split.runs
    own = call.mesh.each(lambda rank: raw_ops.Range(runs[rank].start, runs[rank].stop, 1, Tidx=dtypes.int64))
    ranges[split.axis] = call.mesh.joined(own, 0)
    return [raw_ops.Reshape(each, spec.shape) for each, spec in zip(ranges, call.outputs, strict=True)]


@rule("_RepeatedPositions", always=True)
def _(call: Call, count: int, repeats: Any) -> Any:
    if type(repeats) is not int or not splits.is_large(call.outputs[0]):
        return None
    return _positions(call, count * repeats) // repeats
