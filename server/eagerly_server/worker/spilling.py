"""Which buffers can go to disk, in what order, and how the arrays over them come back.

Any thread may spill any context's tensors, without the help of that context's thread, which may be idle or stuck.
"""

import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from eagerly_core.dtypes import Array
from eagerly_core.engines import Engine
from eagerly_core.runtime import Host
from eagerly_core.specs import LARGE
from eagerly_core.transport.mailbox import Mailbox
from eagerly_core.variables import Storage, VariableHandle
from eagerly_server.worker.spill_folder import SpillFile, SpillFolder

_SMALLEST = 4096  # A file takes a block of the disk, and its record a few hundred bytes of memory.


class Spilled:
    """An array on disk. It comes back with the strides that it had, so kernels give the same bits."""

    def __init__(self, array: Array, file: SpillFile, file_address: int, host: Host) -> None:
        low, high = byte_bounds(array)
        self.dtype, self.shape, self.nbytes, self.file = array.dtype, array.shape, array.nbytes, file
        self._host, self._offset, self._span = host, low - file_address, high - low
        self._layout = None if array.flags.c_contiguous else (array.ctypes.data - low, array.strides)

    def load(self) -> Array:
        with self._host.claim(self._span):
            if self._layout is None:
                array = np.empty(self.shape, self.dtype)  # It owns its memory, so a variable can update it in place.
                self.file.read_into(array.reshape(-1).view(np.uint8), self._offset)
                return array
            data = np.empty(self._span, np.uint8)
            self.file.read_into(data, self._offset)
            return np.ndarray(self.shape, self.dtype, data, *self._layout)


class Holdings:
    """One context's tensors. Only its own thread adds to `values`, but any may move one from there to `spilled`."""

    def __init__(self, mailbox: Mailbox, sending: Callable[[], int]) -> None:
        self.mailbox = mailbox
        self.sending = sending  # Counts the arrays that stay in memory only until they have been sent.
        self.values: dict[int, Any] = {}
        self.spilled: dict[int, Spilled] = {}
        self.used: dict[int, float] = {}  # When handles were last used, as far as the general path has seen.
        self.writing: Sequence[int] = ()  # The inputs of a running write, which go last lest it fail half way for room.
        self.running: tuple[int, int, Sequence[int]] | None = None  # A thread, its op's id, and the op's inputs.

    def pinning(self) -> tuple[int, int] | None:
        """The thread and id of an op that keeps a large input from spilling, but will end by itself."""
        thread, op_id, handles = self.running or (0, 0, ())
        return (thread, op_id) if any(getattr(self.values.get(x), "nbytes", 0) >= LARGE for x in handles) else None

    def touch(self, handles: Iterable[int]) -> None:
        if len(self.used) > 2 * len(self.values) + 1024:
            self.used = {handle: used for handle, used in self.used.items() if handle in self.values}
        self.used.update(dict.fromkeys(handles, time.monotonic()))

    def bring_back(self, handle: int, engine: Engine) -> Any:
        value = engine.from_host(self.spilled[handle].load())
        # In this order, because the tensor may be spilled again as soon as it is in `values`.
        del self.spilled[handle]
        self.values[handle] = value
        self.touch([handle])
        return value

    def replace(self, handle: int, value: Any, spilled: Spilled) -> None:
        # In this order, so that the context's thread always finds the handle in one of the two.
        self.spilled[handle] = spilled
        if self.values.pop(handle, None) is None:  # It was released meanwhile.
            self.spilled.pop(handle, None)

    def spilled_bytes(self, variables: Iterable[VariableHandle]) -> int:
        records = [*list(self.spilled.values()), *(variable.storage.spilled for variable in variables)]
        records += [value for value, _ in self.mailbox.waiting()]
        return sum(file.nbytes for file in {each.file for each in records if isinstance(each, Spilled)})


class _Place(NamedTuple):
    """A handle, a variable or a mailbox that holds an array."""

    value: Any
    used: float
    replace: Callable[[Any, Spilled], None]


class Buffer:
    """A block of memory with all the places that hold arrays over it. It is freed only when all have let go."""

    def __init__(self, owner: Array) -> None:
        self.owner = owner
        self.places: list[_Place] = []
        self.used = 0.0

    def is_idle(self) -> bool:
        """Whether only the places refer to their arrays, and not a running kernel or a send too."""
        values = {id(place.value): place.value for place in self.places}
        known = Counter(id(place.value) for place in self.places for _ in ("the place", "what it stands for"))
        known.update(id(getattr(value, "base", None)) for value in values.values())
        known[id(self.owner)] += 1
        return all(_references(values, key) <= known[key] + _ASKING for key in values)

    def spill(self, folder: SpillFolder, host: Host) -> None:
        """Writes the part that the arrays cover, once. If that fails, they stay where they are."""
        arrays: list[Any] = [host.engine.in_host_memory(place.value) for place in self.places]
        lows, highs = zip(*map(byte_bounds, arrays), strict=True)
        file = folder.write(np.asarray(_Bytes(min(lows), max(highs))))
        for place, array in zip(self.places, arrays, strict=True):
            place.replace(place.value, Spilled(array, file, min(lows), host))


class _Bytes:
    """The memory between two addresses, which the caller keeps alive."""

    def __init__(self, low: int, high: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (high - low,), "typestr": "|u1", "data": (low, True)}


def _references(values: dict[int, Any], key: int) -> int:
    return sys.getrefcount(values[key])


# Measured, because interpreters differ in how many references the asking itself takes.
_ASKING = _references({0: object()}, 0)


def buffers(contexts: Iterable[Holdings], shared: Iterable[Storage], host: Host) -> list[Buffer]:
    """Those of the contexts' tensors and variables, and of the shared variables. The least recently used is last."""
    found: dict[int, Buffer] = {}
    for place in _places(contexts, shared):
        owner = host.engine.in_host_memory(place.value)
        if owner is None or not owner.size:
            continue
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.nbytes >= _SMALLEST and id(owner) not in host.unfinished:
            buffer = found.get(id(owner)) or found.setdefault(id(owner), Buffer(owner))
            buffer.places.append(place)
            buffer.used = max(buffer.used, place.used)
    return sorted(found.values(), key=lambda buffer: buffer.used)[::-1]


def _places(contexts: Iterable[Holdings], shared: Iterable[Storage]) -> Iterator[_Place]:
    variables = dict.fromkeys(shared, 0.0)
    for holdings in contexts:
        # What has arrived early is needed soon, so it goes last.
        yield from (_Place(value, time.monotonic(), replace) for value, replace in holdings.mailbox.waiting())
        writing = set(holdings.writing)
        for handle, value in holdings.values.copy().items():
            used = holdings.used.get(handle, 0.0)
            if isinstance(value, VariableHandle):
                used = float("inf") if handle in writing else used
                variables[value.storage] = max(variables.get(value.storage, 0.0), used)
            elif hasattr(value, "storages"):  # What a checkpoint is about to save.
                variables.update(dict.fromkeys(value.storages, used))
            else:
                yield _Place(value, used, functools.partial(holdings.replace, handle))
    for storage, used in variables.items():
        yield _Place(storage.peek(), max(used, storage.loaded_at), storage.replace)
