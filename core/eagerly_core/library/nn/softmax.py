"""Softmax over the last axis, and cross-entropy. All subtract each row's maximum first, so none overflows."""

from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import SHORT, noise, total, widened
from eagerly_core.ops.gradient_tools import unbroadcast, wide_gradient
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.specs import Shape, Spec, broadcast_shapes, compatible, merge_shapes

_SHORT_ROW = 16
_ONE = np.ones((), np.float32)
_largest = np.maximum.reduce
_add_up: Any = np.add.reduce


def _row_totals(x: Array) -> Any:
    if x.shape[-1] <= SHORT:
        return _add_up(x, -1, None, None, True)
    return total(x, -1, True).astype(x.dtype, copy=False)


def _shifted(logits: Array) -> Any:
    # NumPy starts a loop for each row, so many short rows are faster as columns, even with the copy.
    if logits.ndim == 2 and 0 < logits.shape[1] <= _SHORT_ROW < len(logits):
        return logits - _largest(logits.T.copy())[:, None]
    return logits - _largest(logits, -1, keepdims=True, initial=-np.inf)


def _log_softmax(logits: Array) -> Any:
    shifted = _shifted(logits)
    shifted -= np.log(_row_totals(np.exp(shifted)))
    return shifted


def _naive_softmax(logits: Array) -> Any:
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def _rows_shape(logits: Spec) -> Shape:
    if logits.rank == 0:
        raise InvalidArgumentError("logits need at least one axis")
    return logits.shape


def _through_softmax(f: OpBuilder, y: Any, dy: Any) -> Any:
    return (dy - f.Sum(dy * y, -1, keep_dims=True)) * y


@op(
    "Softmax",
    "logits: T -> softmax: T",
    "T: {float}",
    axes="..._",
    scratch=scratch.arrays(inputs=0.5),
    shape=_rows_shape,
    samples=lambda: [Sample(noise(*shape), expect=_naive_softmax) for shape in [(3,), (2, 2, 3)]],
)
@widened
def softmax(logits: Array) -> Any:
    weights = _shifted(logits)
    np.exp(weights, weights)
    weights /= _row_totals(weights)
    return weights


@wide_gradient(softmax)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [_through_softmax(f, node.outputs[0], dy)]


log_softmax = op(
    "LogSoftmax",
    "logits: T -> logsoftmax: T",
    "T: {float}",
    axes="..._",
    shape=_rows_shape,
    scratch=scratch.arrays(inputs=1.25),
    samples=lambda: [Sample(noise(2, 3), expect=lambda x: np.log(_naive_softmax(x)))],
)(widened(_log_softmax))


@wide_gradient(log_softmax)
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [dy - f.Sum(dy, -1, keep_dims=True) * f.Exp(node.outputs[0])]


def _sparse_shape(features: Spec, labels: Spec) -> list[Shape]:
    if features.rank in (2, None) and compatible(labels.shape, (features.shape or (None,))[:1]):
        batch, classes = features.shape or (None, None)
        (batch,) = merge_shapes(labels.shape, (batch,)) or ()
        return [(batch,), (batch, classes)]
    raise InvalidArgumentError("logits must have the shape [batch, classes], and labels the shape [batch]")


def _naive_cross_entropy(logits: Array, targets: Array) -> list[Array]:
    return [-(targets * np.log(_naive_softmax(logits))).sum(-1), _naive_softmax(logits) - targets]


@op(
    "SparseSoftmaxCrossEntropyWithLogits",
    "features: T, labels: Tlabels -> loss: T, backprop: T",
    "T: {float}; Tlabels: {index} = int64",
    axes="b_,b->b,b_",
    scratch=scratch.arrays(inputs=1, outputs=0.5),
    shape=_sparse_shape,
    samples=lambda: [
        Sample(noise(4, 3), np.array([2, 0, 1, 2]), expect=lambda x, y: _naive_cross_entropy(x, np.eye(3)[y]))
    ],
)
@widened
def sparse_cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    batch, classes = features.shape
    if labels.shape != (batch,):
        raise InvalidArgumentError(f"{batch} rows of logits need {batch} labels, not the shape {list(labels.shape)}")
    try:
        # One call checks the range at both ends and gives flat positions.
        chosen = np.ravel_multi_index((np.arange(batch), labels), (batch, classes))
    except ValueError:
        label = labels[(labels < 0) | (labels >= classes)][0]
        raise InvalidArgumentError(f"label {label} is out of range: valid labels are 0 to {classes - 1}") from None
    backprop = np.ascontiguousarray(_shifted(features))
    flat = backprop.ravel()
    own = flat[chosen]
    np.exp(flat, flat)
    # Each total is taken less one, so that a loss that is tiny beside 1 keeps its digits.
    flat[chosen] = below = np.expm1(own)
    excess = _add_up(backprop, 1)
    flat[chosen] = below - excess
    backprop /= (excess + _ONE)[:, None]
    return np.log1p(excess) - own, backprop


@wide_gradient(sparse_cross_entropy)
def _(f: OpBuilder, node: Node, dloss: Any, dbackprop: Any) -> list[Any]:
    first = None if dloss is None else node.outputs[1] * f.ExpandDims(dloss, 1)
    if dbackprop is None:
        return [first]
    second = _through_softmax(f, f.Softmax(node.inputs[0]), dbackprop)
    return [second if first is None else first + second]


def _dense_shape(features: Spec, labels: Spec) -> list[Shape]:
    shape = broadcast_shapes(features.shape, labels.shape)
    if shape is not None and len(shape) != 2:
        raise InvalidArgumentError("logits and labels must broadcast to the shape [batch, classes]")
    shape = shape or (None, None)
    return [shape[:1], shape]


@op(
    "SoftmaxCrossEntropyWithLogits",
    "features: T, labels: T -> loss: T, backprop: T",
    "T: {float}",
    axes="b_,b_->b,b_",
    scratch=scratch.arrays(inputs=1, outputs=0.5),
    shape=_dense_shape,
    samples=lambda: [Sample(noise(4, 3), _naive_softmax(noise(4, 3, seed=1)), expect=_naive_cross_entropy)],
)
@widened
def dense_cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    features, labels = np.broadcast_arrays(features, labels)
    logs = _log_softmax(features)
    # A class that is masked with -inf adds nothing unless it has a label.
    return -_row_totals(labels * np.where(labels == 0, 0, logs))[..., 0], np.exp(logs) - labels


@wide_gradient(dense_cross_entropy)
def _(f: OpBuilder, node: Node, dloss: Any, dbackprop: Any) -> list[Any]:
    # The `backprop` output is the gradient only for labels that sum to one, so it is not used here.
    features, labels = node.inputs
    zeros = f.ZerosLike(node.outputs[1])
    logs = f.LogSoftmax(features + zeros)
    weights = f.Exp(logs)
    by_features, by_labels = zeros, zeros
    if dloss is not None:
        column = f.ExpandDims(dloss, -1)
        by_features = column * (weights * f.Sum(labels + zeros, -1, keep_dims=True) - labels)
        by_labels = f.Neg(column) * logs
    if dbackprop is not None:
        by_features = by_features + _through_softmax(f, weights, dbackprop)
        by_labels = by_labels - dbackprop
    return [unbroadcast(f, by_features, features), unbroadcast(f, by_labels, labels)]
