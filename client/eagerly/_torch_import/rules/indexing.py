"""Gathers, scatters, embeddings and sorting."""

from typing import Any

from eagerly import _math as xp
from eagerly._math.arguments import cast
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.arranging import replaced
from eagerly._torch_import.rules.creation import number
from eagerly._torch_import.rules.table import along, rule, with_axis
from eagerly._variable import Variable
from eagerly_core import dtypes


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _flat(x: Tensor) -> Tensor:
    return xp.reshape(x, (-1,))


def _numbered(x: Tensor) -> Tensor:
    """The position of each element in the flattened tensor."""
    return xp.reshape(xp.arange(x.size, device=x.device), x.shape)


def _added(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    flat = cast(_flat(x), dtypes.int64 if x.dtype == dtypes.bool_ else x.dtype)
    values = cast(_flat(xp.broadcast_to(values, positions.shape)), flat.dtype)
    return xp.reshape(raw_ops.TensorScatterAdd(flat, _flat(positions)[:, None], values), x.shape)


rule("index.Tensor _unsafe_index.Tensor")(lambda x, indices: x[_key(indices)])


@rule("index_put _unsafe_index_put")
def _(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    return _added(x, _numbered(x)[_key(indices)], values) if accumulate else replaced(x, _key(indices), values)


@rule("index_select.default")
def _(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return xp.take(x, _flat(index), axis=axis) if x.ndim else x


@rule("gather.default")
def gather(x: Tensor, axis: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return xp.zeros_like(index, dtype=x.dtype)
    x, positions = with_axis(x), with_axis(index)
    # The index may be shorter than `x` on the other axes too.
    shape = tuple(x.shape[i] if i == axis % x.ndim else size for i, size in enumerate(positions.shape))
    taken = xp.take_along_axis(x if shape == x.shape else x[tuple(map(slice, shape))], positions, axis=axis)
    return taken if index.ndim else taken[0]


def _targets(x: Tensor, axis: int, index: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The flat positions that a scatter writes to, and the value for each."""
    values = _flat(with_axis(source)[tuple(map(slice, with_axis(index).shape))]) if index.size else _flat(source)[:0]
    return _flat(gather(_numbered(x), axis, index)), values


@rule("scatter")
def _(x: Tensor, axis: int, index: Tensor, source: Any, how: str | None = None) -> Tensor:
    if not isinstance(source, Tensor):
        source = xp.full_like(index, number(source, x.dtype), dtype=x.dtype)
    if how:
        return scatter_reduce(x, axis, index, source, "sum" if how == "add" else "prod", True)
    return xp.reshape(replaced(_flat(x), *_targets(x, axis, index, source)), x.shape)


rule("scatter_add.default")(lambda x, axis, index, source: _added(x, *_targets(x, axis, index, source)))


def _combined(positions: Tensor, values: Tensor, size: int, how: str) -> Tensor:
    """The product, maximum or minimum of the values for each position. It is arbitrary where there are none."""
    order = xp.argsort(positions)
    keys, running = xp.take(positions, order), xp.take(raw_ops.StopGradient(values) if how != "prod" else values, order)
    combine = {"prod": xp.multiply, "amax": xp.maximum, "amin": xp.minimum}[how]
    for step in (1 << power for power in range((len(keys) - 1).bit_length())):  # A scan within each run of one key.
        later = xp.where(keys[step:] == keys[:-step], combine(running[step:], running[:-step]), running[step:])
        running = xp.concat([running[:step], later])
    found = xp.take(running, xp.searchsorted(keys, xp.arange(size, device=keys.device), side="right") - 1)
    if how == "prod" or values.dtype not in dtypes.FLOAT:
        return found
    # The values that tie for an extreme share its gradient.
    ties, zeros = (values == xp.take(found, positions)) & xp.isfinite(values), xp.zeros_like(found)
    changes = _added(zeros, positions, xp.where(ties, values - raw_ops.StopGradient(values), 0))
    return found + changes / xp.maximum(_added(zeros, positions, ties), 1)


@rule("scatter_reduce.two")
def scatter_reduce(x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, include_self: bool) -> Tensor:
    if not index.size:
        return x
    positions, values = _targets(x, axis, index, source)
    flat = cast(_flat(x), dtypes.int64 if x.dtype == dtypes.bool_ else x.dtype)
    values = cast(values, flat.dtype)
    if include_self:
        positions, values = xp.concat([_numbered(flat), positions]), xp.concat([flat, values])
    counts = _added(xp.zeros_like(flat, dtype=dtypes.int64), positions, xp.ones_like(positions))
    if how in ("sum", "mean"):
        found = _added(xp.zeros_like(flat), positions, values)
        if how == "mean":
            divide = xp.divide if flat.dtype in dtypes.INEXACT else xp.floor_divide
            found = divide(found, cast(xp.maximum(counts, 1), flat.dtype))
    else:
        found = _combined(positions, values, len(flat), how)
    return xp.reshape(xp.where(counts > 0, found, flat), x.shape)


@rule("masked_scatter")
def _(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = xp.broadcast_arrays(x, mask)
    if not source.size:
        return x
    positions = xp.maximum(xp.cumulative_sum(cast(_flat(mask), dtypes.int64)) - 1, 0)
    return xp.where(mask, xp.reshape(xp.take(_flat(source), positions), x.shape), x)


@rule("nonzero")
def _(x: Tensor) -> Tensor:
    found: Tensor = raw_ops.Where(cast(with_axis(x), dtypes.bool_))
    return found if x.ndim else found[:, :0]


def _scaled_gradient(x: Tensor, factor: Tensor) -> Tensor:
    fixed: Tensor = raw_ops.StopGradient(x)
    return fixed + (x - fixed) * factor


@rule("embedding", "takes variables")
def embedding(table: Any, ids: Any, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    ids = xp.asarray(ids)
    # A negative id would count from the end. It is made too large instead, which is an error, as in PyTorch.
    checked = xp.where(ids < 0, table.shape[0] - ids, ids)
    if sparse and isinstance(table, Variable):
        rows = table.gather(checked)
    else:  # The reshape makes the gradient dense, so that Adam updates every row, as PyTorch's does.
        rows = xp.take(raw_ops.Reshape(xp.asarray(table), table.shape), checked, axis=0)
    if by_frequency:
        counts = _added(xp.zeros(table.shape[:1], dtype=rows.dtype, device=rows.device), ids, xp.ones_like(ids))
        rows = _scaled_gradient(rows, 1 / xp.take(counts, ids)[..., None])
    return xp.where((ids == padding)[..., None], raw_ops.StopGradient(rows), rows) if padding >= 0 else rows


@rule("_embedding_bag _embedding_bag_forward_only", "takes variables")
def _(table: Any, ids: Any, starts: Any, by_frequency: bool, mode: int, sparse: bool, *rest: Any) -> list[Any]:
    """The modes are sum, mean and max. The last three results serve only PyTorch's own gradient."""
    weights, has_end, padding = rest
    count = len(starts) - has_end
    rows = embedding(table, ids, -1, by_frequency, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    bags = xp.searchsorted(cast(xp.asarray(starts), dtypes.int64), _numbered(ids), side="right") - 1
    bags = xp.where(ids == padding, count, bags)  # One more bag takes what is left out.
    empty = xp.zeros((count + 1, rows.shape[1]), dtype=rows.dtype, device=rows.device)
    index = xp.broadcast_to(bags[:, None], rows.shape)
    pooled = scatter_reduce(empty, 0, index, rows, ("sum", "mean", "amax")[mode], False)
    sizes = _added(xp.zeros(count + 1, dtype=dtypes.int64, device=rows.device), bags, xp.ones_like(bags))
    return [pooled[:count], bags, sizes[:count], sizes[:count]]


@rule("sort.default")
def sort(x: Tensor, axis: int, descending: bool, count: int | None = None) -> list[Tensor]:
    if not x.ndim:
        return [x, xp.zeros_like(x, dtype=dtypes.int64)]
    order = xp.argsort(x, axis=axis, descending=descending)[along(x, axis, slice(count))]
    return [xp.take_along_axis(x, order, axis=axis), order]


rule("sort.stable")(lambda x, stable, axis, descending: sort(x, axis, descending))
rule("topk")(lambda x, count, axis, largest, is_sorted: sort(x, axis, largest, count))
