"""Elementwise ops on large NumPy arrays, run together a tile at a time and written over inputs that have died.

The values between the ops then stay in the cache, and no fresh pages are needed, which cost more than the arithmetic.
"""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.engines.base import Kernel
from eagerly_core.engines.tiles import TILE_BYTES, Order, allocated, cutter, memory_order, reordered, tiles_of
from eagerly_core.specs import Spec, spec_of

CHAINED_FROM = 1 << 20
MOST_LINKS = 32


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
        orders = self._orders(inputs)
        sole = {slot for slots in self._may_replace.values() for slot in slots if is_sole(inputs, slot, orders[slot])}
        outs: dict[int, Array] = {}
        for slot, spec in self._kept.items():
            alike = (each for each in self._may_replace[slot] if each in sole and orders[each] == orders[slot])
            if (donor := next((each for each in alike if spec_of(inputs[each]) == spec), None)) is not None:
                sole.remove(donor)
                outs[slot] = inputs[donor]
        missing = {slot: spec for slot, spec in self._kept.items() if slot not in outs}
        with runtime.host.claim(sum(spec.nbytes or 0 for spec in missing.values())):
            outs |= {slot: allocated(runtime.allocate, spec, orders[slot]) for slot, spec in missing.items()}
            shape, given, written = self._shape, inputs, outs
            if order := orders[-1]:
                given = [np.broadcast_to(x, shape).transpose(order) if x.ndim else x for x in inputs]
                shape, written = reordered(shape, order), {slot: y.transpose(order) for slot, y in outs.items()}
            tiles = list(tiles_of(shape, given, self._elements))
            cutters = [cutter(x, shape, tiles[0]) for x in given]
            runtime.host.in_parallel(lambda some: self._run_tiles(some, cutters, written), tiles)
        return [outs[slot] for slot in self._kept]

    def _orders(self, inputs: Sequence[Array]) -> list[Order | None]:
        """Each slot's order in memory, or None if it has no say. As in NumPy, a result has that of its inputs."""
        orders = [memory_order(x) if x.shape == self._shape else None for x in inputs]
        for link in self._links:
            given = {orders[slot] for slot in link.inputs} - {None}
            orders.append(given.pop() if len(given) == 1 else ())
        return orders

    def _run_tiles(self, tiles: Iterable[tuple[slice, ...]], cutters: Sequence[Kernel], outs: dict[int, Array]) -> None:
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


def _references(values: list[Any], at: int) -> int:
    return sys.getrefcount(values[at])


def _base_references(x: Array) -> int:
    return sys.getrefcount(x.base)


# Measured, because interpreters differ in how many references the asking itself takes.
_IN_A_LIST, _UNDER_A_VIEW = _references([object()], 0), _base_references(np.empty(2)[:])


def is_sole(values: list[Any], at: int, order: Order | None = None) -> bool:
    """Whether an array may be written over: only the list and one other place hold it, and nothing shares its memory.

    Views, queued sends, saves and variables all keep a reference to the array that owns the memory.
    """
    if type(values[at]) is not np.ndarray or _references(values, at) != _IN_A_LIST + 1:
        return False
    x = values[at]
    if x.base is not None and (_base_references(x) != _UNDER_A_VIEW or getattr(x.base, "nbytes", None) != x.nbytes):
        return False
    owner = x if x.base is None else x.base
    is_dense = (x.transpose(order) if order else x).flags.c_contiguous
    return type(owner) is np.ndarray and owner.flags.owndata and x.flags.writeable and is_dense
