"""Samples for the ops that TensorFlow's optimiser writes, and a way to run one as a worker does."""

import math

import numpy as np

from eagerly_core.graph import ir
from eagerly_core.graph.plan import compile_plan
from eagerly_core.ops import registry
from eagerly_core.ops.floats import noise
from eagerly_core.ops.registry import Sample
from eagerly_core.runtime import Host, Runtime
from eagerly_core.specs import Spec, spec_of
from eagerly_tensorflow.serving import fused


def run(name, inputs, attrs, shapes_known=True):
    """The outputs, by name."""
    parameters = [
        ir.parameter(f"x{at}", spec_of(x) if shapes_known else Spec(x.dtype, None)) for at, x in enumerate(inputs)
    ]
    node, names = fused.translate("node", name, [each.outputs[0] for each in parameters], attrs)
    plan = compile_plan(ir.Function(name, parameters, [node], node.outputs), Runtime(Host(), ""))
    return dict(zip(names, map(np.asarray, plan(*inputs)), strict=True))


def flat_inputs(sample):
    """As arrays. The optimiser's kernels take float32 and int32."""
    given = [x for each in sample.inputs for x in (each if isinstance(each, list) else [each])]
    narrow = {np.dtype("f8"): np.float32, np.dtype("i8"): np.int32}
    return [x.astype(narrow.get(x.dtype, x.dtype)) for x in map(np.asarray, given)]


def single(*shape, seed=0):
    return noise(*shape, seed=seed).astype(np.float32)


def of_ordinary_op(name):
    return [each for each in registry.lookup(name).samples() if not np.iscomplexobj(flat_inputs(each)[0])]


def matmuls():
    a, b, bias = single(2, 3), single(3, 4), single(4)
    y = a @ b + bias
    results = {"Relu": np.maximum(y, 0), "LeakyRelu": np.maximum(y, y / 5), "Tanh": np.tanh(y)}
    results["GeluExact"] = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
    results["GeluApproximate"] = y / (1 + np.exp(-math.sqrt(8 / math.pi) * (y + 0.044715 * y**3)))
    samples = [Sample(a, b, [bias], fused_ops=("BiasAdd", step), expect=result) for step, result in results.items()]
    return [*samples, Sample(a, b, [bias, single(2, 4)], fused_ops=("BiasAdd", "Add"), expect=y + single(2, 4))]


def pointwise(outputs, *more, rank=4, **attrs):
    """A convolution of one pixel and one channel, then a bias and Relu. `more` are the inputs after the bias."""
    x, w, bias = single(1, *[2] * (rank - 2), 1), single(*[1] * (rank - 1), outputs), single(outputs, seed=1)
    padded = np.pad(x, np.reshape(attrs.get("padding_list", [0] * 2 * rank), (-1, 2)))
    attrs |= {"strides": (1,) * rank, "padding": "VALID", "fused_ops": ("BiasAdd", "Relu")}
    return Sample(x, w, [bias], *more, expect=np.maximum(padded * w + bias, 0), **attrs)


UNIT_STEPS = {"strides": (1, 1, 1, 1), "padding": "VALID"}
ONE_ROW = np.array([[0, 0], [1, 0], [0, 0], [0, 0]], np.int32)
IMAGE, FILTER, WORKSPACE = single(1, 2, 2, 1), single(1, 1, 1, 3), np.empty(0, np.uint8)
CHAINS = {
    "MatMul": matmuls(),
    "Conv2D": [pointwise(3, [])],
    "Conv3D": [pointwise(3, rank=5), pointwise(3, rank=5, padding_list=(0, 0, 1, 0, 0, 1, 1, 1, 0, 0))],
    "DepthwiseConv2dNative": [pointwise(1)],
}
SAMPLES = {
    **{name: of_ordinary_op(base) for name, base in fused.RENAMED.items()},
    **{f"{prefix}Fused{base}": samples for prefix in ("_", "_MklNative") for base, samples in CHAINS.items()},
    **{
        f"_MklNative{base}": [Sample(*x.inputs, expect=[x.expect, []], **x.attrs) for x in of_ordinary_op(base)]
        for base in ("MaxPool", "MaxPool3D")
    },
    **{
        f"_MklNative{base}": [Sample(*x.inputs, WORKSPACE, expect=x.expect, **x.attrs) for x in of_ordinary_op(base)]
        for base in ("MaxPoolGrad", "MaxPool3DGrad")
    },
    "_MklFusedBatchMatMulV2": [
        Sample(
            single(1, 2, 2, 3),
            single(1, 2, 3, 2),
            [np.float32(0.5), single(1, 1, 2, 2)],
            fused_ops=("Mul", "Add"),
            expect=lambda x, y, args: x @ y / 2 + args[1],
        )
    ],
    "_MklFusedMish": [Sample(single(2, 3), expect=lambda x: x * np.tanh(np.log(1 + np.exp(x))))],
    "_MklLayerNorm": [
        Sample(
            np.float32([[1, 5]]),
            single(2),
            single(2, seed=1),
            epsilon=12.0,
            expect=lambda x, a, b: [[-0.5, 0.5]] * a + b,
        ),
        Sample(np.float32([[0, 0.1]]), single(2), single(2), expect=lambda x, a, b: (x - 0.05) / 0.0035**0.5 * a + b),
    ],
    "_MklNativeConv2DBackpropFilterWithBias": [
        Sample(*each.inputs, expect=[each.expect, each.inputs[2].sum((0, 1, 2))], **each.attrs)
        for each in of_ordinary_op("Conv2DBackpropFilter")
    ],
    "_MklNativeConv2DWithBias": [Sample(IMAGE, FILTER, single(3), expect=lambda x, w, b: x * w + b, **UNIT_STEPS)],
    "_MklNativePadWithConv2D": [Sample(IMAGE, FILTER, ONE_ROW, expect=lambda x, w, p: np.pad(x, p) * w, **UNIT_STEPS)],
    "_MklNativePadWithFusedConv2D": [pointwise(3, 0 * ONE_ROW)],
    "_MklSwish": [Sample(single(2, 3), expect=lambda x: x * np.exp(x) / (np.exp(x) + 1))],
    "_UnaryOpsComposition": [Sample(single(3), op_names=("Neg", "Exp"), expect=lambda x: np.exp(-x))],
}
