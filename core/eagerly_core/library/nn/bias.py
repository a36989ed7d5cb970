"""Adding a vector along the channel axis, which is the last in NHWC and the second in NCHW."""

from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise, total
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.specs import Shape, Spec, compatible, format_shape, spec_of

DATA_FORMAT = "data_format: {'NHWC', 'NCHW'} = 'NHWC'"


def channel_axis(data_format: str) -> int:
    return 1 if data_format.startswith("NC") else -1


def along_channels(vector: Array, rank: int, data_format: str) -> Array:
    """`vector`, shaped to broadcast along the channels of a tensor of this rank."""
    return vector if channel_axis(data_format) == -1 else vector.reshape(vector.shape + (1,) * (rank - 2))


def _channels_shape(value: Spec, *, data_format: str) -> Shape:
    if value.shape is None:
        return (None,)
    if len(value.shape) < 2:
        raise InvalidArgumentError("the value needs at least two axes: a batch and channels")
    return (value.shape[channel_axis(data_format)],)


def _bias_add_shape(value: Spec, bias: Spec, *, data_format: str) -> Shape:
    channels = _channels_shape(value, data_format=data_format)
    if not compatible(channels, bias.shape):
        raise InvalidArgumentError(f"the bias must have the shape {format_shape(channels)}, one for each channel")
    return value.shape


@op(
    "BiasAdd",
    "value: T, bias: T -> output: T",
    f"T: {{numeric}}; {DATA_FORMAT}",
    axes=lambda _, attrs: "...c,c->...c" if attrs["data_format"] == "NHWC" else "bc...,c->bc...",
    shape=_bias_add_shape,
    samples=lambda: [
        Sample(noise(2, 3), noise(3), expect=lambda x, b: np.array([row + b for row in x])),
        Sample(noise(1, 3, 2, 2), noise(3), data_format="NCHW", expect=lambda x, b: x + b[:, None, None]),
    ],
)
def bias_add(value: Array, bias: Array, *, data_format: str) -> Any:
    if value.ndim < 2 or bias.shape != (value.shape[channel_axis(data_format)],):
        _bias_add_shape(spec_of(value), spec_of(bias), data_format=data_format)
    return value + along_channels(bias, value.ndim, data_format)


@bias_add.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [dy, lambda: f.BiasAddGrad(dy, **node.attrs)]


@op(
    "BiasAddGrad",
    "out_backprop: T -> output: T",
    f"T: {{numeric}}; {DATA_FORMAT}",
    axes=lambda _, attrs: "...c->c" if attrs["data_format"] == "NHWC" else "bc...->c",
    scratch=scratch.arrays(inputs=1 / 32, outputs=1, widens=False),
    shape=_channels_shape,
    samples=lambda: [
        Sample(noise(2, 3), expect=lambda dy: dy[0] + dy[1]),
        Sample(noise(2, 3, 2, 2), data_format="NCHW", expect=lambda dy: np.einsum("nchw->c", dy)),
    ],
)
def bias_add_grad(dy: Array, *, data_format: str) -> Any:
    kept = channel_axis(data_format) % dy.ndim
    return total(dy, tuple(axis for axis in range(dy.ndim) if axis != kept)).astype(dy.dtype, copy=False)


@bias_add_grad.gradient
def _(f: OpBuilder, node: Node, dz: Any) -> list[Any]:
    return [f.BiasAdd(f.ZerosLike(node.inputs[0]), dz, **node.attrs)]
