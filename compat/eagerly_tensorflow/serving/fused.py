"""Turns the nodes that TensorFlow's optimiser writes back into ordinary ones.

Before a client sends a function, it joins chains of ops into fused ops, and on x86 it renames ops for Intel's oneDNN
library. It does so after differentiation, so none of them needs a gradient.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.graph import ir
from eagerly_core.graph.builder import GraphBuilder
from eagerly_core.graph.ir import Edge, Node
from eagerly_core.ops import registry
from eagerly_core.ops.shape_rules import same_shape
from eagerly_tensorflow.serving import ops

_CONVOLUTIONS = [f"{base}{part}" for base in ("Conv2D", "DepthwiseConv2dNative") for part in ("", "BackpropInput")]
_CONVOLUTIONS += ["Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter"]
_CONVOLUTIONS += ["Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"]
# The ordinary op behind each of oneDNN's names for one.
RENAMED = {f"_Mkl{name}": name for name in ("MatMul", "BatchMatMulV2", "Einsum", "Transpose", "Softmax")} | {
    f"_MklNative{name}": name for name in (*_CONVOLUTIONS, "AvgPool", "AvgPoolGrad", "AvgPool3D", "AvgPool3DGrad")
}
_HALVES = (dtypes.float16, dtypes.bfloat16)


class _Expansion:
    """The ordinary nodes for one fused node. `f(op, *inputs)` adds one, with those of the fused attrs that it has."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self.graph, self.attrs = GraphBuilder(), attrs

    def __call__(self, name: str, *inputs: Any, **attrs: Any) -> Edge:
        declared = registry.lookup(name).signature.attrs
        shared = {key: self.attrs[key] for key in self.attrs if key in declared and declared[key].kind != "type"}
        return self.graph.add(name, *inputs, frames=(), **shared | attrs).outputs[0]


# Takes an expansion and the fused node's inputs, and gives its output or a list of them.
_Rule: TypeAlias = Callable[..., Edge | list[Edge]]


def translate(name: str, op: str, inputs: Sequence[Edge], attrs: Mapping[str, Any]) -> tuple[Node, list[str]]:
    """An ordinary node that does what the optimiser's does, and TensorFlow's names for its outputs."""
    if op in RENAMED:
        base = registry.lookup(RENAMED[op])
        node = ir.make_node(name, base, inputs, {key: attrs[key] for key in attrs if key in base.signature.attrs})
        return node, [f"{arg.name}:0" for arg in base.signature.outputs]
    (outputs, rule), f = FUSED[op], _Expansion(attrs)
    parameters = [f.graph.parameter(edge.dtype, edge.shape) for edge in inputs]
    # Constants stay constants, since shape rules read them.
    given = [
        own if x.constant is None else f.graph.constant(x.constant) for own, x in zip(parameters, inputs, strict=True)
    ]
    # A fused kernel rounds once, so 16-bit floats are widened for the steps in between.
    found = rule(f, *(f("Cast", x, DstT=dtypes.float32) if x.dtype in _HALVES else x for x in given))
    results = found if isinstance(found, list) else [found]
    if inputs[0].dtype in _HALVES:
        results = [f("Cast", x, DstT=inputs[0].dtype) if x.dtype == dtypes.float32 else x for x in results]
    body = ir.extract(op, [node for node in f.graph.nodes if node.op is not ir.PARAMETER], parameters, results)
    return ir.make_call(name, "Call", inputs, {"f": body}, [x.spec for x in results]), [f"{x}:0" for x in outputs]


def _step(f: _Expansion, name: str, x: Edge) -> Edge:
    """One elementwise step of a chain."""
    match name:
        case "GeluExact":
            return f("Mul", f("Mul", x, 0.5), f("Erfc", f("Mul", x, -math.sqrt(0.5))))
        case "GeluApproximate":
            inner = f("Mul", f("Mul", x, math.sqrt(2 / math.pi)), f("AddV2", f("Mul", f("Square", x), 0.044715), 1.0))
            return f("Mul", f("Mul", x, 0.5), f("AddV2", f("Tanh", inner), 1.0))
        case "_MklSwish":
            return f("Mul", x, f("Sigmoid", x))
        case "Mish":
            return f("Mul", x, f("Tanh", f("Softplus", x)))
        case "LeakyRelu":
            return f(name, x, alpha=f.attrs.get("leakyrelu_alpha", 0.2))
    op = ops.served().get({"Inv": "Reciprocal", "Rint": "Round"}.get(name, name))
    if op is None or op.stateful or len(op.signature.inputs) != 1 or op.shape_rule is not same_shape:
        raise UnimplementedError(f"{name!r:.80} cannot be part of a fused op")
    return f(op.name, x)


def _biased(f: _Expansion, name: str, *inputs: Edge) -> Edge:
    """BiasAdd or its gradient, which know only the layouts of images."""
    return f(name, *inputs, data_format="NCHW" if f.attrs.get("data_format", "").startswith("NC") else "NHWC")


def _chain(base: str, f: _Expansion, x: Edge, weights: Edge, *args: Edge) -> Edge:
    """A product or a convolution, followed by the steps in `fused_ops`."""
    if padding := f.attrs.get("padding_list"):  # The optimiser has folded a Pad into the convolution.
        y = f(base, f("Pad", x, np.reshape(padding, (-1, 2))), weights, padding="VALID")
    else:
        y = f(base, x, weights)
    remaining = list(args)
    for name in f.attrs.get("fused_ops", ()):
        if name not in ("BiasAdd", "Add", "Mul"):
            y = _step(f, name, y)
        elif not remaining:
            raise InvalidArgumentError(f"no argument is left for the fused {name}")
        else:
            y = _biased(f, name, y, remaining.pop(0)) if name == "BiasAdd" else f(name, y, remaining.pop(0))
    return y


def _padded_convolution(f: _Expansion, x: Edge, *others: Edge) -> Edge:
    return _chain("Conv2D", f, f("Pad", x, others[-1]), *others[:-1])


def _composition(f: _Expansion, x: Edge) -> Edge:
    for name in f.attrs["op_names"]:
        x = _step(f, name, x)
    return x


def _layer_norm(f: _Expansion, x: Edge, scale: Edge, offset: Edge) -> Edge:
    halves, count = f("_HalfDeviations", x, -1), f("Cast", f("GatherV2", f("Shape", x), -1, 0), DstT=dtypes.float64)
    spread = f("_SumOfSquares", halves, -1, count, keep_dims=True, root=True, epsilon=f.attrs.get("epsilon", 1e-3) / 4)
    return f("AddV2", f("Mul", f("RealDiv", halves, spread), scale), offset)


def _max_pool(base: str, f: _Expansion, x: Edge) -> list[Edge]:
    """The second output is a workspace for oneDNN's gradient op. Ours needs none."""
    return [f(base, x), f.graph.constant(np.empty(0, np.uint8))]


def _filter_and_bias_gradients(f: _Expansion, x: Edge, sizes: Edge, dy: Edge) -> list[Edge]:
    return [f("Conv2DBackpropFilter", x, sizes, dy), _biased(f, "BiasAddGrad", dy)]


# The names of each op's outputs, and its rule.
FUSED: dict[str, tuple[list[str], _Rule]] = {
    **{
        f"{prefix}Fused{base}": (["product" if base == "MatMul" else "output"], functools.partial(_chain, base))
        for prefix in ("_", "_MklNative")
        for base in ("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
    },
    "_MklFusedBatchMatMulV2": (["output"], functools.partial(_chain, "BatchMatMulV2")),
    "_MklFusedMish": (["activations"], lambda f, x: _step(f, "Mish", x)),
    "_MklLayerNorm": (["y"], _layer_norm),
    "_MklNativeConv2DBackpropFilterWithBias": (["output", "bias_grad"], _filter_and_bias_gradients),
    "_MklNativeConv2DWithBias": (["output"], lambda f, x, w, bias: _biased(f, "BiasAdd", f("Conv2D", x, w), bias)),
    "_MklNativeMaxPool": (["output", "workspace"], functools.partial(_max_pool, "MaxPool")),
    "_MklNativeMaxPool3D": (["output", "workspace"], functools.partial(_max_pool, "MaxPool3D")),
    "_MklNativeMaxPoolGrad": (["output"], lambda f, *inputs: f("MaxPoolGrad", *inputs[:3])),
    # Unlike MaxPool3DGrad, it gives the gradient to only the first of tied elements.
    "_MklNativeMaxPool3DGrad": (["output"], lambda f, *inputs: f("_MaxPool3DGradToFirst", *inputs[:3])),
    "_MklNativePadWithConv2D": (["output"], _padded_convolution),
    "_MklNativePadWithFusedConv2D": (["output"], _padded_convolution),
    "_MklSwish": (["activations"], lambda f, x: _step(f, "_MklSwish", x)),
    "_UnaryOpsComposition": (["y"], _composition),
}
OPS = frozenset({*RENAMED, *FUSED})
