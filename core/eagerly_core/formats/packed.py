"""Arrays whose elements lie side by side, as in npy, npz and safetensors files."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import DataLossError, InvalidArgumentError
from eagerly_core.formats.casts import cast
from eagerly_core.formats.source import BLOCK, Source, loaded_as
from eagerly_core.runtime import Runtime
from eagerly_core.specs import MAX_RANK


@dataclass
class Packed(Source):
    """`read` fills an array from an offset into the `nbytes` bytes of data. Offsets only rise."""

    label: str
    stored: DType
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[int, Array], None]
    column_major: bool = False

    def __post_init__(self) -> None:
        self.cuts_any_axis = not self.column_major
        if self.stored.hasobject:
            raise InvalidArgumentError(
                f"{self.label} holds pickled Python objects, which are never loaded; save it with a numeric dtype"
            )
        sizes_are_valid = len(self.shape) <= MAX_RANK and all(type(size) is int and size >= 0 for size in self.shape)
        if not sizes_are_valid or math.prod(self.shape) * self.stored.itemsize != self.nbytes:
            raise DataLossError(
                f"{self.label} is truncated or damaged: it should be {self.stored}{list(self.shape)}, "
                f"but has {self.nbytes} bytes of data"
            )

    def dtype(self, columns: Sequence[int] | None) -> DType:
        return loaded_as(self.label, self.stored)

    def fill_box(self, box: Sequence[range], out: Array, runtime: Runtime) -> None:
        """Up to the last axis that is cut, each line of the box is one run of bytes."""
        box, shape = box or [range(1)], self.shape or (1,)  # A scalar has one row.
        axis = max((axis for axis, run in enumerate(box) if len(run) < shape[axis]), default=0)
        width = math.prod(shape[axis + 1 :])
        step = max(1, BLOCK // self.stored.itemsize)
        for line, outer in zip(out.reshape(-1, len(box[axis]) * width), itertools.product(*box[:axis]), strict=True):
            corner = (*outer, box[axis].start)
            first = int(np.ravel_multi_index(corner, shape[: axis + 1])) * width
            if out.dtype == self.stored:
                self.read(first * self.stored.itemsize, line)
                continue
            for start in range(0, len(line), step):
                block = np.empty(len(line[start : start + step]), self.stored)
                self.read((first + start) * self.stored.itemsize, block)
                line[start : start + step] = cast(block, out.dtype, functools.partial(self._where, first + start))

    def _where(self, first: int, index: Sequence[int]) -> str:
        return f"{self.label}, row {(first + index[0]) // math.prod(self.shape[1:])}"

    def blocks(
        self, start: int, stop: int, columns: Sequence[int] | None, dtype: DType, runtime: Runtime
    ) -> Iterator[Array]:
        gathered = self._gather(start, stop, runtime) if self.column_major else None
        step = max(1, BLOCK // max(1, self._row_bytes))
        for first in range(start, stop, step):
            count = min(step, stop - first)
            if gathered is None:
                runtime.host.reserve(count * self._row_bytes)
                block = np.empty((count, *self.shape[1:]), self.stored)
                self.read(first * self._row_bytes, block)
            else:
                block = gathered[first - start :][:count]
            block = block if columns is None else block[:, columns]
            yield cast(block, dtype, lambda index, first=first: f"{self.label}, row {first + index[0]}")  # type: ignore[misc]

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.stored.itemsize

    def _gather(self, start: int, stop: int, runtime: Runtime) -> Array:
        """In column-major order a range of rows is one run of bytes in every column."""
        runtime.host.reserve(2 * (stop - start) * self._row_bytes)  # The caller's copy is still to be touched.
        runs = np.empty((math.prod(self.shape[1:]), stop - start), self.stored)
        if stop - start == self.shape[0]:
            self.read(0, runs)
        else:
            for column, run in enumerate(runs):
                self.read((column * self.shape[0] + start) * self.stored.itemsize, run)
        return runs.reshape(*self.shape[:0:-1], stop - start).T
