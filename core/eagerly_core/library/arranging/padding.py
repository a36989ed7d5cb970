"""Margins around a tensor: of zeros, of a constant, or of its own elements in a mirror."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.tiles import memory_order
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging.slicing import along
from eagerly_core.library.linalg.bands import total
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import all_but
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.gradient_tools import cast, shape_of, with_shape
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.ops.shape_rules import of_rank, require_rank
from eagerly_core.specs import Shape, Spec, merge_shapes, spec_of

_ARGUMENTS = "input: T, paddings: Tpaddings"
_ATTRS = "T: {numeric, bool}; Tpaddings: {index} = int32"
_MIRROR_ATTRS = f"{_ATTRS}; mode: {{'REFLECT', 'SYMMETRIC'}}"
_UNPADDED = all_but(lambda inputs, _: [axis for axis, margins in enumerate(inputs[1].value) if any(margins)])
_MARGINS = np.array([[1, 0], [2, 1]])


def _pad_shape(x: Spec, paddings: Spec, *fill: Spec, sign: int = 1) -> Shape:
    for each in fill:
        require_rank(each, 0, "constant_values")
    rank, _ = merge_shapes(paddings.shape, (x.rank, 2)) or ()
    if rank is None or paddings.value is None:
        return of_rank(rank)
    if any(min(margins) < 0 for margins in paddings.value):
        raise InvalidArgumentError("paddings cannot be negative")
    sizes = zip(require_rank(x, rank, "the input"), paddings.value, strict=True)
    return tuple(None if size is None else size + sign * sum(margins) for size, margins in sizes)


def _specs(x: Array, paddings: Array) -> tuple[Spec, Spec]:
    return spec_of(x), Spec(paddings.dtype, paddings.shape, paddings.tolist())


def _padded(x: Array, paddings: Array, *fill: Array) -> Array:
    shape: Any = _pad_shape(*_specs(x, paddings), *map(spec_of, fill))
    result = np.full_like(x, fill[0] if fill else 0, order="K" if memory_order(x) else "C", shape=shape)
    inside: Any = [slice(start, start + size) for start, size in zip(paddings[:, 0].tolist(), x.shape, strict=True)]
    result[*inside, ...] = x
    return result


def _inside(f: OpBuilder, node: Node, dy: Any) -> Any:
    x, paddings = node.inputs[:2]
    known = f.static_value(paddings)
    begin = cast(f, f.GatherV2(paddings, 0, 1), dtypes.int64) if known is None else tuple(before for before, _ in known)
    return with_shape(f, f.Slice(dy, begin, shape_of(f, x)), x.shape)


pad = op(
    "Pad",
    f"{_ARGUMENTS} -> output: T",
    _ATTRS,
    axes=_UNPADDED,
    shape=_pad_shape,
    static=["paddings"],
    samples=lambda: [Sample(floats(2, 3), _MARGINS, expect=np.pad)],
)(_padded)
pad.gradient(lambda f, node, dy: [_inside(f, node, dy)])

pad_with = op(
    "PadV2",
    f"{_ARGUMENTS}, constant_values: T -> output: T",
    _ATTRS,
    axes=_UNPADDED,
    shape=_pad_shape,
    static=["paddings"],
    samples=lambda: [
        Sample(floats(2, 3), _MARGINS, np.array(7.0), expect=lambda x, margins, _: np.pad(x - 7, margins) + 7)
    ],
)(_padded)


@pad_with.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    dx = _inside(f, node, dy)
    return [dx, None, lambda: total(f, dy) - total(f, dx)]


def _check_mirror(inner: Shape, paddings: Spec, mode: str) -> None:
    """REFLECT does not repeat the element at the edge, so it has one fewer to give."""
    for size, margins in zip(inner or (), paddings.value or (), strict=False):
        if size is not None and (size < 0 or max(margins) > max(size - (mode == "REFLECT"), 0)):
            raise InvalidArgumentError(f"the paddings {list(margins)} are too wide to {mode} an axis of size {size}")


def _mirrored_shape(x: Spec, paddings: Spec, *, mode: str) -> Shape:
    shape = _pad_shape(x, paddings)
    _check_mirror(x.shape, paddings, mode)
    return shape


def _unmirrored_shape(dy: Spec, paddings: Spec, *, mode: str) -> Shape:
    _check_mirror(shape := _pad_shape(dy, paddings, sign=-1), paddings, mode)
    return shape


def _sources(size: int, margins: Sequence[int], mode: Any) -> Array:
    return np.pad(np.arange(size), margins, mode.lower())


def _row_samples(which: int) -> list[Sample]:
    """For the padding (0) or its gradient op (1)."""
    x, dy, margins = np.array([1.0, 2, 3]), np.array([1.0, 2, 4, 8, 16, 32]), np.array([[2, 1]])
    answers = {"REFLECT": ([3, 2, 1, 2, 3, 2], [4, 42, 17]), "SYMMETRIC": ([2, 1, 1, 2, 3, 3], [6, 9, 48])}
    return [Sample((x, dy)[which], margins, mode=mode, expect=both[which]) for mode, both in answers.items()]


@op(
    "MirrorPad",
    f"{_ARGUMENTS} -> output: T",
    _MIRROR_ATTRS,
    axes=_UNPADDED,
    scratch=scratch.arrays(indices=1.5, widens=False),
    shape=_mirrored_shape,
    static=["paddings"],
    samples=lambda: [
        *_row_samples(0),
        Sample(floats(2, 3), _MARGINS, mode="REFLECT", expect=lambda x, margins: np.pad(x, margins, "reflect")),
    ],
)
def mirror_pad(x: Array, paddings: Array, *, mode: str) -> Array:
    _mirrored_shape(*_specs(x, paddings), mode=mode)
    for axis, margins in enumerate(paddings.tolist()):
        if any(margins):
            x = x.take(_sources(x.shape[axis], margins, mode), axis)
    return x


@op(
    "MirrorPadGrad",
    f"{_ARGUMENTS} -> output: T",
    _MIRROR_ATTRS,
    axes=_UNPADDED,
    scratch=scratch.arrays(indices=1.5, widens=False),
    shape=_unmirrored_shape,
    static=["paddings"],
    samples=lambda: _row_samples(1),
)
def mirror_pad_grad(dy: Array, paddings: Array, *, mode: str) -> Array:
    inner: Any = _unmirrored_shape(*_specs(dy, paddings), mode=mode)
    for axis, (size, (before, after)) in enumerate(zip(inner, paddings.tolist(), strict=True)):
        if before or after:
            sources = _sources(size, (before, after), mode)
            dx = dy[along(axis, dy.ndim, slice(before, before + size))].copy()
            # Within one margin no element is mirrored twice.
            for margin in (slice(before), slice(before + size, None)):
                dx[along(axis, dy.ndim, sources[margin])] += dy[along(axis, dy.ndim, margin)]
            dy = dx
    return dy


mirror_pad.gradient(lambda f, node, dy: [f.MirrorPadGrad(dy, node.inputs[1], mode=node.attrs["mode"])])
mirror_pad_grad.gradient(lambda f, node, dx: [f.MirrorPad(dx, node.inputs[1], mode=node.attrs["mode"])])
