"""The `scratch` of the built-in ops whose definitions give none. Any other op takes no memory beside its outputs.

The figures are measured: `tests/core/test_temporaries.py` fails for a kernel that takes more.
"""

from collections.abc import Sequence

from eagerly_core.ops.registry import Scratch, lookup
from eagerly_core.ops.scratch import arrays, views
from eagerly_core.specs import Spec


def _with_conjugates(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    return arrays(inputs=inputs[0].dtype.kind == "c")(inputs, outputs)


_RULES: list[tuple[Scratch, str]] = [
    (views, "Bitcast CheckNumerics EnsureShape IdentityN PlaceholderWithDefault _Unless"),
    (views, "Real ReverseV2 Slice Split SplitV StridedSlice Unpack"),
    # Element by element
    (arrays(), "Relu6 AddN"),
    (arrays(outputs=0.25), "Erf Erfc"),
    (arrays(outputs=1, widens=False), "ReciprocalGrad Rsqrt SqrtGrad SquaredDifference TanhGrad Tile ConcatOffset"),
    (arrays(outputs=1.25), "Elu EluGrad LeakyRelu LeakyReluGrad RsqrtGrad SeluGrad Sigmoid SigmoidGrad"),
    (arrays(outputs=1.25), "SoftplusGrad Softsign SoftsignGrad"),
    (arrays(outputs=2.25), "Selu Softplus"),
    # Along axes
    (arrays(inputs=1 / 32, outputs=1, widens=False), "BiasAddGrad Max Min Sum"),
    (arrays(inputs=1 / 32, outputs=2, widens=False), "Mean"),
    (arrays(inputs=1, widens=False), "Cumsum"),
    (arrays(inputs=0.5), "Softmax _HalfDeviations"),
    (arrays(inputs=1), "L2Loss"),
    (arrays(inputs=1, outputs=0.5), "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"),
    (arrays(inputs=1.5), "InTopKV2"),
    # Products
    (arrays(), "MatMul"),
    (_with_conjugates, "BatchMatMulV2"),
    (arrays(outputs=1), "Einsum"),
    # By positions
    (arrays(widens=False), "_Index Where"),
    (arrays(indices=1.5, widens=False), "MirrorPad MirrorPadGrad"),
    (arrays(inputs=2, widens=False), "ResizeNearestNeighbor"),
    (arrays(indices=8), "ResizeBilinearGrad ResizeNearestNeighborGrad"),
    (arrays(indices=10, widens=False), "RandomShuffle StatelessShuffle"),
    (arrays(indices=1), "_BinCount"),
    (arrays(indices=0.25, widens=False), "UnsortedSegmentSum"),
    (arrays(indices=2, widens=False), "MatrixBandPart"),
    (arrays(outputs=1, widens=False), "SpaceToBatchND"),
    (arrays(outputs=4), "ResizeBilinear"),
    (arrays(inputs=2, indices=1), " ".join(f"ResourceScatter{how}" for how in ("Add", "Max", "Min", "Mul", "Sub"))),
]


def declare() -> None:
    for rule, names in _RULES:
        for name in names.split():
            lookup(name).scratch = rule
