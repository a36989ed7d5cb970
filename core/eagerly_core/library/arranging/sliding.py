"""Overlapping windows along an axis, which take no memory of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.axes import letters
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.ops.samples import floats
from eagerly_core.specs import Shape, Spec, normalize_axis


def _windows_shape(x: Spec, *, axis: int, size: int) -> Shape:
    if x.shape is None:
        return None
    length = x.shape[axis := normalize_axis(axis, len(x.shape))]
    if size < 1 or (length is not None and size > length):
        raise InvalidArgumentError(f"a window must have from 1 to {length} elements, not {size}")
    return (*x.shape[:axis], None if length is None else length - size + 1, *x.shape[axis + 1 :], size)


def _windows_axes(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    return "{0}->{0}_".format(letters(inputs[0].rank, [attrs["axis"]]))


@op(
    "_Windows",
    "input: T -> output: T",
    "axis: int; size: int",
    axes=_windows_axes,
    shape=_windows_shape,
    view=True,
    samples=lambda: [Sample(floats(4, 2), axis=0, size=3, expect=lambda x: [x[:3].T, x[1:].T])],
)
def windows(x: Array, *, axis: int, size: int) -> Array:
    view, owner = np.lib.stride_tricks.sliding_window_view(x, size, axis), x
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not view.size or x.dtype.hasobject or not owner.flags.forc:
        return view
    # NumPy's view hides which array owns the memory, and a worker must know that to spill it.
    memory = owner.ravel("K").view(np.uint8)
    memory.flags.writeable = False
    return np.ndarray(view.shape, x.dtype, memory, x.ctypes.data - owner.ctypes.data, view.strides)


@windows.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    size, total = node.attrs["size"], 0
    for offset in range(size):
        margins = np.zeros((len(dy.shape) - 1, 2), int)
        margins[node.attrs["axis"]] = offset, size - 1 - offset
        total = f.Pad(cast(f, f.GatherV2(dy, offset, -1), WIDER.get(dy.dtype, dy.dtype)), margins) + total
    return [cast(f, total, dy.dtype)]
