"""Where variables keep their values, and the table in which shared ones are found by name."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Spec, compatible, spec_of


class _Storage:
    __slots__ = ("__weakref__", "array", "lock")

    def __init__(self, array: Array | None = None) -> None:
        self.array = array
        self.lock = threading.Lock()

    def references(self) -> int:
        return sys.getrefcount(self.array)


# Measured, because interpreters differ in how many references the asking itself takes.
_ONLY_OURS = _Storage(np.empty(1)).references()


class VariableTable:
    """Storage by container and shared name. One that holds a value outlives its handles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._named: weakref.WeakValueDictionary[tuple[str, str], _Storage] = weakref.WeakValueDictionary()
        self.initialized: set[_Storage] = set()

    def storage(self, container: str, shared_name: str) -> _Storage:
        with self._lock:
            return self._named.setdefault((container, shared_name), _Storage())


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

    __slots__ = ("__weakref__", "_initialized", "_storage", "held", "name")
    dtype = dtypes.resource

    def __init__(self, held: Spec, name: str, table: VariableTable | None = None, container: str = "") -> None:
        self.held = held
        self.name = name
        self._storage = _Storage() if table is None else table.storage(container, name)
        self._initialized = None if table is None else table.initialized

    def __str__(self) -> str:
        return f"variable {self.name!r}" if self.name else "the variable"

    def is_initialized(self) -> bool:
        return self._storage.array is not None

    def read(self) -> Array:
        """The value. Holding it, or a view of it, keeps later updates away from its buffer."""
        with self._storage.lock:
            return self._current()

    def extract(self, part: Callable[[Array], Any]) -> Any:
        """What `part` takes from the value. It should be a copy, or the next update must copy everything."""
        with self._storage.lock:
            return part(self._current())

    def assign(self, value: Any, *, overwrite: bool = True) -> None:
        array = np.asarray(value)
        self._check(array, "cannot assign {found} to {self}, which holds {held}")
        storage = self._storage
        with storage.lock:
            if overwrite or storage.array is None:
                storage.array = array
            else:
                self._current()
            if self._initialized is not None:
                self._initialized.add(storage)

    def combine(self, ufunc: np.ufunc, operand: Any) -> None:
        """Replaces the value with `ufunc(value, operand)`."""
        storage = self._storage
        with storage.lock:
            in_place = self._may_write()
            array = self._current()
            if operand.shape != array.shape or operand.dtype != array.dtype:
                raise InvalidArgumentError(f"cannot update {self}, which holds {spec_of(array)}, by {spec_of(operand)}")
            storage.array = ufunc(array, operand, out=array if in_place else np.empty(array.shape, array.dtype))

    def update(self, change: Callable[[Array], object]) -> None:
        """Lets `change` write to the value. It must raise before its first write, or not at all."""
        storage = self._storage
        with storage.lock:
            array = self._current() if self._may_write() else self._current().copy()
            change(array)
            storage.array = array

    def destroy(self) -> bool:
        """Frees the value, and says whether there was one."""
        storage = self._storage
        with storage.lock:
            existed, storage.array = storage.array is not None, None
            if self._initialized is not None:
                self._initialized.discard(storage)
        return existed

    def _may_write(self) -> bool:
        # Tensors, views, queued sends and saves all keep a reference to the array that owns the buffer.
        storage = self._storage
        if storage.references() != _ONLY_OURS or storage.array is None:
            return False
        # A write through a reshape counts on the usual order of elements.
        flags = storage.array.flags
        return flags.owndata and flags.writeable and flags.c_contiguous

    def _current(self) -> Array:
        array = self._storage.array
        if array is None:
            raise FailedPreconditionError(f"{self} has no value: it was destroyed, or never assigned")
        if array.shape != self.held.shape or array.dtype != self.held.dtype:
            self._check(array, "{self} holds {found}, but was declared here as {held}")
        return array

    def _check(self, array: Array, complaint: str) -> None:
        if array.dtype != self.held.dtype or not compatible(array.shape, self.held.shape):
            raise InvalidArgumentError(complaint.format(self=self, found=spec_of(array), held=self.held))
