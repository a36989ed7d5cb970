"""`eg.io.Batches`: shuffled batches that the devices read themselves, ahead of the step."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.backend import MeshBackend
from eagerly._math.arguments import integer
from eagerly._math.creation import asarray
from eagerly._runtime.backend import Backend, Device
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Tensor, raw_ops
from eagerly._variable import Variable
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.names import LOCAL_TASK
from eagerly_core.specs import Spec

# A window is drawn from about this many places in the files, so that sorted data is mixed too.
_BLOCKS_IN_A_WINDOW = 64


class FileRows(NamedTuple):
    """An array in a file. `request` is as for `_LoadFile`."""

    path: str
    request: dict[str, Any]
    spec: Spec


class _Window(NamedTuple):
    """Rows that are shuffled together. `blocks` has the start and stop of each run of them."""

    blocks: list[tuple[int, int]]
    batches: int


class BatchStream(Iterator[dict[str, Tensor]]):
    """The order of the rows depends on the seed and the sizes, and not on the device."""

    def __init__(
        self, sources: Mapping[str, FileRows | Tensor], size: int, seed: int, window_bytes: int, backend: Backend
    ) -> None:
        specs = {name: each.spec if isinstance(each, FileRows) else each._spec for name, each in sources.items()}
        shapes: dict[str, Any] = {name: spec.shape for name, spec in specs.items()}
        if len(lengths := {shape[:1] for shape in shapes.values()}) != 1 or () in lengths:
            raise InvalidArgumentError(f"the sources need the same number of rows, but their shapes are {shapes}")
        ((self._rows,),) = lengths
        if not 1 <= integer(size, "batch_size") <= self._rows:
            raise InvalidArgumentError(f"batch_size must be from 1 to the {self._rows} rows, not {size}")
        if integer(seed, "seed") < 0 or integer(window_bytes, "window_bytes") < 1:
            raise InvalidArgumentError(f"seed must be 0 or more and window_bytes 1 or more: {seed}, {window_bytes}")
        self._sources, self._size, self._seed, self._backend = sources, int(size), int(seed), backend
        self.per_epoch: int = self._rows // self._size
        self.state = {"position": Variable(np.int64(0), device=f"{LOCAL_TASK}/device:CPU:0")}
        batch_bytes = size * sum(math.prod(shapes[name][1:]) * specs[name].dtype.itemsize for name in specs)
        fit = max(1, window_bytes // (batch_bytes or 1))
        self._block = self.per_epoch if fit >= self.per_epoch else max(1, fit // _BLOCKS_IN_A_WINDOW)
        self._windows_in_an_epoch = math.ceil(self.per_epoch // self._block / max(1, fit // self._block))
        self._held = range(0)
        self._shuffled: dict[str, Tensor] = {}
        self._ahead: tuple[list[tuple[int, int]], dict[str, Tensor]] = ([], {})

    def __next__(self) -> dict[str, Tensor]:
        if SCOPE.get().tracer is not None:
            raise FailedPreconditionError("a batch cannot be taken inside eg.function; take it first, and pass it in")
        position, device = int(self.state["position"].numpy()), self._backend.device
        with scoped(devices=(device,), device_name=device._name, recorders=()):
            if position not in self._held:
                self._enter(position)
            batch = {name: asarray(x[position - self._held.start], copy=True) for name, x in self._shuffled.items()}
        self.state["position"].assign(np.int64(position + 1))
        return batch

    def _windows(self, epoch: int) -> list[_Window]:
        step = self._block * self._size
        whole = self._rows // step
        # Rows that fill no batch are left out, so the cuts move with the epoch.
        random = np.random.default_rng([self._seed, epoch])
        odd, spare = int(random.integers(whole)), self._rows - whole * step
        starts = [number * step + spare * (number > odd) for number in range(whole + 1)]
        groups = np.array_split(random.permutation(whole), self._windows_in_an_epoch)
        runs = [[(starts[number], starts[number + 1]) for number in sorted(group.tolist())] for group in groups]
        return [_Window(blocks, sum(stop - start for start, stop in blocks) // self._size) for blocks in runs]

    def _enter(self, position: int) -> None:
        """Shuffles the window that has this batch, and starts to read the next."""
        epoch, at = divmod(position, self.per_epoch)
        windows, number = self._windows(epoch), 0
        while at >= windows[number].batches:
            at, number = at - windows[number].batches, number + 1
        blocks, batches = windows[number]
        self._held, self._shuffled = range(0), {}
        read = self._ahead[1] if self._ahead[0] == blocks else self._read(blocks)
        rows = np.concatenate([np.arange(*block) for block in blocks])
        order = np.random.default_rng([self._seed, epoch, number + 1]).permutation(len(rows))
        order = order[: batches * self._size].reshape(batches, self._size)
        for name, source in self._sources.items():
            self._shuffled[name] = self._dealt(source[rows[order]] if isinstance(source, Tensor) else read[name][order])
        following = (windows[number + 1 :] or self._windows(epoch + 1))[0].blocks
        self._ahead = following, read if following == blocks else self._read(following)
        self._held = range(position - at, position - at + batches)

    def _dealt(self, batches: Tensor) -> Tensor:
        """On a mesh, each member gets its share of every batch, so that taking one moves nothing."""
        if not isinstance(mesh := self._backend, MeshBackend):
            return asarray(batches, device=mesh.device)
        with mesh.unseen():
            return mesh.laid_out(batches, splits.even(1, self._size, mesh.size))

    def _read(self, blocks: Sequence[tuple[int, int]]) -> dict[str, Tensor]:
        files = {name: each for name, each in self._sources.items() if isinstance(each, FileRows)}
        if not isinstance(mesh := self._backend, MeshBackend):
            return {name: _start_reading(file, blocks, mesh.device) for name, file in files.items()}
        shares = splits.even(0, sum(stop - start for start, stop in blocks), mesh.size).runs
        own = [(_within(blocks, share), member) for share, member in zip(shares, mesh.members, strict=True)]
        with mesh.unseen():
            return {name: mesh.joined([_start_reading(file, *each) for each in own], 0) for name, file in files.items()}


def _within(blocks: Sequence[tuple[int, int]], share: range) -> list[tuple[int, int]]:
    """The runs of rows that `share` covers, if the blocks are laid end to end."""
    runs, before = [], 0
    for start, stop in blocks:
        if run := range(start, stop)[max(0, share.start - before) : max(0, share.stop - before)]:
            runs.append((run.start, run.stop))
        before += stop - start
    return runs


def _start_reading(file: FileRows, blocks: Sequence[tuple[int, int]], device: Device) -> Tensor:
    shape = (sum(stop - start for start, stop in blocks), *file.spec.shape[1:])  # type: ignore[index]
    request = {**file.request, "blocks": blocks, "whole": file.spec.shape, "ahead": device.task != LOCAL_TASK}
    read: Tensor = raw_ops._LoadBlocks(
        path=file.path, request=json.dumps(request), shape=shape, dtype=file.spec.dtype, device=device
    )
    return read
