"""What kernels must know while their thread records a plan as a CUDA graph.

A graph repeats its kernels on the same addresses with the same scalars. So whatever the host reads from an input
becomes a condition for replaying it, and whatever else would need the host ends the recording.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from eagerly_core.dtypes import Array
from eagerly_core.torch_engine.gpu_streams import Streams
from eagerly_core.torch_engine.tensors import Tensor

_MOST_OPS = 20_000  # A loop that the host can count is unrolled.


class NotRecordableError(Exception):
    pass


class Recording:
    """A plan runs twice under it: once as a rehearsal, which may upload, and once to be captured."""

    def __init__(self, streams: Streams, inputs: Sequence[Array | None]) -> None:
        """`inputs` has the content of each of the graph's inputs, if the host has it."""
        self._streams, self.inputs = streams, inputs
        self.positions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # Of the inputs' stand-ins.
        self.buffers: dict[int, int] = {}  # The same, by `storage_of`.
        self.fixed: set[int] = set()  # The positions of those that are not variables.
        self.conditions: dict[tuple[Any, ...], Callable[[Array], bool]] = {}  # A key starts with a position.
        self.uploads: dict[Any, Tensor] = {}
        self.restart(0, is_rehearsal=True)

    def restart(self, began: int, is_rehearsal: bool) -> None:
        self.began, self._is_rehearsal, self._ops = began, is_rehearsal, 0
        self.constants: list[Tensor] = []  # The graph reads them, but does not keep them alive.
        self.doubts: list[Tensor] = []  # Each is true if the plan should have failed.

    def count_op(self) -> None:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise NotRecordableError(f"it runs more than {_MOST_OPS} ops")

    def upload(self, array: Array) -> Tensor:
        if (key := content_of(array)) not in self.uploads:
            if not self._is_rehearsal:
                raise NotRecordableError("it needs a value that its rehearsal did not")
            self.uploads[key] = self._streams.upload(array)
        return self.uploads[key]

    def assume(self, stand_in: Any) -> Array:
        """The content of an input, which every replay must then share."""
        position = self.positions.get(stand_in)
        if position is None or (array := self.inputs[position]) is None:
            raise NotRecordableError("the host must read a value from the GPU")
        content = content_of(array)
        self.conditions[position,] = lambda given: content_of(given) == content
        return array

    def assume_within(self, indices: Tensor, size: int) -> bool:
        """Whether they are part of an argument that lies from 0 up to `size`, as it then must in every replay."""

        def holds(given: Array) -> bool:
            return bool(given.min() >= 0 and given.max() < size)

        position = self.buffers.get(storage_of(indices), -1)
        if position not in self.fixed or (array := self.inputs[position]) is None or not holds(array):
            return False
        self.conditions[position, size] = holds
        return True


def content_of(array: Array) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


def storage_of(tensor: Tensor) -> int:
    """The address of torch's record of its memory, which its views share."""
    return int(tensor.untyped_storage()._cdata)


class _Thread(threading.local):
    recording: Recording | None = None


NOW = _Thread()
