"""Half the sum of squares, from which TensorFlow builds weight decay and clipping by global norm."""

from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.ops import scratch
from eagerly_core.ops.floats import rescued, total, widened
from eagerly_core.ops.registry import Sample, op
from eagerly_core.ops.shape_rules import scalar_shape


@op(
    "L2Loss",
    "t: T -> output: T",
    "T: {float}",
    axes="...->",
    scratch=scratch.arrays(inputs=1),
    shape=scalar_shape,
    samples=lambda: [Sample(np.array([[3.0, -4.0]]), expect=12.5)],
)
@widened
@rescued
def l2_loss(x: Array) -> Any:
    return total(np.square(x).ravel(), 0) / 2


l2_loss.gradient(lambda f, node, dy: [dy * node.inputs[0]])
