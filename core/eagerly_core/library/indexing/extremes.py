"""The largest or smallest value for each key."""

from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.shape_rules import require_rank
from eagerly_core.specs import Shape, Spec, merge_shapes

_INPUTS = np.array([1.0, 5, 3]), np.array([0, 1, 0, -3]), np.array([2.0, 4, 7, 6])


def _shape(x: Spec, positions: Spec, values: Spec) -> Shape:
    merge_shapes(require_rank(positions, 1, "positions"), values.shape)
    return require_rank(x, 1, "the input")


@op(
    "_ExtremesAt",
    "input: T, positions: int64, values: T -> output: T",
    "largest: bool; T: {real, time}",
    shape=_shape,
    samples=lambda: [
        Sample(*_INPUTS, largest=True, expect=[7, 5, 3]),
        Sample(*_INPUTS, largest=False, expect=[1, 4, 3]),
    ],
)
def extremes_at(x: Array, positions: Array, values: Array, *, largest: bool) -> Array:
    result = np.array(x)
    (np.maximum if largest else np.minimum).at(result, positions, values)
    return result


@extremes_at.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    """Equal extremes share it."""
    (x, positions, values), (y,) = node.inputs, node.outputs
    kept, won = (cast(f, f.Equal(*pair), dy.dtype) for pair in ((x, y), (values, f.GatherV2(y, positions, 0))))
    share = f.DivNoNan(dy, f.TensorScatterAdd(kept, f.ExpandDims(positions, -1), won))
    return [kept * share, None, won * f.GatherV2(share, positions, 0)]
