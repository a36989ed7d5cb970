"""Running the schedules of the members that one task holds, on their tensors."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from eagerly_core.collectives import schedules
from eagerly_core.collectives.schedules import Step
from eagerly_core.collectives.views import REDUCTIONS, Request, View, output_shapes, row_blocks
from eagerly_core.dtypes import Array, DType
from eagerly_core.runtime import Runtime
from eagerly_core.specs import LARGE
from eagerly_core.stages import Stages, finish

# Tensors of one dtype are copied into shared messages up to this size. A larger one travels in place.
FUSED_BYTES = 4 << 20


class Wire(Protocol):
    """Ordered channels between members. What is sent must never change."""

    def send(self, source: int, target: int, value: Array) -> None: ...

    def receive(self, source: int, target: int) -> Array: ...

    def expect(self, source: int, target: int, places: Sequence[Array | None]) -> None:
        """Offers the memory where each of the next values will end up, which may spare a copy."""


class _Layout(NamedTuple):
    """How one member's tensors lie in a flat array: block 0 of each, then block 1 of each, and so on."""

    # For each tensor, the elements in each of its blocks.
    sizes: list[list[int]]

    def blocks(self) -> list[int]:
        return [sum(block) for block in zip(*self.sizes, strict=True)]

    def fuse(self, tensors: Sequence[Array], runtime: Runtime) -> Array:
        flats = [each.ravel() for each in tensors]
        pieces = [[flat[part] for part in schedules.ranges(own)] for flat, own in zip(flats, self.sizes, strict=True)]
        # Made where it is cheap to send, its chunks need no further copy.
        fused = runtime.allocate((sum(map(len, flats)),), flats[0].dtype, True)
        return np.concatenate([piece for block in zip(*pieces, strict=True) for piece in block], out=fused)

    def unfuse(self, fused: Array) -> list[Array]:
        parts = schedules.ranges([size for block in zip(*self.sizes, strict=True) for size in block])
        count = len(self.sizes)
        if len(parts) == count:
            return [fused[part] for part in parts]
        return [np.concatenate([fused[part] for part in parts[index::count]]) for index in range(count)]


class _Member(NamedTuple):
    rank: int
    # Where its tensors of this bucket stand among the task's inputs, and so among its outputs.
    positions: list[int]
    given: _Layout
    taken: _Layout
    length: int


class _Bucket(NamedTuple):
    dtype: DType
    members: list[_Member]
    steps: list[tuple[int, Step]]
    # The same steps: those before the first receive, the middle, and those after the last send.
    stages: tuple[list[tuple[int, Step]], ...]


class Program:
    """All that the members at `ranks` do in one collective. It holds no data, so it can be run again."""

    def __init__(self, views: Sequence[View], ranks: Sequence[int], tasks: Sequence[str]) -> None:
        self._request = request = views[0].request
        self._merge = REDUCTIONS[request.reduction][0]
        # Schedules move whole rows, so the axis is brought to the front.
        self._axis = request.axis if request.has_axis else 0
        self._shapes = [self._rows_first(shape) for shape in output_shapes(views, ranks, tasks)]
        self._buckets = [self._bucket(views, ranks, indices) for indices in _fusions(views)] if len(views) > 1 else []

    def _rows_first(self, shape: Any) -> tuple[int, ...]:
        rest = list(shape)
        return (rest.pop(self._axis), *rest) if self._axis else shape

    def _bucket(self, views: Sequence[View], ranks: Sequence[int], indices: Sequence[int]) -> _Bucket:
        dtype, count = views[0].specs[indices[0]].dtype, len(views[0].specs)
        members, steps = [], []
        for place, rank in enumerate(ranks):
            sizes = [self._block_sizes([view.specs[index].shape for view in views], rank) for index in indices]
            given, taken = (_Layout(list(side)) for side in zip(*sizes, strict=True))
            members.append(_Member(rank, [place * count + i for i in indices], given, taken, sum(taken.blocks())))
            schedule = _schedule(self._request, rank, given.blocks(), taken.blocks(), dtype.itemsize)
            steps += [(rank, step) for step in schedule]
        steps.sort(key=lambda entry: entry[1].time)
        first = next((at for at, (_, step) in enumerate(steps) if step.receive is not None), len(steps))
        last = max([first, *(at + 1 for at, (_, step) in enumerate(steps) if step.send)])
        return _Bucket(dtype, members, steps, (steps[:first], steps[first:last], steps[last:]))

    def _block_sizes(self, shapes: Sequence[Any], rank: int) -> tuple[list[int], list[int]]:
        if not self._request.has_axis:
            return [math.prod(shapes[0])], [math.prod(shapes[0])]
        width = math.prod(self._rows_first(shapes[0])[1:])
        given, taken = row_blocks(self._request, [shape[self._axis] for shape in shapes], rank)
        return [rows * width for rows in given], [rows * width for rows in taken]

    def run(self, inputs: Sequence[Any], wire: Wire, runtime: Runtime) -> list[Any]:
        return finish(self.in_stages(inputs, wire, runtime, pause=False))

    def in_stages(self, inputs: Sequence[Any], wire: Wire, runtime: Runtime, pause: bool = True) -> Stages[list[Any]]:
        results, axis = list(inputs), self._axis
        if axis:
            inputs = [np.moveaxis(each, axis, 0) for each in inputs]
        for bucket in self._buckets:
            dtype, members, steps, (opening, middle, closing) = bucket
            sources, outputs = {}, {}
            for rank, positions, given, _, length in members:
                if len(positions) == 1:
                    sources[rank] = inputs[positions[0]].ravel()
                else:
                    sources[rank] = given.fuse([inputs[i] for i in positions], runtime)
                outputs[rank] = runtime.allocate((length,), dtype, True)
            if length * dtype.itemsize >= LARGE and not dtype.hasobject:
                _offer_outputs(steps, outputs, wire)
            carried: dict[int, Any] = {}
            if pause:
                self._follow(opening, sources, outputs, carried, wire, runtime)
                if bucket is self._buckets[0]:
                    yield
                self._follow(middle, sources, outputs, carried, wire, runtime)
                if bucket is self._buckets[-1]:
                    yield
            self._follow(closing if pause else steps, sources, outputs, carried, wire, runtime)
            for rank, positions, _, taken, _ in members:
                flats = [outputs[rank]] if len(positions) == 1 else taken.unfuse(outputs[rank])
                for place, i in enumerate(positions):
                    result = flats[place].reshape(self._shapes[i])
                    results[i] = np.moveaxis(result, 0, axis) if axis else result
        return results

    def _follow(
        self,
        steps: Sequence[tuple[int, Step]],
        sources: dict[int, Array],
        outputs: dict[int, Array],
        carried: dict[int, Any],
        wire: Wire,
        runtime: Runtime,
    ) -> None:
        for rank, (_, receive, take, put, send, carry, completes) in steps:
            theirs: Any = None if receive is None else wire.receive(receive, rank)
            mine = None if take is None else (carried if carry else sources)[rank][take]
            value: Any = None if put is None else outputs[rank][put]
            if receive is not None and mine is not None:
                if value is None:
                    value = runtime.allocate(mine.shape, mine.dtype, to_send=True)
                # Two members that merge the same pair put it in the same order, since min(0.0, -0.0) depends on it.
                first, second = (theirs, mine) if receive < rank else (mine, theirs)
                self._merge(first, second, out=value)
                if completes and self._request.reduction == "mean":
                    np.divide(value, self._request.size, out=value, casting="unsafe")
            elif (only := theirs if mine is None else mine) is not None:
                if value is None:
                    value = only
                else:
                    value[...] = only
            for target in send:
                wire.send(rank, target, value)
            carried[rank] = value


def _offer_outputs(steps: Sequence[tuple[int, Step]], outputs: dict[int, Array], wire: Wire) -> None:
    """Each range of an output is written by one step only, so its value may arrive there at any time."""
    places = collections.defaultdict(list)
    for rank, step in steps:
        if step.receive is not None:
            places[step.receive, rank].append(None if step.put is None else outputs[rank][step.put])
    for (source, rank), ordered in places.items():
        wire.expect(source, rank, ordered)


@functools.lru_cache(maxsize=128)
def program_for(views: tuple[View, ...], ranks: tuple[int, ...], tasks: tuple[str, ...]) -> Program:
    return Program(views, ranks, tasks)


def _fusions(views: Sequence[View]) -> list[list[int]]:
    """The positions of the tensors that travel together."""
    fusions: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for index, spec in enumerate(views[0].specs):
        nbytes = max(view.specs[index].nbytes or 0 for view in views)
        indices, used = filling.get(spec.dtype, ([], 0))
        if not indices or used + nbytes > FUSED_BYTES:
            indices, used = [], 0
            fusions.append(indices)
        indices.append(index)
        if nbytes <= FUSED_BYTES:
            filling[spec.dtype] = indices, used + nbytes
    return fusions


def _schedule(request: Request, rank: int, given: list[int], taken: list[int], itemsize: int) -> Iterator[Step]:
    if request.kind == "broadcast":
        return schedules.broadcast(rank, request.size, request.root, given[0], itemsize)
    if request.kind == "all_to_all":
        return schedules.all_to_all(rank, given, taken, itemsize)
    if not request.has_axis:
        return schedules.all_reduce(rank, request.size, given[0], itemsize)
    if len(given) == 1:
        return schedules.all_gather(rank, taken, itemsize)
    return schedules.reduce_scatter(rank, given, itemsize)
