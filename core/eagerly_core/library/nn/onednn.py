"""The ops that a stock TensorFlow client on x86 puts in place of ordinary ones, for Intel's oneDNN library.

It rewrites functions before it sends them, so a worker has to know them. Like fused ops, they have no gradients.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging import shapes  # noqa: F401

# The modules that register the ordinary ops must be imported first.
from eagerly_core.library.linalg import einsum  # noqa: F401
from eagerly_core.library.nn import fused, pooling, softmax
from eagerly_core.library.nn.bias import DATA_FORMAT, bias_add, bias_add_grad
from eagerly_core.library.nn.convolution import DILATIONS, GEOMETRY, conv2d
from eagerly_core.library.nn.fused import EPILOGUE, call, pointwise_sample, single
from eagerly_core.library.nn.windows import PADDING
from eagerly_core.library.statistics.reduction import half_deviations, sum_of_squares
from eagerly_core.ops import registry
from eagerly_core.ops.floats import widened
from eagerly_core.ops.registry import Op, Sample, lookup, op
from eagerly_core.ops.shape_rules import same_shape
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Shape, Spec, broadcast_shapes

_CONSTANT_FILTER = "is_filter_const: bool = False"
_CONVOLUTION = f"T: {{float}}; strides: list(int); {PADDING}; {DATA_FORMAT}; {DILATIONS}"
_CUDNN = "use_cudnn_on_gpu: bool = True"
_UNIT_STEPS: dict[str, Any] = {"strides": (1, 1, 1, 1), "padding": "VALID"}


def _narrowed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_narrowed, value))
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float64 else value


def _samples_of(base: Op) -> list[Sample]:
    samples = [each for each in base.samples() if not np.iscomplexobj(np.asarray(each.inputs[0][0]))]
    return [Sample(*map(_narrowed, each.inputs), expect=each.expect, **each.attrs) for each in samples]


def _signature_like(base: Op, attrs: str, arguments: str) -> Signature:
    """`attrs` are added to those of `base`, or replace them."""
    signature = Signature(arguments) if arguments else copy.copy(base.signature)
    signature.attrs = base.signature.attrs | Signature("->", attrs).attrs
    return signature


def _alias(name: str, base: Op, attrs: str = "", arguments: str = "") -> None:
    signature = _signature_like(base, attrs, arguments)
    registry.register(
        Op(name, signature, base.kernel, base.shape_rule, static=base.static, samples=lambda: _samples_of(base))
    )


for _name in ("MatMul", "BatchMatMulV2", "Einsum", "Transpose"):
    _alias(f"_Mkl{_name}", lookup(_name))
_alias("_MklSoftmax", softmax.softmax, "T: {float} = float32")
for _name in ("AvgPool", "AvgPoolGrad", "AvgPool3DGrad", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"):
    _alias(f"_MklNative{_name}", lookup(_name))
_alias("_MklNativeAvgPool3D", lookup("AvgPool3D"), arguments="value: T -> output: T")
_alias("_MklNativeConv3D", lookup("Conv3D"), _CONSTANT_FILTER)
for _name in ("Conv2D", "DepthwiseConv2dNative"):
    _alias(f"_MklNative{_name}", lookup(_name), _CONSTANT_FILTER)
    _alias(f"_MklNative{_name}BackpropInput", lookup(f"{_name}BackpropInput"))
    _alias(f"_MklNative{_name}BackpropFilter", lookup(f"{_name}BackpropFilter"))
for _name in ("FusedMatMul", "FusedConv2D", "FusedConv3D", "FusedDepthwiseConv2dNative"):
    _alias(f"_MklNative{_name}", lookup(f"_{_name}"), _CONSTANT_FILTER)


def _activation(name: str, step: str, default: str, definition: Any) -> None:
    op(
        name,
        "features: T -> activations: T",
        f"T: {{float}}{default}",
        shape=same_shape,
        samples=lambda: [Sample(single(2, 3), expect=definition)],
    )(widened(fused.ACTIVATIONS[step]))


_activation("_MklSwish", "_MklSwish", " = float32", lambda x: x * np.exp(x) / (np.exp(x) + 1))
_activation("_MklFusedMish", "Mish", "", lambda x: x * np.tanh(np.log(1 + np.exp(x))))


@op(
    "_MklLayerNorm",
    "x: T, scale: T, offset: T -> y: T",
    "T: {float}; epsilon: float = 0.001",
    shape=lambda x, scale, offset: broadcast_shapes(broadcast_shapes(x.shape, scale.shape), offset.shape),
    samples=lambda: [
        Sample(np.array([[1, 5]], np.float32), single(2), single(2, seed=1), epsilon=12, expect=_half_each_way)
    ],
)
@widened
def layer_norm(x: Array, scale: Array, offset: Array, *, epsilon: float) -> Any:
    last = np.array(-1)
    halves = half_deviations.kernel(x, last)
    spread = sum_of_squares.kernel(halves, last, np.array(x.shape[-1]), keep_dims=True, root=True, epsilon=epsilon / 4)
    return halves / spread * scale + offset


def _half_each_way(x: Array, scale: Array, offset: Array) -> Any:
    return np.array([[-0.5, 0.5]]) * scale + offset


def _with_workspace(pool: Op, grad: Op) -> None:
    """The workspace is for the gradient op alone, and ours needs none."""
    workspace, seen = np.empty(0, np.uint8), grad.signature.inputs[0].type_attr

    def register(base: Op, arguments: str, kernel: Any, shape: Any, sample: Any) -> None:
        signature = _signature_like(base, "workspace_enabled: bool = False", arguments)
        samples = functools.partial(_changed_samples, base, sample)
        registry.register(Op(f"_MklNative{base.name}", signature, kernel, shape, samples=samples))

    register(
        pool,
        "input: T -> output: T, workspace: uint8",
        lambda x, **attrs: [pool.kernel(x, **attrs), workspace],
        lambda x, **attrs: [pool.infer([x], attrs)[0], (0,)],
        lambda each: Sample(*each.inputs, expect=[each.expect, []], **each.attrs),
    )
    register(
        grad,
        f"orig_input: {seen}, orig_output: {seen}, grad: T, workspace: uint8 -> output: T",
        lambda *inputs, **attrs: pooling.gradient_to_first_maximum(*inputs[:3], **attrs),
        same_shape,
        lambda each: Sample(*each.inputs, workspace, expect=each.expect, **each.attrs),
    )


def _changed_samples(base: Op, change: Callable[[Sample], Sample]) -> list[Sample]:
    return list(map(change, _samples_of(base)))


for _name in ("MaxPool", "MaxPool3D"):
    _with_workspace(lookup(_name), lookup(f"{_name}Grad"))


@op(
    "_MklNativeConv2DWithBias",
    "input: T, filter: T, bias: T -> output: T",
    f"T: {{float}}; {GEOMETRY}; {_CUDNN}; {_CONSTANT_FILTER}",
    shape=lambda x, filters, bias, **attrs: conv2d.infer([x, filters], attrs)[0],
    samples=lambda: [
        Sample(single(1, 2, 2, 1), single(1, 1, 1, 3), single(3), expect=lambda x, w, b: x * w + b, **_UNIT_STEPS)
    ],
)
def conv2d_with_bias(x: Array, filters: Array, bias: Array, **attrs: Any) -> Any:
    return call(bias_add, conv2d.kernel(x, filters, **attrs), bias, **attrs)


_to_filter = lookup("Conv2DBackpropFilter")


@op(
    "_MklNativeConv2DBackpropFilterWithBias",
    "input: T, filter_sizes: int32, out_backprop: T -> output: T, bias_grad: T",
    f"{_CONVOLUTION}; {_CUDNN}",
    shape=lambda x, sizes, dy, **attrs: [*_to_filter.infer([x, sizes, dy], attrs), *bias_add_grad.infer([dy], attrs)],
    static=["filter_sizes"],
    samples=lambda: [
        Sample(*each.inputs, expect=[each.expect, each.inputs[2].sum((0, 1, 2))], **each.attrs)
        for each in _samples_of(_to_filter)
    ],
)
def filter_and_bias_gradients(x: Array, sizes: Array, dy: Array, **attrs: Any) -> list[Array]:
    return [_to_filter.kernel(x, sizes, dy, **attrs), call(bias_add_grad, dy, **attrs)]


def _padding_first(name: str, base: Op, arguments: str, attrs: str, samples: Any) -> None:
    """A convolution whose last input says how many zeros to put around its first."""

    def shape(x: Spec, *others: Any, **attrs: Any) -> Shape:
        paddings = others[-1].value
        if paddings is None:
            return (None,) * 4
        return conv2d.infer([x, others[0]], _explicit(paddings, attrs))[0].shape

    attrs = f"{_CONVOLUTION}; {_CONSTANT_FILTER}; Tpaddings: {{index}} = int32; {attrs}"

    @op(
        name, f"{arguments}, paddings: Tpaddings -> output: T", attrs, shape=shape, static=["paddings"], samples=samples
    )
    def padded(*inputs: Any, **attrs: Any) -> Any:
        return base.kernel(*inputs[:-1], **_explicit(inputs[-1], attrs))


def _explicit(paddings: Any, attrs: dict[str, Any]) -> dict[str, Any]:
    if attrs["padding"] != "VALID":
        raise InvalidArgumentError("a convolution that takes paddings must have the padding 'VALID'")
    return attrs | {"padding": "EXPLICIT", "explicit_paddings": np.ravel(paddings).tolist()}


_ONE_ROW = np.array([[0, 0], [1, 0], [0, 0], [0, 0]], np.int32)
_padding_first(
    "_MklNativePadWithConv2D",
    conv2d,
    "input: T, filter: T",
    _CUDNN,
    lambda: [
        Sample(single(1, 2, 2, 1), single(1, 1, 1, 3), _ONE_ROW, expect=lambda x, w, p: np.pad(x, p) * w, **_UNIT_STEPS)
    ],
)
_padding_first(
    "_MklNativePadWithFusedConv2D",
    fused.fused_conv2d,
    "input: T, filter: T, args: num_args * T",
    EPILOGUE,
    lambda: pointwise_sample(3, 0 * _ONE_ROW),
)
