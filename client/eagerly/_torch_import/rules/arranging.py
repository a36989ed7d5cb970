"""Shapes, slices, joins and padding."""

import itertools
import math
from typing import Any

import numpy as np

from eagerly import _math as xp
from eagerly._math.arguments import cast
from eagerly._tensor import Tensor, raw_ops
from eagerly._torch_import.rules.creation import number
from eagerly._torch_import.rules.table import Ints, along, rule

rule("alias clone lift_fresh_copy")(lambda x: x)
rule("sym_size.int")(lambda x, axis: x.shape[axis])
rule("sym_numel")(lambda x: x.size)
rule("view.default _unsafe_view")(lambda x, shape: x if tuple(shape) == x.shape else xp.reshape(x, tuple(shape)))
rule("permute")(xp.permute_dims)
rule("unsqueeze")(xp.expand_dims)
rule("select.int")(lambda x, axis, index: x[along(x, axis, index)])
rule("flip")(lambda x, axes: xp.flip(x, axis=tuple(axes)) if x.ndim else x)
rule("repeat")(xp.tile)
rule("copy.default", "promotes")(lambda x, source: xp.broadcast_to(source, x.shape))
rule("select_scatter")(lambda x, source, axis, index: replaced(x, along(x, axis, index), source))
rule("slice_scatter")(lambda x, source, axis, *bounds: replaced(x, along(x, axis, slice(*bounds)), source))


def replaced(x: Tensor, key: Any, new: Tensor) -> Tensor:
    copy = Tensor(x._value)
    copy[key] = cast(new, x.dtype)
    return copy


@rule("slice.Tensor")
def _(x: Tensor, axis: int, *bounds: int | None) -> Tensor:
    part = slice(*bounds)
    return x if part.indices(x.shape[axis]) == (0, x.shape[axis], 1) else x[along(x, axis, part)]


@rule("squeeze.dim squeeze.dims")
def _(x: Tensor, axes: int | Ints) -> Tensor:
    listed = [axes] if isinstance(axes, int) else axes
    return xp.squeeze(x, tuple(axis for axis in listed if x.ndim and x.shape[axis] == 1))


@rule("expand")
def _(x: Tensor, sizes: Ints, implicit: bool) -> Tensor:
    shape = tuple(x.shape[axis] if size == -1 else size for axis, size in enumerate(sizes, -len(sizes)))
    return x if shape == x.shape else xp.broadcast_to(x, shape)


@rule("cat.default", "promotes")
def _(parts: list[Tensor], axis: int) -> Tensor:
    kept = [x for x in parts if x.shape != (0,)]  # An empty vector goes with any shape.
    return xp.concat(kept, axis=axis) if len(kept) > 1 else (kept or parts)[0]


@rule("split_with_sizes")
def _(x: Tensor, sizes: Ints, axis: int) -> Any:
    return raw_ops.SplitV(x, tuple(sizes), axis % x.ndim, num_split=len(sizes))


@rule("diagonal.default")
def _(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = xp.moveaxis(x, (first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = np.arange(min(x.shape[-2:]))
    return x[..., positions, positions]


@rule("as_strided")
def _(base: Tensor, shape: Ints, strides: Ints, offset: int, base_strides: Ints) -> Tensor:
    memory = xp.reshape(xp.permute_dims(base, sorted(range(base.ndim), key=lambda axis: -base_strides[axis])), (-1,))
    positions = xp.full((), offset, device=base.device)
    for size, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + xp.arange(size, device=base.device) * stride
    return xp.take(memory, positions)


@rule("resize")
def _(x: Tensor, shape: Ints) -> Tensor:
    return xp.reshape(padded(xp.reshape(x, (-1,)), [0, math.prod(shape) - math.prod(x.shape)], 0), tuple(shape))


def _sides(x: Tensor, amounts: Ints) -> list[tuple[int, int]]:
    """The padding before and after each axis. PyTorch lists it from the last axis back."""
    return [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))


@rule("constant_pad_nd")
def padded(x: Tensor, amounts: Ints, value: Any) -> Tensor:
    if max(amounts, default=0) > 0:
        sides = tuple((max(before, 0), max(after, 0)) for before, after in _sides(x, amounts))
        x = raw_ops.PadV2(x, sides, np.array(number(value, x.dtype), x.dtype))
    if min(amounts, default=0) < 0:
        x = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in _sides(x, amounts))]
    return x


def _padded_from_itself(x: Tensor, amounts: Ints, reflect: bool) -> Tensor:
    for axis, (before, after) in enumerate(_sides(x, amounts)):
        if before or after:
            last = x.shape[axis] - 1
            positions = np.arange(-before, last + 1 + after)
            x = xp.take(x, last - abs(last - abs(positions)) if reflect else positions.clip(0, last), axis=axis)
    return x


for _mode, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    rule(f"{_mode}_pad{_rank}d")(lambda x, amounts, mode=_mode: _padded_from_itself(x, amounts, mode == "reflection"))
