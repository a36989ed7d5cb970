"""Sparse gradients as users see them."""

from collections.abc import Sequence
from typing import Any

from eagerly._math.creation import asarray
from eagerly._runtime.backend import Device, Value
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core.dtypes import INTEGER, int64
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import indexed_slices
from eagerly_core.specs import Spec


class IndexedSlices(indexed_slices.IndexedSlices, Operand):
    """The gradient of a gather: zero but for some rows, where `values[i]` is added to row `indices[i]`.

    It stays sparse when it is scaled, negated, added to another, or applied to a variable. Anywhere else
    it stands for its dense form.
    """

    def __init__(self, values: Any, indices: Any, dense_shape: Any) -> None:
        if not isinstance(values, Operand):
            values = asarray(values)
        if not isinstance(indices, Operand):
            indices = asarray(indices, device=values.device)
        if indices.ndim not in (1, None) or indices.dtype not in INTEGER:
            raise InvalidArgumentError(f"the indices of slices are a vector of integers, not {indices._spec}")
        super().__init__(values, indices, dense_shape if isinstance(dense_shape, Operand) else tuple(dense_shape))

    def to_dense(self) -> Tensor:
        device = self.device
        column = raw_ops.Reshape(self.indices, (-1, 1), device=device)
        if column.dtype != int64:
            column = raw_ops.Cast(column, DstT=int64, device=device)
        dense: Tensor = raw_ops.ScatterNd(column, self.values, self.dense_shape, device=device)
        return dense

    @property
    def _value(self) -> Value:  # type: ignore[override]
        return self.to_dense()._value

    @property
    def _spec(self) -> Spec:
        if isinstance(self.dense_shape, tuple):
            return Spec(self.values.dtype, self.dense_shape)
        shape = self.values.shape
        return Spec(self.values.dtype, shape and (None, *shape[1:]))

    @property
    def device(self) -> Device:
        device: Device = self.values.device
        return device

    @property
    def sharding(self) -> None:
        """Its `values` and `indices` have their own."""

    def __repr__(self) -> str:
        return f"IndexedSlices(values={self.values!r}, indices={self.indices!r}, dense_shape={self.dense_shape!r})"

    def _with(self, values: Any) -> "IndexedSlices":
        return IndexedSlices(values, self.indices, self.dense_shape)

    def __neg__(self) -> Any:
        return self._with(-self.values)

    def __mul__(self, other: Any) -> Any:
        return self._with(self.values * other) if _is_scalar(other) else self.to_dense() * other

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._with(self.values / other) if _is_scalar(other) else self.to_dense() / other

    def __add__(self, other: Any) -> Any:
        if isinstance(other, IndexedSlices) and other._spec == self._spec:
            return concatenate([self, other])
        return self.to_dense() + other


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()


def concatenate(parts: Sequence[indexed_slices.IndexedSlices]) -> IndexedSlices:
    """The sum of sparse tensors of one shape, on the device of the first."""
    first = parts[0]
    if len(parts) == 1:
        return IndexedSlices(first.values, first.indices, first.dense_shape)
    device = first.values.device
    indices = [part.indices for part in parts]
    if len({each.dtype for each in indices}) > 1:
        indices = [raw_ops.Cast(each, DstT=int64, device=device) for each in indices]
    values = raw_ops.ConcatV2([part.values for part in parts], 0, device=device)
    return IndexedSlices(values, raw_ops.ConcatV2(indices, 0, device=device), first.dense_shape)


def sparse_shape(leaf: Any) -> tuple[int, ...] | None:
    """The dense shape, if `leaf` can cross into or out of a trace as its values and indices."""
    return leaf.dense_shape if type(leaf) is IndexedSlices and isinstance(leaf.dense_shape, tuple) else None


def tensors_in(leaf: Any) -> tuple[Any, ...]:
    return (leaf.values, leaf.indices) if sparse_shape(leaf) else (leaf,)
