"""Elementwise ops on large NumPy arrays, run together a tile at a time and written over inputs that have died.

The values between the ops then stay in the cache, and no fresh pages are needed, which cost more than the arithmetic.
"""

import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.base import Kernel
from eagerly_core.specs import Spec

CHAINED_FROM = 1 << 20
MOST_LINKS = 32
TILE_BYTES = 256 << 10
# A transposed input is read in squares, with this side.
_SIDE = 128


class Link(NamedTuple):
    """One op. Slots number the chain's inputs, and then each link's result."""

    kernel: Kernel
    takes_out: bool
    inputs: tuple[int, ...]
    output: Spec


def is_worth_it(inputs: Sequence[Spec], output: Spec) -> bool:
    specs = [*inputs, output]
    return (
        not any(x.dtype.hasobject for x in specs)
        and max(x.nbytes or 0 for x in specs) >= CHAINED_FROM
        and bool(output.size)
    )


def cannot_fail(output: Spec) -> bool:
    """Whether an op may share a chain with others. Integer arithmetic may raise, as for a zero divisor."""
    return output.dtype in dtypes.INEXACT or output.dtype == dtypes.bool_


class Chain:
    """The results in the slots `kept` are made whole. Nothing will read the inputs in the slots `dying` afterwards."""

    def __init__(self, links: Sequence[Link], count: int, kept: Sequence[int], dying: Collection[int]) -> None:
        self._links, self._kept = links, {slot: links[slot - count].output for slot in kept}
        self._shape: Any = links[0].output.shape
        last_read = {slot: at for at, link in enumerate(links, count) for slot in link.inputs}
        # For each result, the inputs that are done with by the time that it is written.
        self._may_replace = {slot: [each for each in dying if last_read[each] <= slot] for slot in kept}
        # The slots that each link is the last to read. Their memory, still in the cache, serves the next results.
        self._done = [[each for each in link.inputs if last_read[each] == at] for at, link in enumerate(links, count)]
        self._elements = TILE_BYTES // max(link.output.dtype.itemsize for link in links)

    def run(self, inputs: list[Array], runtime: Any) -> list[Array]:
        """The caller must have just one reference to each input, beside the one in the list."""
        sole = {slot for slots in self._may_replace.values() for slot in slots if is_sole(inputs, slot)}
        outs: dict[int, Array] = {}
        for slot, spec in self._kept.items():
            fitting = (each for each in self._may_replace[slot] if each in sole and _fits(inputs[each], spec))
            if (donor := next(fitting, None)) is not None:
                sole.remove(donor)
                outs[slot] = inputs[donor]
        missing = {slot: spec for slot, spec in self._kept.items() if slot not in outs}
        with runtime.host.claim(sum(spec.nbytes or 0 for spec in missing.values())):
            outs |= {slot: runtime.allocate(self._shape, spec.dtype) for slot, spec in missing.items()}
            tiles = list(tiles_of(self._shape, inputs, self._elements))
            cutters = [_cutter(x, self._shape, tiles[0]) for x in inputs]
            runtime.host.in_parallel(lambda some: self._run_tiles(some, cutters, outs), tiles)
        return [outs[slot] for slot in self._kept]

    def _run_tiles(self, tiles: Sequence[tuple[slice, ...]], cutters: Sequence[Kernel], outs: dict[int, Array]) -> None:
        steps = [(*link[:3], outs.get(len(cutters) + at), self._done[at]) for at, link in enumerate(self._links)]
        for tile in tiles:
            slots: list[Any] = [cut(tile) for cut in cutters]
            for kernel, takes_out, given, out, done in steps:
                if out is None:
                    slots.append(kernel(*map(slots.__getitem__, given)))
                elif takes_out:
                    slots.append(kernel(*map(slots.__getitem__, given), out=out[tile]))
                else:
                    out[tile] = kernel(*map(slots.__getitem__, given))
                    slots.append(out[tile])
                for slot in done:
                    slots[slot] = None


def _cutter(x: Array, shape: tuple[int, ...], first: tuple[slice, ...]) -> Callable[[tuple[slice, ...]], Array]:
    """What gives an input's part of a tile."""
    if not x.ndim:
        return lambda tile: x
    whole = x if x.shape == shape else np.broadcast_to(x, shape)
    part = whole[first]
    is_cut = any(step and n < size for step, n, size in zip(whole.strides, part.shape, shape, strict=True))
    if is_cut or part.shape == shape:
        return whole.__getitem__
    # It is the same in every tile, as a bias is. Written out once, it spares NumPy a short loop for each row.
    part = part.copy()
    return lambda tile: part[tuple(map(slice, whole[tile].shape))]


def _fits(x: Array, spec: Spec) -> bool:
    return x.shape == spec.shape and x.dtype == spec.dtype


def tiles_of(shape: tuple[int, ...], inputs: Sequence[Array], elements: int) -> Iterator[tuple[slice, ...]]:
    if math.prod(shape) <= elements:
        return iter([(slice(None),) * len(shape)])
    sides = [1] * len(shape)
    for x in inputs:
        if x.shape == shape and not x.flags.c_contiguous:
            fastest = min(range(x.ndim), key=lambda axis: abs(x.strides[axis]) * (shape[axis] > 1) or math.inf)
            sides[fastest] = min(shape[fastest], _SIDE)
    for axis in reversed(range(len(shape))):
        sides[axis] = min(shape[axis], max(sides[axis], elements * sides[axis] // math.prod(sides)))
    cuts = ([slice(at, at + side) for at in range(0, size, side)] for size, side in zip(shape, sides, strict=True))
    return itertools.product(*cuts)


def _references(values: list[Any], at: int) -> int:
    return sys.getrefcount(values[at])


def _base_references(x: Array) -> int:
    return sys.getrefcount(x.base)


# Measured, because interpreters differ in how many references the asking itself takes.
_IN_A_LIST, _UNDER_A_VIEW = _references([object()], 0), _base_references(np.empty(2)[:])


def is_sole(values: list[Any], at: int) -> bool:
    """Whether an array may be written over: only the list and one other place hold it, and nothing shares its memory.

    Views, queued sends, saves and variables all keep a reference to the array that owns the memory.
    """
    if type(values[at]) is not np.ndarray or _references(values, at) != _IN_A_LIST + 1:
        return False
    x = values[at]
    if x.base is not None and (_base_references(x) != _UNDER_A_VIEW or getattr(x.base, "nbytes", None) != x.nbytes):
        return False
    owner = x if x.base is None else x.base
    return type(owner) is np.ndarray and owner.flags.owndata and x.flags.writeable and x.flags.c_contiguous
