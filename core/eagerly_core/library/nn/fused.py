"""Chains of ops that TensorFlow's optimiser joins into one node. Here they run one after another.

The optimiser makes them after differentiation, so they have no gradients. Samples are float32, like its kernels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.library.linalg.matmul import batch_matmul, matmul
from eagerly_core.library.nn.bias import DATA_FORMAT, along_channels
from eagerly_core.library.nn.convolution import (
    DILATIONS,
    GEOMETRY,
    VOLUME_GEOMETRY,
    conv2d,
    conv3d,
    convolved_shape,
    depthwise_conv2d,
)
from eagerly_core.library.nn.windows import PADDING
from eagerly_core.ops import registry
from eagerly_core.ops.floats import noise, widened
from eagerly_core.ops.registry import Op, Sample, op
from eagerly_core.ops.shape_rules import same_shape
from eagerly_core.specs import Shape, Spec

EPILOGUE = "num_args: int; fused_ops: list(string) = []; epsilon: float = 0.0001; leakyrelu_alpha: float = 0.2"


def call(base: Op, *inputs: Any, **attrs: Any) -> Any:
    """Another op's kernel, given those of `attrs` that it takes."""
    return base.kernel(*inputs, **{name: attrs[name] for name in base.kernel_keywords & attrs.keys()})


def _unary(name: str, x: Array, **attrs: Any) -> Any:
    found = registry.find(name)
    if found is None or found.stateful or len(found.signature.inputs) != 1 or found.shape_rule is not same_shape:
        raise UnimplementedError(f"{name!r:.80} cannot be part of a fused op")
    return call(found, x, **attrs)


# Steps that are no op of their own.
ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "GeluExact": lambda x: 0.5 * x * _unary("Erfc", x * -math.sqrt(0.5)),
    "GeluApproximate": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))),
    "_MklSwish": lambda x: x * _unary("Sigmoid", x),
    "Mish": lambda x: x * np.tanh(_unary("Softplus", x)),
}


def _epilogue(y: Array, args: Sequence[Array], attrs: dict[str, Any]) -> Array:
    remaining = list(args)
    for step in attrs["fused_ops"]:
        if step in ("BiasAdd", "Add", "Mul"):
            if not remaining:
                raise InvalidArgumentError(f"no argument is left for the fused {step}")
            operand = remaining.pop(0)
            if step == "BiasAdd":
                operand = along_channels(operand, y.ndim, attrs.get("data_format", "NHWC"))
            (np.multiply if step == "Mul" else np.add)(y, operand, out=y)
        elif step in ACTIVATIONS:
            y = ACTIVATIONS[step](y).astype(y.dtype, copy=False)
        else:
            y = _unary(step, y, alpha=attrs["leakyrelu_alpha"])
    return y


def single(*shape: int, seed: int = 0) -> Array:
    return noise(*shape, seed=seed).astype(np.float32)


def _with_epilogue(name: str, base: Op, arguments: str, attrs: str, samples: Callable[[], list[Sample]]) -> Op:
    def shape(first: Spec, second: Spec, *args: Any, **attrs: Any) -> Shape:
        return base.infer((first, second), attrs)[0].shape

    @op(name, arguments, f"T: {{float}}; {attrs}; {EPILOGUE}", shape=shape, samples=samples)
    def fused(first: Array, second: Array, args: list[Array], *host_args: Any, **attrs: Any) -> Array:
        return _epilogue(call(base, first, second, **attrs), args, attrs)

    return fused


def _matmul_samples() -> list[Sample]:
    a, b, bias = single(2, 3), single(3, 4), single(4)
    y = a @ b + bias
    results = {"Relu": np.maximum(y, 0), "LeakyRelu": np.maximum(y, y / 5), "Tanh": np.tanh(y)}
    results["GeluExact"] = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
    results["GeluApproximate"] = y / (1 + np.exp(-math.sqrt(8 / math.pi) * (y + 0.044715 * y**3)))
    samples = [Sample(a, b, [bias], fused_ops=("BiasAdd", step), expect=result) for step, result in results.items()]
    return [*samples, Sample(a, b, [bias, single(2, 4)], fused_ops=("BiasAdd", "Add"), expect=y + single(2, 4))]


def pointwise_sample(outputs: int, *more: Any, **attrs: Any) -> list[Sample]:
    """A 1 by 1 convolution of one channel, then a bias and Relu. `more` are the op's inputs after its arguments."""
    x, w, bias = single(1, 2, 2, 1), single(1, 1, 1, outputs), single(outputs, seed=1)
    attrs |= {"strides": (1, 1, 1, 1), "padding": "VALID", "num_args": 1, "fused_ops": ("BiasAdd", "Relu")}
    return [Sample(x, w, [bias], *more, expect=np.maximum(x * w + bias, 0), **attrs)]


fused_matmul = _with_epilogue(
    "_FusedMatMul",
    matmul,
    "a: T, b: T, args: num_args * T -> product: T",
    "transpose_a: bool = False; transpose_b: bool = False",
    _matmul_samples,
)
fused_conv2d = _with_epilogue(
    "_FusedConv2D",
    conv2d,
    "input: T, filter: T, args: TArgs, host_args: num_host_args * float32 -> output: T",
    f"TArgs: list(type); num_host_args: int = 0; {GEOMETRY}; filter_format: {{'HWIO'}} = 'HWIO'; "
    "use_cudnn_on_gpu: bool = True",
    functools.partial(pointwise_sample, 3, []),
)
fused_depthwise_conv2d = _with_epilogue(
    "_FusedDepthwiseConv2dNative",
    depthwise_conv2d,
    "input: T, filter: T, args: num_args * T -> output: T",
    f"strides: list(int); {PADDING}; {DATA_FORMAT}; {DILATIONS}",
    functools.partial(pointwise_sample, 1),
)


def _volume_shape(volumes: Spec, filters: Spec, *args: Any, **attrs: Any) -> Shape:
    return convolved_shape(volumes.shape, filters.shape, _with_padding_list(attrs))


def _with_padding_list(attrs: dict[str, Any]) -> dict[str, Any]:
    """The optimiser folds a Pad that comes before the convolution into `padding_list`."""
    if not attrs["padding_list"]:
        return attrs
    return attrs | {"padding": "EXPLICIT", "explicit_paddings": attrs["padding_list"]}


def _volume_samples() -> list[Sample]:
    x, w, bias = single(1, 2, 2, 2, 1), single(1, 1, 1, 1, 3), single(3, seed=1)
    attrs = {"strides": (1,) * 5, "padding": "VALID", "fused_ops": ("BiasAdd", "Relu")}
    return [Sample(x, w, [bias], expect=np.maximum(x * w + bias, 0), **attrs)]


@op(
    "_FusedConv3D",
    "input: T, filter: T, args: num_args * T -> output: T",
    f"T: {{float}}; {VOLUME_GEOMETRY}; padding_list: list(int) = []; {EPILOGUE}",
    shape=_volume_shape,
    samples=_volume_samples,
)
def fused_conv3d(volumes: Array, filters: Array, args: list[Array], **attrs: Any) -> Array:
    return _epilogue(conv3d.kernel(volumes, filters, **_with_padding_list(attrs)), args, attrs)


_with_epilogue(
    "_MklFusedBatchMatMulV2",
    batch_matmul,
    "x: T, y: T, args: num_args * T -> output: T",
    "adj_x: bool = False; adj_y: bool = False",
    lambda: [
        Sample(
            single(1, 2, 2, 3),
            single(1, 2, 3, 2),
            [np.float32(0.5), single(1, 1, 2, 2)],
            fused_ops=("Mul", "Add"),
            expect=lambda x, y, args: x @ y / 2 + args[1],
        )
    ],
)


@op(
    "_UnaryOpsComposition",
    "x: T -> y: T",
    "T: {float}; op_names: list(string)",
    shape=same_shape,
    samples=lambda: [Sample(single(3), op_names=("Neg", "Exp"), expect=lambda x: np.exp(-x))],
)
@widened
def unary_composition(x: Array, *, op_names: Sequence[str]) -> Array:
    for name in op_names:
        x = _unary("Reciprocal" if name == "Inv" else "Round" if name == "Rint" else name, x)
    return x
