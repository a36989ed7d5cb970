"""Ops on shapes and bit patterns that TensorFlow's gradients and Keras's seeds use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.registry import Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.specs import Shape, Spec, normalize_axis, spec_of


@op(
    "ShapeN",
    "input: N * T -> output: N * out_type",
    "out_type: {index} = int32",
    shape=lambda xs: [(x.rank,) for x in xs],
    differentiable=False,
    samples=lambda: [Sample([floats(2, 3), floats(4)], expect=[[2, 3], [4]])],
)
def shapes(xs: list[Array], *, out_type: DType) -> list[Array]:
    return [np.array(x.shape, out_type) for x in xs]


@op(
    "ConcatOffset",
    "concat_dim: int32, shape: N * shape_type -> offset: N * shape_type",
    "shape_type: {index} = int32",
    scratch=scratch.arrays(outputs=1, widens=False),
    shape=lambda axis, sizes: [each.shape for each in sizes],
    differentiable=False,
    samples=lambda: [
        Sample(np.int32(-1), [np.array([2, n], np.int32) for n in (3, 4, 1)], expect=[[0, 0], [0, 3], [0, 7]])
    ],
)
def concat_offsets(axis: Array, sizes: Sequence[Array]) -> list[Array]:
    """Where each of the tensors with these shapes starts in their concatenation."""
    table = np.stack(sizes)
    along = normalize_axis(int(axis), table.shape[1])
    offsets = np.zeros_like(table)
    offsets[1:, along] = table[:-1, along].cumsum()
    return list(offsets)


def _bitcast_shape(x: Spec, *, type: DType) -> Shape:
    """A narrower dtype adds an axis for the pieces of each element, and a wider one uses it up."""
    if x.shape is None or x.dtype.itemsize == type.itemsize:
        return x.shape
    if x.dtype.itemsize > type.itemsize:
        return (*x.shape, x.dtype.itemsize // type.itemsize)
    pieces = type.itemsize // x.dtype.itemsize
    if x.shape[-1:] not in ((pieces,), (None,)):
        raise InvalidArgumentError(f"the last axis must have {pieces} elements to make one {dtypes.name(type)}")
    return x.shape[:-1]


def _bitcast_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    source, target = attrs["T"].itemsize, attrs["type"].itemsize
    return f"...{'_' * (source < target)}->...{'_' * (source > target)}"


@op(
    "Bitcast",
    "input: T -> output: type",
    "T: {numeric}; type: {numeric}",
    axes=_bitcast_axes,
    scratch=scratch.views,
    shape=_bitcast_shape,
    differentiable=False,
    samples=lambda: [
        Sample(np.array([1], np.float32), type=dtypes.int32, expect=[127 << 23]),
        Sample(np.array(258, np.int16), type=dtypes.uint8, expect=[2, 1]),
        Sample(np.array([[2, 1]], np.uint8), type=dtypes.int16, expect=[258]),
    ],
)
def bitcast(x: Array, *, type: DType) -> Any:
    shape: Any = _bitcast_shape(spec_of(x), type=type)
    return x.ravel().view(type).reshape(shape)
