"""Sorting row indices by the shard that holds them, and putting the shards' rows back in order."""

import itertools
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, op
from eagerly_core.specs import Shape, Spec


@op(
    "_SortByShard",
    "indices: Tindices -> rows: N * int64, positions: N * int64",
    "Tindices: {integer}; ends: list(int)",
    shape=lambda indices, N: [(None,)] * (2 * N),
    differentiable=False,
)
def sort_by_shard(indices: Any, *, ends: tuple[int, ...]) -> list[Array]:
    """For each shard, the rows of it that are named, and where they stand among the flattened indices."""
    total, flat = ends[-1], np.ravel(indices)
    if flat.size and not -total <= int(flat.min()) <= int(flat.max()) < total:
        wrong = flat.max() if int(flat.max()) >= total else flat.min()
        raise InvalidArgumentError(f"index {wrong} is out of range for a variable with {total} rows")
    flat = flat.astype(np.int64)
    flat[flat < 0] += total
    bounds = list(itertools.pairwise((0, *ends)))
    positions = [np.flatnonzero((start <= flat) & (flat < end)) for start, end in bounds]
    return [flat[own] - start for own, (start, _) in zip(positions, bounds, strict=True)] + positions


def _stitched_shape(indices: Spec, positions: list[Spec], rows: list[Spec]) -> Shape:
    return None if indices.shape is None or rows[0].shape is None else indices.shape + rows[0].shape[1:]


@op("_StitchRows", "indices: Tindices, positions: N * int64, rows: N * T -> output: T", shape=_stitched_shape)
def stitch_rows(indices: Any, positions: list[Array], rows: list[Array]) -> Array:
    """`indices` gives only its shape. The positions must name each of its elements once."""
    stitched = np.zeros((indices.size, *rows[0].shape[1:]), rows[0].dtype)
    for own, values in zip(positions, rows, strict=True):
        stitched[own] = values
    return stitched.reshape(indices.shape + stitched.shape[1:])


@stitch_rows.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    count = node.attrs["N"]
    indices, positions = node.inputs[0], node.inputs[1 : 1 + count]
    rows = as_rows(f, dy, indices, node.inputs[-1].shape[1:])
    return [None] * (1 + count) + [f.GatherV2(rows, own, 0, device=rows.device) for own in positions]


def as_rows(f: OpBuilder, values: Any, indices: Any, row_shape: tuple[int, ...]) -> Any:
    """`values`, which must have a row for each index, with the axes of the indices made into one."""
    if indices.size is not None:
        return f.Reshape(values, (indices.size, *row_shape), device=values.device)
    count = f.Reshape(f.Size(indices, out_type=np.int64, device=indices.device), (1,), device=values.device)
    shape = f.ConcatV2([count, np.array(row_shape, np.int64)], 0, device=values.device)
    return f.Reshape(values, shape, device=values.device)
