"""Where variables keep their values, and the table in which shared ones are found by name."""

import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.runtime import Host, Runtime
from eagerly_core.specs import LARGE, Spec, compatible, spec_of


class OnDisk(Protocol):
    dtype: DType
    shape: tuple[int, ...]

    def load(self) -> Array: ...


class Storage:
    """The value is `array`, or while that is None, `spilled`."""

    __slots__ = ("__weakref__", "array", "loaded_at", "lock", "spilled")

    def __init__(self, array: Array | None = None) -> None:
        self.array = array
        self.spilled: OnDisk | None = None
        self.loaded_at = 0.0
        self.lock = threading.Lock()

    def references(self) -> int:
        return sys.getrefcount(self.array)

    def describe(self) -> Spec | None:
        """The spec of the value, wherever that is, or None if there is none."""
        with self.lock:
            value = self.spilled or self.array
            return None if value is None else Spec(value.dtype, value.shape)

    def look(self) -> Array:
        """The value, which stays on disk if it is there."""
        with self.lock:
            array, spilled = self.array, self.spilled
        return np.asarray(array if spilled is None else spilled.load())

    def bring_back(self) -> Array | None:
        """Call it with the lock held."""
        if self.spilled is not None:
            self.array, self.spilled, self.loaded_at = self.spilled.load(), None, time.monotonic()
        return self.array

    # These two never wait for the lock, because its holder may be waiting for the thread that spills.

    def peek(self) -> Array | None:
        """The array, unless it is in use. While it is held, updates go to a copy."""
        if not self.lock.acquire(blocking=False):
            return None
        array = self.array
        self.lock.release()
        return array

    def replace(self, array: Array, spilled: OnDisk) -> None:
        """Lets go of an array that `peek` gave, if it is still the value."""
        if self.lock.acquire(blocking=False):
            if self.array is array:
                self.array, self.spilled = None, spilled
            self.lock.release()


# Measured, because interpreters differ in how many references the asking itself takes.
_ONLY_OURS = Storage(np.empty(1)).references()


class VariableTable:
    """Storage by container and shared name. One that holds a value outlives its handles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._named: weakref.WeakValueDictionary[tuple[str, str], Storage] = weakref.WeakValueDictionary()
        self.initialized: set[Storage] = set()

    def storage(self, container: str, shared_name: str) -> Storage:
        with self._lock:
            return self._named.setdefault((container, shared_name), Storage())


class _TableChoice:
    table: VariableTable | None = None


def table_of(runtime: Runtime) -> VariableTable:
    """The table that a context uses: its host's, unless it was given another."""
    return runtime.state(_TableChoice).table or runtime.host.state(VariableTable)


def use_table(runtime: Runtime, table: VariableTable) -> None:
    """Keeps a context apart from the host's shared variables. Call it before the context runs an op."""
    runtime.state(_TableChoice).table = table


class VariableHandle:
    """The resource that stands for a variable. `held` is what its user declared the value to be.

    Each method is atomic, and leaves the value as it was if it raises.
    """

    __slots__ = ("__weakref__", "_host", "_initialized", "held", "name", "storage")
    dtype = dtypes.resource

    def __init__(
        self, held: Spec, name: str, table: VariableTable | None = None, container: str = "", host: Host | None = None
    ) -> None:
        self._host = host
        self.held = held
        self.name = name
        self.storage = Storage() if table is None else table.storage(container, name)
        self._initialized = None if table is None else table.initialized

    def __str__(self) -> str:
        return f"variable {self.name!r}" if self.name else "the variable"

    def is_initialized(self) -> bool:
        return self.storage.describe() is not None

    def read(self) -> Array:
        """The value. Holding it, or a view of it, keeps later updates away from its buffer."""
        with self.storage.lock:
            return self._current()

    def snapshot(self) -> Storage:
        """The value as of now, in storage of its own. It is neither copied nor brought back from disk."""
        taken = Storage()
        with self.storage.lock:
            taken.spilled = self.storage.spilled
            taken.array = None if taken.spilled else self._current()
        return taken

    def extract(self, part: Callable[[Array], Any]) -> Any:
        """What `part` takes from the value. It should be a copy, or the next update must copy everything."""
        with self.storage.lock:
            return part(self._current())

    def assign(self, value: Any, *, overwrite: bool = True) -> None:
        array = np.asarray(value)
        self._check(array, "cannot assign {found} to {self}, which holds {held}")
        storage = self.storage
        with storage.lock:
            if overwrite or (storage.array is None and storage.spilled is None):
                storage.array, storage.spilled = array, None
            else:
                self._current()
            if self._initialized is not None:
                self._initialized.add(storage)

    def assign_elsewhere(self, value: OnDisk) -> None:
        """Assigns a value of the declared dtype and shape, which stays out of the host's memory until it is needed."""
        with self.storage.lock:
            self.storage.array, self.storage.spilled = None, value
            if self._initialized is not None:
                self._initialized.add(self.storage)

    def combine(self, ufunc: np.ufunc, operand: Any) -> None:
        """Replaces the value with `ufunc(value, operand)`."""
        storage = self.storage
        with storage.lock:
            in_place = self._may_write()
            array = self._current()
            if operand.shape != array.shape or operand.dtype != array.dtype:
                raise InvalidArgumentError(f"cannot update {self}, which holds {spec_of(array)}, by {spec_of(operand)}")
            storage.array = ufunc(array, operand, out=array if in_place else self._empty_like(array))

    def update(self, change: Callable[[Array], object]) -> None:
        """Lets `change` write to the value. It must raise before its first write, or not at all."""
        storage = self.storage
        with storage.lock:
            if self._may_write():
                array = self._current()
            else:
                old = self._current()
                array = self._empty_like(old)
                array[...] = old
            change(array)
            storage.array = array

    def destroy(self) -> bool:
        """Frees the value, and says whether there was one."""
        storage = self.storage
        with storage.lock:
            existed = storage.array is not None or storage.spilled is not None
            storage.array = storage.spilled = None
            if self._initialized is not None:
                self._initialized.discard(storage)
        return existed

    def _empty_like(self, array: Array) -> Array:
        if array.nbytes >= LARGE and self._host is not None:
            with self._host.claim(array.nbytes):
                pass
        return np.empty(array.shape, array.dtype)

    def _may_write(self) -> bool:
        storage = self.storage
        if storage.array is None:
            storage.bring_back()
        # Tensors, views, queued sends and saves all keep a reference to the array that owns the buffer.
        if storage.references() != _ONLY_OURS or storage.array is None:
            return False
        # A write through a reshape counts on the usual order of elements.
        flags = storage.array.flags
        return flags.owndata and flags.writeable and flags.c_contiguous

    def _current(self) -> Array:
        array = self.storage.array
        if array is None and (array := self.storage.bring_back()) is None:
            raise FailedPreconditionError(f"{self} has no value: it was destroyed, or never assigned")
        if array.shape != self.held.shape or array.dtype != self.held.dtype:
            self._check(array, "{self} holds {found}, but was declared here as {held}")
        return array

    def _check(self, array: Array, complaint: str) -> None:
        if array.dtype != self.held.dtype or not compatible(array.shape, self.held.shape):
            raise InvalidArgumentError(complaint.format(self=self, found=spec_of(array), held=self.held))
